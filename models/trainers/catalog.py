"""The jobs, and what the harness expects of one.

A job is a script that takes `--compile`, `--steps N`, `--output DIR`, `--device cpu` or `cuda`, and `--bf16`. It seeds
itself, and builds its optimiser before its first forward. It evaluates and writes a checkpoint only after step
`EVALUATES_AFTER` and at the end. Last it prints `{"trained": N}`, the tokens or samples in all its steps.
It may add `"padding"`, the share of its batches that is padding.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from models.settings import Settings

SUITE = "trainers"
EVALUATES_AFTER = 4
_LLAMA = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SCRIPTS = Path(__file__).resolve().parent / "jobs"


@dataclass(frozen=True)
class Job:
    name: str
    script: Path
    unit: str
    arguments: tuple[str, ...] = ()
    settling_steps: int = EVALUATES_AFTER + 1
    """The steps in which it is expected to compile."""

    suite: ClassVar[str] = SUITE
    group: ClassVar[str] = "job"

    def settling(self, settings: Settings) -> int:
        """The steps before the timed ones. They include the step in whose time the evaluation falls."""
        return max(settings.settling_steps or self.settling_steps, EVALUATES_AFTER + 1)


JOBS = {
    job.name: job
    for job in (
        Job("trainer_classification", _SCRIPTS / "classification.py", "tokens"),
        Job("trainer_causal_lm", _SCRIPTS / "causal_lm.py", "tokens"),
        Job("trainer_lora", _SCRIPTS / "causal_lm.py", "tokens", ("--lora",)),
        Job("trainer_masked_lm", _SCRIPTS / "masked_lm.py", "tokens"),
        Job("sentence_transformers", _SCRIPTS / "sentence_embeddings.py", "tokens"),
        Job("trl_sft", _SCRIPTS / "post_training.py", "tokens", ("--trainer", "sft")),
        Job("trl_sft_llama", _SCRIPTS / "post_training.py", "tokens", ("--trainer", "sft", "--model", _LLAMA)),
        Job("trl_dpo", _SCRIPTS / "post_training.py", "tokens", ("--trainer", "dpo")),
        Job("trl_reward", _SCRIPTS / "post_training.py", "tokens", ("--trainer", "reward")),
        Job("trainer_distillation", _SCRIPTS / "distillation.py", "tokens"),
        Job("nanogpt_loop", _SCRIPTS / "nanogpt_loop.py", "tokens"),
        Job("lightning_timm", _SCRIPTS / "lightning_timm.py", "samples"),
    )
}


def find(name: str) -> Job | None:
    """A listed job, or any script by its path."""
    if name.endswith(".py"):
        return Job(Path(name).stem, Path(name).resolve(), "samples")
    return JOBS.get(name)
