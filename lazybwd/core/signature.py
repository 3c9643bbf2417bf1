"""What a backward call asks for, as cache keys, and how two keys differ."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from lazybwd.core.layout import Layout

Autocast = tuple[tuple[str, torch.dtype], ...]
"""The device types that autocast is on for, each with its dtype."""

ALL = -1
"""The mask with every bit set."""


def bits(mask: int, count: int) -> Iterator[int]:
    """The positions below `count` whose bit is set."""
    return (index for index in range(count) if mask >> index & 1)


def mask_of(positions: Iterable[int]) -> int:
    return sum(1 << position for position in set(positions))


class Scope(NamedTuple):
    """The facts of a signature other than layout: what a plan is traced for."""

    used: int = ALL
    """A bit for each tangent that is defined."""
    wanted: int = ALL
    """A bit for each input whose gradient the engine will use."""
    autocast: Autocast = ()
    kinds: tuple[tuple[int, Hashable], ...] = ()
    """The tangents that are of another kind than their output, each with that kind."""

    def covers(self, other: "Scope") -> bool:
        if self.kinds:  # The other tangents decide a gradient's kind and the collectives too, even when undefined.
            return self == other
        return not (other.used & ~self.used or other.wanted & ~self.wanted) and self.traces_like(other)

    def traces_like(self, other: "Scope") -> bool:
        """Whether one joint graph can serve both."""
        return self.autocast == other.autocast and self.kinds == other.kinds

    def union(self, other: "Scope") -> "Scope":
        return self._replace(used=self.used | other.used, wanted=self.wanted | other.wanted)

    def describe(self, whole: "Scope") -> str:
        def share(mask: int, every: int, noun: str) -> str:
            count = (mask & every).bit_count()
            return f"every {noun}" if count == every.bit_count() else f"{count} of {every.bit_count()} {noun}s"

        if not self.used:
            return "no first-order backward"
        words = [f"{share(self.used, whole.used, 'output')} and {share(self.wanted, whole.wanted, 'gradient')}"]
        words += [f"under {device} autocast to {dtype}" for device, dtype in self.autocast]
        return ", ".join(words + [f"tangent {slot} as {kind}" for slot, kind in self.kinds])


NOTHING = Scope(used=0, wanted=0)


@dataclass(frozen=True)
class Signature:
    """The key of a plan's variant cache. The plan already fixes the autocast state and the kinds."""

    used: int
    wanted: int
    layouts: tuple[tuple[int, Layout], ...]
    """The backward graph's inputs that do not lie as they were traced, by position."""
    donates: bool
    """Whether the saved activations may be overwritten, as they may unless the graph is retained."""

    def differences(self, other: "Signature") -> list[str]:
        mine, theirs = dict(self.layouts), dict(other.layouts)
        changed = {
            "the used outputs": self.used != other.used,
            "the wanted gradients": self.wanted != other.wanted,
            "retain_graph": self.donates != other.donates,
        }
        layouts = ["a layout" for position in {*mine, *theirs} if mine.get(position) != theirs.get(position)]
        return [what for what, differs in changed.items() if differs] + layouts
