"""Which tangents reach each node of a graph, and which gradients it feeds, as bit masks.

`prune.py` walks the graph for one scope. These masks answer for any scope at once, with no walk.
"""

from collections.abc import Callable, Mapping
from typing import Any

from torch.fx import Graph, Node

from lazybwd._torch.aot.joint import GATE
from lazybwd.core.signature import InputMask, TangentMask
from lazybwd.graph.spec_graph import SpecGraph, spec
from lazybwd.graph.specs import ScalarSpec


def tangent_masks(graph: Graph, tangents: Mapping[Node, int], is_size: Callable[[Node], bool]) -> dict[Node, int]:
    """For each node, the union of the masks of the `tangents` that reach it. A tangent's size does not follow it."""
    masks: dict[Node, int] = {}
    for node in graph.nodes:
        masks[node] = tangents.get(node, 0)
        if node.op == "call_function" and not is_size(node):
            sources: Any = node.args[1] if node.target is GATE else node.all_input_nodes
            for source in sources:
                masks[node] |= masks[source]
    return masks


class Reach:
    def __init__(
        self,
        backward: SpecGraph,
        slots: Mapping[int, int],
        gradients: Mapping[int, range],
        is_size: Callable[..., bool],
    ) -> None:
        """`slots` gives each tangent's slot by its position, and `gradients` the outputs that make up each one."""
        inputs, outputs = backward.inputs, backward.outputs
        self.tangents = tangent_masks(backward.graph, {inputs[arg]: 1 << slot for arg, slot in slots.items()}, is_size)
        """For each node, a bit for each tangent slot that reaches it."""
        feeds = dict.fromkeys(backward.graph.nodes, 0)
        self._gradients: dict[int, int] = {}
        """The gradients, grouped by the tangents that reach them."""
        for index, positions in gradients.items():
            parts, mask = [outputs[p] for p in positions if isinstance(outputs[p], Node)], 0
            for part in parts:
                feeds[part] |= 1 << index
                mask |= self.tangents[part]
            if parts:
                self._gradients[mask] = self._gradients.get(mask, 0) | 1 << index
        for node in reversed(backward.graph.nodes):
            for source in node.all_input_nodes[:1] if node.target is GATE else node.all_input_nodes:
                feeds[source] |= feeds[node]

        behind = {node: 1 << arg for arg, node in enumerate(inputs) if not isinstance(spec(node), ScalarSpec)}
        self.readers: dict[tuple[int, int], int] = {}
        """The nodes that bring saved values in, grouped by their tangents and gradients: a bit for each such value."""
        returned = set(backward.graph.output_node().all_input_nodes)
        for node in backward.graph.nodes:
            read = 0 if self.tangents[node] else behind.get(node, 0)
            for source in () if node.op == "output" or is_size(node) else node.all_input_nodes:
                read |= 0 if self.tangents[source] else behind[source]
            behind[node] = read
            if read and (self.tangents[node] or node in returned):
                key = self.tangents[node], feeds[node]
                self.readers[key] = self.readers.get(key, 0) | read

    def gradients_for(self, defined_tangents: TangentMask, needed_grads: InputMask) -> int:
        """A bit for each gradient that is not None."""
        found = 0
        for tangents, gradients in self._gradients.items():
            if tangents & defined_tangents or not tangents:
                found |= gradients
        return found & needed_grads

    def reads_for(self, defined_tangents: TangentMask, needed_grads: InputMask) -> int:
        """A bit for each argument, tangents aside, that those gradients are computed from."""
        found, gradients = 0, self.gradients_for(defined_tangents, needed_grads)
        for (its_tangents, its_gradients), read in self.readers.items():
            if (its_tangents & defined_tangents or not its_tangents) and its_gradients & gradients:
                found |= read
        return found
