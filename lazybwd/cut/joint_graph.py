"""A joint graph's two halves, and what a choice of saved values leaves for its backward to compute."""

from collections.abc import Collection, Container, Iterable
from typing import Any

from torch.fx import Graph, Node

from lazybwd._torch.aot import cutting
from lazybwd.core.values import bits, mask_of
from lazybwd.graph.walks import ancestors, descendants
from lazybwd.passes.prune import tangent_masks

Uses = int
"""A set of pairs of a tangent and a gradient, as a bit mask. Each tangent has a run of bits, one for each result."""


class JointGraph:
    def __init__(self, graph: Graph, num_outputs: int) -> None:
        """The graph returns `num_outputs` values for the forward, and then the gradients."""
        self.graph, placeholders = graph, graph.find_nodes(op="placeholder")
        self.inputs = [node for node in placeholders if not cutting.is_tangent(node)]
        tangents = {node: 1 << index for index, node in enumerate(filter(cutting.is_tangent, placeholders))}
        self.tangents = tangent_masks(graph, tangents, set(filter(cutting.is_size, graph.nodes)))
        """For each node, a bit for each tangent that reaches it."""
        returned: Any = graph.output_node().args[0]
        self.outputs, self.gradients = returned[:num_outputs], returned[num_outputs:]
        self._num_tangents, self._results = len(tangents), returned
        self._every_result = (1 << len(returned)) - 1
        pinned = (node for node in graph.nodes if node.op == "call_function" and cutting.stays_in_backward(node))
        self.backward_only = descendants([*tangents, *pinned])

    def needed_by(self, backward: Iterable[Node], gradients: Iterable[Node | None]) -> set[Node]:
        """The values that either half can compute, and that `backward` reads or that are among `gradients`."""
        read = {source for node in backward for source in node.all_input_nodes}
        return {node for node in (*read, *gradients) if isinstance(node, Node)} - self.backward_only

    def needed(self) -> set[Node]:
        return self.needed_by(self.backward_only, self.gradients)

    def recomputed(self, saved: Container[Node]) -> set[Node]:
        """What the backward computes although no tangent leads to it."""
        return ancestors(self.needed(), saved)

    def readers(self, recomputed: Collection[Node]) -> dict[Node, Uses]:
        """For each node that a backward runs, the uses that make it run. The `recomputed` nodes run too."""
        uses, feeds = dict[Node, Uses](), dict.fromkeys(self.graph.nodes, 0)
        for position, result in list(enumerate(self._results))[len(self.outputs) :]:
            if isinstance(result, Node):
                feeds[result] |= 1 << position
        for node in reversed(self.graph.nodes):
            if node not in self.backward_only and node not in recomputed:
                continue
            if tangents := self.tangents.get(node):
                for user in node.users:
                    feeds[node] |= feeds[user]
                uses[node] = self._pairs(tangents, feeds[node] or self._every_result)  # An effect feeds none.
            else:
                uses[node] = self._pairs((1 << self._num_tangents) - 1, feeds[node])
                for user in node.users:
                    uses[node] |= uses.get(user, 0)
        return uses

    def _pairs(self, tangents: int, results: int) -> Uses:
        return sum(results << tangent * len(self._results) for tangent in bits(tangents, self._num_tangents))

    def gradients_by_tangent(self, uses: Uses) -> tuple[int, ...]:
        """For each tangent, a bit for each of `gradients` that it is paired with."""
        runs = (uses >> tangent * len(self._results) & self._every_result for tangent in range(self._num_tangents))
        return tuple(run >> len(self.outputs) for run in runs)

    def with_every_gradient(self, uses: Uses) -> Uses:
        """The tangents of `uses`, each paired with every result."""
        tangents = mask_of(tangent for tangent, gradients in enumerate(self.gradients_by_tangent(uses)) if gradients)
        return self._pairs(tangents, self._every_result)
