"""The jobs, and what the harness expects of one.

A job is a script that takes `--compile`, `--steps N`, `--output DIR`, `--device cpu` or `cuda`, and `--bf16`. It seeds
itself, and builds its optimiser before its first forward. It evaluates and writes a checkpoint only after step
`EVALUATES_AFTER` and at the end. Last it prints `{"trained": N}`, the tokens or samples in all its steps.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from models.settings import Settings

SUITE = "trainers"
EVALUATES_AFTER = 4
_WITHOUT_ACCUMULATION = 10
"""Settling steps. lazybwd settles by forwards, and starts again when a second batch shape makes a region dynamic."""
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
        Job("trainer_causal_lm", _SCRIPTS / "causal_lm.py", "tokens"),
        Job("trainer_lora", _SCRIPTS / "causal_lm.py", "tokens", ("--lora",)),
        Job("trainer_masked_lm", _SCRIPTS / "masked_lm.py", "tokens", settling_steps=_WITHOUT_ACCUMULATION),
        Job("nanogpt_loop", _SCRIPTS / "nanogpt_loop.py", "tokens"),
        Job("lightning_timm", _SCRIPTS / "lightning_timm.py", "samples"),
        Job("sentence_transformers", _SCRIPTS / "sentence_embeddings.py", "samples"),
        Job("trl_sft", _SCRIPTS / "trl_sft.py", "tokens", settling_steps=_WITHOUT_ACCUMULATION),
    )
}


def find(name: str) -> Job | None:
    """A listed job, or any script by its path."""
    if name.endswith(".py"):
        return Job(Path(name).stem, Path(name).resolve(), "samples")
    return JOBS.get(name)
