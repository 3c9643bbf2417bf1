"""Which tangents reach each node of a graph, and which gradients it feeds, as bit masks.

`prune.py` rewrites the graph for one scope. `Reach` answers for any scope at once, with no walk.
"""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

from torch.fx import Graph, Node

from lazybwd._torch.aot.joint import GATE
from lazybwd._torch.fx.symbols import Expr, symbols_in
from lazybwd.core.signature import InputMask, TangentMask
from lazybwd.graph.spec_graph import SpecGraph, spec
from lazybwd.graph.specs import ScalarSpec

Slots = Mapping[int, int]
"""The arguments of a backward that hold a tangent's values, each with its tangent slot."""
GradientOutputs = Mapping[int, range]
"""For each gradient, the outputs of a backward that make it up. A subclass has several."""


def tangent_sources(node: Node) -> list[Node]:
    """The inputs through which a tangent reaches the node. A gate lists them apart from its value."""
    sources: Any = node.args[1] if node.target is GATE else node.all_input_nodes
    return sources


def value_sources(node: Node) -> list[Node]:
    return node.all_input_nodes[:1] if node.target is GATE else node.all_input_nodes


def known_sizes(graph: Graph, symbols: Iterable[Expr]) -> set[Node]:
    """The integers that follow from `symbols` alone, and so need none of their inputs."""
    known, scalars = set(symbols), (node for node in graph.nodes if isinstance(spec(node), ScalarSpec))
    return {node for node in scalars if spec(node).type is int and symbols_in([spec(node).expr]) <= known}


def tangent_masks(graph: Graph, tangents: Mapping[Node, int], sizes: Container[Node]) -> dict[Node, TangentMask]:
    """For each node, the union of the masks of the `tangents` that reach it. No tangent reaches one of `sizes`."""
    masks: dict[Node, TangentMask] = {}
    for node in graph.nodes:
        masks[node] = tangents.get(node, 0)
        if node.op == "call_function" and node not in sizes:
            for source in tangent_sources(node):
                masks[node] |= masks[source]
    return masks


class Reach:
    def __init__(self, backward: SpecGraph, symbols: Sequence[Expr], slots: Slots, gradients: GradientOutputs) -> None:
        inputs, outputs, sizes = backward.inputs, backward.outputs, known_sizes(backward.graph, symbols)
        self.tangents = tangent_masks(backward.graph, {inputs[arg]: 1 << slot for arg, slot in slots.items()}, sizes)
        feeds = dict.fromkeys(backward.graph.nodes, 0)
        self._gradients: dict[TangentMask, InputMask] = {}
        """The gradients, grouped by the tangents that reach them."""
        for index, positions in gradients.items():
            parts, mask = [outputs[position] for position in positions if isinstance(outputs[position], Node)], 0
            for part in parts:
                feeds[part] |= 1 << index
                mask |= self.tangents[part]
            if parts:
                self._gradients[mask] = self._gradients.get(mask, 0) | 1 << index
        for node in reversed(backward.graph.nodes):
            for source in value_sources(node):
                feeds[source] |= feeds[node]

        behind = {node: 1 << arg for arg, node in enumerate(inputs) if not isinstance(spec(node), ScalarSpec)}
        self.readers: dict[tuple[TangentMask, InputMask], int] = {}
        """The work that reads saved values, grouped by its tangents and gradients: a bit for each argument read."""
        returned = set(backward.graph.output_node().all_input_nodes)
        for node in backward.graph.nodes:
            read = 0 if self.tangents[node] else behind.get(node, 0)
            for source in () if node.op == "output" or node in sizes else node.all_input_nodes:
                read |= 0 if self.tangents[source] else behind[source]
            behind[node] = read
            if read and (self.tangents[node] or node in returned):
                key = self.tangents[node], feeds[node]
                self.readers[key] = self.readers.get(key, 0) | read

    def gradients_for(self, defined_tangents: TangentMask, needed_grads: InputMask) -> InputMask:
        """The gradients that are not None."""
        found = 0
        for tangents, gradients in self._gradients.items():
            if tangents & defined_tangents or not tangents:
                found |= gradients
        return found & needed_grads

    def reads_for(self, defined_tangents: TangentMask, needed_grads: InputMask) -> int:
        """A bit for each argument, tangents aside, that the needed gradients are computed from."""
        found, gradients = 0, self.gradients_for(defined_tangents, needed_grads)
        for (its_tangents, its_gradients), read in self.readers.items():
            if (its_tangents & defined_tangents or not its_tangents) and its_gradients & gradients:
                found |= read
        return found
