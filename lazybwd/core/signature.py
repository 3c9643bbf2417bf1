"""What a backward call asks for, as cache keys, and how two keys differ."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple, NewType

import torch

from lazybwd.core.layout import Layout
from lazybwd.core.values import ALL, InputMask, OutputMask, TangentMask

Autocast = tuple[tuple[str, torch.dtype], ...]
"""The device types that autocast is on for, each with its dtype."""
ArgIndex = NewType("ArgIndex", int)
"""A position among the arguments of a plan's backward graph, before any is pruned."""
SavedIndex = NewType("SavedIndex", int)
"""A position among the values that a forward saves, scalars aside."""


class HookedOutputs(NamedTuple):
    """The outputs that feed later outputs, and whose gradient a hook, `retain_grad` or `autograd.grad` wants."""

    whole: OutputMask = 0
    """Their tangents already include what the later outputs contribute."""
    asked: OutputMask = 0
    """If there are any, the backward returns that contribution to each, by its slot, and no input's gradient."""


class Scope(NamedTuple):
    """The facts of a signature other than layout: what a plan is traced for."""

    defined_tangents: TangentMask = ALL
    """A bit for each tangent that is not None."""
    needed_grads: InputMask = ALL
    """A bit for each input whose gradient the engine will use."""
    autocast: Autocast = ()
    tangent_types: tuple[tuple[int, Hashable], ...] = ()
    """The tangents that are vmapped, or of another subclass than their output, each with a description of it."""
    hooked: HookedOutputs | None = None
    """No plan is traced for this. It only changes where the plan's backward begins and ends."""

    def covers(self, other: "Scope") -> bool:
        """Whether a plan for this scope can serve `other`."""
        if self.tangent_types:  # Then even an undefined tangent decides a gradient's subclass, and the collectives.
            return self == other
        extra = other.defined_tangents & ~self.defined_tangents or other.needed_grads & ~self.needed_grads
        return not extra and self.autocast == other.autocast and self.tangent_types == other.tangent_types

    def union(self, other: "Scope") -> "Scope":
        tangents, grads = self.defined_tangents | other.defined_tangents, self.needed_grads | other.needed_grads
        return Scope(tangents, grads, self.autocast, self.tangent_types, self.hooked)

    def describe(self, full: "Scope") -> str:
        def share(mask: int, every: int, noun: str) -> str:
            count = (mask & every).bit_count()
            return f"every {noun}" if count == every.bit_count() else f"{count} of {every.bit_count()} {noun}s"

        if not self.defined_tangents:
            return "no first-order backward"
        outputs = share(self.defined_tangents, full.defined_tangents, "output")
        words = [f"{outputs} and {share(self.needed_grads, full.needed_grads, 'gradient')}"]
        words += [f"under {device} autocast to {dtype}" for device, dtype in self.autocast]
        return ", ".join(words + [f"tangent {slot} as {type_}" for slot, type_ in self.tangent_types])


NO_BACKWARD = Scope(defined_tangents=0, needed_grads=0)


@dataclass(frozen=True, eq=False)
class Staging:
    """Where each stage of a plan's backward begins, and which stage hands each gradient over."""

    starts: tuple[int, ...]
    """For each stage after the first, the position of its first node in the plan's whole backward."""
    gradients: tuple[tuple[int, ...], ...]
    """For each stage, the inputs whose gradients it hands over, in the order in which eager would."""


@dataclass(frozen=True)
class Signature:
    """The key of a plan's variant cache. The plan already fixes the autocast state and the tangents' types."""

    defined_tangents: TangentMask
    needed_grads: InputMask
    layouts: tuple[tuple[ArgIndex, Layout], ...]
    """The arguments that are read in place, though their strides are not the traced ones."""
    donates: bool
    """Whether the saved activations may be overwritten, as they may unless the graph is retained."""
    masked: bool = False
    """Whether any of `defined_tangents` may be undefined after all. Flags then say which are."""
    staging: Staging | None = None
    added: InputMask = 0
    """A bit for each gradient that is added into its `.grad`, and not returned."""
    rows: Hashable = None
    """If the variant runs only on the live rows, what its pass needs for that."""

    def differences(self, other: "Signature") -> list[str]:
        mine, theirs = dict(self.layouts), dict(other.layouts)
        changed = {
            "the used outputs": (self.defined_tangents, self.masked) != (other.defined_tangents, other.masked),
            "the wanted gradients": self.needed_grads != other.needed_grads,
            "retain_graph": self.donates != other.donates,
            "the hooks that watch it": self.staging != other.staging,
            "the gradients that it adds into .grad": self.added != other.added,
            "skipping dead rows": self.rows != other.rows,
        }
        layouts = ["a layout" for arg in {*mine, *theirs} if mine.get(arg) != theirs.get(arg)]
        return [what for what, differs in changed.items() if differs] + layouts
