"""Refuses a backward if a head's weight or hidden state has changed since the forward, without moving its version.

Eager would multiply the forward's softmax by the new values. A head has neither that softmax nor the old values any
more, so it cannot do the same.
"""

import weakref

import torch
from torch import Tensor

from lazybwd._torch.fx import operators

_WORD = 8
SUMS = 4093
"""A prime, so that the words of rows which change places go into other sums."""

_summed: "weakref.WeakSet[torch.UntypedStorage]" = weakref.WeakSet()
"""A saved-tensor hook may hand the backward other memory, with rounded values. No write has reached that."""


def _sums(matrix: Tensor) -> Tensor:
    """Integers add up exactly in any order, and a NaN equals itself."""
    data = (matrix.t() if matrix.t().is_contiguous() else matrix).contiguous().view(-1).view(torch.uint8)
    if data.storage_offset() % _WORD:
        data = data.clone()
    end = len(data) - len(data) % (_WORD * SUMS)
    rest = torch.nn.functional.pad(data[end:], (0, end + _WORD * SUMS - len(data)))
    return data[:end].view(torch.int64).view(-1, SUMS).sum(0) + rest.view(torch.int64)


def note(matrix: Tensor) -> Tensor:
    """The sums that `CHECK` takes."""
    _summed.add(matrix.untyped_storage())
    return _sums(matrix)


def _check(tangent: Tensor, matrix: Tensor, sums: Tensor, what: str) -> Tensor:
    """Returns the tangent, so that the check runs only for a gradient that needs it. Zeros stand for no tangent."""
    if matrix.untyped_storage() in _summed:
        operators.ASSERT_TENSOR(
            (_sums(matrix) == sums).all() | (tangent == 0).all(),
            f"lazybwd computed a loss head by chunks, and its {what} has been changed in place since that forward. "
            "Change it after the backward, or pass the option chunk_loss=False.",
        )
    return tangent.clone(memory_format=torch.contiguous_format)


CHECK = operators.define(
    "check_values",
    "(Tensor tangent, Tensor matrix, Tensor sums, str what) -> Tensor",
    _check,
    lambda tangent, *_: tangent.new_empty(tangent.shape),
)
torch.library.register_vmap(CHECK, lambda _, dims, *arguments: (CHECK(*arguments), dims[0]))
