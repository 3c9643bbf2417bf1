"""What a region offers to whoever watches its outputs: which of them get tangents, and a place to wrap them."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from lazybwd._torch.aot.traced import Traced
from lazybwd.core.signature import bits, mask_of

Wrap = Callable[[int, torch.Tensor], torch.Tensor]
"""From an output's index and its values to what takes its place."""


class _Request(threading.local):
    outputs = 0
    wrap: Wrap

    def set(self, outputs: int, wrap: Wrap) -> None:
        self.outputs, self.wrap = outputs, wrap

    def take(self) -> int:
        outputs, self.outputs = self.outputs, 0
        return outputs


class Observer:
    def __init__(self, traced: Traced) -> None:
        self._slots, self._tangents, self._request = traced.slots, 0, _Request()

    def on_backward(self, defined_tangents: int) -> None:
        self._tangents |= defined_tangents

    def take_tangents(self) -> int | None:
        """A bit for each output that has had a tangent since the last call, or None if no tangent has come."""
        if not (slots := self._tangents):
            return None
        self._tangents = 0
        found = [self._slots[slot] for slot in bits(slots, len(self._slots))]
        return mask_of(each.index for each in found if each.role != "input")

    def wrapping(self, outputs: int, wrap: Wrap, run: Callable[..., Any], inputs: Sequence[Any]) -> Any:
        """Runs the region. Its node returns those outputs wrapped, so hooks on a wrapper are hooks on the output."""
        self._request.set(outputs, wrap)
        try:
            return run(*inputs)
        finally:
            vars(self._request).clear()

    def replaced(self, results: Sequence[Any]) -> tuple[Any, ...] | None:
        """The results of the region's node, if any are to be wrapped."""
        if not self._request.outputs:
            return None
        outputs, replaced = self._request.take(), list(results)
        for slot in self._slots:
            if slot.role == "output" and outputs >> slot.index & 1:
                replaced[slot.position] = self._request.wrap(slot.index, results[slot.position])
        return tuple(replaced)
