"""The autograd node of a region: it runs a plan's forward, and reads the signature when its backward is called."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from lazybwd._torch.dynamo import frame
from lazybwd._torch.eager import engine, streams, subclasses, thread_state
from lazybwd.compiler.plan import Plan
from lazybwd.core.signature import NOTHING, Scope
from lazybwd.runtime import gradients as zeros
from lazybwd.runtime import replay
from lazybwd.runtime import tangents as kinds
from lazybwd.runtime.forward_state import Pending

if TYPE_CHECKING:
    from lazybwd.runtime.region import Region


def apply(region: "Region", plan: Plan, arguments: list[Any]) -> Any:
    pending = Pending(region, plan, arguments, region.keeps_inputs(plan))
    if region.detached:
        arguments = [value.detach() if index in region.detached else value for index, value in enumerate(arguments)]
    return CompiledFunction.apply(pending, *arguments)


class CompiledFunction(torch.autograd.Function):
    """It has the name of stock's, which profiles and tools look for."""

    boxed_grads_call: Any = frame.BoxesTangents()

    @staticmethod
    def forward(ctx: Any, pending: Pending, *arguments: Any) -> Any:
        ctx.set_materialize_grads(False)
        ctx.pending = pending
        return pending.run_forward(ctx, arguments)

    @staticmethod
    @frame.untraced
    def backward(ctx: Any, *grads: Any) -> Any:
        pending: Pending = ctx.pending
        region = pending.region
        tangents = engine.take_tangents(grads, region.positions)
        del grads
        used, usual = _scan(tangents)
        whole = region.whole
        wanted = whole.wanted if engine.everything_is_wanted() else engine.wanted_inputs(ctx, region.edges)
        scope = whole if used == whole.used and wanted == whole.wanted else Scope(used, wanted)
        if usual and region.first.plain and not thread_state.autocast_is_on():
            gradients = _serve(ctx, pending, scope, tangents)
        else:
            gradients = kinds.serve(region, scope, tangents, lambda scope: _serve(ctx, pending, scope, tangents))
        if used != whole.used:
            gradients = zeros.where_needed(ctx, pending, wanted, gradients)
        return (None, *gradients)


def _scan(tangents: Sequence[Any]) -> tuple[int, bool]:
    """Which tangents are defined, and whether those are all plain strided tensors."""
    used, usual = 0, True
    for slot, tangent in enumerate(tangents):
        if tangent is not None:
            used |= 1 << slot
            usual = usual and subclasses.is_plain(tangent)
    return used, usual


def _serve(ctx: Any, pending: Pending, scope: Scope, tangents: list[Any]) -> Sequence[Any]:
    """`tangents` is emptied."""
    region, plan = pending.region, pending.plan
    if scope.used and not pending.started:
        pending.started, region.learning = True, False
        region.higher_order.observe(torch.is_grad_enabled())
    if pending.spent and pending.repeats(scope) and region.reads_saved_tensors(scope, region.first):
        engine.raise_second_time(ctx)
    if not scope.used and not region.has_effects:
        region.planner.policy.observe(NOTHING)
        pending.before_reading(())
        if not engine.graph_is_retained():
            pending.spend(ctx, NOTHING, pending.stash or (), pending.stash is not None)
        return [None] * plan.traced.num_inputs
    if torch.is_grad_enabled() and scope.used:
        region.record.beyond_stock += 1
        region.planner.policy.observe(NOTHING)  # The derivative reads nothing that the plan saved.
        return replay.differentiably(ctx, pending, scope, tangents, _run_own_plan)
    region.planner.policy.observe(scope)
    if scope is region.whole and plan is region.first and plan.has_backward and not pending.spent:
        return _run_own_plan(ctx, pending, scope, tangents)
    if scope.kinds or pending.spent or scope.autocast or not region.first.has_backward:
        region.record.beyond_stock += 1
    if not plan.scope.covers(scope) or (pending.freed and region.reads_saved_tensors(scope, plan)):
        return replay.first_order(ctx, pending, scope, tangents, _run_own_plan)
    return _run_own_plan(ctx, pending, scope, tangents)


def _run_own_plan(ctx: Any, pending: Pending, scope: Scope, tangents: list[Any]) -> Sequence[Any]:
    region, plan, saved = pending.region, pending.plan, pending.saved
    if plan.traced.nondeterministic and thread_state.is_deterministic():
        raise RuntimeError(
            "This backward was traced without torch.use_deterministic_algorithms(True), and cannot run with it. "
            "Turn it on before the forward."
        )
    parts = tangents if plan.plain else plan.flatten(tangents, saved)
    retained = engine.graph_is_retained()
    stash = region.separate and not retained and not pending.freed and pending.leaves_work(scope)
    shared = retained or stash or (region.cudagraphs and region.separate)
    route = plan.router.route(scope, not shared, saved, parts)
    try:
        tensors = pending.unpack(ctx, route.saved_tensors) if route.saved_tensors or stash else []
    except RuntimeError:
        if not route.borrowed:
            raise
        return _run_own_plan(ctx, pending, scope, tangents)  # Its own variant may not read what is changed or freed.
    unread: list[Any] = [] if tensors else [None] * pending.count
    values = [*saved.scalars, *tensors[: pending.count], *unread, *saved.unchecked, *parts]
    if pending.graphed:
        pending.before_reading([values[position] for position in route.reads if position < plan.num_saved])
    if not retained:
        pending.spend(ctx, scope, tensors, stash)
    tangents.clear()
    del tensors, parts
    streams.restore(pending.streams)
    return plan.unflatten(plan.router.run(route, values))
