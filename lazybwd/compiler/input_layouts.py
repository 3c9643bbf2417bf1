"""The real strides of a backward's arguments beside the traced ones, and the rule for copying them."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lazybwd.compiler.backward_args import BackwardArgs, SavedMetadata
from lazybwd.compiler.variant import Call
from lazybwd.core.layout import ALIGNMENT, Layout
from lazybwd.core.signature import ArgIndex
from lazybwd.graph.specs import TensorSpec
from lazybwd.passes import copying

Ints = tuple[int, ...]


@dataclass(frozen=True)
class InputLayout:
    arg: ArgIndex
    size: Ints
    stride: Ints
    traced_stride: Ints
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
        return self.arg, self.layout, bool(self.offset), self.aligned, self.rows_aligned


def of_call(args: BackwardArgs, reads: Sequence[ArgIndex], metadata: SavedMetadata, parts: Any) -> list[InputLayout]:
    """One for each tangent in `reads`, and for each saved tensor there that has other strides than were traced."""
    read, found = set(reads), []
    traced_strides = args.dynamic_saved_strides(metadata.symbols)
    if metadata.strides != traced_strides:
        sizes = args.dynamic_saved_sizes(metadata.symbols)
        for arg, size, stride, traced in zip(args.dynamic_saved, sizes, metadata.strides, traced_strides):
            if arg in read and stride != traced:
                found.append(_layout(arg, args.specs[arg], size, stride, traced, 0))
    for arg, part in zip(args.tangents, parts):
        if arg in read and isinstance(part, torch.Tensor):
            size, spec = tuple(part.shape), args.specs[arg]
            traced = _dense_strides(size, spec.dense_order()) if spec.dynamic else spec.stride
            found.append(_layout(arg, spec, size, part.stride(), traced, part.storage_offset()))  # type: ignore[arg-type]
    return found


def _layout(arg: ArgIndex, spec: TensorSpec, size: Ints, stride: Ints, traced: Ints, offset: int) -> InputLayout:
    offset *= spec.dtype.itemsize
    aligned = spec.device.type == "cpu" or offset % ALIGNMENT == 0  # The CPU's kernels load unaligned anyway.
    differs = not aligned or any(n > 1 and have != want for n, have, want in zip(size, stride, traced))
    layout = Layout.of(size, stride, aligned=aligned, dynamic=spec.dynamic) if differs and all(size) else None
    strides = (stride, traced) if layout and spec.device.type != "cpu" else ()
    rows = tuple(all(step == 1 or step * spec.dtype.itemsize % ALIGNMENT == 0 for step in each) for each in strides)
    return InputLayout(arg, size, stride, traced, offset, layout, rows)


def _dense_strides(size: Sequence[int], order: Sequence[int] | None) -> tuple[int, ...]:
    stride, end = [0] * len(size), 1
    for dim in reversed(order or range(len(size))):
        stride[dim], end = end, end * max(size[dim], 1)
    return tuple(stride)


def must_be_copied(real: InputLayout, call: Call) -> bool:
    return bool(real.offset) and copying.needs_own_storage(call.pruned.graph, real.arg, real.aligned)


def is_better_copied(args: BackwardArgs, real: InputLayout, call: Call) -> bool:
    """The default rule. A copy shares the dense variant, so it wins unless reading in place saves work."""
    if real.arg not in args.tangents:
        return False
    graph, sizes = call.pruned.graph, args.symbols.bind(call.symbols)
    if copying.is_copied_anyway(graph, real.arg, real.stride, sizes):
        return True
    if args.specs[real.arg].device.type == "cpu" or real.layout is None:
        return False
    return copying.moves_more_bytes(graph, real.arg, real.layout) or copying.loses_an_aligned_matmul(
        graph, real.arg, real.stride, real.traced_stride, real.offset, sizes
    )
