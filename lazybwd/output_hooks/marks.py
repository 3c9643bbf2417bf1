"""Makes a backward begin or end at an output that feeds later outputs.

`joint.py` marks the whole gradient of each such output: its own tangent, plus what the later outputs contribute.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from lazybwd._torch.aot.joint import WHOLE
from lazybwd.core.signature import HookedOutputs
from lazybwd.graph.spec_graph import SpecGraph, spec
from lazybwd.passes import build

aten = torch.ops.aten


def marks_in(backward: SpecGraph) -> dict[int, Node]:
    """By the slot of their output's tangent, later outputs first."""
    return {slots_of(node)[-1]: node for node in backward.graph.find_nodes(op="call_function", target=WHOLE)}


def slots_of(mark: Any) -> list[int]:
    """An output that is returned several times has as many slots, and its tangent arrives in the last."""
    return mark.args[1]


def cut_at_outputs(backward: SpecGraph, hooked: HookedOutputs, tangents: Sequence[int]) -> SpecGraph:
    """`tangents` gives each slot's position among the inputs. A higher number in `hooked` stands for a view."""
    result = backward.copy()
    graph, found, inputs = result.graph, marks_in(result), result.inputs
    asked = {slot: mark.args[0] for slot, mark in found.items() if hooked.asked >> slot & 1}
    for slot, mark in found.items():
        with graph.inserting_before(mark):
            if slot >= len(tangents) and (hooked.whole | hooked.asked) >> slot & 1:
                # Its gradient reaches its base through the user's view.
                mark.update_arg(0, _zeros_in_place_of(mark))
            elif hooked.whole >> slot & 1:
                tangent = inputs[tangents[slot]]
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
    never, zero = (
        call(aten.full.default, ([], 0), {"dtype": t, "device": like.device}) for t in (torch.bool, like.dtype)
    )
    return build.laid_out_as(mark.graph, call(aten.where.self, (never, mark.args[0], zero)), like)
