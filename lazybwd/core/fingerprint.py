"""Tells whether a tensor's values have changed, without a copy of it and whether or not its version has moved."""

import functools

import torch

_WORD = 8
_COLUMNS, _ROWS = 4093, 255
"""The words are laid out in blocks of this shape, and each column of a block is summed. The width is prime, so that
values which change places also change columns. The height is odd, so that flipped signs do not cancel."""
_SAMPLES = 64


def fingerprint(tensor: torch.Tensor) -> torch.Tensor:
    """One integer, from one pass over every bit in its place. Compare it only between tensors with equal strides.

    Integers add up exactly in any order, and as bits a NaN or an infinity equals itself and hides nothing else.
    """
    data = _in_memory_order(_plain(tensor)).view(torch.uint8)
    if end := len(data) - len(data) % (_WORD * _COLUMNS):
        rows = data[:end].view(torch.int64).view(-1, _COLUMNS)
        last = len(rows) - len(rows) % _ROWS
        blocks, rest = rows[:last].view(-1, _ROWS, _COLUMNS).sum(1).view(-1), rows[last:].sum(0)
        data = torch.cat([blocks.view(torch.int32), rest.view(torch.int32), data[end:]])
    elif data.numel() and not len(data) % 2:
        # `long()` makes 8 bytes of each element, which in a tiny model would set the peak. This halves their number.
        data = data.view(torch.int16)
    # Not linear, so that changes which balance each other do not cancel.
    return data.long().cumsum_(0).pow_(3).sum()


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().resolve_conj().resolve_neg()


def _in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor's elements as an aligned vector. That is a view, unless there are gaps between them."""
    if not tensor.numel():
        return tensor.new_empty(0)
    if not tensor.is_contiguous():
        dims = sorted(((step, size) for step, size in zip(tensor.stride(), tensor.shape) if step), reverse=True)
        tensor = tensor.as_strided([size for _, size in dims], [step for step, _ in dims]).contiguous()
    vector = tensor.view(-1)
    is_aligned = vector.stride() == (1,) and not vector.storage_offset() * vector.element_size() % _WORD
    return vector if is_aligned else vector.clone(memory_format=torch.contiguous_format)


def sample(tensor: torch.Tensor) -> torch.Tensor:
    """The bytes of a few elements from every dimension, for where a pass over all would take as long as the work."""
    few = _plain(tensor.as_strided(*_grid(tensor.shape, tensor.stride())))
    return few.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


@functools.lru_cache(256)
def _grid(shape: tuple[int, ...], stride: tuple[int, ...]) -> tuple[list[int], list[int]]:
    per_dimension = max(2, round(_SAMPLES ** (1 / max(1, sum(size > 1 for size in shape)))))
    counts = [min(size, per_dimension) for size in shape]
    return counts, [max(0, size - 1) // max(1, n - 1) * step for size, n, step in zip(shape, counts, stride)]
