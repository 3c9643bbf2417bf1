"""How a backward's real inputs lie, beside how they were traced, and which are better copied."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lazybwd.layout import Layout
from lazybwd.passes import tangent_layout
from lazybwd.plan import Plan, Saved
from lazybwd.variant import Call

_ALIGNMENT = 16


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

    @property
    def aligned(self) -> bool:
        return self.offset % _ALIGNMENT == 0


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
    aligned = spec.device.type == "cpu" or offset % _ALIGNMENT == 0  # The CPU's kernels load unaligned anyway.
    differs = not aligned or any(n > 1 and have != want for n, have, want in zip(size, stride, traced))
    layout = Layout.of(size, stride, aligned=aligned, dynamic=spec.dynamic) if differs and all(size) else None
    return Arrival(position, size, stride, traced, offset, layout)


def _dense_strides(size: Sequence[int], order: Sequence[int] | None) -> tuple[int, ...]:
    stride, end = [0] * len(size), 1
    for dim in reversed(order or range(len(size))):
        stride[dim], end = end, end * max(size[dim], 1)
    return tuple(stride)


def must_be_copied(arrival: Arrival, call: Call) -> bool:
    return bool(arrival.offset) and tangent_layout.needs_own_storage(
        call.pruned.graph, arrival.position, arrival.aligned
    )


def is_better_copied(plan: Plan, arrival: Arrival, call: Call) -> bool:
    """The default rule. A copy shares the dense variant, so it wins whenever the variant would make one itself."""
    if arrival.position < plan.num_saved:
        return False
    sizes = plan.symbols.bind(call.symbols)
    return tangent_layout.is_copied_anyway(call.pruned.graph, arrival.position, arrival.stride, sizes)
