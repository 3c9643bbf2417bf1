"""Finds and removes what undefined tangents and unwanted gradients make dead.

`Reach` answers for any scope at once, from bit masks. `prune` rewrites the graph for one scope.

It asks two separate questions. Is a value *reached*, so that eager would compute it? A gradient that is not is None.
Is it *zero*, so that nothing need compute it? A collective's result may be unreached here and yet not zero. An
undefined tangent of a custom Function that runs is zero and yet reached. `joint.py` says what a gate is.

The result takes every symbol, then the old inputs that it reads, each with its old position in `meta["arg"]`.
"""

import operator
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Graph, Node, map_arg

from lazybwd._torch.aot.joint import GATE, WHOLE
from lazybwd._torch.fx.nodes import ASSERT_TENSOR, aten, is_assertion
from lazybwd._torch.fx.symbols import symbols_in
from lazybwd.core.signature import ArgIndex
from lazybwd.core.values import Expr, InputMask, TangentMask, Value
from lazybwd.graph import operators
from lazybwd.graph.specs import ScalarSpec, SpecGraph, TensorSpec, spec
from lazybwd.graph.walks import ancestors
from lazybwd.passes import build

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


@dataclass(frozen=True)
class Pruned:
    graph: SpecGraph
    reads: list[ArgIndex]
    """The positions of the old inputs that are left."""
    gradients: InputMask
    """The gradients that are not None."""
    operators_removed: int


def prune(
    backward: SpecGraph, symbols: Sequence[Expr], slots: Slots, defined: TangentMask, wanted: GradientOutputs
) -> Pruned:
    flow, old_outputs = Flow(backward, symbols, slots, defined), backward.outputs
    outputs: list[Node | None] = [None] * len(old_outputs)
    gradients = 0
    for index, positions in wanted.items():
        parts = [old_outputs[position] for position in positions]
        if flow.is_computed([part for part in parts if isinstance(part, Node)]):
            outputs[positions.start : positions.stop] = parts
            gradients |= 1 << index
    needed = flow.needed_for([node for node in outputs if isinstance(node, Node)])
    graph = _Rewrite(flow, symbols).run(needed, outputs)
    reads = [node.meta["arg"] for node in graph.find_nodes(op="placeholder")[len(symbols) :]]
    removed = sum(
        node.op == "call_function" and (node not in needed or node in flow.zero)
        for node in backward.graph.nodes
        if node.target not in (GATE, WHOLE) and not isinstance(spec(node), ScalarSpec)
    )
    return Pruned(SpecGraph(graph, backward.attributes), reads, gradients, removed)


