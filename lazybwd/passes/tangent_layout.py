"""Finds the readers of a backward's input, and makes them read it in place, with the strides that it has.

The input is given its real strides, then copied into the traced ones. So every later node sees what it was traced with,
as views, `as_strided` and hand-written kernels need, while Inductor fuses the copy away for all that it generates. The
readers that take strides at run time skip the copy.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.fx import Node, map_arg

from lazybwd._torch.fx.nodes import aten
from lazybwd._torch.fx.symbols import Bindings, evaluate, evaluate_all, new_symbol
from lazybwd.core.layout import FREE, Layout
from lazybwd.core.signature import ArgIndex
from lazybwd.graph import operators
from lazybwd.graph.specs import ScalarSpec, SpecGraph, spec
from lazybwd.graph.walks import descendants
from lazybwd.passes.build import Draft, in_memory_as, laid_out_as, symbol_input

_CACHED_LINES = 4096
"""256 KiB, which a core's second-level cache holds."""


class Read(NamedTuple):
    """An operator that reads an input, directly or through `views`."""

    reader: Node
    views: list[Node]
    seen: torch.Tensor | None
    """A meta tensor like the one that the reader gets. None if the strides are not known, or make a view illegal."""


def input_at(backward: SpecGraph, arg: int) -> Node:
    return next(node for node in backward.inputs if node.meta["arg"] == arg)


def reads_of(node: Node, stride: Sequence[int] | None, sizes: Bindings) -> Iterator[Read]:
    real = None if stride is None else torch.empty_strided(evaluate_all(spec(node).size, sizes), stride, device="meta")
    stack = [(node, list[Node](), real)]
    while stack:
        value, views, tensor = stack.pop()
        for user in value.users:
            if operators.is_view(user) and user.args[0] is value:
                stack.append((user, [*views, user], _view(user, value, tensor, sizes)))
            else:
                yield Read(user, views, tensor)


def _view(view: Node, source: Node, tensor: torch.Tensor | None, sizes: Bindings) -> torch.Tensor | None:
    def argument(node: Node) -> torch.Tensor | int | None:
        return tensor if node is source else evaluate(spec(node).expr, sizes)

    if tensor is None or not all(n is source or isinstance(spec(n), ScalarSpec) for n in view.all_input_nodes):
        return None
    target: Any = aten.view.default if operators.is_reshape(view) else view.target
    try:
        return target(*map_arg(view.args, argument), **view.kwargs)
    except (RuntimeError, ValueError, KeyError):  # Illegal for these strides, or its size depends on data.
        return None


def takes_strides(reader: Node, view: torch.Tensor | None) -> bool:
    """Whether a reader whose kernel Inductor does not generate can use `view` with the strides that it has."""
    if view is None:
        return False
    if operators.is_matmul(reader):
        return view.dim() >= 2 and _is_blas_matrix(view) and (view.dim() == 2 or view.stride(0) > 0)
    if reader.target is aten.convolution_backward.default:
        # It converts the tangent to its saved input's format by itself, so the traced format would be a detour.
        saved: Any = reader.args[1]
        return saved.op == "placeholder" and spec(saved).is_channels_last
    return reader.op == "output"


def _is_blas_matrix(matrix: torch.Tensor) -> bool:
    (rows, columns), (down, across) = matrix.shape[-2:], matrix.stride()[-2:]
    return (across == 1 and (down >= columns or rows == 1)) or (down == 1 and (across >= rows or columns == 1))


def fused_with(node: Node) -> set[Node]:
    """All that follows from `node` through views and generated kernels alone."""

    def is_fused(user: Node) -> bool:
        return operators.fuses(user) or operators.is_view(user)

    return set(filter(is_fused, descendants(node.users, through=is_fused)))


def read_in_place(draft: Draft) -> None:
    for arg, layout in draft.signature.layouts:
        _read_in_place(draft, arg, layout)
    for node in reversed(draft.backward.graph.nodes):
        if not node.users and (operators.is_view(node) or node.target is aten.clone.default):
            draft.backward.graph.erase_node(node)


def _read_in_place(draft: Draft, arg: ArgIndex, layout: Layout) -> None:
    """The graph takes a new symbol for each free stride, after its other symbols."""
    backward, node = draft.backward, input_at(draft.backward, arg)
    graph, traced = backward.graph, spec(node)
    free = [new_symbol(f"stride_{arg}_{index}") for index in range(layout.steps.count(FREE))]
    with graph.inserting_before(next(n for n in backward.inputs if n.meta["arg"] is not None)):
        for symbol in free:
            symbol_input(graph, str(symbol), symbol)
    # A saved tensor has the strides that Inductor's forward chose, and as in stock it is not copied.
    if arg not in draft.saved or backward.stride_sensitive:
        _show_as_traced(draft, node, layout)
    offset = traced.offset if layout.aligned else 1
    node.meta["spec"] = replace(traced, stride=layout.strides(traced.size, iter(free)), offset=offset)


def _show_as_traced(draft: Draft, node: Node, layout: Layout) -> None:
    graph, users, stride, sizes = draft.backward.graph, list(node.users), draft.strides[node.meta["arg"]], draft.sizes
    direct = [read for read in reads_of(node, stride, sizes) if takes_strides(read.reader, read.seen)]
    copy = in_memory_as if _is_better_gathered(node, layout, sizes) else laid_out_as
    with graph.inserting_before(min(users)):
        as_traced = copy(graph, node, spec(node))
    for user in users:
        user.replace_input_with(node, as_traced)
    for user, views, _ in direct:
        old, new = as_traced, node
        with graph.inserting_before(user):
            for view in views:
                old, new = view, graph.node_copy(view, lambda source: new if source is old else source)  # noqa: B023
        user.replace_input_with(old, new)


def _is_better_gathered(node: Node, layout: Layout, sizes: Bindings) -> bool:
    """Inductor's CPU kernels transpose in tiles, unless they also reduce. Then they follow the traced order.

    That order uses one element of each cache line, and comes back for the next after all the dimensions inside it. If
    the line is gone by then, a tiled copy wins, and the gradient can still take the copy's memory.
    """
    traced = spec(node)
    order = traced.dense_order()
    if traced.device.type != "cpu" or not order or not layout.order:
        return False
    inside = [dim for dim in order[order.index(layout.order[0]) + 1 :] if dim not in layout.expanded]
    lines = math.prod(evaluate(traced.size[dim], sizes) for dim in inside)
    return lines > _CACHED_LINES and any(map(operators.reduces, fused_with(node)))
