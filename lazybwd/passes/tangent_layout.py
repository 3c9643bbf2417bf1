"""Makes a backward read an input where it lies, and says when that would gain nothing.

The input is given its real strides, then copied into the traced ones. So every later node sees what it was traced with,
as views, `as_strided` and hand-written kernels need, while Inductor fuses the copy away for all that it generates. The
readers that take strides at run time skip the copy.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node, map_arg

from lazybwd._torch import operators
from lazybwd._torch.graphs import SpecGraph, spec
from lazybwd._torch.shapes import Bindings, Expr, ScalarSpec, evaluate, evaluate_all, new_symbol
from lazybwd.layout import FREE, Layout
from lazybwd.passes import build

aten = torch.ops.aten

_CACHED_LINES = 4096
"""256 KiB, which a core's second-level cache holds."""


def read_in_place(
    backward: SpecGraph, source: int, layout: Layout, stride: Sequence[int], sizes: Bindings, *, saved: bool
) -> list[Expr]:
    """Rewrites `backward`, and returns the symbols that it now takes for the free strides, after its other symbols.

    `stride` and `sizes` are this call's. They choose between rewrites that are all correct at any size. A `saved`
    tensor lies as Inductor's forward chose, and as in stock the backward simply follows.
    """
    graph, node = backward.graph, _input(backward, source)
    traced = spec(node)
    free = [new_symbol(f"stride_{source}_{index}") for index in range(layout.steps.count(FREE))]
    with graph.inserting_before(next(n for n in backward.inputs if n.meta["source"] is not None)):
        for symbol in free:
            build.symbol_input(graph, str(symbol), symbol)
    if not saved or backward.reads_storage:
        _show_as_traced(backward, node, layout, stride, sizes)
    offset = traced.offset if layout.aligned else 1
    node.meta["spec"] = replace(traced, stride=layout.strides(traced.size, iter(free)), offset=offset)
    return free


def _show_as_traced(backward: SpecGraph, node: Node, layout: Layout, stride: Sequence[int], sizes: Bindings) -> None:
    graph, users = backward.graph, list(node.users)
    direct = [(views, user) for views, user, view in _readers(node, stride, sizes) if _takes_strides(user, view)]
    copy = build.in_memory_as if _is_better_gathered(node, layout, sizes) else build.laid_out_as
    with graph.inserting_before(min(users)):
        as_traced = copy(graph, node, spec(node))
    for user in users:
        user.replace_input_with(node, as_traced)
    for views, user in direct:
        old, new = as_traced, node
        with graph.inserting_before(user):
            for view in views:
                old, new = view, graph.node_copy(view, lambda arg: new if arg is old else arg)  # noqa: B023
        user.replace_input_with(old, new)


def is_copied_anyway(backward: SpecGraph, source: int, stride: Sequence[int], sizes: Bindings) -> bool:
    """Whether some reader needs it in memory as traced. One copy before the call then serves them all."""
    node = _input(backward, source)
    return spec(node).dtype.is_complex or not all(
        operators.fuses(user) or _takes_strides(user, view) for _, user, view in _readers(node, stride, sizes)
    )


def needs_own_storage(backward: SpecGraph, source: int, aligned: bool) -> bool:
    """Whether a reader would mind that it starts within its storage: `as_strided` counts from the start."""
    readers = [user for _, user, _ in _readers(_input(backward, source), None, {})]
    return any(
        operators.reads_storage(user)
        or not (aligned or user.op == "output" or operators.fuses(user) or operators.is_matmul(user))
        for user in readers
    ) or (not aligned and spec(_input(backward, source)).dtype.is_complex)


def _is_better_gathered(node: Node, layout: Layout, sizes: Bindings) -> bool:
    """Inductor's CPU kernels transpose in tiles, unless they also reduce. Then they walk it in the traced order.

    That order uses one element of each cache line, and comes back for the next after all the dimensions inside it. If
    the line is gone by then, a tiled copy wins, and the gradient can still take the copy's memory.
    """
    traced = spec(node)
    order = traced.dense_order()
    if traced.device.type != "cpu" or not order or not layout.order:
        return False
    inside = [dim for dim in order[order.index(layout.order[0]) + 1 :] if dim not in layout.expanded]
    lines = math.prod(evaluate(traced.size[dim], sizes) for dim in inside)
    return lines > _CACHED_LINES and _feeds_a_reduction(node)


def _feeds_a_reduction(node: Node) -> bool:
    stack, seen = [node], {node}
    while stack:
        fused = {user for user in stack.pop().users if operators.fuses(user) or operators.is_view(user)} - seen
        if any(map(operators.reduces, fused)):
            return True
        seen |= fused
        stack += fused
    return False


def _input(backward: SpecGraph, source: int) -> Node:
    return next(node for node in backward.inputs if node.meta["source"] == source)


def _readers(
    node: Node, stride: Sequence[int] | None, sizes: Bindings
) -> Iterator[tuple[list[Node], Node, torch.Tensor | None]]:
    """Each node that reads it through views: those views, the node, and what it sees if the views are still legal."""
    real = None if stride is None else torch.empty_strided(evaluate_all(spec(node).size, sizes), stride, device="meta")
    stack: list[tuple[list[Node], Node, torch.Tensor | None]] = [([], node, real)]
    while stack:
        views, value, tensor = stack.pop()
        for user in value.users:
            if operators.is_view(user) and user.args[0] is value:
                stack.append(([*views, user], user, _view(user, value, tensor, sizes)))
            else:
                yield views, user, tensor


def _view(view: Node, source: Node, tensor: torch.Tensor | None, sizes: Bindings) -> torch.Tensor | None:
    def argument(node: Node) -> Any:
        return tensor if node is source else evaluate(spec(node).expr, sizes)

    if tensor is None or not all(n is source or isinstance(spec(n), ScalarSpec) for n in view.all_input_nodes):
        return None
    target: Any = aten.view.default if operators.is_reshape(view) else view.target
    try:
        return target(*map_arg(view.args, argument), **view.kwargs)
    except (RuntimeError, ValueError, KeyError):  # Illegal for these strides, or its size depends on data.
        return None


def _takes_strides(reader: Node, view: torch.Tensor | None) -> bool:
    if view is None:
        return False
    if operators.is_matmul(reader):
        return view.dim() >= 2 and _is_blas_matrix(view) and (view.dim() == 2 or view.stride(0) > 0)
    if reader.target is aten.convolution_backward.default:
        # It converts the tangent to its saved input's format by itself, so the traced one would be a detour.
        saved: Any = reader.args[1]
        return saved.op == "placeholder" and spec(saved).is_channels_last
    return reader.op == "output"


def _is_blas_matrix(matrix: torch.Tensor) -> bool:
    (rows, columns), (down, across) = matrix.shape[-2:], matrix.stride()[-2:]
    return (across == 1 and (down >= columns or rows == 1)) or (down == 1 and (across >= rows or columns == 1))


def drop_unread_copies(backward: SpecGraph) -> None:
    """Call this after the last `read_in_place`."""
    for node in reversed(backward.graph.nodes):
        if not node.users and (operators.is_view(node) or node.target is aten.clone.default):
            backward.graph.erase_node(node)
