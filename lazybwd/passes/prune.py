"""Removes what undefined tangents and unwanted gradients make dead.

It asks two separate questions. Is a value *reached*, so that eager would compute it? A gradient that is not is None.
Is it *zero*, so that nothing need compute it? A collective's result may be unreached here and yet not zero. An
undefined tangent of a custom Function that runs is zero and yet reached. `joint.py` says what a gate is.

The result takes every symbol, then the old inputs that it reads, each with its old position in `meta["arg"]`.
"""

import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from lazybwd._torch.aot.joint import GATE, WHOLE
from lazybwd._torch.fx.nodes import ASSERT_TENSOR, is_assertion
from lazybwd._torch.fx.symbols import Expr, symbols_in
from lazybwd.core.signature import ArgIndex
from lazybwd.graph import operators
from lazybwd.graph.spec_graph import SpecGraph, spec
from lazybwd.graph.specs import ScalarSpec, TensorSpec
from lazybwd.passes import build

aten = torch.ops.aten


@dataclass(frozen=True)
class Pruned:
    graph: SpecGraph
    reads: list[ArgIndex]
    """The positions of the old inputs that are left."""
    gradients: int
    """A bit for each gradient that is not None."""
    operators_removed: int


def prune(
    backward: SpecGraph, symbols: Sequence[Expr], tangents: Mapping[int, bool], wanted: Mapping[int, range]
) -> Pruned:
    """`tangents` says by position whether each is defined. `wanted` gives the outputs that make up each gradient."""
    flow = _Flow(backward, set(symbols), tangents)
    old_outputs = backward.outputs
    outputs: list[Any] = [None] * len(old_outputs)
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


def is_known_scalar(node: Node, symbols: set[Expr]) -> bool:
    scalar = spec(node)
    return isinstance(scalar, ScalarSpec) and scalar.type is int and symbols_in([scalar.expr]) <= symbols


class _Flow:
    """Which nodes follow a tangent, which of them are reached, and which are zero."""

    def __init__(self, backward: SpecGraph, symbols: set[Expr], tangents: Mapping[int, bool]) -> None:
        self.backward, self._symbols = backward, symbols
        inputs = backward.inputs
        self._tangents = {inputs[position] for position in tangents}
        self._follows = set(self._tangents)
        self._reached = {inputs[position] for position, defined in tangents.items() if defined}
        self._live = set(self._reached)
        self.zero = self._follows - self._reached
        for node in backward.graph.nodes:
            if node.op == "call_function" and not self.is_known_scalar(node):
                self._visit(node)

    def is_known_scalar(self, node: Node) -> bool:
        return is_known_scalar(node, self._symbols)

    def _visit(self, node: Node) -> None:
        sources: Any = node.args[1] if node.target is GATE else node.all_input_nodes
        if not self._follows.isdisjoint(sources):
            self._follows.add(node)
        if not self._reached.isdisjoint(sources):
            self._reached.add(node)
        if not self._live.isdisjoint(sources) or operators.has_effect(node, self.backward.attributes):
            self._live.add(node)
        elif not self.zero.isdisjoint(sources) and keeps_zero(node):
            self.zero.add(node)

    def is_computed(self, parts: list[Node]) -> bool:
        return bool(parts) and (not self._reached.isdisjoint(parts) or self._follows.isdisjoint(parts))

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
        return self.is_known_scalar(node)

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
            return node in self._reached
        return operators.must_run(node, self.backward.attributes)

    def _checks_on(self, needed: set[Node]) -> set[Node]:
        """Assertions about data-dependent sizes that are still computed, with the arithmetic that they need."""
        checks: set[Node] = set()
        for node in self.backward.graph.nodes:
            sources = node.all_input_nodes
            if isinstance(spec(node), ScalarSpec) or (
                is_assertion(node) and all(isinstance(spec(source), ScalarSpec) for source in sources)
            ):
                has_sources = node.op == "call_function" and all(s in needed or s in checks for s in sources)
                if has_sources or self.is_known_scalar(node):
                    checks.add(node)
        asserted: set[Node] = set()
        for node in reversed(self.backward.graph.nodes):
            if node in checks and (node in asserted or is_assertion(node)):
                asserted.add(node)
                if not self.is_known_scalar(node):
                    asserted.update(node.all_input_nodes)
        return asserted


def keeps_zero(node: Node) -> bool:
    traced = spec(node)
    if isinstance(traced, TensorSpec):
        return traced.differentiable and not operators.fills_with_nonzero(node)
    return traced is None  # A tuple of tensors.


class _Rewrite:
    def __init__(self, flow: _Flow, symbols: Sequence[Expr]) -> None:
        self._flow, self._graph = flow, Graph()
        for index, symbol in enumerate(symbols):
            build.symbol_input(self._graph, f"symbol_{index}", symbol)
        self._copies: dict[Node, Any] = {}

    def run(self, needed: Collection[Node], outputs: list[Any]) -> Graph:
        flow = self._flow
        for position, node in enumerate(flow.backward.inputs):
            if node in needed and not flow.needs_no_inputs(node):
                self._copies[node] = self._graph.node_copy(node)
                self._copies[node].meta["arg"] = position
        for node in flow.backward.graph.nodes:
            if node in needed and node.op not in ("placeholder", "output") and not flow.needs_no_inputs(node):
                self._copies[node] = self._copy(node, needed)
        self._graph.output(tuple(map_arg(outputs, self._value)))
        return self._graph

    def _value(self, node: Node) -> Any:
        """Zeros and sizes are made where they are first read, so that they are held no longer than that."""
        if node not in self._copies:
            traced = spec(node)
            if isinstance(traced, ScalarSpec):
                self._copies[node] = build.scalars(self._graph, [traced.expr])[0]
            else:
                self._copies[node] = build.zeros(self._graph, traced)
        return self._copies[node]

    def _copy(self, node: Node, needed: Collection[Node]) -> Any:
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
