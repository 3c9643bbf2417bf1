"""Gives a real tensor the strides that a graph was traced with."""

from collections.abc import Sequence

import torch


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
