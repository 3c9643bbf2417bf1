"""A region's autograd node. Its backward reads the scope, picks one way to run, and falls back if that cannot."""

from collections.abc import Sequence
from typing import Any

import torch

from lazybwd._torch.dynamo import frame
from lazybwd._torch.eager import cudagraphs, engine, subclasses, thread_state
from lazybwd.core.signature import NO_BACKWARD, Scope
from lazybwd.dispatch import Dispatcher
from lazybwd.runtime import backward, replay
from lazybwd.runtime.forward_state import ForwardState, Start
from lazybwd.runtime.gradients import with_zeros_where_needed
from lazybwd.runtime.replay_inputs import CannotReplay
from lazybwd.runtime.state import RegionState
from lazybwd.runtime.tangents import run_unwrapped


def apply(region: RegionState, dispatcher: Dispatcher, arguments: list[Any]) -> Any:
    to_save: list[torch.Tensor] = []
    # Grad mode is off inside the Function, and the copy of a mutated input needs a history for `create_graph`.
    inputs = region.retention.on_forward(dispatcher.plan, arguments, to_save)
    if detached := region.info.detached:
        arguments = [value.detach() if index in detached else value for index, value in enumerate(arguments)]
    return CompiledFunction.apply((region, dispatcher, inputs, to_save), *arguments)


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
    if is_split and forward.repeats(scope) and info.first.reads_saved_values(scope):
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
    if not create_graph and plan.scope.covers(scope) and not (forward.freed and plan.reads_saved_values(scope)):
        return backward.from_saved(ctx, forward, scope, tangents)
    try:
        return (replay.differentiably if create_graph else replay.first_order)(ctx, forward, scope, tangents)
    except CannotReplay as cause:
        return (_only_first_order if create_graph else _at_full_precision)(ctx, forward, scope, tangents, cause)


def _at_full_precision(ctx: Any, forward: ForwardState, scope: Scope, tangents: list[Any], cause: CannotReplay) -> Any:
    """If the plan lacks only the backward's autocast state, it runs without that."""
    as_traced = scope._replace(autocast=())
    if forward.freed or not forward.dispatcher.plan.scope.covers(as_traced):
        raise replay.refusal(forward, scope, cause) from None
    forward.region.record.fall_back(f"a backward under autocast runs at full precision, because {cause}")
    return backward.from_saved(ctx, forward, as_traced, tangents)


def _only_first_order(ctx: Any, forward: ForwardState, scope: Scope, tangents: list[Any], cause: CannotReplay) -> Any:
    """As in stock, the first derivative is right, and differentiating it is an error."""
    refusal, info = replay.refusal(forward, scope, cause), forward.region.info
    # The engine runs the node that raises only if it leads to whatever is being differentiated, so it takes the inputs.
    inputs = [None if index in info.mutated else forward.inputs.alive(index) for _, index in info.edges]
    all_alive = all(isinstance(each, torch.Tensor) for each in inputs)
    if not all_alive or forward.freed or not forward.dispatcher.plan.scope.covers(scope):
        raise refusal from None
    forward.region.record.fall_back(f"a backward with create_graph=True cannot be differentiated, because {cause}")
    return _NotDifferentiable.apply(str(refusal), (ctx, forward, scope, tangents), *inputs, *tangents)


class _NotDifferentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, message: str, call: tuple[Any, ForwardState, Scope, list[Any]], *_: Any) -> Any:
        ctx.message = message
        return tuple(backward.from_saved(*call))

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise RuntimeError(ctx.message)
