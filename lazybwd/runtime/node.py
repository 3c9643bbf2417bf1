"""A region's autograd node. Its backward reads the scope, picks one way to run, and falls back if that cannot."""

from collections.abc import Sequence
from typing import Any

import torch

from lazybwd._torch.dynamo import frame
from lazybwd._torch.eager import cudagraphs, engine, subclasses, thread_state
from lazybwd.core.signature import NO_BACKWARD, Scope
from lazybwd.dispatch import Dispatcher
from lazybwd.runtime import backward, fallbacks, replay
from lazybwd.runtime.forward_state import ForwardState, Start
from lazybwd.runtime.gradients import with_zeros_where_needed
from lazybwd.runtime.replay_inputs import CannotReplay
from lazybwd.runtime.state import RegionState
from lazybwd.runtime.tangents import run_unwrapped


def apply(region: RegionState, dispatcher: Dispatcher, arguments: list[Any]) -> Any:
    to_save: list[torch.Tensor] = []
    # Grad mode is off inside the Function, and the copy of a mutated input needs a history for `create_graph`.
    inputs = region.retention.on_forward(dispatcher, arguments, to_save)
    if detached := region.info.detached:
        arguments = [value.detach() if index in detached else value for index, value in enumerate(arguments)]
    return CompiledFunction.apply((region, dispatcher, inputs, to_save), *arguments)


@engine.noting_hooks
class CompiledFunction(torch.autograd.Function):
    """It has the name of stock's, which profiles and tools look for."""

    boxed_grads_call: Any = frame.BoxesTangents()

    @staticmethod
    def forward(ctx: Any, start: Start, *arguments: Any) -> Any:
        ctx.set_materialize_grads(False)
        region, dispatcher, _, _ = start
        before = cudagraphs.position(dispatcher.plan.traced.cudagraph_device) if region.info.cudagraphs else None
        results = dispatcher.plan.run_forward(ctx, arguments)
        ctx.forward_state = ForwardState(ctx, start, arguments, results, before and cudagraphs.Graphed(before))
        return results[0]

    @staticmethod
    @frame.untraced
    def backward(ctx: Any, *grads: Any) -> Any:
        forward: ForwardState = ctx.forward_state
        info, full = forward.region.info, forward.region.info.full_scope
        tangents = engine.take_tangents(grads, info.tangent_positions)
        del grads
        defined, plain = 0, info.first.args.plain
        for slot, tangent in enumerate(tangents):
            if tangent is not None:
                defined |= 1 << slot
                plain = plain and subclasses.is_plain(tangent)
        tangent = None  # Only the list may hold a tangent, so that the variant can free it.
        needed = full.needed_grads if engine.all_grads_are_needed() else engine.needed_grads(ctx, info.edges)
        scope = full if defined == full.defined_tangents and needed == full.needed_grads else Scope(defined, needed)
        if plain and not thread_state.autocast_is_on():
            gradients = _serve(ctx, forward, scope, tangents)
        else:
            gradients = run_unwrapped(info, scope, tangents, lambda scope: _serve(ctx, forward, scope, tangents))
        if defined != full.defined_tangents:
            gradients = with_zeros_where_needed(ctx, forward, needed, gradients)
        return (None, *gradients)


def _serve(ctx: Any, forward: ForwardState, scope: Scope, tangents: list[Any]) -> Sequence[Any]:
    """`tangents` may be emptied."""
    region, info, plan = forward.region, forward.region.info, forward.dispatcher.plan
    is_split = bool(forward.finished_backwards)
    create_graph = bool(scope.defined_tangents) and torch.is_grad_enabled()
    if scope.defined_tangents and not forward.started:
        forward.on_first_backward(create_graph)
    if is_split and forward.repeats(scope) and (info.first.saved_read_for(scope) or not info.first.has_backward):
        engine.raise_second_time(ctx)
    if not scope.defined_tangents and not info.has_effects:
        region.planner.policy.observe(NO_BACKWARD)
        forward.before_reading(())
        forward.release_unread(ctx, NO_BACKWARD)
        return [None] * plan.traced.num_inputs
    region.planner.policy.observe(NO_BACKWARD if create_graph else scope)  # A derivative reads nothing that was saved.
    if create_graph or is_split or scope.tangent_types or scope.autocast or not info.first.has_backward:
        region.record.count(beyond_stock=1)
    elif scope is info.full_scope and plan is info.first:  # The usual step, which needs none of the checks below.
        return backward.from_saved(ctx, forward, scope, tangents)
    is_served = forward.can_serve(scope)
    if is_split:
        region.retention.on_split_backward(forward.freed_in_step, must_replay=not (is_served or create_graph))
    if is_served and not create_graph:
        return backward.from_saved(ctx, forward, scope, tangents)
    with forward.unpacking_once(ctx):
        try:
            return (replay.differentiably if create_graph else replay.first_order)(ctx, forward, scope, tangents)
        except CannotReplay as cause:
            run = fallbacks.only_first_order if create_graph else fallbacks.as_traced
            return run(ctx, forward, scope, tangents, cause)
