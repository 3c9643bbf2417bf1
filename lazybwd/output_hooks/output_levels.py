"""Sorts a region's outputs by which of them feed which. Each is named by its slot, or by its number as a view."""

from typing import NamedTuple

from lazybwd._torch.aot.traced import View
from lazybwd.compiler.plan import Plan
from lazybwd.core.signature import bits
from lazybwd.output_hooks.marks import marks_in, slots_of


class Level(NamedTuple):
    slots: list[int]
    feeders: list[int]
    """Those of the level before, with their views, that feed any later output."""
    earlier: list[int]
    """The feeders of this level and of all before it."""


class OutputLevels(NamedTuple):
    later: list[Level]
    """Every level but the first, whose outputs no other output feeds."""
    fed: dict[int, set[int]]
    """For each output that feeds any, all those that it feeds."""
    repeats: dict[int, int]
    """Those that only repeat another output, each with that output."""
    views: dict[int, View]
    """The views among all these."""

    @staticmethod
    def of(first: Plan) -> "OutputLevels | None":
        """None if no output feeds another."""
        slots, views = first.traced.slots, first.traced.views if first.traced.flat else {}
        marks = {n: mark for n, mark in marks_in(first.backward).items() if n < len(slots) or n in views}
        repeats = {each: number for number, mark in marks.items() for each in slots_of(mark)[:-1]}
        levels, fed = dict.fromkeys(sorted(set(range(len(slots))) - set(repeats)), 0), dict[int, set[int]]()

        def slot_of(number: int) -> int | None:
            slot = views[number].base if number in views else number
            return slot if slot is None else repeats.get(slot, slot)

        def level_of(number: int) -> int:
            return 0 if (slot := slot_of(number)) is None else levels[slot]

        for number, mark in reversed(marks.items()):
            found = set(bits(first.reach.tangents[mark], len(slots))) - {slot_of(number), *fed, *repeats}
            if found and (number in views or slots[number].role == "output"):
                levels |= {each: max(levels[each], level_of(number) + 1) for each in found}
                fed[number] = found | {
                    view for view in views if view != number and views[view].base in {number, *found}
                }
        later = [
            Level(
                slots=[slot for slot in levels if levels[slot] == level],
                feeders=[number for number in fed if level_of(number) == level - 1],
                earlier=[number for number in fed if level_of(number) < level],
            )
            for level in range(1, max(levels.values(), default=0) + 1)
        ]
        used = {number: view for number, view in views.items() if repeats.get(number, number) in fed}
        return OutputLevels(later, fed, repeats, used) if later else None
