"""Makes a backward read an input in place, with the strides that it has.

The input is given its real strides, then copied into the traced ones. So every later node sees what it was traced with,
as views, `as_strided` and hand-written kernels need, while Inductor fuses the copy away for all that it generates. The
readers that take strides at run time skip the copy.
"""

import math
from dataclasses import replace

import torch
from torch.fx import Node

from lazybwd._torch.fx.symbols import Bindings, evaluate, new_symbol
from lazybwd.core.layout import FREE, Layout
from lazybwd.core.values import ArgIndex
from lazybwd.graph import operators
from lazybwd.graph.specs import spec
from lazybwd.passes import build
from lazybwd.passes.build import Draft
from lazybwd.passes.readers import fused_with, input_at, reads_of, takes_strides

aten = torch.ops.aten

_CACHED_LINES = 4096
"""256 KiB, which a core's second-level cache holds."""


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
            build.symbol_input(graph, str(symbol), symbol)
    # A saved tensor has the strides that Inductor's forward chose, and as in stock it is not copied.
    if arg not in draft.saved or backward.stride_sensitive:
        _show_as_traced(draft, node, layout)
    offset = traced.offset if layout.aligned else 1
    node.meta["spec"] = replace(traced, stride=layout.strides(traced.size, iter(free)), offset=offset)


def _show_as_traced(draft: Draft, node: Node, layout: Layout) -> None:
    graph, users, stride, sizes = draft.backward.graph, list(node.users), draft.strides[node.meta["arg"]], draft.sizes
    direct = [read for read in reads_of(node, stride, sizes) if takes_strides(read.reader, read.seen)]
    copy = build.in_memory_as if _is_better_gathered(node, layout, sizes) else build.laid_out_as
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
