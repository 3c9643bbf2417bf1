"""What the jobs share whose trainer is, or is built on, Hugging Face's `Trainer`."""

import argparse
from typing import Any

from transformers import TrainerCallback

from models.trainers.jobs.common import FIRST_EVALUATION


def arguments(flags: argparse.Namespace) -> dict[str, Any]:
    """The optimiser and the clipping are the trainer's defaults: fused AdamW, and a norm of one."""
    return {
        "output_dir": flags.output,
        "max_steps": flags.steps,
        "torch_compile": flags.compile,
        "bf16": flags.bf16,
        "use_cpu": flags.device == "cpu",
        "logging_steps": 5,
        "save_strategy": "no",
        "save_total_limit": 1,
        "report_to": "none",
        "disable_tqdm": True,
    }


class EvaluateAndSave(TrainerCallback):
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step in (FIRST_EVALUATION, state.max_steps):
            control.should_evaluate = control.should_save = True
