"""A whole training program as a plain value."""

from dataclasses import dataclass, fields

from fuzz_models import Architecture


@dataclass(frozen=True)
class Write:
    how: str
    targets: tuple[str, ...]
    """Such as `layer1.bias`, `batch0` or `output2`."""


@dataclass(frozen=True)
class Phase:
    """Steps that are all alike."""

    steps: int
    rows: int
    used: tuple[tuple[int, ...], ...]
    """The outputs in the loss. If there are several subsets, the steps take them in turn."""
    loss: str = "weighted"
    backward: str = "plain"
    wanted: tuple[str, ...] = ()
    """The leaves for a kind of backward that chooses among them."""
    write: Write | None = None
    """What changes between the forward and the backward."""

    @property
    def targets(self):
        return self.write.targets if self.write else ()


@dataclass(frozen=True)
class Program:
    seed: int
    architecture: Architecture
    phases: tuple[Phase, ...]
    forward: str = "direct"
    autocast: bool = False
    """Whether the forward is float32 under bfloat16 autocast. Otherwise it is float64."""
    dynamic: bool | None = None
    memory_budget: float = 1.0
    max_variants: int = 8

    def steps(self):
        """Each step's phase and used outputs."""
        return [(phase, phase.used[index % len(phase.used)]) for phase in self.phases for index in range(phase.steps)]

    def __str__(self):
        settings = [field.name for field in fields(self) if field.name not in ("architecture", "phases")]
        lines = [", ".join(f"{name}={getattr(self, name)}" for name in settings) + f", width={self.architecture.width}"]
        lines.append(self.architecture.source())
        start = 0
        for phase in self.phases:
            lines.append(f"from step {start}: {phase}")
            start += phase.steps
        return "\n".join(lines)
