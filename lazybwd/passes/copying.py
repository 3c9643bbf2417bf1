"""Says when a tangent is better copied before the call, as stock copies it, than read in place."""

import math
from collections.abc import Sequence

import torch
from torch.fx import Node

from lazybwd._torch.fx.symbols import Bindings
from lazybwd.core.layout import ALIGNMENT, PACKED, Layout
from lazybwd.graph import operators
from lazybwd.graph.spec_graph import SpecGraph, spec
from lazybwd.passes.readers import fused_with, input_at, readers, takes_strides


def is_copied_anyway(backward: SpecGraph, arg: int, stride: Sequence[int], sizes: Bindings) -> bool:
    """Whether some reader needs it in memory as traced. One copy before the call then serves them all."""
    node = input_at(backward, arg)
    return spec(node).dtype.is_complex or not all(
        operators.fuses(user) or takes_strides(user, view) for _, user, view in readers(node, stride, sizes)
    )


def needs_own_storage(backward: SpecGraph, arg: int, aligned: bool) -> bool:
    """Whether a reader would mind that it starts within its storage: `as_strided` counts from the start."""
    users = [user for _, user, _ in readers(input_at(backward, arg), None, {})]
    return any(
        operators.reads_storage(user)
        or not (aligned or user.op == "output" or operators.fuses(user) or operators.is_matmul(user))
        for user in users
    ) or (not aligned and spec(input_at(backward, arg)).dtype.is_complex)


def loses_an_aligned_matmul(
    backward: SpecGraph, arg: int, stride: Sequence[int], traced: Sequence[int], offset: int, sizes: Bindings
) -> bool:
    """cuBLAS has its fast kernels only for matrices whose rows all start at a multiple of 16 bytes.

    `traced` are the strides that a copy would have, and `offset` is in bytes.
    """
    node = input_at(backward, arg)

    def alignment(view: torch.Tensor, start: int) -> int:
        steps = [step for n, step in zip(view.shape, view.stride()) if n > 1 and step != 1]
        return math.gcd(ALIGNMENT, start, *(n * spec(node).dtype.itemsize for n in (view.storage_offset(), *steps)))

    return any(
        alignment(view, offset) < alignment(copy, 0)
        for (_, user, view), (_, _, copy) in zip(readers(node, stride, sizes), readers(node, traced, sizes))
        if operators.is_matmul(user) and view is not None and copy is not None
    )


def moves_more_bytes(backward: SpecGraph, arg: int, layout: Layout) -> bool:
    """Whether the Triton kernels that read it in place would move more than a copy and the dense variant's do."""
    node = input_at(backward, arg)
    if not layout.order:
        return False
    has_gaps = layout.steps[0] != PACKED
    if has_gaps and len(list(readers(node, None, {}))) > 1:
        return True  # Each kernel that reads it fetches the gaps between its elements too.
    traced = spec(node)
    order = [dim for dim in traced.dense_order() or range(len(traced.size)) if dim in layout.order]
    # Inductor fuses a reduction with the users of its result only if they all walk memory in one order.
    return (has_gaps or order[-1] != layout.order[0]) and _meets_its_own_reduction(node)


def _meets_its_own_reduction(node: Node) -> bool:
    """As in the backward of a norm or a softmax. The sum for a bias goes straight out."""
    whole, reduced = {node}, set[Node]()
    for each in sorted(fused_with(node)):
        from_whole, from_reduced = (not group.isdisjoint(each.all_input_nodes) for group in (whole, reduced))
        if from_whole and from_reduced:
            return True
        (reduced if from_reduced or operators.reduces(each) else whole).add(each)
    return False
