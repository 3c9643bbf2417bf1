"""Serves a backward that the forward's plan cannot, by running the region again from its inputs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from lazybwd._torch.aot.forward import StandInContext
from lazybwd._torch.eager import engine, streams
from lazybwd.compiler.region_graph import CannotTrace
from lazybwd.core.signature import Scope
from lazybwd.higher_order.recomputed import Derivative
from lazybwd.runtime.forward_state import Pending
from lazybwd.runtime.replay_inputs import InputGone, with_own_mutated

RunOwnPlan = Callable[[Any, Pending, Scope, list[Any]], Sequence[Any]]


class _CannotReplay(Exception):
    pass


def first_order(
    ctx: Any, pending: Pending, scope: Scope, tangents: list[Any], run_own_plan: RunOwnPlan
) -> Sequence[Any]:
    region, kept = pending.region, pending.kept
    region.separate |= bool(pending.spent)
    try:
        if region.first.traced.forward.effects:
            raise _CannotReplay("its forward has collectives or side effects, which must not run twice")
        inputs = _inputs(ctx, pending, scope)
    except (InputGone, _CannotReplay) as cause:
        as_traced = scope._replace(autocast=pending.plan.scope.autocast)
        if pending.freed or as_traced.autocast or not pending.plan.scope.covers(as_traced):
            raise _refusal(pending, scope, cause) from None
        region.record.fall_back(f"a backward under autocast runs at full precision, because {cause}")
        return run_own_plan(ctx, pending, as_traced, tangents)

    try:
        plan = region.planner.plan_for_replay(scope, inputs, tangents)
    except CannotTrace as cause:
        return _uncompiled(ctx, pending, scope, inputs, tangents, cause)
    stand_in = StandInContext()
    with kept.drawing_again():
        saved = plan.run_forward(stand_in, with_own_mutated(inputs, region.inputs.mutated))[1]
    if not plan.record.saved_bytes:
        plan.record.saved_bytes = plan.measure(stand_in.to_save, inputs)
    parts = tangents if plan.plain else plan.flatten(tangents, saved)
    route = plan.router.route(scope, True, saved, parts)
    values = [*saved.scalars, *stand_in.to_save, *saved.unchecked, *parts]
    _finish(ctx, pending, scope)
    tangents.clear()
    del stand_in, saved, parts, inputs
    return plan.unflatten(plan.router.run(route, values))


def differentiably(
    ctx: Any, pending: Pending, scope: Scope, tangents: list[Any], run_own_plan: RunOwnPlan
) -> Sequence[Any]:
    """For `create_graph=True`."""
    region = pending.region
    try:
        inputs = _inputs(ctx, pending, scope)
    except (InputGone, _CannotReplay) as cause:
        return _until_differentiated(ctx, pending, scope, tangents, run_own_plan, cause)
    try:
        derivative = region.higher_order.derivative_for(scope, inputs, tangents)
    except CannotTrace as cause:
        return _uncompiled(ctx, pending, scope, inputs, tangents, cause)
    with pending.kept.drawing_again():
        gradients = derivative(inputs, tangents)
    _finish(ctx, pending, scope)
    return gradients


def _inputs(ctx: Any, pending: Pending, scope: Scope) -> list[Any]:
    region = pending.region
    if not region.has_own_inputs:
        raise _CannotReplay("it changes an input's metadata, or an input that shares memory with another")
    if not pending.kept.can_draw_again:
        raise _CannotReplay("it may draw random numbers, and its forward was captured in a CUDA graph")
    region.replayed = True
    saved = () if pending.spent or not pending.kept.saves else pending.unpack(ctx, ())[pending.end :]
    streams.restore(pending.streams)
    inputs = pending.kept.restore(saved, region.inputs_read_for(scope))
    pending.before_reading(inputs)
    return inputs


def _finish(ctx: Any, pending: Pending, scope: Scope) -> None:
    pending.region.record.replays += 1
    if not engine.graph_is_retained():
        pending.spend(ctx, scope, pending.stash or (), pending.stash is not None and pending.leaves_work(scope))


def _uncompiled(
    ctx: Any, pending: Pending, scope: Scope, inputs: list[Any], tangents: list[Any], cause: Exception
) -> Sequence[Any]:
    """If the cause is an output without a derivative, this raises eager's error."""
    region = pending.region
    with pending.kept.drawing_again():
        gradients = Derivative(region.source, region.first, scope).eagerly(inputs, tangents)
    if not region.first.traced.forward.draws_like_eager:
        way_out = "Inductor's random numbers cannot be drawn outside it; set options={'fallback_random': True}"
        raise _refusal(pending, scope, _CannotReplay(f"{cause}. {way_out}"))
    region.record.fall_back(f"a backward replays the region uncompiled, because {cause}")
    _finish(ctx, pending, scope)
    return gradients


def _refusal(pending: Pending, scope: Scope, cause: Exception) -> RuntimeError:
    if torch.is_grad_enabled():
        need = "has create_graph=True"
    elif pending.freed:
        need = "goes through the graph a second time without retain_graph=True"
    else:
        need = f"is for {scope.describe(pending.region.whole)}, which its forward did not save for"
    way_out = "" if isinstance(cause, InputGone) else " Keep that code out of the region with torch.compiler.disable."
    record = pending.region.record
    return RuntimeError(
        f"lazybwd must replay {record.name} ({record.source}), since this backward {need}. "
        f"It cannot, because {cause}.{way_out}"
    )


def _until_differentiated(
    ctx: Any, pending: Pending, scope: Scope, tangents: list[Any], run_own_plan: RunOwnPlan, cause: Exception
) -> Sequence[Any]:
    """As in stock, the first derivative is right, and differentiating it is an error."""
    refusal = _refusal(pending, scope, cause)
    region = pending.region
    # The engine only runs the node that refuses if it lies on the way to whatever is being differentiated.
    anchors = [None if index in region.inputs.mutated else pending.kept.alive(index) for _, index in region.edges]
    anchored = all(isinstance(anchor, torch.Tensor) for anchor in anchors)
    if not anchored or pending.freed or not pending.plan.scope.covers(scope):
        raise refusal from None
    region.record.fall_back(f"a backward with create_graph=True cannot be differentiated, because {cause}")
    return _Refuses.apply(refusal, lambda: run_own_plan(ctx, pending, scope, tangents), *anchors, *tangents)


class _Refuses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, refusal: RuntimeError, run: Callable[[], Sequence[Any]], *_: Any) -> Any:
        ctx.message = str(refusal)
        return tuple(run())

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise RuntimeError(ctx.message)
