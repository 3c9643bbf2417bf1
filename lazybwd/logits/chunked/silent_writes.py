"""Refuses a backward if a head's weight or hidden state has changed since the forward, without moving its version.

Eager would multiply the forward's softmax by the new values. A head has neither that softmax nor the old values any
more, so it cannot do the same.
"""

import weakref

import torch
from torch import Tensor

from lazybwd._torch.fx.nodes import ASSERT_TENSOR
from lazybwd.core.fingerprint import fingerprint
from lazybwd.graph import operators

_noted: "weakref.WeakSet[torch.UntypedStorage]" = weakref.WeakSet()
"""A saved-tensor hook may hand the backward other memory, with rounded values. No write has reached that copy."""


def note(matrix: Tensor) -> Tensor:
    """The fingerprint that `CHECK` takes."""
    _noted.add(matrix.untyped_storage())
    return fingerprint(matrix)


def assert_unchanged(tangent: Tensor, matrix: Tensor, before: Tensor, what: str) -> None:
    """A tangent of zeros stands for an undefined tangent, and passes."""
    if matrix.untyped_storage() in _noted:
        ASSERT_TENSOR(
            (fingerprint(matrix) == before) | (tangent == 0).all(),
            f"lazybwd computed a loss head by chunks, and its {what} has been changed in place since that forward. "
            "Change it after the backward, or pass the option chunk_loss=False.",
        )


def _check(tangent: Tensor, matrix: Tensor, before: Tensor, what: str) -> Tensor:
    """Returns the tangent, so that the check runs only for a gradient that needs it."""
    assert_unchanged(tangent, matrix, before, what)
    return tangent.clone(memory_format=torch.contiguous_format)


CHECK = operators.define(
    "check_values",
    "(Tensor tangent, Tensor matrix, Tensor before, str what) -> Tensor",
    _check,
    lambda tangent, *_: tangent.new_empty(tangent.shape),
)
torch.library.register_vmap(CHECK, lambda _, dims, *arguments: (CHECK(*arguments), dims[0]))
