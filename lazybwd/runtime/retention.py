"""Every decision to hold memory that stock would free: inputs for a replay, and saved tensors for a split backward.

A backward is split when a forward's outputs, or its gradients, are asked for in several calls without `retain_graph`.
Whatever outlives one part is let go a few steps later, because a loss may keep its forward alive for the whole run.
"""

import weakref
from collections.abc import Sequence
from typing import Any, Protocol

from lazybwd._torch.eager import engine
from lazybwd.dispatch import Dispatcher
from lazybwd.planning.policy import HORIZON
from lazybwd.runtime.region_info import RegionInfo
from lazybwd.runtime.replay_inputs import Keep, ReplayInputs

SPLIT_HORIZON = 20
"""For how many steps a split backward is expected again. One that returns after N steps is expected for 4N."""


class Lingering(Protocol):
    def let_go(self) -> None: ...


class Retention:
    def __init__(self, info: RegionInfo, keep_inputs: bool | str) -> None:
        self._info, self._option = info, keep_inputs
        self.before_first_backward = self.allows_donation = True
        self.saw_replay = self._saw_a_check = self._work_was_left = False
        self.step = 0
        """Counts only the steps that follow a backward which left work for another."""
        self._last_split: int | None = None
        self._split_horizon = SPLIT_HORIZON
        self._patience = 0
        """For how many more steps a forward waits for the rest of a split backward."""
        self._lingering: list[tuple[int, weakref.ref[Lingering]]] = []
        """Forwards that hold something for another backward, each with the last step in which they do."""

    def on_forward(self, dispatcher: Dispatcher, arguments: Sequence[Any], to_save: list[Any]) -> ReplayInputs:
        """Adds to `to_save` the inputs that autograd should keep alive."""
        if self._work_was_left and not engine.is_recomputing():
            self._begin_step()
        plan, hooked = dispatcher.plan, engine.saved_tensor_hooks()
        if not plan.has_backward:
            keep = Keep.INPUTS
        elif not self._option:
            keep = Keep.NOTHING
        elif plan.serves.tangent_types:  # An ordinary backward would have to replay, and must not fail.
            keep = Keep.COPIES
        elif (
            self._option is True
            or self.before_first_backward
            or self.saw_replay
            or (hooked and engine.is_checkpointing())
        ):
            keep = Keep.INPUTS
        else:  # A recorded CUDA graph expects its inputs to die when they first did.
            keep = Keep.NOTHING if self._info.cudagraphs else Keep.IF_CHEAP
        saved = _NONE if hooked else plan.saved_inputs
        return ReplayInputs(self._info, arguments, keep, dispatcher.record.saved_bytes, saved, to_save)

    def _begin_step(self) -> None:
        self._work_was_left, self.step, waiting = False, self.step + 1, self._lingering
        self._lingering = [(last, forward) for last, forward in waiting if last >= self.step and forward()]
        for last, reference in waiting:
            if last < self.step and (forward := reference()):
                forward.let_go()

    def on_first_backward(self) -> None:
        self.before_first_backward = False

    def on_replay(self) -> None:
        self.saw_replay = True

    def on_sources_checked(self) -> None:
        self._saw_a_check = True

    @property
    def expects_a_check(self) -> bool:
        """Of the tensors that a backward recomputes from. See `Sources`."""
        return self.before_first_backward or self.saw_replay or self._saw_a_check

    @property
    def expects_a_split(self) -> bool:
        return self._last_split is not None and self.step - self._last_split <= self._split_horizon

    def on_split_backward(self, first_part_in: int, must_replay: bool) -> None:
        if not must_replay and not self.expects_a_split:
            return
        if self._last_split is not None:
            self._split_horizon = max(self._split_horizon, 4 * (self.step - self._last_split))
        self._last_split, self._patience = self.step, max(self._patience, 2 * (self.step - first_part_in))
        # A donating CUDA graph expects its inputs to die, and from now on they may be held for another backward.
        self.allows_donation = not self._info.cudagraphs

    def on_work_left(self, forward: Lingering, in_first_step: bool, eager_could_go_on: bool) -> tuple[bool, bool]:
        """A backward has freed the forward's tensors. Returns whether to hold its inputs, and to expect a replay."""
        self._work_was_left = True
        if self._option is True:
            return True, True
        expected = in_first_step or self.expects_a_split or not self._info.first.has_backward
        if expected or eager_could_go_on:
            patience = max(self._patience, HORIZON) if in_first_step else self._patience
            self._lingering.append((self.step + patience, weakref.ref(forward)))
        return expected and bool(self._option), expected or eager_could_go_on


_NONE = frozenset[int]()
