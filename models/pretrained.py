"""Fine-tune downloaded models in eager, with stock and with lazybwd, and see how far the losses drift from eager's."""

import inspect
import sys
from collections.abc import Sequence
from functools import partial

import torch

from models.contenders import EAGER, STOCK, TESTED, Contender
from models.settings import Settings, base_parser, positive
from models.suites import huggingface_any, timm_models
from models.table import markdown
from models.task import Task, Workload, classification
from models.training import title, train

LANGUAGE_MODEL, IMAGE_MODEL = "distilbert/distilgpt2", "timm/resnet18.a1_in1k"
BATCHES = 5

DRIFT_MULTIPLE, DRIFT_FLOOR = 10, 1e-5
"""Training amplifies rounding unevenly, so "as close as stock" is its order of magnitude, or this share of a loss."""


def _language_model(settings: Settings) -> Task:
    import transformers

    config = transformers.AutoConfig.from_pretrained(LANGUAGE_MODEL)
    model = huggingface_any.create(transformers.GPT2LMHeadModel, config, LANGUAGE_MODEL)
    # Real English that every installation has.
    text = " ".join((inspect.getdoc(torch.autograd.backward) or "").split()) * 2
    ids = transformers.AutoTokenizer.from_pretrained(LANGUAGE_MODEL)(text, truncation=True).input_ids
    return huggingface_any.with_labels(model, list(torch.tensor(ids[: BATCHES * 128]).view(BATCHES, 2, 64)))


def _image_model(settings: Settings) -> Task:
    model = timm_models.create(IMAGE_MODEL.removeprefix("timm/"), pretrained=True)
    return Task(model, [timm_models.images(8, (3, 128, 128)) for _ in range(BATCHES)], classification)


MODELS = [
    Workload(LANGUAGE_MODEL, "huggingface", "extra", _language_model),
    Workload(IMAGE_MODEL, "timm", "extra", _image_model),
]


def follow(name: str, task: Task, settings: Settings, steps: int) -> tuple[list[list[str]], bool]:
    """A line of the table for each contender, and whether the tested one kept up, with no fallback."""
    runners = [Contender(role, task, settings) for role in (EAGER, STOCK, TESTED)]
    runs = {runner.role: train(runner, steps, partial(torch.optim.SGD, lr=1e-3)) for runner in runners}
    eager = torch.tensor(runs[EAGER].losses, dtype=torch.float64)
    drift = {role: (eager.new_tensor(run.losses) - eager).abs().max().item() for role, run in runs.items()}
    lines = [
        [
            name,
            title(runner),
            f"{run.losses[0]:.5f} -> {run.losses[-1]:.5f}",
            f"{drift[runner.role]:.1e}",
            str(run.counts["graph_breaks"]),
            str(run.counts["fallbacks"]),
        ]
        for runner, run in zip(runners, runs.values())
    ]
    close = drift[TESTED] <= max(DRIFT_MULTIPLE * drift[STOCK], DRIFT_FLOOR * eager.abs().max().item())
    return lines, close and not runs[TESTED].counts["fallbacks"]


def main(argv: Sequence[str] | None = None) -> int:
    parser = base_parser("models.pretrained", __doc__)
    parser.add_argument("--steps", type=positive, default=20, help="of training (%(default)s)")
    parser.add_argument("--only", choices=[workload.name for workload in MODELS], help="one of the models")
    flags = parser.parse_args(argv)
    settings, table, failed = Settings.from_flags(flags), [], []
    for workload in MODELS:
        if flags.only in (None, workload.name):
            print(workload.name, file=sys.stderr)
            lines, followed = follow(workload.name, workload.prepare(settings), settings, flags.steps)
            table += lines
            failed += [] if followed else [workload.name]
    print(markdown(["Model", "", "Loss", "Furthest from eager's", "Graph breaks", "Fallbacks"], table))
    for name in failed:
        print(f"{name}: {settings.backend} fell back, or drifted further than stock", file=sys.stderr)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
