"""What is run beside the tests, most important first. A new workload is one more `Job`.

The order is meant to answer the main questions (tests, Llama, BERT) within nine minutes from cold on 16 cores and
80 GB, which has not been measured. With `DEVICE=cpu` the check takes about 20 minutes of CPU time and times only two
rounds, so its ratios are noise.
"""

from dataclasses import dataclass, field
from typing import Any

from models import suites

TESTS, MODELS, ACCURACY = "tests", "models", "accuracy"
PARTS = (TESTS, MODELS, ACCURACY, "heads", "losses", "rows", "layouts", "more")


@dataclass(frozen=True)
class Job:
    part: str
    workload: str
    settings: dict[str, Any] = field(default_factory=dict)
    """Fields of `Settings`."""
    gigabytes: float = 4
    """An estimate of its peak on a GPU, which decides what may run beside it."""
    is_main: bool = False
    """Like the tests, it starts at once, and nothing else is timed before it has ended."""


def jobs(small: bool) -> list[Job]:
    amp, bfloat16 = {"amp": True}, {"bfloat16": True}
    rounds = {"repeat": 2 if small else 10}  # The heads have up to six contenders to time.
    layouts = {"batch_size": 1 if small else 82, **rounds}  # 82 samples are 512 MiB.
    # With a few small images, the one ReLU that bf16 happens to flip decides a channel's error, in stock too.
    resnet = ("small_resnet_features", {**amp, "batch_size": 128}) if small else ("resnet18_features", amp)
    return [
        Job(MODELS, "gpu_llama_labels", bfloat16, 34, is_main=True),
        Job(MODELS, "gpu_bert", amp, 12, is_main=True),
        Job(MODELS, "gpu_vit", amp, 14),
        Job(MODELS, "gpu_resnet", {**amp, "channels_last": True}, 10),
        Job(ACCURACY, "small_llama" if small else "llama_labels", bfloat16),
        Job(ACCURACY, "small_llama_hidden_states" if small else "llama_hidden_states", amp),
        Job(ACCURACY, *resnet),
        Job(ACCURACY, "small_cait", bfloat16, 1),
        Job(ACCURACY, "small_llama_accumulation", amp, 1),
        # In bf16, rounding would hide a weight that was stepped while the backward still had to read it.
        Job(ACCURACY, "small_llama_optimizer_in_hooks", {}, 1),
        Job(ACCURACY, "head_gemma", amp),
        Job(ACCURACY, "head_bert", amp),
        Job(ACCURACY, "small_loss_preference", amp),
        Job(ACCURACY, "small_loss_distillation", bfloat16),
        Job("heads", "gpu_head_instruction_tuning", {**bfloat16, **rounds}, 30),
        Job("heads", "gpu_head_masked_lm", {**amp, **rounds}, 20),
        Job("heads", "gpu_head_lora", {**bfloat16, **rounds}, 30),
        Job("heads", "gpu_head_pretraining", {**bfloat16, **rounds}, 30),
        Job("heads", "gpu_head_reading_logits", {**bfloat16, **rounds}, 30),
        *(Job("losses", f"gpu_loss_{name}", {**bfloat16, **rounds}, 40) for name in suites.losses.BUILDS),
        Job("rows", "gpu_rows_classification", {**amp, **rounds}, 14),
        Job("rows", "gpu_rows_instruction_tuning", {**bfloat16, **rounds}, 30),
        Job("rows", "gpu_rows_embeddings", {**amp, **rounds}, 14),
        Job("rows", "gpu_rows_instruction_tuning_skip_padding", {**bfloat16, **rounds}, 30),
        Job("rows", "gpu_rows_embeddings_skip_padding", {**amp, **rounds}, 14),
        *(Job("layouts", name, layouts, 8) for name, each in suites.WORKLOADS.items() if each.group == "layouts"),
        *(Job("layouts", name, {**layouts, **bfloat16}, 8) for name in ("linear_transpose", "linear_odd_cat")),
        Job("layouts", "tiny_region", {}, 1),
        Job("layouts", "tiny_llama_labels", rounds, 1),
        Job("more", "gpu_llama_accumulation", bfloat16, 12),
        Job("more", "gpu_llama_optimizer_in_hooks", bfloat16, 12),
        Job("more", "gpu_llama_hidden_states", bfloat16, 28),
        Job("more", "gpu_llama_distillation", bfloat16, 22),
        Job("more", "gpu_bert", {**amp, "mode": "reduce-overhead", "batch_size": 2 if small else 8}, 10),
    ]
