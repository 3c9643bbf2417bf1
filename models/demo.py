"""Train a Hugging Face language model and a timm model for a few steps: in eager, with stock Inductor, with lazybwd."""

import math
import statistics
import sys
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

import lazybwd
from models import meters
from models.contenders import EAGER, STOCK, TESTED, Contender
from models.settings import Settings, base_parser, positive
from models.suites import huggingface, timm_models
from models.table import markdown
from models.task import Task, Workload
from models.training import title, train

MIB = 2**20
Gradients = dict[str, Tensor | None]


def _llama(settings: Settings) -> Task:
    return huggingface.embeddings(huggingface.Size(huggingface.llama(1, 192, 3, 512, 32_000), 2, 128), settings)


def _resnet(settings: Settings) -> Task:
    model = timm_models.create("resnet18", features_only=True, layers=(1, 1, 1, 1), zero_init_last=False)
    return timm_models.feature_level(model, 8, 96)


DEMOS = [
    Workload("A one-layer Llama as a text encoder: nobody reads its logits", "huggingface", "extra", _llama),
    Workload("A ten-layer ResNet as a backbone: the loss reads one of five levels", "timm", "extra", _resnet),
]


def gradient_distance(got: Gradients, eager: Gradients) -> float:
    """The norm of the difference over the norm of eager's. Here, and only here, None counts as zeros."""

    def squares(a: Tensor | None, b: Tensor | None = None) -> float:
        difference = (0 if a is None else a.double()) - (0 if b is None else b.double())
        return torch.as_tensor(difference).square().sum().item()

    return math.sqrt(sum(squares(got[name], eager[name]) for name in eager) / sum(map(squares, eager.values())))


def demonstrate(task: Task, settings: Settings, steps: int) -> str:
    torch.compiler.reset()
    runners = [Contender(role, task, settings) for role in (EAGER, STOCK, TESTED)]
    runs = {runner.role: train(runner, steps, partial(torch.optim.SGD, lr=0.01)) for runner in runners}
    stats = lazybwd.stats()
    samples = meters.interleave(runners, settings.repeat)
    memory = {runner.role: meters.memory(runner) for runner in runners}
    eager, lines = runs[EAGER].first_gradients, []
    for runner in runners:
        run = runs[runner.role]
        needless = sum(eager[name] is None and g is not None for name, g in run.first_gradients.items())
        lines.append(
            [
                title(runner),
                f"{1e3 * statistics.median(sample.step for sample in samples[runner.role]):.1f} ms",
                f"{memory[runner.role].peak / MIB:.1f} MiB",
                f"{gradient_distance(run.first_gradients, eager):.1e}",
                str(needless),
                f"{run.losses[0]:.4f} -> {run.losses[-1]:.4f}",
            ]
        )
    header = ["", "Step", "Peak memory", "Gradient distance from eager", "Zeros where eager has None", "Loss"]
    avoided = (
        f"In {steps} steps {settings.backend} avoided allocating {stats['zero_bytes_not_allocated'] / MIB:.1f} MiB of "
        f"zero tangents and copying {stats['bytes_not_copied'] / MIB:.1f} MiB of others.\n"
        f"It holds {memory[TESTED].held / MIB:.1f} MiB for the backward, and stock {memory[STOCK].held / MIB:.1f} MiB. "
        f"Plans: {stats['plans']}. Variants: {stats['variants']}. Fallbacks: {stats['fallbacks']}."
    )
    return f"{markdown(header, lines)}\n\n{avoided}"


def main(argv: Sequence[str] | None = None) -> int:
    parser = base_parser("models.demo", __doc__)
    parser.add_argument("--steps", type=positive, default=Settings.warmup, help="of training (%(default)s)")
    flags = parser.parse_args(argv)
    settings = Settings.from_flags(flags)
    print("The first run compiles, which takes a few minutes. Later runs find the results on disk.")
    for workload in DEMOS:
        print(f"\n{workload.name}\n", flush=True)
        print(f"\n{demonstrate(workload.prepare(settings), settings, flags.steps)}", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
