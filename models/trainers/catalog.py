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
    title: str = ""

    suite: ClassVar[str] = SUITE
    group: ClassVar[str] = "job"

    def settling(self, settings: Settings) -> int:
        """The steps before the timed ones. They include the step in whose time the evaluation falls."""
        return max(settings.settling_steps or 0, EVALUATES_AFTER + 1)


def _job(name: str, title: str, script: str, *arguments: str, unit: str = "tokens") -> Job:
    return Job(name, _SCRIPTS / f"{script}.py", unit, arguments, title)


JOBS = {
    job.name: job
    for job in (
        _job("trainer_classification", "Trainer: DistilBERT, classification", "classification"),
        _job("trainer_causal_lm", "Trainer: distilgpt2, masked prompts", "causal_lm"),
        _job("trainer_lora", "Trainer: distilgpt2, LoRA", "causal_lm", "--lora"),
        _job("trainer_masked_lm", "Trainer: DistilBERT, masked tokens", "masked_lm"),
        _job("trainer_distillation", "Trainer: GPT-2 distilled into distilgpt2", "distillation"),
        _job("sentence_transformers", "sentence-transformers: MiniLM", "sentence_embeddings"),
        _job("trl_sft", "TRL: SFT, distilgpt2", "post_training", "--trainer", "sft"),
        _job("trl_sft_llama", "TRL: SFT, SmolLM2", "post_training", "--trainer", "sft", "--model", _LLAMA),
        _job("trl_dpo", "TRL: DPO, distilgpt2", "post_training", "--trainer", "dpo"),
        _job("trl_reward", "TRL: reward model, distilgpt2", "post_training", "--trainer", "reward"),
        _job("nanogpt_loop", "A loop like nanoGPT's", "nanogpt_loop"),
        _job("lightning_timm", "Lightning: ResNet-18", "lightning_timm", unit="samples"),
    )
}


def find(name: str) -> Job | None:
    """A listed job, or any script by its path."""
    if name.endswith(".py"):
        return Job(Path(name).stem, Path(name).resolve(), "samples")
    return JOBS.get(name)
