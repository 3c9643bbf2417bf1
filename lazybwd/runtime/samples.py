"""Notices a change to the large inputs and outputs that a backward recomputes from, even if it moves no version.

Copying those would cost the memory that a later plan is meant to save. An optimiser or a refill changes nearly every
element, so a few of them show it.
"""

from collections.abc import Sequence
from typing import Any

import torch

from lazybwd.core.signature import SavedIndex

_ELEMENTS = 64
_SHORT = 4096
"""A vector up to this length is not sampled. Unless eager reads it too, the backward has a copy."""


class Samples:
    def __init__(self, saved: Sequence[Any], indices: Sequence[SavedIndex]) -> None:
        self._bytes = {i: _diagonal(saved[i]) for i in indices if saved[i].dim() > 1 or saved[i].numel() > _SHORT}

    def changed(self, saved: Sequence[Any], read: int) -> list[SavedIndex]:
        """Among the saved values with a bit in `read`. This waits for the device."""
        return [i for i, before in self._bytes.items() if read >> i & 1 and not before.equal(_diagonal(saved[i]))]


def _diagonal(tensor: torch.Tensor) -> torch.Tensor:
    """A copy of some elements from one corner to the other, as bytes, so that a NaN equals itself."""
    count = min(_ELEMENTS, max(tensor.shape), tensor.numel())
    step = sum(max(0, size - 1) // max(1, count - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.detach().as_strided((count,), (step,)).clone(memory_format=torch.contiguous_format).view(torch.uint8)
