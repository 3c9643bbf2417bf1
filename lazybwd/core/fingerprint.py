"""Tells whether a tensor's values have changed, without a copy of it and whether or not its version has moved."""

import functools

import torch

_WORD = 8
_COLUMNS = 509
"""The words are laid out in rows of this width, and each row and column is summed. It is prime, so that values which
change places also change columns."""
_AS_IT_IS = 1024
"""Up to so many bytes are their own fingerprint, which is quicker."""
_SAMPLES = 64


def fingerprint(tensor: torch.Tensor) -> torch.Tensor:
    """It depends on every bit of every element, and on their order. Compare two of tensors with the same strides.

    Integers add up exactly in any order, and as bits a NaN or an infinity equals itself and hides nothing else.
    """
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.nbytes <= _AS_IT_IS:
        return tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
    data = _in_memory_order(tensor).view(torch.uint8)
    end = len(data) - len(data) % (_WORD * _COLUMNS)
    rows = data[:end].view(torch.int64).view(-1, _COLUMNS)
    sums = torch.cat([rows.sum(0).view(torch.int32), rows.sum(1).view(torch.int32), data[end:]])
    return sums.cumsum(0).pow_(3).sum()  # Not linear, so that changes which balance each other do not cancel.


def _in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """Its elements as an aligned vector. That is a view, unless there are gaps between them."""
    dims = sorted(((step, size) for step, size in zip(tensor.stride(), tensor.shape) if step), reverse=True)
    vector = tensor.as_strided([size for _, size in dims], [step for step, _ in dims]).contiguous().view(-1)
    is_aligned = vector.stride() == (1,) and not vector.storage_offset() * vector.element_size() % _WORD
    return vector if is_aligned else vector.clone(memory_format=torch.contiguous_format)


def thinned(tensor: torch.Tensor) -> torch.Tensor:
    """A view of a few elements that span every dimension, for where a pass over all would take as long as the work."""
    return tensor.as_strided(*_grid(tensor.shape, tensor.stride()))


@functools.lru_cache(256)
def _grid(shape: tuple[int, ...], stride: tuple[int, ...]) -> tuple[list[int], list[int]]:
    per_dimension = max(2, round(_SAMPLES ** (1 / max(1, sum(size > 1 for size in shape)))))
    counts = [min(size, per_dimension) for size in shape]
    return counts, [max(0, size - 1) // max(1, n - 1) * step for size, n, step in zip(shape, counts, stride)]
