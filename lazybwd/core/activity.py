"""What each region did in the latest passes, from which `explain()` works out one steady step.

A pass is some forwards and the backwards that follow them. An event is a tuple of its kind, of costs and of numbers, so
noting one costs an append and keeps no tensor alive. Threads share the clock, which can only blur an estimate.
"""

import enum
import itertools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from lazybwd.core.costs import BackwardCost, PlanCost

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
    """The bytes that lazy logits own."""
    COMPUTED = enum.auto()
    """The `HeadCost` of logits that were computed whole, in the forward or for a reader."""
    HEAD_BACKWARD = enum.auto()
    """The `HeadCost` of logits that got a tangent."""
    LONG_WAY = enum.auto()
    """The `HeadCost` of a loss whose backward went through the whole logits, and not by chunks."""
    CHUNKS = enum.auto()
    """The FLOPs of one call of a head, the bytes of logits that it wrote, and the most that it held."""
    BACKWARD = enum.auto()
    """The variant's `BackwardCost`, its `PlanCost`, the values of its symbols, and the bytes that it did not copy."""
    STAGED = enum.auto()
    """The number of stages, whether hooks freed the gradients in between, and whether they unpack saved tensors."""
    ZEROS = enum.auto()
    """The bytes of the zeros that were given in place of gradients."""


Event = tuple[Any, ...]
Run = Callable[..., Any]
_FORWARD, _BACKWARD = Kind.FORWARD, Kind.BACKWARD


class Activity:
    """There is one for each region."""

    def __init__(self) -> None:
        self._passes: deque[tuple[int, list[Event]]] = deque(maxlen=PASSES_KEPT)
        self._number, self._events = -1, list[Event]()

    def note(self, *event: Any) -> None:
        if self._number != CLOCK.number:
            self._number, self._events = CLOCK.number, [event]
            self._passes.append((self._number, self._events))
        elif len(self._events) < _EVENTS_KEPT:
            self._events.append(event)
        elif event[0] is _FORWARD:
            self._events[:] = [*self._events[_EVENTS_KEPT // 2 :], event]
        elif len(self._events) <= 2 * _EVENTS_KEPT:  # One retained graph may take any number of backwards.
            self._events.append(event)

    def passes(self) -> dict[int, list[Event]]:
        """By their numbers."""
        return {number: list(events) for number, events in list(self._passes)}


class _Clock:
    """Every step runs its methods, and each further Python call in them adds about 0.4% to a tiny region's step."""

    def __init__(self) -> None:
        self.number, self._has_backward, self._forwards = 0, False, itertools.count()
        self.latest: Activity | None = None
        """That of the region which began a forward or a backward last."""

    def noting_forwards(
        self, run: Run, activity: Activity, sizes: Sequence[int], weight: int | None, backward_id: Callable[[], int]
    ) -> Run:
        """Wraps what runs a region. `sizes` are the positions of its symbols, and `weight` that of a parameter."""

        def note_and_run(*inputs: Any) -> Any:
            in_backward, self.latest = backward_id() != -1, activity
            if self._has_backward and not in_backward:
                self.number, self._has_backward = self.number + 1, False
            symbols = tuple(map(inputs.__getitem__, sizes)) if sizes else ()
            weights = 0 if weight is None else id(inputs[weight])
            activity.note(_FORWARD, next(self._forwards), symbols, weights, in_backward)
            return run(*inputs)

        return note_and_run

    def on_backward(
        self, activity: Activity, cost: BackwardCost, plan: PlanCost | None, symbols: Sequence[int], not_copied: int
    ) -> None:
        self._has_backward, self.latest = True, activity
        activity.note(_BACKWARD, cost, plan, symbols, not_copied)


CLOCK = _Clock()


def note_chunks(flops: int, written: int, held: int) -> None:
    """A head's operator does not know its region."""
    if CLOCK.latest:
        CLOCK.latest.note(Kind.CHUNKS, flops, written, held)
