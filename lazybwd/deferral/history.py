"""Which of a region's outputs are watched, and which have gone unread for long enough. Pure: no tensors, no compiler.

A step is a forward that follows a backward, whichever model that was for.
"""

import weakref
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from lazybwd.core.signature import bits, mask_of

QUIET_STEPS = 2
"""An output is watched after this many steps without a tangent. If one comes after N steps, the next wait is 4N."""
WATCHED_STEPS = 5
"""With `QUIET_STEPS`, no longer than a later plan waits, so that the trunk is compiled in that plan's place."""
_EARLY_STEPS = QUIET_STEPS + WATCHED_STEPS
"""In so many, only a warm start defers."""
READS, READ_WINDOW = 3, 6
"""An output that is read in this many steps out of so many is a plain tensor again."""
REST_STEPS = 500
"""It is then watched again after this many steps, and each further time after four times as many."""
MOST_FORWARDS = 16
"""More forwards than this between two backwards are taken for inference."""


class Habit(NamedTuple):
    """How a loop has used a region's outputs since its first step."""

    unread: int
    with_tangents: int
    forwards: int
    """In one step."""

    def fits(self, outputs: int) -> bool:
        return not self.unread & ~outputs and not self.unread & self.with_tangents


@dataclass
class _Output:
    quiet_from: int = 0
    wait: int = QUIET_STEPS
    rest: int = REST_STEPS
    watched_for: int = 0
    reads: list[int] = field(default_factory=list)
    """The latest steps whose output was read."""

    def on_tangent(self, step: int) -> None:
        """It came in the step before `step`."""
        self.wait = max(self.wait, QUIET_STEPS, 4 * (step - 1 - self.quiet_from))
        self.quiet_from, self.watched_for = max(self.quiet_from, step), 0

    def on_watched(self) -> None:
        self.watched_for += 1

    def on_read(self, step: int) -> None:
        if step not in self.reads and step >= self.quiet_from:
            self.reads = [*(each for each in self.reads if abs(step - each) < READ_WINDOW), step]


class NativelyRead(Protocol):
    def is_read(self) -> bool:
        """It looks for the trace of native code, and reports that as a read."""


class History:
    def __init__(self, outputs: int, expected: Habit | None = None) -> None:
        """The outputs that are `expected` to go unread count as unread from the first forward on."""
        self._outputs = {index: _Output() for index in bits(outputs, outputs.bit_length())}
        self._with_tangents = self._watched = 0
        self._forwards = self._usual_forwards = self._last_forwards = 0
        self._watched_values: list[weakref.ref[NativelyRead]] = []
        self.step = 0
        self.gets_tangents = False
        """Whether any output did in the last step."""
        self.without_tangent = outputs
        """A bit for each output that got none in the last step, and that is not known to be read."""
        self.quiet = self.unread = 0
        """Those that may be watched, and those of them that have been for long enough."""
        self._used_early = self._ever_with_tangents = 0
        if expected:
            for index in bits(expected.unread, outputs.bit_length()):
                self._outputs[index] = _Output(wait=0, watched_for=WATCHED_STEPS)
            self._usual_forwards = min(expected.forwards, MOST_FORWARDS)
            self._sort()

    @property
    def habit(self) -> Habit | None:
        """None unless the outputs that are unread now could have been deferred from the first step."""
        is_steady = self.unread and not self.unread & self._used_early
        return Habit(self.unread, self._ever_with_tangents & ~self.unread, self._usual_forwards) if is_steady else None

    def _note_use(self, outputs: int, step: int) -> None:
        if step < _EARLY_STEPS:
            self._used_early |= outputs

    def on_tangents(self, outputs: int) -> None:
        self._with_tangents |= outputs
        self._ever_with_tangents |= outputs
        self._note_use(outputs, self.step)

    def on_watched(self, outputs: int) -> None:
        self._watched |= outputs

    def on_forward(self, after_a_backward: bool) -> bool:
        """Whether a backward is likely to follow, since one did after this many forwards in one of the last steps."""
        if after_a_backward and self._forwards:
            self._end_step()
        self._forwards += 1
        return self._forwards <= self._usual_forwards

    def _end_step(self) -> None:
        if self._watched_values:
            alive = [each for reference in self._watched_values if (each := reference())]
            self._watched_values = [weakref.ref(each) for each in alive if not each.is_read()]
        forwards = self._forwards if self._forwards <= MOST_FORWARDS else 0
        self._usual_forwards, self._last_forwards = max(forwards, self._last_forwards), forwards
        self._forwards, self.step = 0, self.step + 1
        self.gets_tangents = bool(self._with_tangents)
        for index, output in self._outputs.items():
            if self._with_tangents >> index & 1:
                output.on_tangent(self.step)
            elif self._watched >> index & 1:
                output.on_watched()
        self._with_tangents = self._watched = 0
        self._sort()

    def _sort(self) -> None:
        outputs = self._outputs.items()
        self.without_tangent = mask_of(index for index, each in outputs if each.quiet_from < max(1, self.step))
        self.quiet = mask_of(index for index, each in outputs if self.step - each.quiet_from >= each.wait)
        self.unread = self.quiet & mask_of(index for index, each in outputs if each.watched_for >= WATCHED_STEPS)

    def on_read(self, outputs: int, step: int) -> None:
        if step >= QUIET_STEPS:  # A cold start cannot see an earlier read, and a warm one should note the same.
            self._note_use(outputs, step)
        for index in bits(outputs, outputs.bit_length()):
            self._outputs[index].on_read(step)
            if len(self._outputs[index].reads) >= READS:
                self.on_always_read(1 << index)

    def on_always_read(self, outputs: int) -> None:
        for index in bits(outputs, outputs.bit_length()):
            if (output := self._outputs[index]).quiet_from <= self.step:
                self._outputs[index] = _Output(self.step + output.rest, max(output.wait, QUIET_STEPS), 4 * output.rest)
        self._sort()

    def look_later(self, value: NativelyRead) -> None:
        self._watched_values.append(weakref.ref(value))


class Moment:
    """The step of one forward, to which a read of its outputs counts, whenever it comes."""

    def __init__(self, history: History, counts: bool = True) -> None:
        self._history, self._step, self._counts = history, history.step, counts

    @property
    def is_past(self) -> bool:
        return self._history.step > self._step

    @property
    def is_early(self) -> bool:
        return self._step < _EARLY_STEPS

    def on_read(self, outputs: int) -> None:
        if self._counts:
            self._history.on_read(outputs, self._step)

    def on_consumed(self, outputs: int) -> None:
        self._history.on_always_read(outputs)

    def look_later(self, value: NativelyRead) -> None:
        self._history.look_later(value)
