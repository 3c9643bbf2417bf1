"""Rewrites a graph so that its row-wise operators run on the live rows alone.

A packed value has as many dimensions as before. Its rows are all in one of them, so an operator keeps its arguments.
"""

import operator
from collections.abc import Sequence
from typing import Any

from torch.fx import Graph, Node, map_arg

from lazybwd._torch.aot.joint import GATE
from lazybwd._torch.fx.nodes import aten, is_assertion
from lazybwd.graph import operators
from lazybwd.graph.specs import TensorSpec, spec
from lazybwd.rows.analysis.layout import Layout
from lazybwd.rows.analysis.links import Broadcast, Link
from lazybwd.rows.analysis.liveness import Liveness
from lazybwd.rows.analysis.streams import Place, place_of_operand
from lazybwd.rows.analysis.table import Packs, Rule, call_of
from lazybwd.rows.emitter import Emitter, Indices, sized


def pack(nodes: Sequence[Node], liveness: Liveness, layout: Layout, emit: Emitter, sets: Sequence[Indices]) -> None:
    """`nodes` are those that the graph had when it was analysed."""
    unread, packer = {node for node in nodes if not node.users}, _Packer(liveness, layout, emit, sets)
    for node in nodes:
        if node.op in ("call_function", "output"):
            emit.for_the_sake_of(node)
            with emit.graph.inserting_before(node):
                packer.rewrite(node)
    drop_unread(emit.graph, unread)


def drop_unread(graph: Graph, kept: set[Node]) -> None:
    for node in reversed(graph.nodes):
        is_pure = node.op == "call_function" and not (operators.must_run(node, {}) or is_assertion(node))
        if is_pure and not node.users and node not in kept:
            graph.erase_node(node)


class _Packer:
    def __init__(self, liveness: Liveness, layout: Layout, emit: Emitter, sets: Sequence[Indices]) -> None:
        self._liveness, self._facts, self._rules = liveness, liveness.facts, liveness.rules
        self._layout, self._emit, self._sets = layout, emit, sets
        self._packed: dict[tuple[Node, Place], Node] = {}
        self._unpacked: dict[Node, Node] = {}
        self._arguments = {node: (node.args, node.kwargs) for node in self._facts.graph.nodes}
        """As they were before any was replaced."""

    def rewrite(self, node: Node) -> None:
        if place := self._layout.packed.get(node):
            self._packed[node, place] = self._run_packed(node, self._rules[node], place)
        elif self._facts.is_a_size(node) and any(isinstance(spec(n), TensorSpec) for n in node.all_input_nodes):
            if not isinstance(size := self._emit.size(spec(node).expr), int) and size is not node:
                node.replace_all_uses_with(size)
        else:
            packed = dict(self._layout.sums.get(node, ()))
            node.args = tuple(
                self._on_rows(value, packed[index]) if index in packed else map_arg(value, self._whole)  # type: ignore[arg-type]
                for index, value in enumerate(node.args)
            )
            for name, value in node.kwargs.items():
                node.update_kwarg(name, map_arg(value, self._whole))

    def _whole(self, node: Node) -> Node:
        place = self._layout.packed.get(node)
        if place and node not in self._unpacked:
            indices = self._sets[place.number]
            self._unpacked[node] = self._emit.unpack(self._packed[node, place], place.dims, indices, spec(node))
        return self._unpacked.get(node, node)

    def _on_rows(self, node: Node, place: Place) -> Node:
        if (node, place) not in self._packed:
            rule = self._rules.get(node)
            if rule and rule.is_a_view and place_of_operand(self._liveness, node, rule.links[0], place):
                self._packed[node, place] = self._run_packed(node, rule, place)
            else:
                self._packed[node, place] = self._emit.pack(self._whole(node), place.dims, self._sets[place.number])
        return self._packed[node, place]

    def _operand(self, node: Node, link: Link, place: Place) -> Node:
        if found := place_of_operand(self._liveness, node, link, place):
            return self._on_rows(link.source, found)
        if set(link.dims).isdisjoint(place.dims):
            return self._whole(link.source)
        # It has only some of the rows' dimensions, as the embedding of a position does.
        assert isinstance(link, Broadcast)
        own = dict(zip(link.dims, self._facts.shape(link.source)))
        shape = [size if dim in place.dims else own.get(dim, 1) for dim, size in enumerate(self._facts.shape(node))]
        return self._emit.pack(self._emit.expand(self._whole(link.source), shape), place.dims, self._sets[place.number])

    def _run_packed(self, node: Any, rule: Rule, place: Place) -> Node:
        emit, call, (*outer, inner) = self._emit, call_of(node), place.dims
        count = self._sets[place.number].count
        shape = [count if dim == inner else 1 if dim in outer else n for dim, n in enumerate(self._facts.shape(node))]
        result, operands = sized(spec(node), shape), {k.source: self._operand(node, k, place) for k in rule.links}
        first, link = operands[rule.links[0].source], rule.links[0]
        if rule.packs in (Packs.BY_RESHAPE, Packs.BY_EXPAND):
            return emit.reshape(first, shape) if rule.packs is Packs.BY_RESHAPE else emit.expand(first, shape)
        if node.target is aten.permute.default:
            return emit.permute(first, [link.dims.index(dim) for dim in range(len(shape))])
        if call.target is aten.unbind.int:
            return emit.call(aten.select.int, (first, link.dim, link.start), result)  # type: ignore[attr-defined]
        if rule.is_a_view and call is not node:  # One part of a split.
            ends = emit.sizes([link.start, link.start + link.length])  # type: ignore[attr-defined]
            return emit.call(aten.slice.Tensor, (first, link.dim, *ends), result)  # type: ignore[attr-defined]
        args, kwargs = map_arg(
            self._arguments[call], lambda source: operands.get(source) or self._size_or_whole(source)
        )  # type: ignore[misc]
        if node.target is GATE:
            args = first, node.args[1]
        if call is node:
            return emit.call(node.target, args, result, **kwargs)
        if (call, place) not in self._packed:
            self._packed[call, place] = emit.call(call.target, args, None, **kwargs)
        return emit.call(operator.getitem, (self._packed[call, place], node.args[1]), result)

    def _size_or_whole(self, node: Node) -> Any:
        return self._emit.size(spec(node).expr) if self._facts.is_a_size(node) else self._whole(node)