class Flow:
    """Which tangents lead to each node, and which nodes are zero if only the `defined` tangents arrive."""

    def __init__(self, backward: SpecGraph, symbols: Sequence[Expr], slots: Slots, defined: TangentMask) -> None:
        self.backward, self._symbols, self._defined, inputs = backward, set(symbols), defined, backward.inputs
        self.sizes = known_sizes(backward.graph, symbols)
        self._tangents = {inputs[arg]: 1 << slot for arg, slot in slots.items()}
        self.masks = tangent_masks(backward.graph, self._tangents, self.sizes)
        live = {node for node, bit in self._tangents.items() if bit & defined}
        self.zero = self._tangents.keys() - live
        for node in backward.graph.nodes:
            if node.op == "call_function" and node not in self.sizes:
                if not live.isdisjoint(tangent_sources(node)) or operators.has_effect(node, backward.attributes):
                    live.add(node)
                elif not self.zero.isdisjoint(tangent_sources(node)) and _keeps_zero(node):
                    self.zero.add(node)

    def is_computed(self, parts: list[Node]) -> bool:
        """Whether eager would compute a value with these parts: it is reached, or it depends on no tangent at all."""
        masks = [self.masks.get(part, 0) for part in parts]
        return bool(parts) and (any(mask & self._defined for mask in masks) or not any(masks))

    def passed_on(self, node: Node) -> Node | None:
        """The one input that `node` equals, now that the others are zero."""
        if node.target in (GATE, WHOLE):
            return node.args[0]  # type: ignore[return-value]
        if node.target is aten.add.Tensor and not node.kwargs and len(node.args) == 2:
            left, right = node.args
            for dead, other in ((left, right), (right, left)):
                if isinstance(dead, Node) and dead in self.zero and isinstance(other, Node):
                    addend, total = spec(other), spec(node)
                    if isinstance(addend, TensorSpec) and (addend.size, addend.dtype) == (total.size, total.dtype):
                        return other
        return None

    def needs_no_inputs(self, node: Node) -> bool:
        if node in self.zero and isinstance(spec(node), TensorSpec):
            return symbols_in(spec(node).size) <= self._symbols
        return node in self.sizes

    def needed_for(self, outputs: list[Node]) -> set[Node]:
        needed = set(outputs)
        for node in reversed(self.backward.graph.nodes):
            if node in needed or self._must_run(node):
                needed.add(node)
                if not self.needs_no_inputs(node):
                    source = self.passed_on(node)
                    needed.update([source] if source else node.all_input_nodes)
        return needed | self._checks_on(needed)

    def _must_run(self, node: Node) -> bool:
        if node.target is aten.copy_.default:
            target, value = node.args[:2]
            return target not in self._tangents and self.is_computed([value])  # type: ignore[list-item]
        if node.target is ASSERT_TENSOR:
            return bool(self.masks[node] & self._defined)
        return operators.must_run(node, self.backward.attributes)

    def _checks_on(self, needed: set[Node]) -> set[Node]:
        """Assertions about data-dependent sizes that are still computed, with the arithmetic that they need."""
        checks: set[Node] = set()
        for node in self.backward.graph.nodes:
            sources = node.all_input_nodes
            if isinstance(spec(node), ScalarSpec) or (
                is_assertion(node) and all(isinstance(spec(source), ScalarSpec) for source in sources)
            ):
                has_sources = all(source in needed or source in checks for source in sources)
                if (node.op == "call_function" and has_sources) or node in self.sizes:
                    checks.add(node)
        assertions = filter(is_assertion, checks)
        return checks & ancestors(assertions, through=lambda node: node in checks and node not in self.sizes)


def _keeps_zero(node: Node) -> bool:
    traced = spec(node)
    if isinstance(traced, TensorSpec):
        return traced.differentiable and not operators.fills_with_nonzero(node)
    return traced is None  # A tuple of tensors.


class _Rewrite:
    def __init__(self, flow: Flow, symbols: Sequence[Expr]) -> None:
        self._flow, self._graph = flow, Graph()
        for index, symbol in enumerate(symbols):
            build.symbol_input(self._graph, f"symbol_{index}", symbol)
        self._copies: dict[Node, Value] = {}
        """Each old node's new node, or its number if it is a constant size."""

    def run(self, needed: Collection[Node], outputs: list[Node | None]) -> Graph:
        flow = self._flow
        for position, node in enumerate(flow.backward.inputs):
            if node in needed and not flow.needs_no_inputs(node):
                copy = self._copies[node] = self._graph.node_copy(node)
                copy.meta["arg"] = position
        for node in flow.backward.graph.nodes:
            if node in needed and node.op not in ("placeholder", "output") and not flow.needs_no_inputs(node):
                self._copies[node] = self._copy(node, needed)
        self._graph.output(tuple(map_arg(outputs, self._value)))
        return self._graph

    def _value(self, node: Node) -> Value:
        """Zeros and sizes are made where they are first read, so that they are held no longer than that."""
        if node not in self._copies:
            traced = spec(node)
            if isinstance(traced, ScalarSpec):
                self._copies[node] = build.scalars(self._graph, [traced.expr])[0]
            else:
                self._copies[node] = build.zeros(self._graph, traced)
        return self._copies[node]

    def _copy(self, node: Node, needed: Collection[Node]) -> Node:
        if source := self._flow.passed_on(node):
            value = self._value(source)
            same_strides = spec(source).stride == spec(node).stride
            return value if same_strides else build.laid_out_as(self._graph, value, spec(node))
        copy = self._graph.node_copy(node, self._value)
        if operators.is_reshape(node):
            copy.target = aten.reshape.default  # What feeds it may no longer have the traced strides.
        elif node.target is aten.convolution_backward.default:
            read = {user.args[1] for user in node.users if user in needed and user.target is operator.getitem}
            copy.update_arg(len(node.args) - 1, [index in read for index in range(3)])
        return copy
