"""Every decision to hold memory that stock would free: inputs for a replay, and saved tensors for a split backward.

A backward is split when a forward's outputs, or its gradients, are asked for in several calls without `retain_graph`.
"""

from collections.abc import Sequence
from typing import Any

from lazybwd._torch.eager import engine
from lazybwd.compiler.plan import Plan
from lazybwd.core.signature import Scope
from lazybwd.runtime.region_info import RegionInfo
from lazybwd.runtime.replay_inputs import ReplayInputs

_ALWAYS_COPIED_BYTES = 64 * 1024
"""A mutated buffer up to this size, such as spectral norm's vector, is always copied for a replay."""


class Retention:
    def __init__(self, info: RegionInfo, keep_inputs: bool | str) -> None:
        self._info, self._option = info, keep_inputs
        self.before_first_backward = True
        self._saw_replay = self._saw_split_backward = False
        self.allows_donation = True
        self._held_inputs: Sequence[Any] = ()

    def on_call(self) -> Sequence[int]:
        """Frees what was held for the last forward. Returns the inputs that only a later plan would have to keep."""
        self._held_inputs = ()
        return () if self._saw_replay else self._info.transient

    def on_forward(self, plan: Plan, arguments: Sequence[Any], to_save: list[Any]) -> ReplayInputs:
        """Adds to `to_save` the inputs that autograd should keep alive."""
        keep = self._option
        if keep == "auto":
            keep = self.before_first_backward or self._saw_replay or plan is not self._info.first
            keep = keep or bool(engine.saved_tensor_hooks() and engine.is_checkpointing())
        return ReplayInputs(self._info, arguments, bool(keep) or not plan.has_backward, _ALWAYS_COPIED_BYTES, to_save)

    def on_first_backward(self) -> None:
        self.before_first_backward = False

    def on_replay(self) -> None:
        self._saw_replay = True

    def on_split_backward(self) -> None:
        # A donating CUDA graph expects its inputs to die, and from now on they may be held for another backward.
        self._saw_split_backward, self.allows_donation = True, not self._info.cudagraphs

    def holds_saved_tensors(self, scope: Scope, earlier: tuple[Scope, ...]) -> bool:
        """Whether they outlive this backward, although it has no `retain_graph`."""
        return self._saw_split_backward and self._info.leaves_work(scope, earlier)

    def on_work_left(self, scope: Scope, inputs: ReplayInputs, unpacked: Sequence[Any], in_first_step: bool) -> None:
        """A backward has freed its forward's tensors, and another may yet come and need a replay."""
        info = self._info
        if (in_first_step or self._saw_split_backward) if self._option == "auto" else self._option:
            inputs.hold(unpacked)
        elif self._option and info.transient and not info.cudagraphs and info.has_independent_outputs(scope):
            # Not under CUDA graphs, because a recorded graph expects its inputs to die when they first did.
            self._held_inputs = [inputs.alive(index) for index in info.transient]
