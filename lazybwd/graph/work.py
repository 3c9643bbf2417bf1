"""Reads what a graph's cost depends on from the shapes that it was traced with, in Dynamo's graphs and ATen graphs."""

import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from lazybwd._torch.fx.nodes import callee, is_higher_order, traced_value
from lazybwd._torch.fx.symbols import SYMBOLIC, expression
from lazybwd.core.costs import Amount, Number, Operation, Shape, Work
from lazybwd.graph.kinds import Kind, any_overload_has, kind_of, operator_of
from lazybwd.graph.specs import ScalarSpec, TensorSpec, spec


def bytes_of(nodes: Iterable[object]) -> Amount:
    shapes = (shape for node in nodes if isinstance(node, Node) for shape in _shapes(node))
    return Amount.of((shape.dtype.itemsize, *shape.size) for shape in shapes)


def work_of(nodes: Iterable[Node], attributes: GraphModule | Mapping[str, object], ends: Iterable[object]) -> Work:
    """`attributes` has the nodes' subgraphs. `ends` are what the nodes read and return."""
    return Work(tuple(_operations(nodes, attributes)), bytes_of(ends))


def _operations(nodes: Iterable[Node], attributes: GraphModule | Mapping[str, object]) -> Iterator[Operation]:
    for node in nodes:
        if _may_multiply(node):
            args, kwargs = map_arg((node.args, node.kwargs), _stand_in)  # type: ignore[misc]
            yield Operation(callee(node), args, kwargs, bytes_of([node]))
            continue
        names = (str(source.target) for source in node.all_input_nodes if source.op == "get_attr")
        found = (
            attributes[n] if isinstance(attributes, Mapping) else operator.attrgetter(n)(attributes) for n in names
        )
        # The first subgraph is a custom Function's forward, or one branch of a `cond`.
        if subgraph := next((value for value in found if isinstance(value, GraphModule)), None):
            yield from _operations(subgraph.graph.nodes, subgraph)


def _may_multiply(node: Node) -> bool:
    """Errs on the side of yes, which is harmless: PyTorch's counter finds no FLOPs in its other operators."""
    if kind_of(node) is not Kind.OTHER or is_higher_order(node):
        return kind_of(node) is Kind.MATMUL or operator_of(node).startswith("flex_attention")
    sources: list[Node] = []
    map_arg((node.args, node.kwargs), sources.append)
    takes_two = operator_of(node) and sum(len(_shapes(source)) for source in sources) >= 2
    return bool(takes_two) and "device" not in node.kwargs and not any_overload_has(node, torch.Tag.pointwise)


def _stand_in(node: Node) -> Any:
    if isinstance(spec(node), ScalarSpec):
        return Number(spec(node).expr)
    if isinstance(value := traced_value(node), (*SYMBOLIC, int, float)):
        return Number(expression(value))
    return next(iter(_shapes(node)), None)


def _shapes(node: Node) -> list[Shape]:
    """The shape of each tensor that the node returns."""
    if isinstance(spec(node), TensorSpec):
        return [Shape(spec(node).size, spec(node).dtype)]
    value = traced_value(node)
    return [
        Shape(tuple(map(expression, tensor.shape)), tensor.dtype)
        for tensor in (value if isinstance(value, (tuple, list)) else [value])
        if isinstance(tensor, torch.Tensor) and not tensor.is_nested
    ]
