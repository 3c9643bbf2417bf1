"""The saved values that outlive one part of a split backward, although autograd has freed them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary


class Held(NamedTuple):
    mask: int
    """A bit for each saved value that is here. The others are None."""
    tensors: list[Any]
    """The checked saved values, and then their version sentinels."""
    unchecked: list[Any]


class Leftovers:
    def __init__(self, held: Held, outputs: Sequence[torch.Tensor] | None) -> None:
        """If `outputs` are given, the values last only as long as one of those does, as they would in eager."""
        self._held = held if outputs is None else None
        self._by_output = WeakIdKeyDictionary()
        for output in outputs or ():
            self._by_output[output] = held

    def get(self) -> Held | None:
        return self._held or next(self._by_output.values(), None)
