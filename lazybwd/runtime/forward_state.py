"""One forward, from its call until its last backward: what it saved, and which backwards have used it up."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from lazybwd._torch.eager import engine, streams
from lazybwd._torch.eager.cudagraphs import Graphed
from lazybwd.compiler.plan import Results
from lazybwd.core.restride import restrided
from lazybwd.core.signature import SavedIndex, Scope
from lazybwd.dispatch import Dispatcher
from lazybwd.runtime.replay_inputs import ReplayInputs
from lazybwd.runtime.state import RegionState

Start = tuple[RegionState, Dispatcher, ReplayInputs, list[torch.Tensor]]
"""What is settled before a forward runs. The last are the inputs that autograd should save for a replay."""


class ForwardState:
    """It lives on `ctx`. Autograd holds the plan's checked tensors, their version sentinels, and then the inputs."""

    def __init__(
        self, ctx: Any, start: Start, arguments: Sequence[Any], results: Results, graphed: Graphed | None
    ) -> None:
        self.region, self.dispatcher, self.inputs, inputs_to_save = start
        outputs, saved, self.metadata = results
        self._graphed = graphed
        self.streams = streams.current() if streams.TABLE else []
        self._in_first_step = self.region.retention.before_first_backward
        self.started = False
        self.finished_backwards: tuple[Scope, ...] = ()
        """Those that ran without `retain_graph`."""
        self._held_saved_tensors: list[torch.Tensor] | None = None
        """What autograd has freed, if `Retention` expects another backward to need it."""

        plan, hooked = self.dispatcher.plan, engine.saved_tensor_hooks()
        tensors, self._unchecked = saved[: plan.args.num_checked], saved[plan.args.num_checked :]
        self._aliased: Sequence[SavedIndex] = ()
        """For each version sentinel, the saved tensor that aliases it. As in eager, what a hook packs has none."""
        if not hooked and (pairs := plan.aliases.version_sentinels(saved, arguments, outputs)):
            self._aliased, sentinels = zip(*pairs)
            tensors += sentinels
        self._inputs_start = len(tensors)
        ctx.to_save = (*tensors, *inputs_to_save)
        self._versions: Any = None if hooked else engine.versions(tensors)
        self._strides = [None if t.is_nested else t.stride() for t in ctx.to_save] if hooked else None
        if self.dispatcher.record.count_forward() == 1:
            # The first plan's inputs do not count, because it keeps them only until the first backward.
            held = saved[: plan.args.num_checked] if plan is self.region.info.first else ctx.to_save
            self.dispatcher.measure(held, arguments, self.metadata, self.region.planner.first.record.saved_bytes)

    @property
    def freed(self) -> bool:
        return bool(self.finished_backwards) and self._held_saved_tensors is None

    def on_first_backward(self, create_graph: bool) -> None:
        self.started, region = True, self.region
        if region.retention.before_first_backward:
            region.retention.on_first_backward()
        if create_graph or region.higher_order.streak.length:
            region.higher_order.streak.observe(create_graph)

    def repeats(self, scope: Scope) -> bool:
        tangents, grads = scope.defined_tangents, scope.needed_grads
        return any(tangents & each.defined_tangents and grads & each.needed_grads for each in self.finished_backwards)

    def holds_saved_after(self, scope: Scope) -> bool:
        return not self.freed and self.region.retention.holds_saved_tensors(scope, self.finished_backwards)

    def take_saved(self, ctx: Any, scope: Scope, reads: Sequence[SavedIndex], retained: bool, hold: bool) -> list[Any]:
        """The plan's saved values, for a backward that `reads` some of them. Unless `retained`, it releases them."""
        count = self.dispatcher.plan.args.num_checked
        tensors: list[Any] = self._unpack(ctx, reads) if reads or hold else []
        saved = [*(tensors[:count] or [None] * count), *self._unchecked]
        if self._graphed:
            self.before_reading([saved[index] for index in reads])
        if not retained:
            self._release(ctx, scope, tensors, hold)
        return saved

    def release_unread(self, ctx: Any, scope: Scope) -> None:
        """Ends a backward that has read no saved tensor."""
        if not engine.graph_is_retained():
            held = self._held_saved_tensors
            self._release(ctx, scope, held or (), held is not None and self.holds_saved_after(scope))

    def restore_inputs(self, ctx: Any, scope: Scope) -> list[Any]:
        """The inputs as the forward got them, or CannotReplay."""
        in_autograd = self.inputs.saved and not self.finished_backwards
        unpacked = self._unpack(ctx, ())[self._inputs_start :] if in_autograd else ()
        streams.restore(self.streams)
        inputs = self.inputs.restore(unpacked, self.region.info.inputs_read_for(scope))
        self.before_reading(inputs)
        return inputs

    def before_reading(self, values: Iterable[Any]) -> None:
        """Tells CUDA graphs that a backward begins, and raises if they have overwritten any of `values`."""
        if self._graphed and self._versions is not None:  # What a hook has packed is no longer in their pool.
            self._graphed.check_memory(values)
        if self._graphed and not torch.is_grad_enabled():  # After `create_graph`, the step's real backward is to come.
            self._graphed.begin_backward()

    def _unpack(self, ctx: Any, reads: Sequence[SavedIndex]) -> list[torch.Tensor]:
        """All that autograd holds. As in eager, only a change to what the backward `reads` is an error."""
        if self._held_saved_tensors is not None:
            tensors = list(self._held_saved_tensors)
        else:
            try:
                tensors = list(ctx.saved_tensors)
            except RuntimeError as error:
                if self._versions is None or engine.CHANGED not in str(error):
                    raise
                tensors = engine.unpack_unchecked(ctx)
            else:
                if self._strides is None:
                    return tensors
                return [t if stride is None else restrided(t, stride) for t, stride in zip(tensors, self._strides)]
        read, indices = set(reads), [*range(self.dispatcher.plan.args.num_checked), *self._aliased]
        for tensor, version, index in zip(tensors, self._versions or (), indices):
            if index in read:
                engine.check_version(tensor, version, "a tensor that the backward reads")
        return tensors

    def _release(self, ctx: Any, scope: Scope, tensors: Sequence[torch.Tensor], hold: bool) -> None:
        """Frees what a backward without `retain_graph` frees, except what `Retention` holds for a split backward."""
        region = self.region
        if scope is not region.info.full_scope and region.info.leaves_work(scope, self.finished_backwards):
            region.retention.on_work_left(scope, self.inputs, tensors[self._inputs_start :], self._in_first_step)
        # Detached, because a saved output would hold this forward in a cycle that Python cannot see.
        self._held_saved_tensors = [tensor.detach() for tensor in tensors[: self._inputs_start]] if hold else None
        if self._unchecked and not hold:
            self._unchecked = [None] * len(self._unchecked)
        self.finished_backwards += (scope,)
        engine.free_saved_tensors(ctx)
