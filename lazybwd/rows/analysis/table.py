"""The table of operators. An operator that is not in it reads every element of its operands, and keeps no zero."""

import enum
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Node

from lazybwd._torch.aot.joint import GATE, WHOLE
from lazybwd._torch.fx import nodes
from lazybwd._torch.fx.nodes import argument, aten
from lazybwd.graph import operators
from lazybwd.graph.specs import ScalarSpec, spec
from lazybwd.logits.chunked.chunks import PRIVATE_COPY
from lazybwd.rows.analysis import formulas, links
from lazybwd.rows.analysis.facts import Facts, constant_of
from lazybwd.rows.analysis.formulas import EVERY, Formula, Shape
from lazybwd.rows.analysis.links import Indexed, Link, Reshape, Window

prims = torch.ops.prims


class Packs(enum.Enum):
    """How the operator runs on packed rows."""

    NEVER = enum.auto()
    AS_IT_IS = enum.auto()
    """With the same other arguments, since packing keeps the number of dimensions."""
    AS_A_VIEW = enum.auto()
    """The same, but it computes nothing, and so has no rows of its own."""
    BY_RESHAPE = enum.auto()
    BY_EXPAND = enum.auto()
    """These two are views that take the sizes of their result."""


class Rule(NamedTuple):
    links: Sequence[Link]
    terms: Sequence[Sequence[int]] | None
    """If the result is a sum of products of its operands, each product, as positions among `links`."""
    packs: Packs = Packs.AS_IT_IS
    result: Link | None = None
    """A matmul's links lead to all the products that it sums. This leads there from its result."""
    condition: Node | None = None
    """It chooses between the two terms."""

    @property
    def is_a_view(self) -> bool:
        return self.packs in (Packs.AS_A_VIEW, Packs.BY_RESHAPE, Packs.BY_EXPAND)


_ITSELF = [[0]]


def call_of(node: Node) -> Any:
    """The node that calls the operator. One part of a tuple has the rule of that operator."""
    return node.args[0] if node.target is operator.getitem else node


def rule_of(node: Node, facts: Facts) -> Rule | None:
    call = call_of(node)
    if node.op != "call_function" or facts.shape(node) is None:
        return None
    build = _RULES.get(call.target) or _RULES.get(getattr(call.target, "overloadpacket", None))
    if not build and call is node and _is_pointwise(node):
        build = _pointwise
    operands = [source for source in call.all_input_nodes if not isinstance(spec(source), ScalarSpec)]
    if build is _cat:  # A cache begins as a tensor without elements.
        operands = [source for source in operands if not (spec(source) and 0 in spec(source).size)]
    return build(node, facts) if build and all(facts.shape(source) is not None for source in operands) else None


def _is_pointwise(node: Any) -> bool:
    is_builtin = nodes.overload_of(node) and not operators.is_opaque(node)
    return bool(is_builtin) and torch.Tag.pointwise in node.target.tags and not node.is_impure()


def _broadcast(node: Node, facts: Facts, sources: Sequence[object]) -> list[Link]:
    tensors: Any = [source for source in sources if facts.shape(source) is not None]
    return [links.broadcast(source, facts.shape(source), facts.shape(node)) for source in tensors]


def _pointwise(node: Node, facts: Facts) -> Rule:
    found = _broadcast(node, facts, [*node.args, *node.kwargs.values()])
    name, places = nodes.pytorch_name(node), list(range(len(found)))
    if name in ("mul", "neg", "convert_element_type", "logical_and", "bitwise_and"):
        return Rule(found, [places])
    if name in ("add", "sub") and len(found) == 2:
        return Rule(found, [[0], [1]])
    if name == "div" and facts.shape(node.args[0]) is not None:
        return Rule(found, _ITSELF)
    if name == "fma" and len(found) == 3:
        return Rule(found, [[0, 1], [2]])
    if name == "where" and len(found) == 3:
        return Rule(found, [[1], [2]], condition=found[0].source)
    return Rule(found, None)


def _same(node: Node, facts: Facts, packs: Packs = Packs.AS_IT_IS) -> Rule:
    return Rule(_broadcast(node, facts, call_of(node).args[:1]), _ITSELF, packs)


