"""What passes between the harness and the probe in a job's process.

The harness sends `Orders`. The probe answers None when the script has built its optimiser, a `Step` after each
optimiser step, and an `Ending` when the script returns. After each answer but the last it waits for its next turn.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

PIPE_VARIABLE = "MODELS_PROBE_PIPE"
"""The environment variable that holds the probe's file descriptor."""
MEMORY_STEPS = 2
"""The last steps, which give the steady peak and are not timed."""


@dataclass(frozen=True)
class Orders:
    steps: int
    device_type: str
    compile_overrides: dict[str, Any]
    """Arguments that replace the script's own in its calls of `torch.compile`."""
    probe_cpu: bool
    """Whether Inductor will need to know the CPU's vector instructions."""
    first_weights: Path | None
    last_weights: Path | None
    keeps_dropout: bool = True


@dataclass(frozen=True)
class Step:
    seconds: float
    """From the end of the optimiser step before, without the wait for a turn."""
    counts: dict[str, int] = field(default_factory=dict)
    """How far each counter moved."""


@dataclass(frozen=True)
class Ending:
    steady_peak: int
    """Bytes, as is the next."""
    run_peak: int
    counts: dict[str, int]
    """Totals, with the last evaluation."""
    explanation: str
    has_dropout: bool = False


@dataclass(frozen=True)
class Crash:
    """Sent in place of any answer."""

    reason: str
