"""What the forwards of one region share, and the decision to hold saved tensors that stock would free.

A forward has separate backwards if its outputs, or its gradients, are asked for in several calls without
`retain_graph`. What outlives such a backward is let go a few steps later, because a loss may keep its forward alive for
the whole run.
"""

import enum
import weakref
from dataclasses import dataclass
from typing import Protocol

from lazybwd.core.options import Options
from lazybwd.core.records import RegionRecord
from lazybwd.planning.history import HORIZON, History
from lazybwd.planning.planner import Planner
from lazybwd.planning.region_info import RegionInfo


class Lingering(Protocol):
    def let_go(self) -> None: ...


class Expect(enum.Enum):
    """What a forward prepares for, once a partial backward has freed its tensors."""

    NOTHING = enum.auto()
    SOME_BACKWARD = enum.auto()
    """The forward can still be replayed for as long as its inputs live."""
    ANY_BACKWARD = enum.auto()
    """The forward also keeps its inputs alive."""


class Retention:
    def __init__(self, info: RegionInfo, history: History, keep_inputs: bool | str) -> None:
        self._info, self._history, self._keep_inputs = info, history, keep_inputs
        self.allows_donation = True
        self._patience = 0
        """For how many more partial steps a forward waits for its next backward."""
        self.lingering: list[tuple[int, weakref.ref[Lingering]]] = []
        """Forwards that hold something for another backward, each with the last partial step for which it may."""

    def let_go_of_the_overdue(self) -> None:
        now, waiting = self._history.partial_steps, self.lingering
        self.lingering = []
        for last, reference in waiting:
            if (forward := reference()) and last < now:
                forward.let_go()
            elif forward:
                self.lingering.append((last, reference))

    def on_separate_backward(self, first_came_in: int, must_replay: bool) -> None:
        """`first_came_in` is the partial step of that forward's first backward."""
        if must_replay or self._history.expects_separate_backwards:
            self._history.on_separate_backward()
            self._patience = max(self._patience, 2 * (self._history.partial_steps - first_came_in))
            # A donating CUDA graph expects its inputs to die, and from now on they may be held for another backward.
            self.allows_donation = not self._info.cudagraphs

    def on_partial_backward(self, forward: Lingering, in_first_step: bool, eager_could_go_on: bool) -> Expect:
        self._history.on_partial_backward()
        if self._keep_inputs is True:
            return Expect.ANY_BACKWARD
        is_expected = in_first_step or self._history.expects_separate_backwards or not self._info.first.has_backward
        if not (is_expected or eager_could_go_on):
            return Expect.NOTHING
        patience = max(self._patience, HORIZON) if in_first_step else self._patience
        self.lingering.append((self._history.partial_steps + patience, weakref.ref(forward)))
        return Expect.ANY_BACKWARD if is_expected and self._keep_inputs else Expect.SOME_BACKWARD


@dataclass(frozen=True)
class RegionState:
    """The engine's part of a region. Each feature keeps its own state beside it."""

    info: RegionInfo
    history: History
    retention: Retention
    planner: Planner
    options: Options
    record: RegionRecord