def _dropout(node: Node, facts: Facts) -> Rule | None:
    """It runs on every row, so that it draws eager's mask."""
    return _same(node, facts, Packs.NEVER) if node.args[1] == 0 else None


def _reshape(node: Any, facts: Facts, source: Any = None) -> Rule | None:
    source = source or node.args[0]
    if spec(source).dtype != spec(node).dtype:
        return None
    return Rule([Reshape(source, (), 0, facts.shape(source), facts.shape(node))], _ITSELF, Packs.BY_RESHAPE)


def _permute(node: Any, facts: Facts) -> Rule:
    rank = len(facts.shape(node))
    order = [dim % rank for dim in node.args[1]]
    return Rule([Link(node.args[0], tuple(map(order.index, range(rank))), rank)], _ITSELF, Packs.AS_A_VIEW)


def _reduction(node: Node, facts: Facts) -> Rule:
    call = call_of(node)
    rank, dims = len(facts.shape(call.args[0])), argument(call, "dim")
    dims = [dims] if isinstance(dims, int) else dims or range(rank)
    link = links.without(call.args[0], rank, {dim % max(rank, 1) for dim in dims}, bool(argument(call, "keepdim")))
    return Rule([link], _ITSELF if nodes.pytorch_name(call) in ("sum", "mean") else None)


def _window(facts: Facts, node: Node, source: Node, place: tuple[int, Any, Any], *, takes_a_slice: bool) -> Any:
    """`place` has the slice's dimension, start and step. None unless it is known where the slice starts."""
    before, after = facts.shape(source), facts.shape(node)
    larger, smaller = (before, after) if takes_a_slice else (after, before)
    dim, start, step = place[0] % len(larger), place[1] or 0, place[2]
    start = facts.number(start) if isinstance(start, Node) else start
    if start is None or not isinstance(step, int) or (is_negative := sympy.sympify(start).is_negative) is None:
        return None
    if before == after:
        return links.broadcast(source, before, after)
    if len(before) < len(after):
        dims: Any = tuple(index for index in range(len(after)) if index != dim)
    else:
        dims = links.without(source, len(before), {dim}, len(before) == len(after)).dims
    length, total = smaller[dim] if len(smaller) == len(larger) else 1, larger[dim]
    is_of_features = dim == len(larger) - 1 and not facts.are_few(larger)
    start = formulas.normal(start + total if is_negative else start)
    return Window(source, dims, len(after), dim, start, step, length, total, takes_a_slice, is_of_features)


def _place_of(node: Node) -> tuple[int, Any, Any]:
    """For a slice or a `select`, and for the scatter into either."""
    is_select = node.target in (aten.select.int, aten.select_scatter.default)
    start, step = (argument(node, "index"), 1) if is_select else (argument(node, "start"), argument(node, "step"))
    return argument(node, "dim"), start, step


def _slice(node: Any, facts: Facts) -> Rule | None:
    source = node.args[0]
    if facts.shape(source) == facts.shape(node):  # Its end would cut packed rows off.
        return _reshape(node, facts)
    link = _window(facts, node, source, _place_of(node), takes_a_slice=True)
    return link and Rule([link], _ITSELF, Packs.AS_A_VIEW)


def _split(node: Any, facts: Facts) -> Rule | None:
    call, number = node.args
    source, sizes, dim = call.args[0], call.args[1], argument(call, "dim")
    if facts.shape(source) == facts.shape(node):
        return _reshape(node, facts, source)
    before: Any = list(map(facts.number, sizes[:number] if isinstance(sizes, (list, tuple)) else [sizes] * number))
    link = None if None in before else _window(facts, node, source, (dim, sum(before), 1), takes_a_slice=True)
    return link and Rule([link], _ITSELF, Packs.AS_A_VIEW)


def _unbind(node: Any, facts: Facts) -> Rule | None:
    call, number = node.args
    link = _window(facts, node, call.args[0], (argument(call, "dim"), number, 1), takes_a_slice=True)
    return link and Rule([link], _ITSELF, Packs.AS_A_VIEW)


