"""A whole training program as a plain value."""

from dataclasses import dataclass, fields, replace

from fuzz_grads import GRADS
from fuzz_hooks import HOOKS, WATCHERS
from fuzz_models import Architecture

STEPPED = "the weights that hooks step"
TANGENT = "the .grad that is a tangent"
"""What a backward itself writes to. These writes can be postponed, as those to a `Write`'s targets can."""


@dataclass(frozen=True)
class Write:
    how: str
    targets: tuple[str, ...]
    """Such as `layer1.bias`, `batch0` or `output2`."""


@dataclass(frozen=True)
class Treatment:
    how: str = "set_to_none"
    targets: tuple[str, ...] | None = None
    """Parameters, or all of them. The others keep their `.grad`."""
    period: int = 1
    """It comes at the phase's first step, and then after this many. The steps between accumulate."""
    late: bool = False
    """Whether it comes between the forward and the backward, and not before the forward."""


@dataclass(frozen=True)
class Hook:
    how: str
    targets: tuple[str, ...]


MOMENTS = ("before the write", "after the write", "after the backward", "after the update", "after the next forward")


@dataclass(frozen=True)
class Read:
    how: str
    targets: tuple[int, ...]
    """Outputs."""
    moment: str
    period: int = 1
    """It comes at the phase's first step, and then after this many."""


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
    treatment: Treatment = Treatment()
    hooks: tuple[Hook, ...] = ()
    """Those on parameters."""
    hooks_change_late: bool = False
    """Whether the first forward still has the hooks of the phase before."""
    watches: tuple[Hook, ...] = ()
    """Those on outputs."""
    forward: str | None = None
    """In place of the program's."""
    reads: tuple[Read, ...] = ()
    update: Write | None = None
    """What changes after the backward, besides the small step that every parameter takes."""
    frozen: bool = False
    """Whether no parameter requires a gradient in the forward."""
    padding: str = "right"
    """How a token model's batches are padded."""

    @property
    def targets(self):
        return self.write.targets if self.write else ()

    @property
    def tangent(self):
        """The parameter whose `.grad` is the tangent, if any."""
        return self.treatment.targets[0] if GRADS[self.treatment.how].as_tangent else None

    @property
    def steps_weights(self):
        return any(HOOKS[hook.how].alias for hook in self.hooks)

    @property
    def written(self):
        """All that changes between the forward and the end of the backward."""
        return (*self.targets, *[STEPPED] * self.steps_weights, *[TANGENT] * bool(self.tangent))

    @property
    def inputs(self):
        """The leaves and outputs for a kind of backward that chooses among them."""
        asked = [watch for watch in self.watches if WATCHERS[watch.how].asked]
        leaves = () if any(WATCHERS[watch.how].alone for watch in asked) else self.wanted
        return (*leaves, *(name for watch in asked for name in watch.targets))

    def __str__(self):
        chosen = [field.name for field in fields(self) if getattr(self, field.name) != field.default]
        return ", ".join(f"{name}={getattr(self, name)}" for name in chosen)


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
    threshold: int | None = None
    """The bytes from which adding in place and stages are worth it, in place of lazybwd's own."""
    reads_late: bool = False
    """Whether only the loss, a write and a phase's `reads` read an output. Otherwise each is read at once."""
    skip_padding: bool = False

    def without_hooks(self):
        phases = (replace(phase, hooks=(), hooks_change_late=False, watches=()) for phase in self.phases)
        return replace(self, phases=tuple(phases))

    def steps(self):
        """Each step's phase, and its number in that phase."""
        return [(phase, number) for phase in self.phases for number in range(phase.steps)]

    def __str__(self):
        settings = [field.name for field in fields(self) if field.name not in ("architecture", "phases")]
        lines = [", ".join(f"{name}={getattr(self, name)}" for name in settings) + f", width={self.architecture.width}"]
        lines.append(self.architecture.source())
        start = 0
        for phase in self.phases:
            lines.append(f"from step {start}: {phase}")
            start += phase.steps
        return "\n".join(lines)
