"""The few nodes that the passes add to a graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from lazybwd._torch.shapes import Expr, ScalarSpec, TensorSpec

aten = torch.ops.aten


def symbol_input(graph: Graph, name: str, symbol: Expr) -> Node:
    node = graph.placeholder(name)
    node.meta.update(spec=ScalarSpec(symbol, int), source=None)
    return node


def laid_out_as(graph: Graph, value: Node, spec: TensorSpec) -> Node:
    """`value` with the strides of `spec`. Inductor fuses the copy into its readers, so it is seldom made."""
    order = _order(spec)
    permuted = graph.call_function(aten.permute.default, (value, order))
    dense = graph.call_function(aten.clone.default, (permuted,), {"memory_format": torch.contiguous_format})
    return _permuted_back(graph, dense, order, spec)


def zeros(graph: Graph, size: Sequence[Any], spec: TensorSpec) -> Node:
    order = _order(spec)
    dense = graph.call_function(
        aten.full.default, ([size[dim] for dim in order], 0), {"dtype": spec.dtype, "device": spec.device}
    )
    return _permuted_back(graph, dense, order, spec)


def _order(spec: TensorSpec) -> list[int]:
    return spec.dense_order() or list(range(len(spec.size)))


def _permuted_back(graph: Graph, dense: Node, order: list[int], spec: TensorSpec) -> Node:
    node = graph.call_function(aten.permute.default, (dense, [order.index(dim) for dim in range(len(order))]))
    node.meta["spec"] = spec
    return node
