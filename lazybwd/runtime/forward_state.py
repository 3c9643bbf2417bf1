"""One forward, from its call until its last backward: what it saved, and which backwards have used it up."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from lazybwd._torch.eager import cudagraphs, engine, streams
from lazybwd.compiler.plan import Plan, Saved
from lazybwd.core.restride import restrided
from lazybwd.core.signature import Scope
from lazybwd.runtime.replay_inputs import Kept

if TYPE_CHECKING:
    from lazybwd.runtime.region import Region


class Pending:
    """Autograd holds the plan's `count` saved tensors, then their witnesses, and from `end` on the kept inputs."""

    __slots__ = (
        "count",
        "early",
        "end",
        "graphed",
        "kept",
        "plan",
        "region",
        "saved",
        "spent",
        "started",
        "stash",
        "streams",
        "strides",
        "to_save",
        "versions",
        "witnessed",
    )

    saved: Saved
    streams: streams.Streams
    count: int
    end: int
    witnessed: Sequence[int]
    """For each witness, which saved tensor it speaks for."""
    versions: list[int] | None
    strides: list[Any] | None

    def __init__(self, region: "Region", plan: Plan, arguments: Sequence[Any], keep: bool) -> None:
        self.region, self.plan, self.early = region, plan, region.learning
        self.to_save: list[torch.Tensor] = []
        self.kept = Kept(region.inputs, arguments, keep, self.to_save)
        self.started = False
        self.spent: tuple[Scope, ...] = ()
        """The backwards that ran without `retain_graph`."""
        self.stash: list[torch.Tensor] | None = None
        self.graphed: cudagraphs.GraphedForward | None = None

    def run_forward(self, ctx: Any, arguments: Sequence[Any]) -> Any:
        plan = self.plan
        if self.region.cudagraphs and (device := plan.traced.cudagraph_device) is not None:
            before = cudagraphs.position(device)
            outputs, self.saved = plan.run_forward(ctx, arguments)
            self.graphed = cudagraphs.GraphedForward(device, before)
        else:
            outputs, self.saved = plan.run_forward(ctx, arguments)
        self.streams, tensors = streams.current(), ctx.to_save
        self.count, self.witnessed = len(tensors), ()
        hooked = engine.saved_tensor_hooks()  # As in eager, what a hook packs is not checked.
        if not hooked and (pairs := plan.views.witnesses(tensors, arguments, outputs)):
            self.witnessed, witnesses = zip(*pairs)
            tensors += witnesses
        self.end, ctx.to_save = len(tensors), (*tensors, *self.to_save)
        self.to_save.clear()
        if hooked:
            self.versions, self.strides = None, [None if t.is_nested else t.stride() for t in ctx.to_save]
        else:
            self.versions, self.strides = engine.versions(tensors), None
        if not plan.record.forwards:
            self._measure(ctx.to_save, arguments)
        plan.record.forwards += 1
        return outputs

    def _measure(self, tensors: Sequence[torch.Tensor], arguments: Sequence[Any]) -> None:
        plan, first = self.plan, self.region.first
        if plan is first:  # It keeps the inputs only until the first backward.
            plan.record.saved_bytes = plan.measure(tensors[: self.count], arguments)
        else:
            plan.record.saved_bytes = plan.measure(tensors, arguments)
            plan.record.bytes_not_saved = max(0, first.record.saved_bytes - plan.record.saved_bytes)

    @property
    def freed(self) -> bool:
        return bool(self.spent) and self.stash is None

    def unpack(self, ctx: Any, read: Sequence[int]) -> list[torch.Tensor]:
        """All that autograd holds. As in eager, only a change to what is `read` is an error."""
        if self.stash is not None:
            tensors = list(self.stash)
        else:
            try:
                tensors = list(ctx.saved_tensors)
            except RuntimeError as error:
                if self.versions is None or engine.CHANGED not in str(error):
                    raise
                tensors = engine.unpack_unchecked(ctx)
            else:
                if self.strides is None:
                    return tensors
                return [t if stride is None else restrided(t, stride) for t, stride in zip(tensors, self.strides)]
        places = set(read)
        for tensor, version, place in zip(tensors, self.versions or (), [*range(self.count), *self.witnessed]):
            if place in places:
                engine.check_version(tensor, version, "a tensor that the backward reads")
        return tensors

    def before_reading(self, values: Iterable[Any]) -> None:
        """Under CUDA graphs, call this with what a backward is about to read of its forward."""
        if self.graphed is None:
            return
        if self.versions is not None:  # What a hook has packed is no longer the forward's memory.
            self.graphed.check_memory(values)
        if not torch.is_grad_enabled():  # After `create_graph`, the step goes on to its real backward.
            self.graphed.begin_backward()

    def repeats(self, scope: Scope) -> bool:
        return any(scope.used & earlier.used and scope.wanted & earlier.wanted for earlier in self.spent)

    def leaves_work(self, scope: Scope) -> bool:
        """Whether, after this backward, another might still come without repeating one."""
        used, wanted, whole = scope.used, scope.wanted, self.region.whole
        for earlier in self.spent:
            used, wanted = used | earlier.used, wanted | earlier.wanted
        return used != whole.used or wanted != whole.wanted

    def spend(self, ctx: Any, scope: Scope, tensors: Sequence[torch.Tensor], stash: bool) -> None:
        """Frees what a backward without `retain_graph` frees, but for what a separate backward is expected to need."""
        region = self.region
        if scope is not region.whole and self.leaves_work(scope):
            if region.expects_separate_backwards(self.early):
                self.kept.hold(tensors[self.end :])
            elif region.has_independent_outputs(scope):
                region.lingering = self.kept.transients()
        # Detached, because a saved output would hold this forward in a cycle that Python cannot see.
        self.stash = [tensor.detach() for tensor in tensors[: self.end]] if stash else None
        if self.saved.unchecked and not stash:
            self.saved.unchecked = [None] * len(self.saved.unchecked)
        self.spent += (scope,)
        ctx.maybe_clear_saved_tensors()
