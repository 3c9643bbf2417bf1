"""Sums the columns of a large tensor in blocks of rows, as the gradients of a bias or a norm's weight need on a CPU.

Inductor's CPU kernel walks all the rows for one vector of columns, and then again for the next. Each walk uses a part
of one cache line in every row, and a tangent that is read in place may have its rows further apart still. A block of
rows stays in the cache from one walk to the next.
"""

from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, Node

from lazybwd._torch.fx.nodes import aten
from lazybwd.graph import operators
from lazybwd.graph.specs import TensorSpec, spec
from lazybwd.graph.walks import ancestors
from lazybwd.passes.build import Draft

_LARGE_BYTES = 8 * 1024 * 1024
_BLOCK_ROWS = range(64, 15, -1)
"""In order of preference."""


def sum_in_blocks(draft: Draft) -> None:
    graph = draft.backward.graph
    for total in graph.find_nodes(op="call_function", target=aten.sum.dim_IntList):
        arguments: Any = total.args
        value, traced = arguments[0], spec(arguments[0])
        if total.kwargs or not arguments[1] or not _is_large(traced):
            continue
        dims = sorted(dim % len(traced.size) for dim in arguments[1])
        rows = next((rows for rows in _BLOCK_ROWS if traced.size[dims[-1]] % rows == 0), None)
        if rows and dims == list(range(len(dims))) and len(dims) < len(traced.size) and traced.stride[-1] == 1:
            with graph.inserting_before(total):
                blocks = _block_sums(graph, value, dims[-1], rows)
            total.update_arg(0, blocks)
            _hoist(blocks)


def _is_large(traced: object) -> bool:
    """Half precision is left alone, because each block's sum would be rounded."""
    if not isinstance(traced, TensorSpec) or traced.dynamic or traced.device.type != "cpu":
        return False
    return traced.dtype in (torch.float32, torch.float64) and traced.nbytes({}) >= _LARGE_BYTES


def _block_sums(graph: Graph, value: Node, dim: int, rows: int) -> Node:
    traced = spec(value)
    before, after = (*traced.size[:dim], traced.size[dim] // rows), traced.size[dim + 1 :]
    blocks = graph.call_function(aten.reshape.default, (value, [*before, rows, *after]))
    blocks.meta["spec"] = replace(traced, size=(*before, rows, *after)).contiguous()
    sums = graph.call_function(aten.sum.dim_IntList, (blocks, [dim + 1]))
    sums.meta["spec"] = replace(traced, size=(*before, *after)).contiguous()
    return sums


def _hoist(sums: Node) -> None:
    """Moves the sums as early as they can run. The input's gradient may then take the memory of what they read."""
    behind = ancestors(sums.all_input_nodes, through=operators.is_inlined)
    fused = {sums, *filter(operators.is_inlined, behind)}
    last = max([*behind - fused, *sums.graph.find_nodes(op="placeholder")])
    for node in sorted(fused):
        if node > last:
            last.append(node)
            last = node
