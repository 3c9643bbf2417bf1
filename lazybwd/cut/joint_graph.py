"""A joint graph's two halves, and what a choice of saved values leaves for its backward to compute."""

from collections.abc import Collection, Container, Iterable
from typing import Any

from torch.fx import Graph, Node

from lazybwd._torch.aot import cutting
from lazybwd.core.signature import ALL
from lazybwd.passes.reach import tangent_masks


class JointGraph:
    def __init__(self, graph: Graph, num_outputs: int) -> None:
        """The graph returns `num_outputs` values for the forward, and then the gradients."""
        self.graph, placeholders = graph, graph.find_nodes(op="placeholder")
        self.inputs = [node for node in placeholders if not cutting.is_tangent(node)]
        tangents = {node: 1 << index for index, node in enumerate(filter(cutting.is_tangent, placeholders))}
        self.tangents = tangent_masks(graph, tangents, cutting.is_size)
        """For each node, a bit for each tangent that reaches it."""
        returned: Any = graph.output_node().args[0]
        self.outputs, self.gradients = returned[:num_outputs], returned[num_outputs:]
        self.backward_only = set(tangents)
        for node in graph.nodes:
            if node.op == "call_function" and (
                cutting.stays_in_backward(node) or not self.backward_only.isdisjoint(node.all_input_nodes)
            ):
                self.backward_only.add(node)

    def needed_by(self, backward: Iterable[Node], gradients: Iterable[Any]) -> set[Node]:
        """The values that either half can compute, and that those nodes read or that are among `gradients`."""
        read = {source for node in backward for source in node.all_input_nodes}
        return {node for node in (*read, *gradients) if isinstance(node, Node)} - self.backward_only

    def needed(self) -> set[Node]:
        return self.needed_by(self.backward_only, self.gradients)

    def recomputed(self, saved: Container[Node]) -> set[Node]:
        """What the backward computes although no tangent leads to it."""
        return ancestors(self.needed(), saved)

    def readers(self, recomputed: Collection[Node]) -> dict[Node, int]:
        """For each node that a backward runs, a bit for each tangent that makes it run. `recomputed` are among them."""
        masks, returned = dict[Node, int](), self.needed_by((), self.gradients)
        for node in reversed(self.graph.nodes):
            if node in self.backward_only or node in recomputed:
                masks[node] = self.tangents.get(node) or (ALL if node in returned else 0)
                for user in () if masks[node] else node.users:
                    masks[node] |= masks.get(user, 0)
        return masks


def ancestors(nodes: Iterable[Node], without: Container[Node] = ()) -> set[Node]:
    """`nodes` and all that they are computed from, as far as `without`."""
    stack = [node for node in nodes if node not in without]
    found = set(stack)
    while stack:
        for source in stack.pop().all_input_nodes:
            if source not in found and source not in without:
                found.add(source)
                stack.append(source)
    return found
