"""The work behind each deferred output. It starts from earlier deferred outputs, so their hooks see its gradient."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from torch.fx import Graph, GraphModule, Node

from lazybwd._torch.dynamo import frame, probe
from lazybwd._torch.fx.shapes import TensorSpec
from lazybwd.deferral.dependencies import Dependencies


@dataclass(frozen=True)
class Segment:
    """Computes one deferred output. Its arguments are numbered: first the frontier, then the deferred outputs."""

    output: int
    spec: TensorSpec
    module: GraphModule
    """It takes `arguments` and then `sizes`."""
    arguments: tuple[int, ...]
    sizes: tuple[Any, ...]
    differentiable: tuple[int, ...]
    """Those of `arguments` that its gradient may reach. It has none unless it requires a gradient."""


class SegmentNodes:
    def __init__(
        self,
        graph: Dependencies,
        output: Node,
        earlier: Collection[Node],
        trunk: Collection[Node],
        is_frontier: Callable[[Node], bool],
    ) -> None:
        self._graph, self._output, self._trunk, self._is_frontier = graph, output, trunk, is_frontier
        given = set(earlier)
        self.nodes = self._as_far_as(given)
        while remade := set(filter(self._needs_an_older_value, given)):
            given -= remade
            self.nodes = self._as_far_as(given)
        self.sources = sorted({each for node in self.nodes for each in node.all_input_nodes} - self.nodes)
        self.bypassed = [node for node in earlier if self._bypasses(node, node in given)]
        """The earlier outputs that eager's gradient of this one may pass through, and this segment's would not."""

    def _as_far_as(self, given: Collection[Node]) -> set[Node]:
        graph = self._graph
        arguments = {each for node in given for each in graph.same_tensor(node)}
        finished = {memory for node in given for memory in graph.facts[node].results}
        nodes, stack = set[Node](), graph.of_final(self._output)
        while stack:
            if (node := stack.pop()) not in nodes and not self._is_frontier(node) and graph.facts[node].size is None:
                nodes.add(node)
                stack += [each for each in node.all_input_nodes if each not in arguments]
                stack += [each for each in graph.writers_before(node, finished) if each not in self._trunk]
        return nodes

    def _users_of_memory(self, value: Node) -> list[Node]:
        facts = self._graph.facts
        return [node for node in self.nodes if facts[value].results.keys() & {*facts[node].reads, *facts[node].results}]

    def _needs_an_older_value(self, value: Node) -> bool:
        writers = self._graph.writers_of(value)
        return bool(writers) and any(node <= max(writers) for node in self._users_of_memory(value))

    def _bypasses(self, value: Node, is_given: bool) -> bool:
        graph = self._graph
        if probe.passes_no_gradient(value) or probe.passes_no_gradient(self._output):
            return False
        owners = [graph.owner[memory] for memory in graph.facts[value].results]
        if any(owner in self.nodes and not graph.facts[owner].is_tensor for owner in owners):
            return True  # One result of a checkpoint, say, may be computed from another.
        return not is_given and any(node > max(graph.writers_of(value)) for node in self._users_of_memory(value))

    def segment(self, module: GraphModule, index: int, numbers: Mapping[Node, int]) -> Segment:
        """`numbers` has each node that stands for an argument."""
        facts, graph = self._graph.facts, Graph()
        tensors, sizes = [n for n in self.sources if n in numbers], [n for n in self.sources if n not in numbers]
        arguments = {number: graph.placeholder(f"argument{number}") for number in sorted({numbers[n] for n in tensors})}
        copies = {node: arguments[numbers[node]] for node in tensors}
        copies |= {node: graph.placeholder(node.name) for node in sizes}
        for node in sorted(self.nodes):
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].meta.clear()
            copies[node].meta["state"] = facts[node].grad_enabled, facts[node].autocast
        graph.output(copies[self._output])
        spec = probe.plain_spec(self._output)
        assert spec is not None
        return Segment(
            index,
            spec,
            frame.module_with(module, graph),
            tuple(arguments),
            tuple(facts[node].size for node in sizes),
            tuple(sorted({numbers[node] for node in self._reached_by_gradient(tensors)})),
        )

    def _reached_by_gradient(self, arguments: Collection[Node]) -> list[Node]:
        if probe.passes_no_gradient(self._output):
            return []
        stop = {node for node in self._graph.facts if node not in self.nodes or probe.passes_no_gradient(node)}
        passing = self._graph.behind(self._graph.of_final(self._output), stop)
        read = {source for node in passing for source in node.all_input_nodes}
        return [node for node in arguments if node in read and not probe.passes_no_gradient(node)]
