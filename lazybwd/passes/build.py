"""What a variant's passes work on, and the few nodes that they add to its graph."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

import torch
from torch.fx import Graph, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer

from lazybwd._torch.aot.inductor import Boxed
from lazybwd._torch.fx.nodes import FORCE_STRIDES, aten
from lazybwd._torch.fx.symbols import Bindings, evaluate
from lazybwd.core.signature import ArgIndex, Signature
from lazybwd.core.values import Expr
from lazybwd.graph.specs import ScalarSpec, SpecGraph, TensorSpec


@dataclass(frozen=True)
class Draft:
    """A variant's graph, which each pass rewrites in place, and all that the passes may know."""

    backward: SpecGraph
    signature: Signature
    leaves: Mapping[int, TensorSpec]
    """The leaf inputs, each by the position of its gradient among the graph's outputs."""
    num_args: int
    """How many arguments the plan's backward has. A new tensor input is numbered after those."""
    saved: Container[ArgIndex]
    inputs_by_arg: Mapping[int, int]
    """The arguments that share memory with an input of the region, each with that input."""
    sizes: Bindings
    strides: Mapping[ArgIndex, Sequence[int]]
    """`sizes` and `strides` are those of the first call, so they may only choose among rewrites that are all right."""


GraphPass = Callable[[Draft], None]
CompileGraph = Callable[[SpecGraph], Boxed]


def symbol_input(graph: Graph, name: str, symbol: Expr) -> Node:
    node = graph.placeholder(name)
    node.meta.update(spec=ScalarSpec(symbol, int), arg=None)
    return node


def laid_out_as(graph: Graph, value: Node, spec: TensorSpec) -> Node:
    """`value` with the strides of `spec`. Inductor fuses the copy into its readers, so it is seldom made."""
    order = _order(spec)
    permuted = graph.call_function(aten.permute.default, (value, order))
    permuted.meta["spec"] = _in_order(spec, order)
    dense = graph.call_function(aten.clone.default, (permuted,), {"memory_format": torch.contiguous_format})
    return _permuted_back(graph, dense, order, spec)


def in_memory_as(graph: Graph, value: Node, spec: TensorSpec) -> Node:
    """`laid_out_as`, but really copied, by a kernel of its own."""
    node = graph.call_function(FORCE_STRIDES, (value, scalars(graph, spec.stride)))
    node.meta["spec"] = spec
    return node


def scalars(graph: Graph, exprs: Sequence[Expr]) -> list[Node | int]:
    """Numbers, or nodes that compute them from the graph's symbols."""
    tracer = GraphAppendingTracer(graph)
    inputs = takewhile(lambda node: node.op == "placeholder" and node.meta["arg"] is None, graph.nodes)
    symbols = {node.meta["spec"].expr: Proxy(node, tracer) for node in inputs}
    values = [evaluate(expr, symbols) for expr in exprs]
    for expr, value in zip(exprs, values):
        if isinstance(value, Proxy):
            value.node.meta["spec"] = ScalarSpec(expr, int)
    return [value.node if isinstance(value, Proxy) else value for value in values]


def zeros(graph: Graph, spec: TensorSpec) -> Node:
    size, order = scalars(graph, spec.size), _order(spec)
    shape = [size[dim] for dim in order]
    dense = graph.call_function(aten.full.default, (shape, 0), {"dtype": spec.dtype, "device": spec.device})
    return _permuted_back(graph, dense, order, spec)


def constant(graph: Graph, value: int, dtype: torch.dtype, device: torch.device) -> Node:
    """A tensor without dimensions."""
    node = graph.call_function(aten.full.default, ([], value), {"dtype": dtype, "device": device})
    node.meta["spec"] = TensorSpec((), (), 0, dtype, device)
    return node


def _order(spec: TensorSpec) -> list[int]:
    return spec.dense_order() or list(range(len(spec.size)))


def _in_order(spec: TensorSpec, order: list[int]) -> TensorSpec:
    return replace(spec, size=tuple(spec.size[dim] for dim in order)).contiguous()


def _permuted_back(graph: Graph, dense: Node, order: list[int], spec: TensorSpec) -> Node:
    dense.meta["spec"] = _in_order(spec, order)
    node = graph.call_function(aten.permute.default, (dense, [order.index(dim) for dim in range(len(order))]))
    node.meta["spec"] = spec
    return node
