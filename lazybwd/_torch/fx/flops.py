"""The FLOPs and bytes of a graph's nodes, from the shapes that they were traced with. It runs no operator.

It reads Dynamo's graphs and AOTAutograd's alike, and counts as `torch.utils.flop_counter` does. A product is a tuple
of numbers and symbolic sizes.

Private APIs:
- the `example_value` and `val` entries of `Node.meta`.
"""

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node, map_arg

from lazybwd._torch.fx.callees import pytorch_name
from lazybwd._torch.fx.shapes import Expr, TensorSpec, expression
from lazybwd.core.costs import Amount, Work

Product = tuple[Expr, ...]
Size = Sequence[Expr]

_LEFT_FACTORS = dict.fromkeys(("linear", "matmul", "mm", "bmm", "mv", "dot", "inner", "scaled_mm", "int_mm"), 0)
_LEFT_FACTORS |= dict.fromkeys(("addmm", "baddbmm", "addmv"), 1)
"""For each kind of matmul, the position of its left factor among its tensors."""
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu", "lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell")


class _Shape(NamedTuple):
    size: Size
    itemsize: int


def _shapes(node: Node) -> list[_Shape]:
    """Of each tensor that it returns."""
    if isinstance(spec := node.meta.get("spec"), TensorSpec):
        return [_Shape(spec.size, spec.dtype.itemsize)]
    value = node.meta.get("example_value", node.meta.get("val"))
    return [
        _Shape([expression(size) for size in each.shape], each.element_size())
        for each in (value if isinstance(value, (tuple, list)) else [value])
        if isinstance(each, torch.Tensor) and not each.is_nested
    ]


def bytes_of(nodes: Iterable[Any]) -> Iterator[Product]:
    """One product for each of their tensors."""
    return ((each.itemsize, *each.size) for node in nodes if isinstance(node, Node) for each in _shapes(node))


def work_of(nodes: Iterable[Node], attributes: Any, ends: Iterable[Any]) -> Work:
    """`attributes` is the module or the dict that has their subgraphs. `ends` are what they read and return."""
    counted = list(_counted(nodes, attributes))
    moved = [*bytes_of(ends), *((2, *each) for each in bytes_of(node for node, _ in counted))]
    return Work(Amount.of(product for _, products in counted for product in products), Amount.of(moved))


def _counted(nodes: Iterable[Node], attributes: Any) -> Iterator[tuple[Node, list[Product]]]:
    for node in nodes:
        if node.op not in ("call_function", "call_method"):
            continue
        if products := _flops(node):
            yield node, products
            continue
        names: Any = (each.target for each in node.all_input_nodes if each.op == "get_attr")
        found = (
            attributes[n] if isinstance(attributes, Mapping) else operator.attrgetter(n)(attributes) for n in names
        )
        # The first is a custom Function's forward, or one branch of a `cond`.
        if child := next((each for each in found if isinstance(each, GraphModule)), None):
            yield from _counted(child.graph.nodes, child)


def _flops(node: Node) -> list[Product]:
    name = pytorch_name(node).strip("_")
    is_known = name in _LEFT_FACTORS or name in _RECURRENT or name == "einsum"
    if not (is_known or name.startswith("conv") or "attention" in name):
        return []
    sources: list[Node] = []
    map_arg((node.args, node.kwargs), sources.append)
    sizes = [shape.size for source in sources for shape in _shapes(source)]
    result = next((shape.size for shape in _shapes(node)), ())
    if len(sizes) < 2:
        return []
    if name in _LEFT_FACTORS:
        return [(2, *result, *sizes[_LEFT_FACTORS[name]][-1:])]
    if name in _RECURRENT:
        weights = [size for size in sizes[2 + name.startswith("lstm") :] if len(size) == 2]
        return [(2, *sizes[0][:-1], *weight) for weight in weights]
    if name == "einsum":
        return _einsum(node.args[0], sizes)
    return _convolution(node, name, sizes, result) if name.startswith("conv") else _attention(name, sizes)


def _einsum(equation: Any, sizes: list[Size]) -> list[Product]:
    terms = str(equation).partition("->")[0].replace(" ", "").split(",")
    if len(terms) != 2 or len(sizes) != 2:
        return []
    dimensions: dict[Any, Expr] = {}
    for term, size in zip(terms, sizes):
        before, _, after = term.partition("...")
        letters = [*before, *range(len(before) + len(after) - len(size), 0), *after]
        dimensions |= {letter: each for letter, each in zip(letters, size) if each != 1}
    return [(2, *dimensions.values())]


def _convolution(node: Node, name: str, sizes: list[Size], result: Size) -> list[Product]:
    arguments: Any = node.args
    if name == "convolution_backward" and len(arguments) == 11:
        (result, source, weight), is_transposed, count = sizes[:3], arguments[7], sum(arguments[10][:2])
    elif name in ("convolution", "conv1d", "conv2d", "conv3d") or name.startswith("conv_transpose"):
        is_transposed = "transpose" in name or (name == "convolution" and len(arguments) > 6 and arguments[6])
        (source, weight), count = sizes[:2], 1
    else:
        return []
    return [(2 * count, *(source if is_transposed else result), *weight[1:])]


def _attention(name: str, sizes: list[Size]) -> list[Product]:
    is_backward = "backward" in name
    tensors = sizes[is_backward and "flex" not in name :][:3]
    if len(tensors) < 3 or min(map(len, tensors)) < 2:
        return []
    query, key, value = tensors
    if name == "multi_head_attention_forward":  # The sequence comes first, and the four projections are part of it.
        return [(4, *query, query[-1]), (2, *key, query[-1]), (2, *value, query[-1]), (4, *query, key[0])]
    scores = (*query[:-1], key[-2])
    return [(6 if is_backward else 2, *scores, query[-1]), (4 if is_backward else 2, *scores, value[-1])]
