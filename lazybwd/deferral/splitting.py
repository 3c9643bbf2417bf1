"""Splits Dynamo's graph into a trunk, which the forward runs, and the work that only some outputs need."""

from collections.abc import Sequence

from torch.fx import GraphModule, Node

from lazybwd._torch.dynamo import probe
from lazybwd._torch.dynamo.frame import outputs_of
from lazybwd._torch.dynamo.settings import Settings
from lazybwd._torch.fx.shapes import SymbolTable, symbols_in
from lazybwd.core.signature import bits, mask_of
from lazybwd.cut.joint_graph import ancestors
from lazybwd.deferral.dependencies import Dependencies
from lazybwd.deferral.segments import Segment, SegmentNodes
from lazybwd.loss_head import rewriting
from lazybwd.loss_head.matching import Head
from lazybwd.planning import worth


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


class Split:
    def __init__(
        self, module: GraphModule, graph: Dependencies, symbols: SymbolTable, candidates: int, heads: Sequence[Head]
    ) -> None:
        """The trunk computes the losses of `heads` by chunks, which leaves their logits free to be deferred."""
        self._module, self._graph, self._outputs, self.heads = module, graph, outputs_of(module), heads
        count = len(self._outputs)
        self._losses = {index: self._outputs[index] for head in heads for index in bits(head.loss_outputs, count)}
        self._behind_losses = graph.behind(each for node in self._losses.values() for each in graph.of_final(node))
        self.refused: dict[int, str] = {}
        """The candidates whose own work has to stay in the forward, each with the reason."""
        chosen = {index: self._outputs[index] for index in bits(candidates, count) if index not in self._losses}
        for index, node in list(chosen.items()):
            if reason := self._why_not(index, node, symbols):
                self.refused[index] = reason
                del chosen[index]
        shortcuts = {index: node for index, node in self._losses.items() if probe.has_history(node)}
        self.shortcuts = mask_of(shortcuts)
        """The losses that the trunk returns. They are deferred as well, for a backward that must pass the logits."""
        chosen |= shortcuts
        while bypassed := self._cut(chosen):
            for index in [index for index, node in chosen.items() if node in bypassed]:
                self.refused[index] = "its hooks would miss the gradient of another output"
                del chosen[index]
        sources = (node for each in self._segments.values() for node in each.sources)
        self.frontier = list(dict.fromkeys(filter(self._is_frontier, sources)))
        """The trunk's values that the deferred outputs are computed from."""
        self.tail = set().union(*(each.nodes for each in self._segments.values())) - self.trunk

    def spares(self, head: Head) -> bool:
        """Whether the forward can do without its logits."""
        needed = head.logit_outputs | head.loss_outputs & self.shortcuts
        is_unread = head.readers.isdisjoint(self.trunk | self._behind_losses)
        return is_unread and head.linear.node not in self.trunk and not needed & ~mask_of(self.deferred)

    def _computed_in_full(self, chosen: dict[int, Node]) -> dict[Node, int]:
        """The outputs that the trunk computes as the whole region does, with their indices."""
        others = (pair for pair in enumerate(self._outputs) if pair[0] not in chosen and pair[0] not in self._losses)
        return {node: index for index, node in others if isinstance(node, Node)}

    def _cut(self, chosen: dict[int, Node]) -> set[Node]:
        """Returns the outputs that must stay in the trunk after all."""
        self.trunk = self._trunk(chosen)
        self.deferred = dict(sorted(chosen.items(), key=lambda pair: self._graph.finisher(pair[1])))
        """By their indices, the outputs that the trunk leaves out, in the order in which they are computed."""
        self._returned = self._computed_in_full(chosen)
        order = list(self.deferred.values())
        self._segments = {
            index: SegmentNodes(self._graph, node, order[:number], self.trunk, self._is_frontier)
            for number, (index, node) in enumerate(self.deferred.items())
        }
        return {node for each in self._segments.values() for node in each.bypassed}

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
        others = [each for node in self._computed_in_full(chosen) for each in graph.of_final(node)]
        inputs = self._module.graph.find_nodes(op="placeholder")
        for_losses = self._behind_losses - graph.ahead_of(head.linear.node for head in self.heads)
        for_others = graph.behind([*inputs, *others, *for_losses])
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

    def trunk_module(self, settings: Settings, holding: Sequence[Head]) -> GraphModule | None:
        """None if it has nothing to do. It returns None in the place of a deferred output."""
        left_out = self.deferred.keys() - self._losses.keys()
        returned = [None if index in left_out else node for index, node in enumerate(self._outputs)]
        if all(node.op == "placeholder" for node in self.trunk) and all(node is None for node in returned):
            return None
        nodes, outputs = self.trunk | self._behind_losses, (*returned, *self.extra_outputs)
        return rewriting.by_chunks(self._module, self.heads, settings, nodes, outputs, holding)

    def segments(self) -> list[Segment]:
        numbers = {node: number for number, node in enumerate(self.frontier)}
        for number, node in enumerate(self.deferred.values(), len(self.frontier)):
            numbers |= dict.fromkeys(self._graph.same_tensor(node), number)
        return [each.segment(self._module, index, numbers) for index, each in self._segments.items()]
