"""What the jobs share whose trainer is, or is built on, Hugging Face's `Trainer`."""

import argparse
import itertools
from typing import Any

from transformers import TrainerCallback

from models.trainers.jobs import common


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
        if state.global_step in (common.FIRST_EVALUATION, state.max_steps):
            control.should_evaluate = control.should_save = True


def train(trainer: Any) -> None:
    """Trains, and then draws the same batches again to count their tokens and their padding."""
    trainer.add_callback(EvaluateAndSave())
    trainer.train()
    loader = trainer.get_train_dataloader()
    loader.set_epoch(0)
    batches = itertools.islice(loader, trainer.args.max_steps * trainer.args.gradient_accumulation_steps)
    masks = [mask for batch in batches for name, mask in batch.items() if name.endswith("attention_mask")]
    tokens = sum(int(mask.sum()) for mask in masks)
    common.finish(tokens, padding=1 - tokens / sum(mask.numel() for mask in masks))
