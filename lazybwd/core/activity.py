"""What each region did in the latest passes, from which `explain()` works out one steady step.

A pass is some forwards and the backwards that follow them. An event is a tuple of its kind, of costs and of numbers, so
noting one costs an append and keeps no tensor alive. Threads share the clock, which can only blur an estimate.
"""

import enum
import itertools
from collections import deque
from typing import Any

PASSES_KEPT = 130
"""Enough to see a step of 64 micro-batches twice."""
_EVENTS_KEPT = 4096
"""Of one region in one pass. A loop without a backward is one pass that never ends."""


class Kind(enum.Enum):
    """The docstrings say what follows the kind in an event."""

    FORWARD = enum.auto()
    """Its number among all forwards, the values of Dynamo's symbols, a number for its weights, and whether it ran
    inside a backward, as a checkpoint's recomputation does."""
    PLAN = enum.auto()
    """The `PlanCost` of the plan that ran the forward, and the values of its symbols."""
    DEFERRED = enum.auto()
    """The `TailCost` of what the forward left out."""
    COMPUTED = enum.auto()
    """A `TailCost` that was paid after all."""
    CHUNKS = enum.auto()
    """The FLOPs of one call of a head, the bytes of logits that it wrote, and the most that it held."""
    BACKWARD = enum.auto()
    """The variant's `BackwardCost`, its `PlanCost`, the values of its symbols, and the bytes that it did not copy."""
    STAGED = enum.auto()
    """The number of stages, whether hooks freed the gradients in between, and whether they unpack saved tensors."""
    ZEROS = enum.auto()
    """The bytes of the zeros that were given in place of gradients."""


Event = tuple[Any, ...]


class _Clock:
    def __init__(self) -> None:
        self.number, self.has_backward, self.forwards = 0, False, itertools.count()
        self.latest: Activity | None = None
        """That of the region which began a forward or a backward last."""

    def on_forward(self, activity: "Activity", in_backward: bool) -> int:
        if self.has_backward and not in_backward:
            self.number, self.has_backward = self.number + 1, False
        self.latest = activity
        return next(self.forwards)

    def on_backward(self, activity: "Activity") -> None:
        self.has_backward, self.latest = True, activity


_clock = _Clock()


class Activity:
    """There is one for each region, which its trunks share."""

    def __init__(self) -> None:
        self._passes: deque[tuple[int, list[Event]]] = deque(maxlen=PASSES_KEPT)
        self._number, self._events = -1, list[Event]()

    def on_forward(self, symbols: tuple[int, ...], weights: int, in_backward: bool) -> None:
        self.note(Kind.FORWARD, _clock.on_forward(self, in_backward), symbols, weights, in_backward)
        if len(self._events) > _EVENTS_KEPT:
            del self._events[: _EVENTS_KEPT // 2]

    def on_backward(self, *facts: Any) -> None:
        _clock.on_backward(self)
        self.note(Kind.BACKWARD, *facts)

    def note(self, *event: Any) -> None:
        if self._number != _clock.number:
            self._number, self._events = _clock.number, []
            self._passes.append((self._number, self._events))
        if len(self._events) <= 2 * _EVENTS_KEPT:  # One retained graph may take any number of backwards.
            self._events.append(event)

    def passes(self) -> dict[int, list[Event]]:
        """By their numbers."""
        return {number: list(events) for number, events in list(self._passes)}


def note_chunks(flops: int, written: int, held: int) -> None:
    """A head's operator does not know its region."""
    if _clock.latest:
        _clock.latest.note(Kind.CHUNKS, flops, written, held)
