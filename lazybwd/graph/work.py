"""Reads what a graph's cost depends on from the shapes that it was traced with, in Dynamo's graphs and ATen graphs."""

import math
from collections.abc import Iterable, Iterator, Mapping
from operator import attrgetter
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from lazybwd._torch.fx.nodes import callee, is_custom, is_higher_order, traced_value
from lazybwd._torch.fx.symbols import hint
from lazybwd.core.costs import Amount, Operation, Work
from lazybwd.graph.operators import Kind, any_overload_has, kind_of, operator_of
from lazybwd.graph.specs import ScalarSpec, TensorSpec, spec, spec_of


def bytes_of(nodes: Iterable[object]) -> Amount:
    specs = (found for node in nodes if isinstance(node, Node) for found in _specs(node))
    return Amount.of((tensor.dtype.itemsize, *tensor.size) for tensor in specs if isinstance(tensor, TensorSpec))


def work_of(nodes: Iterable[Node], attributes: GraphModule | Mapping[str, object], ends: Iterable[object]) -> Work:
    """`attributes` has the nodes' subgraphs. `ends` are what the nodes read and return."""
    return Work(tuple(_operations(nodes, attributes)), bytes_of(ends))


def matmul_products(module: GraphModule) -> int:
    """Roughly how many multiplications the linear layers of one of Dynamo's graphs take, at the sizes of this call."""
    total = 0
    for node in (node for child in module.modules() if isinstance(child, GraphModule) for node in child.graph.nodes):
        result, operands = _floats(node)[:1], [size for source in node.all_input_nodes for size in _floats(source)]
        if result and result[0] and len(operands) > 1 and not is_higher_order(node) and _may_multiply(node):
            *rows, width = result[0]
            total += math.prod(rows) * sum(math.prod(size) for size in operands[1:] if len(size) == 2 and width in size)
    return total


def _floats(node: Node) -> list[list[int]]:
    """The sizes of each tensor of floats that the node returns."""
    values = value if isinstance(value := traced_value(node), (tuple, list)) else [value]
    tensors = (part for part in values if isinstance(part, torch.Tensor) and part.is_floating_point())
    return [[hint(size) or 1 for size in tensor.shape] for tensor in tensors if not tensor.is_nested]


def _operations(nodes: Iterable[Node], attributes: GraphModule | Mapping[str, object]) -> Iterator[Operation]:
    for node in nodes:
        if _may_multiply(node) or (is_custom(node.target) and _takes_two_matrices(node)):
            specs: Any = {source: next(iter(_specs(source)), None) for source in node.all_input_nodes}
            args, kwargs = map_arg((node.args, node.kwargs), specs.get)  # type: ignore[misc]
            yield Operation(callee(node), args, kwargs, bytes_of([node]))
            continue
        names = (str(source.target) for source in node.all_input_nodes if source.op == "get_attr")
        found = (attributes[n] if isinstance(attributes, Mapping) else attrgetter(n)(attributes) for n in names)
        # The first subgraph is a custom Function's forward, or one branch of a `cond`.
        if subgraph := next((value for value in found if isinstance(value, GraphModule)), None):
            yield from _operations(subgraph.graph.nodes, subgraph)


def _may_multiply(node: Node) -> bool:
    """Errs on the side of yes, which is harmless: PyTorch's counter finds no FLOPs in its other operators."""
    if kind_of(node) is not Kind.OTHER or is_higher_order(node):
        return kind_of(node) is Kind.MATMUL or operator_of(node).startswith("flex_attention")
    sources: list[Node] = []
    map_arg((node.args, node.kwargs), sources.append)
    takes_two = operator_of(node) and sum(type(s) is TensorSpec for source in sources for s in _specs(source)) >= 2
    return bool(takes_two) and "device" not in node.kwargs and not any_overload_has(node, torch.Tag.pointwise)


def _takes_two_matrices(node: Node) -> bool:
    specs = (found for source in node.all_input_nodes for found in _specs(source))
    return sum(isinstance(found, TensorSpec) and len(found.size) > 1 for found in specs) > 1


def _specs(node: Node) -> list[TensorSpec | ScalarSpec]:
    """Of each tensor or number that the node returns."""
    value = traced_value(node)
    values = value if isinstance(value, (tuple, list)) else [value]
    found = [spec(node), *(spec_of(part) for part in values if not getattr(part, "is_nested", False))]
    return list(filter(None, found))
