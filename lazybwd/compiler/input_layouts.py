"""How a backward's real inputs lie, beside how they were traced, and which are better copied."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lazybwd.compiler.plan import Plan, Saved
from lazybwd.compiler.variant import Call
from lazybwd.core.layout import ALIGNMENT, Layout
from lazybwd.passes import copying


@dataclass(frozen=True)
class Arrival:
    position: int
    size: tuple[int, ...]
    stride: tuple[int, ...]
    traced_stride: tuple[int, ...]
    offset: int
    """In bytes."""
    layout: Layout | None
    """None if a kernel for the traced strides reads it correctly."""
    rows_aligned: tuple[bool, ...]
    """On a GPU, whether its own strides keep every row aligned, and whether the traced ones do."""

    @property
    def aligned(self) -> bool:
        return self.offset % ALIGNMENT == 0

    @property
    def facts(self) -> Hashable:
        """All that the choice between copying and reading in place depends on."""
        return self.position, self.layout, bool(self.offset), self.aligned, self.rows_aligned


def arrivals(plan: Plan, reads: Sequence[int], saved: Saved, parts: Sequence[Any]) -> list[Arrival]:
    """One for each tangent in `reads`, and for each saved tensor there that has other strides than were traced."""
    read, found = set(reads), []
    traced_strides = plan.unsettled_strides(saved.symbols)
    if saved.strides != traced_strides:
        for position, size, stride, traced in zip(
            plan.unsettled, plan.unsettled_sizes(saved.symbols), saved.strides, traced_strides
        ):
            if position in read and stride != traced:
                found.append(_arrival(plan, position, size, stride, traced, 0))
    for position, part in enumerate(parts, plan.num_saved):
        if position in read and isinstance(part, torch.Tensor):
            size, traced = tuple(part.shape), plan.specs[position]
            traced_stride = _dense_strides(size, traced.dense_order()) if traced.dynamic else traced.stride
            found.append(_arrival(plan, position, size, part.stride(), traced_stride, part.storage_offset()))  # type: ignore[arg-type]
    return found


def _arrival(
    plan: Plan, position: int, size: tuple[int, ...], stride: tuple[int, ...], traced: tuple[int, ...], offset: int
) -> Arrival:
    spec = plan.specs[position]
    offset *= spec.dtype.itemsize
    aligned = spec.device.type == "cpu" or offset % ALIGNMENT == 0  # The CPU's kernels load unaligned anyway.
    differs = not aligned or any(n > 1 and have != want for n, have, want in zip(size, stride, traced))
    layout = Layout.of(size, stride, aligned=aligned, dynamic=spec.dynamic) if differs and all(size) else None
    strides = (stride, traced) if layout and spec.device.type != "cpu" else ()
    rows = tuple(all(step == 1 or step * spec.dtype.itemsize % ALIGNMENT == 0 for step in each) for each in strides)
    return Arrival(position, size, stride, traced, offset, layout, rows)


def _dense_strides(size: Sequence[int], order: Sequence[int] | None) -> tuple[int, ...]:
    stride, end = [0] * len(size), 1
    for dim in reversed(order or range(len(size))):
        stride[dim], end = end, end * max(size[dim], 1)
    return tuple(stride)


def must_be_copied(arrival: Arrival, call: Call) -> bool:
    return bool(arrival.offset) and copying.needs_own_storage(call.pruned.graph, arrival.position, arrival.aligned)


def is_better_copied(plan: Plan, arrival: Arrival, call: Call) -> bool:
    """The default rule. A copy shares the dense variant, so it wins unless reading in place saves work."""
    if arrival.position < plan.num_saved:
        return False
    graph, position, sizes = call.pruned.graph, arrival.position, plan.symbols.bind(call.symbols)
    if copying.is_copied_anyway(graph, position, arrival.stride, sizes):
        return True
    if plan.specs[position].device.type == "cpu" or arrival.layout is None:
        return False
    return copying.moves_more_bytes(graph, position, arrival.layout) or copying.loses_an_aligned_matmul(
        graph, position, arrival.stride, arrival.traced_stride, arrival.offset, sizes
    )
