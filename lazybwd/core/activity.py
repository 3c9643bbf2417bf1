"""What each region did in the latest passes, from which `explain()` works out one steady step.

A pass is what happens in one step of the `CLOCK`: some forwards, and the backwards that follow them.
An event is a plain tuple of its kind, costs and numbers, so noting it costs an append and keeps no tensor alive.
"""

import enum
from collections import deque
from typing import Any

from lazybwd.core.clock import CLOCK

PASSES_KEPT = 130
"""Enough to see a step of 64 micro-batches twice."""
_EVENTS_KEPT = 4096
"""The bound for one region in one pass, since a loop without a backward is one pass that never ends."""


class EventKind(enum.Enum):
    """The docstrings say what follows the kind in an event."""

    FORWARD = enum.auto()
    """Its number among all forwards, the values of Dynamo's symbols, a number for its weights, and whether it ran
    inside a backward, as a checkpoint's recomputation does."""
    PLAN = enum.auto()
    """The `PlanCost` of the plan that ran the forward, and the values of its symbols."""
    DEFERRED = enum.auto()
    """The bytes that lazy logits own."""
    COMPUTED = enum.auto()
    """The `HeadCost` of logits that were computed whole, in the forward or for a reader."""
    HEAD_BACKWARD = enum.auto()
    """The `HeadCost` of logits that got a tangent."""
    LONG_WAY = enum.auto()
    """The `HeadCost` of a loss whose backward went through the whole logits, and not by chunks."""
    REDUCED = enum.auto()
    """The `HeadCost` of logits that eager reduced by chunks, and whether the result has a history."""
    CHUNKS = enum.auto()
    """The FLOPs of one call of a head, the bytes of logits that it wrote, and the most that it held."""
    BACKWARD = enum.auto()
    """The variant's `BackwardCost`, its `PlanCost`, the values of its symbols, and the bytes that it did not copy."""
    STAGED = enum.auto()
    """The number of stages, whether hooks freed the gradients in between, and whether they unpack saved tensors."""
    ROWS = enum.auto()
    """For each set of rows its part of the work, then its live rows and all its rows, and whether a forward ran."""
    ZEROS = enum.auto()
    """The bytes of the zeros that were given in place of gradients."""


Event = tuple[Any, ...]
_FORWARD, _BACKWARD = EventKind.FORWARD, EventKind.BACKWARD
_running: list["Activity"] = []
"""The activity of the region that began a forward or a backward last. Empty before the first."""


class Activity:
    """One region's events, pass by pass."""

    def __init__(self) -> None:
        self._passes: deque[tuple[int, list[Event]]] = deque(maxlen=PASSES_KEPT)
        self._step, self._events = -1, list[Event]()

    def note(self, *event: object) -> None:
        if event[0] is _FORWARD or event[0] is _BACKWARD:
            _running[:] = [self]
        if self._step != CLOCK.step:
            self._step, self._events = CLOCK.step, [event]
            self._passes.append((self._step, self._events))
        elif event[0] is _FORWARD and len(self._events) >= _EVENTS_KEPT:
            self._events[:] = [*self._events[_EVENTS_KEPT // 2 :], event]
        elif len(self._events) <= 2 * _EVENTS_KEPT:  # One retained graph may take any number of backwards.
            self._events.append(event)

    def passes(self) -> dict[int, list[Event]]:
        """A copy of each pass's events, by its step of the `CLOCK`."""
        return {number: list(events) for number, events in list(self._passes)}


def note_chunks(flops: int, written: int, held: int) -> None:
    """Notes the event for the running region, because a head's operator does not know its own."""
    for activity in _running:
        activity.note(EventKind.CHUNKS, flops, written, held)
