"""Sorts a region's outputs by which feed which, and makes a backward begin or end at an output that feeds others.

Both read the marks that `joint.py` puts on the whole gradient of each feeding output: its own tangent, plus what the
later outputs contribute. An output's number is its tangent's slot, or for a view its key in `Traced.views`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from lazybwd._torch.aot.joint import WHOLE
from lazybwd._torch.aot.traced import View
from lazybwd._torch.fx.nodes import aten
from lazybwd.compiler.plan import Plan
from lazybwd.core.signature import HookedOutputs
from lazybwd.core.values import bits
from lazybwd.graph import operators
from lazybwd.graph.specs import SpecGraph, spec
from lazybwd.passes import build


def _marks_in(backward: SpecGraph) -> dict[int, Node]:
    """The marks by their outputs' numbers, later outputs first."""
    return {_slots_of(node)[-1]: node for node in backward.graph.find_nodes(op="call_function", target=WHOLE)}


def _slots_of(mark: Any) -> list[int]:
    """An output that is returned several times has as many slots, and its tangent arrives in the last."""
    return mark.args[1]


class Level(NamedTuple):
    slots: list[int]
    feeders: list[int]
    """The outputs of the level before, and their views, that feed any later output."""
    earlier: list[int]
    """The feeders of this level and of all before it."""


class OutputLevels(NamedTuple):
    later: list[Level]
    """Every level but the first, whose outputs no other output feeds."""
    fed: dict[int, set[int]]
    """For each feeding output, all the outputs that it feeds."""
    repeats: dict[int, int]
    """For each output that only repeats another, that other output."""
    views: dict[int, View]
    """The feeding outputs that are views, with their repeats."""

    @staticmethod
    def of(first: Plan) -> "OutputLevels | None":
        """None if no output feeds another."""
        slots, views = first.traced.slots, first.traced.views if first.traced.flat else {}
        marks = {n: mark for n, mark in _marks_in(first.backward).items() if n < len(slots) or n in views}
        repeats = {repeat: number for number, mark in marks.items() for repeat in _slots_of(mark)[:-1]}
        levels, fed = dict.fromkeys(sorted(set(range(len(slots))) - set(repeats)), 0), dict[int, set[int]]()

        def slot_of(number: int) -> int | None:
            slot = views[number].base if number in views else number
            return slot if slot is None else repeats.get(slot, slot)

        def level_of(number: int) -> int:
            return 0 if (slot := slot_of(number)) is None else levels[slot]

        for number, mark in reversed(marks.items()):
            found = set(bits(first.reach.tangents[mark], len(slots))) - {slot_of(number), *fed, *repeats}
            if found and (number in views or slots[number].role == "output"):
                levels |= {slot: max(levels[slot], level_of(number) + 1) for slot in found}
                bases = {number, *found}
                fed[number] = found | {view for view in views if view != number and views[view].base in bases}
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


def cut_at_outputs(backward: SpecGraph, hooked: HookedOutputs, tangents: Sequence[int]) -> SpecGraph:
    """`tangents` gives each slot's position among the inputs. A number beyond those stands for a view."""
    result = backward.copy()
    graph, found, inputs = result.graph, _marks_in(result), result.inputs
    asked = {slot: mark.args[0] for slot, mark in found.items() if hooked.asked >> slot & 1}
    for slot, mark in found.items():
        with graph.inserting_before(mark):
            if slot >= len(tangents) and (hooked.whole | hooked.asked) >> slot & 1:
                # A view's gradient reaches its base through the user's view.
                mark.update_arg(0, _zeros_in_place_of(mark))
            elif hooked.whole >> slot & 1:
                tangent = inputs[tangents[slot]]
                tangent = next((user for user in tangent.users if user.target in operators.TANGENT_CHECKS), tangent)
                same_strides = spec(tangent).stride == spec(mark).stride
                mark.update_arg(0, tangent if same_strides else build.laid_out_as(graph, tangent, spec(mark)))
    if hooked.asked:
        graph.output_node().args = (tuple(map(asked.get, range(hooked.asked.bit_length()))),)
        for node in reversed(graph.nodes):  # The backward for the inputs follows, and makes the mutations.
            if node.op == "call_function" and not node.users:
                graph.erase_node(node)
    return result


def _zeros_in_place_of(mark: Node) -> Node:
    call, like = mark.graph.call_function, spec(mark)
    never, zero = (build.constant(mark.graph, 0, dtype, like.device) for dtype in (torch.bool, like.dtype))
    return build.laid_out_as(mark.graph, call(aten.where.self, (never, mark.args[0], zero)), like)
