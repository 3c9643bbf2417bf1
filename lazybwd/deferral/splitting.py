"""Splits Dynamo's graph into a trunk, which the forward runs, and the work that only some outputs need."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Graph, GraphModule, Node

from lazybwd._torch.dynamo import frame, probe
from lazybwd._torch.fx.shapes import SymbolTable, TensorSpec, symbols_in
from lazybwd.core.signature import bits, mask_of
from lazybwd.cut.joint_graph import ancestors
from lazybwd.deferral.dependencies import Dependencies
from lazybwd.planning import worth


def outputs_of(module: GraphModule) -> Sequence[Any]:
    returned = module.graph.output_node().args[0]
    return returned if isinstance(returned, (tuple, list)) else ()


def tensor_outputs(module: GraphModule) -> int:
    """A bit for each output that is a tensor of the region's own making."""
    nodes = [(index, node) for index, node in enumerate(outputs_of(module)) if isinstance(node, Node)]
    return mask_of(index for index, node in nodes if node.op != "placeholder" and probe.tensors_in(probe.example(node)))


def costly_among(module: GraphModule, candidates: int) -> int:
    """Those that no other output is computed from, if their work may be much. Unlike a probe, it takes no time."""
    outputs = outputs_of(module)
    chosen = {index: outputs[index] for index in bits(candidates, len(outputs))}
    kept = ancestors(node for index, node in enumerate(outputs) if index not in chosen and isinstance(node, Node))
    own = ancestors(chosen.values(), kept)
    touched = own.union(*(node.all_input_nodes for node in own))
    if sum(map(probe.rough_bytes, touched)) < worth.LEAST_DEFERRED:
        return 0
    return mask_of(index for index, node in chosen.items() if node in own)


def has_costly_outputs(module: GraphModule) -> bool:
    return bool(costly_among(module, tensor_outputs(module)))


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


