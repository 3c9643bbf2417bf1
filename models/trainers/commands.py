"""How the settings become each contender's command line and environment."""

import os
import sys
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch

from lazybwd.core.options import BACKENDS, NAMES, Options
from models.contenders import EAGER, STOCK, TESTED, backend_of
from models.settings import Settings
from models.trainers.catalog import Job

ROLES = (EAGER, STOCK, TESTED)
_MODEL_SETTINGS = ("batch_size", "bfloat16", "channels_last", "pretrained")


def refusal(settings: Settings) -> str | None:
    """Why jobs cannot run with these settings, if they cannot."""
    for name in _MODEL_SETTINGS:
        if getattr(settings, name):
            return f"a training job builds its own model and batches, so --{name.replace('_', '-')} does not apply"
    for name in settings.options:
        if name not in NAMES or settings.backend not in BACKENDS:
            return f"a training job takes only the options of python -m lazybwd ({', '.join(NAMES)}), not {name!r}"
    try:
        Options(**settings.options)
    except (TypeError, ValueError) as error:
        return str(error)
    return None


def _is_launched(role: str, settings: Settings) -> bool:
    return role == TESTED and settings.backend in BACKENDS


def _launcher(settings: Settings) -> list[str]:
    switches = {option.name for option in fields(Options) if option.type is bool}
    words = ["-m", "lazybwd", f"--backend={settings.backend}"]
    for name, value in settings.options.items():
        flag = name.replace("_", "-")
        words.append(f"--{'' if value else 'no-'}{flag}" if name in switches else f"--{flag}={value}")
    return words


def command(job: Job, role: str, settings: Settings, steps: int, checkpoints: Path) -> list[str]:
    words = [sys.executable, "-u", "-X", "faulthandler", *(_launcher(settings) if _is_launched(role, settings) else [])]
    words += ["-m", "models.trainers.probe", str(job.script), *job.arguments]
    words += ["--steps", str(steps), "--output", str(checkpoints), "--device", torch.device(settings.device).type]
    return words + ["--compile"] * (role != EAGER) + ["--bf16"] * settings.amp


def compile_overrides(role: str, settings: Settings) -> dict[str, Any]:
    """What the script has no flag for. A plain run has none."""
    backend = backend_of(role, settings)
    chosen_anyway = backend == "inductor" or _is_launched(role, settings)
    overrides = {"backend": not chosen_anyway and backend, "mode": settings.mode, "dynamic": settings.dynamic_shapes}
    return {name: value for name, value in overrides.items() if value and role != EAGER}


def environment(settings: Settings, cache: Path | None) -> dict[str, str]:
    """A job takes the first GPU that it sees, so it is shown only the one that was asked for."""
    variables, device = {}, torch.device(settings.device)
    if device.type == "cuda":
        visible, index = os.environ.get("CUDA_VISIBLE_DEVICES"), device.index or 0
        chosen = [str(index)] if visible is None else visible.split(",")[index : index + 1]
        variables["CUDA_VISIBLE_DEVICES"] = "".join(chosen)
    if cache:
        variables |= {"TORCHINDUCTOR_CACHE_DIR": str(cache), "TRITON_CACHE_DIR": str(cache / "triton")}
    return variables
