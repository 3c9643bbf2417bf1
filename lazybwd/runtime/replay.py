"""The two ways to run a backward from the region's inputs, for what the forward's plan cannot serve."""

from collections.abc import Sequence
from typing import Any

import torch

from lazybwd._torch.aot.forward import StandInContext
from lazybwd.compiler.region_graph import CannotTrace, with_mutated_copied
from lazybwd.core.signature import Scope
from lazybwd.higher_order.recomputed import RecomputedForm
from lazybwd.runtime.forward_state import ForwardState
from lazybwd.runtime.replay_inputs import CannotReplay


def first_order(ctx: Any, forward: ForwardState, scope: Scope, tangents: list[Any]) -> Sequence[Any]:
    """Runs the forward of a plan that covers `scope`, and then its backward. May raise CannotReplay."""
    region = forward.region
    if forward.finished_backwards:
        region.retention.on_split_backward()
    if region.info.first.traced.forward.effects:
        raise CannotReplay("its forward has collectives or side effects, which must not run twice")
    inputs = _inputs(ctx, forward, scope)
    try:
        dispatcher = region.planner.for_replay(scope, inputs, tangents)
    except CannotTrace as cause:
        return _uncompiled(ctx, forward, scope, inputs, tangents, cause)
    plan = dispatcher.plan
    with forward.inputs.rng_rewound():
        saved, metadata = plan.run_forward(StandInContext(), with_mutated_copied(inputs, region.info.mutated))[1:]
    if not dispatcher.record.saved_bytes:
        dispatcher.measure(saved[: plan.args.num_checked], inputs, metadata, stock_saves=0)
    call = dispatcher.prepare(scope, metadata, tangents, donates=True)
    _finish(ctx, forward, scope)
    del inputs
    return dispatcher.run(call, metadata, saved, tangents)


def differentiably(ctx: Any, forward: ForwardState, scope: Scope, tangents: list[Any]) -> Sequence[Any]:
    """For `create_graph=True`, runs the region's derivative as a region of its own. May raise CannotReplay."""
    inputs = _inputs(ctx, forward, scope)
    try:
        derivative = forward.region.higher_order.derivative_for(scope, inputs, tangents)
    except CannotTrace as cause:
        return _uncompiled(ctx, forward, scope, inputs, tangents, cause)
    with forward.inputs.rng_rewound():
        gradients = derivative(inputs, tangents)
    _finish(ctx, forward, scope)
    return gradients


def _inputs(ctx: Any, forward: ForwardState, scope: Scope) -> list[Any]:
    if not forward.region.info.first.has_own_inputs:
        raise CannotReplay("it changes an input's metadata, or an input that shares memory with another")
    if not forward.inputs.can_rewind_rng:
        raise CannotReplay("it may draw random numbers, and its forward was captured in a CUDA graph")
    forward.region.retention.on_replay()
    return forward.restore_inputs(ctx, scope)


def _finish(ctx: Any, forward: ForwardState, scope: Scope) -> None:
    forward.region.record.count(replays=1)
    forward.release_unread(ctx, scope)


def _uncompiled(
    ctx: Any, forward: ForwardState, scope: Scope, inputs: list[Any], tangents: list[Any], cause: Exception
) -> Sequence[Any]:
    """If the cause is an output without a derivative, this raises eager's error."""
    info = forward.region.info
    with forward.inputs.rng_rewound():
        gradients = RecomputedForm(info.graph, info.first, scope).eagerly(inputs, tangents)
    if not info.first.traced.forward.rng_matches_eager:
        way_out = "Inductor's random numbers cannot be drawn outside it; set options={'fallback_random': True}"
        raise refusal(forward, scope, CannotReplay(f"{cause}. {way_out}"))
    forward.region.record.fall_back(f"a backward replays the region uncompiled, because {cause}")
    _finish(ctx, forward, scope)
    return gradients


def refusal(forward: ForwardState, scope: Scope, cause: CannotReplay) -> RuntimeError:
    """The error that the user sees."""
    if torch.is_grad_enabled():
        need = "has create_graph=True"
    elif forward.freed:
        need = "goes through the graph a second time without retain_graph=True"
    else:
        need = f"is for {scope.describe(forward.region.info.full_scope)}, which its forward did not save for"
    record = forward.region.record
    return RuntimeError(
        f"lazybwd must replay {record.name} ({record.source}), since this backward {need}. "
        f"It cannot, because {cause}.{cause.way_out}"
    )
