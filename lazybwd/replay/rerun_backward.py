"""The two ways to run a backward from the region's inputs, for what stock cannot do at all."""

from collections.abc import Sequence
from typing import Any

import torch

from lazybwd.compiler.region_graph import CannotTrace
from lazybwd.core.signature import Scope
from lazybwd.forward.state import ForwardState
from lazybwd.higher_order.derivatives import Derivatives
from lazybwd.higher_order.recomputed import RecomputedForm
from lazybwd.output_hooks import hooked_outputs
from lazybwd.replay.kept_inputs import CannotReplay, KeptInputs
from lazybwd.replay.rerun import Rerun


def first_order(ctx: Any, forward: ForwardState[KeptInputs], scope: Scope, tangents: list[Any]) -> Sequence[Any]:
    """Runs the forward of a plan that serves `scope`, and then its backward. May raise CannotReplay."""
    if forward.region.info.first.traced.forward.effects:
        raise CannotReplay("its forward has collectives or side effects, which must not run twice")
    rerun = Rerun(ctx, forward, scope)
    try:
        dispatcher = rerun.serving() or forward.region.planner.for_replay(scope, rerun.inputs, tangents)
    except CannotTrace as cause:
        return _uncompiled(ctx, forward, scope, rerun, tangents, cause)
    saved, metadata = rerun.saved_by(dispatcher)
    if not dispatcher.saved_bytes:
        dispatcher.measure(saved, rerun.inputs, metadata, stock_saves=None)
    dispatcher = dispatcher.with_hooked(scope.hooked) if scope.hooked else dispatcher
    call = dispatcher.prepare(scope, metadata, tangents, kept=0)
    _finish(ctx, forward, scope)
    del rerun
    return dispatcher.run(call, metadata, saved, tangents)


def through_autograd(
    ctx: Any, forward: ForwardState[KeptInputs], scope: Scope, tangents: list[Any], derivatives: Derivatives
) -> Sequence[Any]:
    """Runs the region's derivative as a region of its own, as `create_graph=True` needs. May raise CannotReplay."""
    if reason := forward.region.info.graph.why_only_first_order:
        raise CannotReplay(reason)
    rerun = Rerun(ctx, forward, scope)
    try:
        derivative = derivatives.recomputed_for(scope, rerun.inputs, tangents)
    except CannotTrace as cause:
        return _uncompiled(ctx, forward, scope, rerun, tangents, cause)
    with forward.inputs.rng_rewound():
        gradients, outputs, passed = derivative(rerun.inputs, tangents)
    rerun.check_outputs(outputs)
    _finish(ctx, forward, scope)
    if torch.is_grad_enabled():
        return hooked_outputs.refusing_to_miss(ctx, gradients, passed) if passed else gradients
    return [each if each is None else each.detach() for each in gradients]


def _finish(ctx: Any, forward: ForwardState[KeptInputs], scope: Scope) -> None:
    forward.region.record.count(replays=1)
    forward.release_unread(ctx, scope)


def _uncompiled(
    ctx: Any, forward: ForwardState[KeptInputs], scope: Scope, rerun: Rerun, tangents: list[Any], cause: Exception
) -> Sequence[Any]:
    """If the cause is an output without a derivative, this raises eager's error."""
    info = forward.region.info
    with forward.inputs.rng_rewound():
        gradients, outputs, passed = RecomputedForm(info.graph, info.first, scope).eagerly(rerun.inputs, tangents)
    if not info.first.traced.forward.rng_matches_eager:
        way_out = "Inductor's random numbers cannot be drawn outside it; set options={'fallback_random': True}"
        raise CannotReplay(f"{cause}. {way_out}")
    rerun.check_outputs(outputs)
    forward.region.record.fall_back(f"a backward replays the region uncompiled, because {cause}")
    _finish(ctx, forward, scope)
    return hooked_outputs.refusing_to_miss(ctx, gradients, passed) if passed else gradients
