"""What is run, most important first. A new workload is one more `Job`.

No part may take more than 8 minutes, nor all together more than 30.
"""

from dataclasses import dataclass, field
from typing import Any

from models import suites


@dataclass(frozen=True)
class Job:
    workload: str
    settings: dict[str, Any] = field(default_factory=dict)
    """Fields of `Settings`."""


@dataclass(frozen=True)
class Part:
    name: str
    minutes: float
    """Whatever is still running then is stopped. A later call runs it again."""
    jobs: tuple[Job, ...] = ()
    """None for the tests. They share the device, so together they must fit in its memory."""
    accuracy: bool = False


def parts(small: bool) -> list[Part]:
    amp, bfloat16 = {"amp": True}, {"bfloat16": True}
    layouts = {"batch_size": 1 if small else 82, "repeat": 10}  # 82 samples are 512 MiB.
    accuracy = (
        Job("small_llama" if small else "llama_labels", bfloat16),
        Job("small_llama_hidden_states" if small else "llama_hidden_states", amp),
        # With a few small images, the one ReLU that bf16 happens to flip decides a channel's error, in stock too.
        Job("small_resnet_features", {**amp, "batch_size": 128}) if small else Job("resnet18_features", amp),
        Job("small_cait", bfloat16),
        Job("small_llama_accumulation", amp),
        # In bf16, rounding would hide a weight that was stepped while the backward still had to read it.
        Job("small_llama_optimizer_in_hooks"),
        Job("head_gemma", amp),
        Job("head_bert", amp),
    )
    models = (
        Job("gpu_llama_labels", bfloat16),
        Job("gpu_bert", amp),
        Job("gpu_vit", amp),
        Job("gpu_resnet", {**amp, "channels_last": True}),
    )
    rounds = {"repeat": 2 if small else 10}  # These have up to six contenders to time.
    heads = (
        Job("gpu_head_instruction_tuning", {**bfloat16, **rounds}),
        Job("gpu_head_lora", {**bfloat16, **rounds}),
        Job("gpu_head_masked_lm", {**amp, **rounds}),
        Job("gpu_head_pretraining", {**bfloat16, **rounds}),
    )
    strided = (
        *(Job(name, layouts) for name, workload in suites.WORKLOADS.items() if workload.group == "layouts"),
        *(Job(name, {**layouts, **bfloat16}) for name in ("linear_transpose", "linear_odd_cat")),
        Job("tiny_region"),
    )
    more = (
        Job("gpu_llama_accumulation", bfloat16),
        Job("gpu_llama_optimizer_in_hooks", bfloat16),
        Job("gpu_llama_hidden_states", bfloat16),
        Job("gpu_llama_distillation", bfloat16),
        Job("gpu_bert", {**amp, "mode": "reduce-overhead", "batch_size": 2 if small else 8}),
    )
    return [
        Part("tests", 4),
        Part("accuracy", 4, accuracy, accuracy=True),
        Part("models", 8, models),
        Part("heads", 5, heads),
        Part("layouts", 4, strided),
        Part("more", 5, more),
    ]