class Split:
    def __init__(self, module: GraphModule, graph: Dependencies, symbols: SymbolTable, candidates: int) -> None:
        self._module, self._graph, self._outputs = module, graph, outputs_of(module)
        self.refused: dict[int, str] = {}
        """The candidates whose own work has to stay in the forward, each with the reason."""
        chosen = {index: self._outputs[index] for index in bits(candidates, len(self._outputs))}
        for index, node in list(chosen.items()):
            if reason := self._why_not(index, node, symbols):
                self.refused[index] = reason
                del chosen[index]
        self.trunk = self._trunk(chosen)
        self.deferred = dict(sorted(chosen.items(), key=lambda pair: pair[1]))
        """By their indices, the outputs that the trunk leaves out, in the order in which they are computed."""
        self._returned = {node: i for i, node in enumerate(self._outputs) if i not in chosen and isinstance(node, Node)}
        self.frontier: list[Node] = []
        """The trunk's values that the deferred outputs are computed from."""
        self._nodes = {index: self._segment_nodes(node) for index, node in self.deferred.items()}
        self.tail = set().union(*self._nodes.values()) - self.trunk

    def _why_not(self, index: int, node: Node, symbols: SymbolTable) -> str | None:
        spec, facts = probe.plain_spec(node), self._graph.facts
        if spec is None:
            return "it is a tensor subclass or sparse"
        if not symbols_in([*spec.size, *spec.stride, spec.offset]) <= set(symbols.symbols):
            return "its size depends on data"
        others = [each for i, each in enumerate(self._outputs) if i != index and isinstance(each, Node)]
        if any(facts[node].results.keys() & facts[each].results.keys() for each in others):
            return "it shares memory with another output"
        return None

    def _trunk(self, chosen: dict[int, Node]) -> set[Node]:
        """Takes out of `chosen` what the trunk turns out to make."""
        graph = self._graph
        others = [node for i, node in enumerate(self._outputs) if i not in chosen and isinstance(node, Node)]
        inputs = self._module.graph.find_nodes(op="placeholder")
        for_others = graph.behind([*inputs, *(each for node in others for each in graph.of_final(node))])
        kept = graph.behind([*for_others, *(node for node, facts in graph.facts.items() if facts.must_run)])
        while True:
            kept = graph.must_run_with(kept, [each for node in chosen.values() for each in graph.of_final(node)])
            owners = {index: [graph.owner[m] for m in graph.facts[node].results] for index, node in chosen.items()}
            made = [index for index in chosen if not kept.isdisjoint(owners[index])]
            if not made:
                return kept
            for index in made:
                own = graph.behind(graph.of_final(chosen.pop(index)), for_others)
                reasons = [graph.facts[node].must_run for node in sorted(own, reverse=True)]
                if own and for_others.isdisjoint(owners[index]):
                    reason = next(filter(None, reasons), "changes a tensor in place")
                    self.refused[index] = f"it comes from an operator that {reason}"
                kept |= own

    def _is_frontier(self, node: Node) -> bool:
        if node not in self.trunk or node.op == "get_attr" or not self._graph.facts[node].is_tensor:
            return False
        # A gradient must pass through an output that the user may have hooked. Other views are taken again.
        return node.op == "placeholder" or node in self._returned or not self._graph.is_view(node)

    def _segment_nodes(self, output: Node) -> set[Node]:
        """It starts from earlier deferred outputs, so that their hooks see its gradient, if they stay as they are."""
        graph = self._graph
        stops = {node for node in self.deferred.values() if node < output and max(graph.of_final(node)) is node}
        while True:
            nodes, stack = set[Node](), graph.of_final(output)
            while stack:
                node = stack.pop()
                is_argument = node in stops or self._is_frontier(node) or graph.facts[node].size is not None
                if not is_argument and node not in nodes:
                    nodes.add(node)
                    stack += [each for each in graph.of(node) if each in node.all_input_nodes or each not in self.trunk]
            remade = {stop for stop in stops if any(graph.owner[m] in nodes for m in graph.facts[stop].results)}
            if not remade:
                break
            stops -= remade
        sources = {each for node in nodes for each in node.all_input_nodes} - nodes - set(self.frontier)
        self.frontier += sorted(filter(self._is_frontier, sources))
        return nodes

    @property
    def extra_outputs(self) -> list[Node]:
        """What the trunk returns after the region's own outputs."""
        return [node for node in self.frontier if node.op != "placeholder" and node not in self._returned]

    def places(self) -> list[int]:
        """Where each value of the frontier is, in the region's inputs followed by the trunk's outputs."""
        inputs = self._module.graph.find_nodes(op="placeholder")
        order = [
            *inputs,
            *(None if i in self.deferred else n for i, n in enumerate(self._outputs)),
            *self.extra_outputs,
        ]
        return [order.index(node) for node in self.frontier]

    def is_exposed(self, node: Node) -> bool:
        """Whether the user can reach the memory of this value of the frontier."""
        memory, graph = self._graph.facts[node].results.keys(), self._graph
        is_an_input = any(graph.owner[each].op == "placeholder" for each in memory)
        return is_an_input or any(memory & graph.facts[each].results.keys() for each in self._returned)

    def trunk_module(self) -> GraphModule | None:
        """None if it has nothing to do. It returns None in the place of a deferred output."""
        returned = [None if index in self.deferred else node for index, node in enumerate(self._outputs)]
        if all(node.op == "placeholder" for node in self.trunk) and all(node is None for node in returned):
            return None
        return frame.copy_for_later(self._module, self.trunk, (*returned, *self.extra_outputs))

    def segments(self) -> list[Segment]:
        numbers = {node: number for number, node in enumerate([*self.frontier, *self.deferred.values()])}
        return [self._segment(index, node, numbers) for index, node in self.deferred.items()]

    def _segment(self, index: int, output: Node, numbers: dict[Node, int]) -> Segment:
        nodes, facts, graph = self._nodes[index], self._graph.facts, Graph()
        sources = sorted({each for node in nodes for each in node.all_input_nodes} - nodes)
        tensors, sizes = [n for n in sources if n in numbers], [n for n in sources if n not in numbers]
        copies = {node: graph.placeholder(node.name) for node in (*tensors, *sizes)}
        for node in sorted(nodes):
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].meta.clear()
            copies[node].meta["state"] = facts[node].grad_enabled, facts[node].autocast
        graph.output(copies[output])
        spec = probe.plain_spec(output)
        assert spec is not None
        return Segment(
            index,
            spec,
            frame.module_with(self._module, graph),
            tuple(numbers[node] for node in tensors),
            tuple(facts[node].size for node in sizes),
            tuple(numbers[node] for node in self._reached_by_gradient(output, nodes, tensors)),
        )

    def _reached_by_gradient(self, output: Node, nodes: set[Node], arguments: Collection[Node]) -> list[Node]:
        if probe.passes_no_gradient(output):
            return []
        stop = {node for node in self._graph.facts if node not in nodes or probe.passes_no_gradient(node)}
        passing = self._graph.behind(self._graph.of_final(output), stop)
        read = {source for node in passing for source in node.all_input_nodes}
        return [node for node in arguments if node in read and not probe.passes_no_gradient(node)]