def _scatter_slice(node: Any, facts: Facts) -> Rule | None:
    base, source = node.args[:2]
    if facts.shape(source) == facts.shape(node):
        return _reshape(node, facts, source) if spec(source).stride == spec(node).stride else None
    link = _window(facts, node, source, _place_of(node), takes_a_slice=False)
    return link and Rule([link, *_broadcast(node, facts, [base])], [[0], [1]])


def _cat(node: Any, facts: Facts) -> Rule | None:
    found, start, dim = [], 0, argument(node, "dim")
    for source in node.args[0]:
        if (shape := facts.shape(source)) is not None:
            found.append(_window(facts, node, source, (dim, start, 1), takes_a_slice=False))
            start += shape[dim]
    is_plain = None not in found and len(found) == len(node.args[0])
    packs = Packs.AS_IT_IS if is_plain else Packs.NEVER
    return None if None in found else Rule(found, [[place] for place in range(len(found))], packs)


def _pad(node: Any, facts: Facts) -> Rule | None:
    source, pads = node.args[0], list(map(facts.number, node.args[1]))
    padded = [(-1 - index, pads[2 * index]) for index in range(len(pads) // 2) if any(pads[2 * index :][:2])]
    if len(padded) != 1 or not all(isinstance(pad, int) and pad >= 0 for pad in pads):
        return None
    link = _window(facts, node, source, (*padded[0], 1), takes_a_slice=False)
    return link and Rule([link], _ITSELF if constant_of(argument(node, "value")) == 0 else None)


def _matmul(node: Any, facts: Facts) -> Rule:
    """The products are laid out as (batch,) row, column, and then the dimension that is summed."""
    *addend, left, right = node.args
    rank = len(facts.shape(node))
    *batch, row, column = range(rank)
    found = [Link(left, (*batch, row, rank), rank + 1), Link(right, (*batch, rank, column), rank + 1)]
    found += [links.Broadcast(link.source, link.dims, rank + 1) for link in _broadcast(node, facts, addend)]
    packs = Packs.AS_IT_IS if rank == 2 else Packs.NEVER
    return Rule(found, [[0, 1], *[[2]] * len(addend)], packs, Link(node, tuple(range(rank)), rank + 1))


def places_of(facts: Facts, indices: Sequence[Any], shape: Shape, chosen: Formula = EVERY) -> Formula:
    """The elements of a tensor of that shape which the `chosen` among the indices point to."""
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    given = [indices[dim] for dim in dims]
    if not all(index in facts.known and spec(index).dtype in (torch.int32, torch.int64) for index in given):
        return EVERY
    shapes = [facts.shape(index) for index in given]
    padded = [(*[1] * (max(map(len, shapes)) - len(sizes)), *sizes) for sizes in shapes]
    common = tuple(next((size for size in sizes if size != 1), 1) for sizes in zip(*padded))
    if not (block := formulas.whole(chosen, common)):
        return EVERY
    array = formulas.array("put", block, facts.numbers_of(given), common, [shape[dim] for dim in dims])
    return formulas.over(array, shape, dims)


def _indexed(node: Node, facts: Facts, source: Node, places: Formula, is_a_read: bool) -> Link:
    return Indexed(source, (None,) * len(facts.shape(source)), len(facts.shape(node)), places, is_a_read)


def _index(node: Any, facts: Facts) -> Rule:
    source, indices = node.args
    link = _indexed(node, facts, source, places_of(facts, indices, facts.shape(source)), True)
    return Rule([link], _ITSELF, Packs.NEVER)


def _index_put(node: Any, facts: Facts) -> Rule:
    base, indices, values = node.args[:3]
    link = _indexed(node, facts, values, places_of(facts, indices, facts.shape(node)), False)
    return Rule([link, *_broadcast(node, facts, [base])], [[0], [1]], Packs.NEVER)


def _along(node: Any, facts: Facts) -> Rule | None:
    """`gather` and `scatter`. Along the features they work row by row, and along another dimension they pick rows."""
    base, dim, index, *values = (value for value in node.args if not isinstance(value, str))
    shape, tensors = facts.shape(base), [value for value in (base, index, *values) if isinstance(value, Node)]
    if not shape or any(facts.shape(tensor) is None for tensor in tensors):
        return None
    dim, is_a_read = dim % len(shape), not values
    terms = _ITSELF if is_a_read else [[0], [2]] if len(tensors) == 3 else None
    others = {(*facts.shape(tensor)[:dim], *facts.shape(tensor)[dim + 1 :]) for tensor in tensors}
    if dim == len(shape) - 1 and len(others) == 1 and not facts.is_small(base):
        return Rule([links.without(tensor, len(shape), {dim}) for tensor in tensors], terms)
    if index not in facts.known or terms is None:
        return None
    places = formulas.over(
        formulas.array("put_along", None, facts.numbers_of([index]), shape, [dim]), shape, range(len(shape))
    )
    if is_a_read:
        return Rule([_indexed(node, facts, base, places, True)], _ITSELF, Packs.NEVER)
    return Rule(
        [_indexed(node, facts, values[0], places, False), *_broadcast(node, facts, [base])], [[0], [1]], Packs.NEVER
    )


def _scan(node: Any, facts: Facts) -> Rule | None:
    rank = len(facts.shape(node))
    dims = node.args[1] if isinstance(node.args[1], (list, tuple)) else [node.args[1]]
    return Rule([links.without(node.args[0], rank, {dim % rank for dim in dims})], _ITSELF) if rank else None


_Build = Callable[[Node, Facts], Rule | None]
_view = functools.partial(_same, packs=Packs.BY_RESHAPE)
_RULES: dict[object, _Build] = {
    **dict.fromkeys((aten.view.default, aten.reshape, nodes.UNSAFE_VIEW, aten.squeeze, aten.unsqueeze), _reshape),
    **dict.fromkeys((aten.alias, aten.detach), _view),
    **dict.fromkeys((aten.sum, aten.mean, aten.amax, aten.amin, aten.any, aten.argmax, aten.argmin), _reduction),
    **dict.fromkeys((aten.var_mean.correction, aten.var.correction, aten.max.dim, aten.min.dim), _reduction),
    **dict.fromkeys((aten.slice.Tensor, aten.select.int), _slice),
    **dict.fromkeys((aten.split.Tensor, aten.split_with_sizes.default), _split),
    **dict.fromkeys((aten.slice_scatter.default, aten.select_scatter.default), _scatter_slice),
    **dict.fromkeys((aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default), _matmul),
    **dict.fromkeys((aten.gather.default, aten.scatter.src, aten.scatter.value, aten.scatter_add.default), _along),
    **dict.fromkeys((aten.index_put.default, nodes.UNSAFE_INDEX_PUT), _index_put),
    **dict.fromkeys((aten.cumsum.default, prims.rev.default), _scan),
    **dict.fromkeys((prims.convert_element_type.default, prims.fma.default), _pointwise),
    **dict.fromkeys((WHOLE, PRIVATE_COPY), functools.partial(_same, packs=Packs.NEVER)),
    aten.clone.default: functools.partial(_same, packs=Packs.AS_A_VIEW),
    aten.expand.default: functools.partial(_same, packs=Packs.BY_EXPAND),
    aten.permute.default: _permute,
    aten.unbind.int: _unbind,
    aten.cat.default: _cat,
    aten.constant_pad_nd.default: _pad,
    aten.index.Tensor: _index,
    aten.native_dropout.default: _dropout,
    GATE: _same,
}
"""By an operator's overload, or by all its overloads. PyTorch's tag tells the pointwise operators."""

_ARITHMETIC = "add sub mul neg fma where convert_element_type abs relu tanh sigmoid erf sin cos maximum minimum"
_TESTS = "clamp clamp_min clamp_max eq ne lt le gt ge logical_not logical_and logical_or bitwise_not bitwise_and"
_HARMLESS = {*_ARITHMETIC.split(), *_TESTS.split()}


def stays_finite(node: Node) -> bool:
    """Whether an operator of the table gives a finite result for a row of zeros, or of other rows' leftovers."""
    if nodes.pytorch_name(node) == "pow":
        return isinstance(node.args[1], (int, float)) and node.args[1] >= 1 and node.args[1] % 1 == 0
    return not _is_pointwise(node) or nodes.pytorch_name(node) in _HARMLESS or node.target is aten.clone.default
