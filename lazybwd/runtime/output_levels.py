"""Sorts a region's outputs by which of them feed which. Each is named by the slot of its tangent."""

from typing import NamedTuple

from lazybwd.compiler.plan import Plan
from lazybwd.core.signature import bits
from lazybwd.passes import watched_outputs


class Level(NamedTuple):
    slots: list[int]
    feeders: list[int]
    """Those of the level before that feed any later output."""


class OutputLevels(NamedTuple):
    later: list[Level]
    """Every level but the first, whose outputs no other output feeds."""
    fed: dict[int, set[int]]
    """For each output that feeds any, all those that it feeds."""
    repeats: dict[int, int]
    """The slots that only repeat another slot's output, each with that slot."""

    @staticmethod
    def of(first: Plan) -> "OutputLevels | None":
        """None if no output feeds another."""
        slots, marks = first.traced.slots, watched_outputs.marks(first.backward)
        repeats = {each: slot for slot, mark in marks.items() for each in watched_outputs.slots_of(mark)[:-1]}
        levels, fed = dict.fromkeys(sorted(set(range(len(slots))) - set(repeats)), 0), dict[int, set[int]]()
        for slot, mark in reversed(marks.items()):
            found = set(bits(first.reach.tangents[mark], len(slots))) - {slot, *fed, *repeats}
            if found and slots[slot].role == "output":
                fed[slot] = found
                levels |= {each: max(levels[each], levels[slot] + 1) for each in found}
        later = [
            Level([slot for slot in levels if levels[slot] == level], [s for s in fed if levels[s] == level - 1])
            for level in range(1, max(levels.values(), default=0) + 1)
        ]
        return OutputLevels(later, fed, repeats) if later else None
