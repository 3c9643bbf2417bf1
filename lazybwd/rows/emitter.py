"""Adds nodes to a graph, each with the spec of its result: symbolic sizes, and the copies that pack and unpack rows."""

import itertools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer

from lazybwd._torch.fx.nodes import PLACE_META, UNSAFE_INDEX, aten
from lazybwd._torch.fx.symbols import evaluate
from lazybwd.core.values import Expr
from lazybwd.graph.specs import ROW_HINT, ScalarSpec, TensorSpec, spec
from lazybwd.passes import build
from lazybwd.rows.analysis import formulas
from lazybwd.rows.analysis.facts import NO_MASK


class Indices(NamedTuple):
    """What a graph has of one set of rows. See `calls.indices`."""

    count: Expr
    rows: Node
    places: Node


class Emitter:
    """It adds at the graph's point of insertion, which must not move back past a size that it has computed."""

    def __init__(self, graph: Graph, symbols: Mapping[Expr, Node]) -> None:
        self.graph, self._sizes, self._meta = graph, dict[Expr, Any](symbols), dict[str, Any]()
        self._symbols = {symbol: Proxy(node, GraphAppendingTracer(graph)) for symbol, node in symbols.items()}

    def add_symbol(self, symbol: Expr, node: Node) -> None:
        self._sizes[symbol], self._symbols[symbol] = node, Proxy(node, GraphAppendingTracer(self.graph))

    def for_the_sake_of(self, node: Node) -> None:
        """The next nodes have its source line, its checkpoint and its stage."""
        self._meta = {key: node.meta[key] for key in (*PLACE_META, "position") if key in node.meta}

    def size(self, expr: Expr) -> Any:
        if isinstance(expr := formulas.normal(expr), int):
            return expr
        if expr not in self._sizes:
            self._sizes[expr] = evaluate(expr, self._symbols).node
            self._sizes[expr].meta["spec"] = ScalarSpec(expr, int)
        return self._sizes[expr]

    def sizes(self, exprs: Sequence[Expr]) -> list[Any]:
        return list(map(self.size, exprs))

    def call(self, target: Any, args: Sequence[Any], result: TensorSpec | None, **kwargs: Any) -> Node:
        node = self.graph.call_function(target, tuple(args), kwargs)
        node.meta.update(self._meta, spec=result)
        node.meta[ROW_HINT] = NO_MASK
        return node

    def parts(self, call: Node, results: Sequence[TensorSpec]) -> list[Node]:
        return [self.call(operator.getitem, (call, index), result) for index, result in enumerate(results)]

    def reshape(self, value: Node, shape: Sequence[Expr]) -> Node:
        if tuple(shape) == spec(value).size:
            return value
        return self.call(aten.reshape.default, (value, self.sizes(shape)), sized(spec(value), shape))

    def expand(self, value: Node, shape: Sequence[Expr]) -> Node:
        traced, added = spec(value), len(shape) - len(spec(value).size)
        strides = [0] * added + [0 if size == 1 else step for size, step in zip(traced.size, traced.stride)]
        result = replace(traced, size=tuple(shape), stride=tuple(strides))
        return self.call(aten.expand.default, (value, self.sizes(shape)), result)

    def permute(self, value: Node, order: Sequence[int]) -> Node:
        traced = spec(value)
        if list(order) == sorted(order):
            return value
        size, stride = (tuple(values[dim] for dim in order) for values in (traced.size, traced.stride))
        return self.call(aten.permute.default, (value, list(order)), replace(traced, size=size, stride=stride))

    def _permuted_back(self, value: Node, order: Sequence[int]) -> Node:
        return self.permute(value, list(map(order.index, range(len(order)))))

    def pack(self, value: Node, dims: Sequence[int], indices: Indices) -> Node:
        """The rows go into the last of `dims`, and the others get the size 1."""
        traced = spec(value)
        order = _rows_first(traced, dims)
        outer, rest = [traced.size[dim] for dim in dims], [traced.size[dim] for dim in order[len(dims) :]]
        value, chosen = self.permute(value, order), [indices.rows]
        pairs = itertools.pairwise(dims)
        if all(formulas.normal(traced.stride[a] - traced.stride[b] * traced.size[b]) == 0 for a, b in pairs):
            value = self.reshape(value, [formulas.product(outer), *rest])
        else:
            for size in map(self.size, reversed(outer[1:])):
                flat, like = chosen[0], spec(indices.rows)
                div, mod = (aten.div.Scalar_mode, aten.remainder.Scalar)
                chosen[:1] = (
                    self.call(div, (flat, size), like, rounding_mode="floor"),
                    self.call(mod, (flat, size), like),
                )
        packed = self.call(UNSAFE_INDEX, (value, chosen), sized(traced, [indices.count, *rest]))
        return self._permuted_back(self.reshape(packed, [*[1] * (len(dims) - 1), indices.count, *rest]), order)

    def unpack(self, packed: Node, dims: Sequence[int], indices: Indices, traced: TensorSpec) -> Node:
        """The dead rows are zeros, and the strides are those of `traced`."""
        order = _rows_first(traced, dims)
        rest = [traced.size[dim] for dim in order[len(dims) :]]
        (total,), flat = spec(indices.places).size, self.reshape(self.permute(packed, order), [indices.count, *rest])
        spread = self.call(UNSAFE_INDEX, (flat, [indices.places]), sized(traced, [total, *rest]))
        is_live = self.call(aten.ge.Scalar, (indices.places, 0), replace(spec(indices.places), dtype=torch.bool))
        spread = self.zero_unless(self.reshape(is_live, [total, *[1] * len(rest)]), spread)
        return self.laid_out_as(
            self._permuted_back(self.reshape(spread, [traced.size[d] for d in order]), order), traced
        )

    def zero_unless(self, keep: Node, value: Node) -> Node:
        zero = build.constant(self.graph, 0, spec(value).dtype, spec(value).device)
        zero.meta |= self._meta
        return self.call(aten.where.self, (keep, value, zero), spec(value).contiguous())

    def laid_out_as(self, value: Node, traced: TensorSpec) -> Node:
        order = traced.dense_order() or list(range(len(traced.size)))
        permuted = self.permute(value, order)
        dense = self.call(
            aten.clone.default, (permuted,), spec(permuted).contiguous(), memory_format=torch.contiguous_format
        )
        return self._permuted_back(dense, order)


def sized(like: TensorSpec, shape: Sequence[Expr]) -> TensorSpec:
    return replace(like, size=tuple(shape)).contiguous()


def _rows_first(traced: TensorSpec, dims: Sequence[int]) -> list[int]:
    """The other dimensions keep their order in memory."""
    return [*dims, *(dim for dim in traced.dense_order() or range(len(traced.size)) if dim not in dims)]
