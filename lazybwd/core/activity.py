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
Run = Callable[..., Any]
_FORWARD, _BACKWARD = Kind.FORWARD, Kind.BACKWARD


class _Clock:
    def __init__(self) -> None:
        self.number, self.has_backward, self.forwards = 0, False, itertools.count()
        self.latest: Activity | None = None
        """That of the region which began a forward or a backward last."""


_clock = _Clock()


class Activity:
    """There is one for each region, which its trunks share.

    What runs at every step repeats `note`, because each Python call adds about 0.4% to the step of a tiny region.
    """

    def __init__(self) -> None:
        self._passes: deque[tuple[int, list[Event]]] = deque(maxlen=PASSES_KEPT)
        self._number, self._events = -1, list[Event]()

    def noting_forwards(
        self, run: Run, sizes: Sequence[int], weight: int | None, current_backward: Callable[[], int]
    ) -> Run:
        """Wraps what runs the region. `sizes` are the positions of its symbols, and `weight` that of a parameter."""

        def note_and_run(*inputs: Any) -> Any:
            in_backward, _clock.latest = current_backward() != -1, self
            if _clock.has_backward and not in_backward:
                _clock.number, _clock.has_backward = _clock.number + 1, False
            symbols = tuple(map(inputs.__getitem__, sizes)) if sizes else ()
            event = (_FORWARD, next(_clock.forwards), symbols, 0 if weight is None else id(inputs[weight]), in_backward)
            if self._number != _clock.number:
                self._number, self._events = _clock.number, [event]
                self._passes.append((self._number, self._events))
            else:
                self._events.append(event)
                if len(self._events) > _EVENTS_KEPT:
                    del self._events[: _EVENTS_KEPT // 2]
            return run(*inputs)

        return note_and_run

    def on_backward(self, cost: BackwardCost, plan: PlanCost | None, symbols: Sequence[int], not_copied: int) -> None:
        _clock.has_backward, _clock.latest = True, self
        if self._number == _clock.number and len(self._events) <= _EVENTS_KEPT:
            self._events.append((_BACKWARD, cost, plan, symbols, not_copied))
        else:
            self.note(_BACKWARD, cost, plan, symbols, not_copied)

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
