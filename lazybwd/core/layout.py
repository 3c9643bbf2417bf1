"""Strides: a canonical layout, equal for tensors that a kernel reads the same way, and copies into other strides."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from lazybwd.core.values import Expr

ALIGNMENT = 16
"""Bytes: the widest load of a GPU's kernels."""
PACKED = 0
"""The dimension starts where the next inner one ends."""
FREE = -1
"""The dimension's stride is an argument of the kernel."""


@dataclass(frozen=True)
class Layout:
    order: tuple[int, ...]
    """The dimensions that move through memory, innermost first. Size-1 and expanded ones do not."""
    steps: tuple[int, ...]
    """For each of `order`: PACKED, FREE, or its stride."""
    expanded: tuple[int, ...] = ()
    aligned: bool = True

    @staticmethod
    def of(size: Sequence[int], stride: Sequence[int], *, aligned: bool = True, dynamic: bool = False) -> "Layout":
        """The one constructor. A `dynamic` layout holds no number that could change with the sizes."""
        wide = [dim for dim in reversed(range(len(size))) if size[dim] > 1]
        order = sorted((dim for dim in wide if stride[dim]), key=lambda dim: stride[dim])
        steps, end = [], 1
        for dim in order:
            steps.append(PACKED if stride[dim] == end else FREE if dynamic else stride[dim])
            end = stride[dim] * size[dim]
        return Layout(tuple(order), tuple(steps), tuple(sorted(dim for dim in wide if not stride[dim])), aligned)

    def free_strides(self, stride: Sequence[int]) -> list[int]:
        """What a tensor with this layout passes for the FREE steps."""
        return [stride[dim] for dim, step in zip(self.order, self.steps) if step == FREE]

    def strides(self, size: Sequence[Expr], free: Iterator[Expr]) -> tuple[Expr, ...]:
        """The inverse of `of`, for numbers or symbols. Takes one of `free` for each FREE step."""
        stride: dict[int, Expr] = dict.fromkeys(self.expanded, 0)
        end = 1
        for dim, step in zip(self.order, self.steps):
            stride[dim] = end if step == PACKED else next(free) if step == FREE else step
            end = stride[dim] * size[dim]
        for dim in reversed(range(len(size))):
            if dim not in stride:
                stride[dim] = stride[dim + 1] * size[dim + 1] if dim + 1 < len(size) else 1
        return tuple(stride[dim] for dim in range(len(size)))

    def describe(self) -> str:
        words = []
        outermost_first = list(reversed(self.order))
        if outermost_first != sorted(outermost_first):
            if len(self.order) >= 3 and outermost_first == [*sorted(set(self.order) - {1}), 1] and max(self.order) > 2:
                words.append("channels_last")
            else:
                swapped = sum(a != b for a, b in zip(outermost_first, sorted(outermost_first)))
                words.append("transposed" if swapped == 2 else f"permuted to {tuple(outermost_first)}")
        if self.expanded:
            words.append(f"expanded along {self.expanded}")
        if any(self.steps):
            words.append("sliced")
        if not self.aligned:
            words.append("misaligned")
        return ", ".join(words) or "contiguous"


def restrided(tensor: torch.Tensor, stride: Sequence[int]) -> torch.Tensor:
    """The tensor itself, a view of it if only strides that are never stepped along differ, or else a copy."""
    actual = tensor.stride()
    if actual == stride:
        return tensor
    if all(size == 1 or have == want for size, have, want in zip(tensor.shape, actual, stride)):
        return tensor.as_strided(tensor.shape, stride)
    return copied(tensor, stride)


def copied(tensor: torch.Tensor, stride: Sequence[int]) -> torch.Tensor:
    """A copy with these strides. Along a stride of 0 it takes only the first element."""
    expanded = [dim for dim, size in enumerate(tensor.shape) if size > 1 and stride[dim] == 0]
    distinct = tensor
    for dim in expanded:
        distinct = distinct.narrow(dim, 0, 1)
    copy = torch.empty_strided(distinct.shape, stride, dtype=tensor.dtype, device=tensor.device).copy_(distinct)
    return copy.expand(tensor.shape) if expanded else copy
