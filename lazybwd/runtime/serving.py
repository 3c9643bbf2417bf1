"""Reads a backward's scope, picks one way to run it, and falls back if that cannot."""

from collections.abc import Sequence
from typing import Any

import torch

from lazybwd._torch.eager import engine, subclasses, thread_state
from lazybwd.core.signature import ALL, NO_BACKWARD, Scope, Watch
from lazybwd.runtime import backward, fallbacks, replay
from lazybwd.runtime.forward_state import ForwardState
from lazybwd.runtime.gradients import for_unreached_inputs
from lazybwd.runtime.replay_inputs import CannotReplay
from lazybwd.runtime.tangents import run_unwrapped


def gradients(ctx: Any, forward: ForwardState, tangents: list[Any], watch: Watch | None) -> Sequence[Any]:
    """One for each input, or for each output if `watch` asks for any. `ctx` is the region's node."""
    info, full = forward.region.info, forward.region.info.full_scope
    defined, plain = 0, info.first.args.plain
    for slot, tangent in enumerate(tangents):
        if tangent is not None:
            defined |= 1 << slot
            plain = plain and subclasses.is_plain(tangent)
    tangent = None  # Only the list may hold a tangent, so that the variant can free it.
    if watch and watch.asked:
        needed = ALL
    elif engine.all_grads_are_needed():
        needed = full.needed_grads
    else:
        needed = engine.needed_grads(forward.next_functions(ctx), info.edges)
    is_full = defined == full.defined_tangents and needed == full.needed_grads and not watch
    scope = full if is_full else Scope(defined, needed, watch=watch)
    if plain and not thread_state.autocast_is_on():
        found = _serve(ctx, forward, scope, tangents)
    else:
        found = run_unwrapped(info, scope, tangents, lambda scope: _serve(ctx, forward, scope, tangents))
    if (defined == full.defined_tangents and not info.has_idle_edges) or needed == ALL:
        return found
    return for_unreached_inputs(ctx, forward, needed, found)


def _serve(ctx: Any, forward: ForwardState, scope: Scope, tangents: list[Any]) -> Sequence[Any]:
    """`tangents` may be emptied."""
    region, info, plan = forward.region, forward.region.info, forward.dispatcher.plan
    is_split, watch = bool(forward.finished_backwards), scope.watch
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
    if not (watch and watch.asked):  # A derivative reads nothing that was saved.
        region.planner.policy.observe(NO_BACKWARD if create_graph else scope._replace(watch=None) if watch else scope)
    if create_graph or is_split or scope.tangent_types or scope.autocast or watch or not info.first.has_backward:
        region.record.count(beyond_stock=1)
    elif scope is info.full_scope and plan is info.first:  # The usual step, which needs none of the checks below.
        return backward.from_saved(ctx, forward, scope, tangents, to_engine=True)
    is_served = forward.can_serve(scope)
    if is_split:
        region.retention.on_split_backward(forward.freed_in_step, must_replay=not (is_served or create_graph))
    if is_served and not create_graph:
        return backward.from_saved(ctx, forward, scope, tangents, to_engine=not scope.tangent_types)
    # A plan can be cut at an output only if all its tangents are plain.
    needs_autograd = create_graph or (watch and (scope.tangent_types or not info.first.args.plain))
    with forward.unpacking_once(ctx):
        try:
            return (replay.through_autograd if needs_autograd else replay.first_order)(ctx, forward, scope, tangents)
        except CannotReplay as cause:
            run = fallbacks.only_first_order if create_graph else fallbacks.as_traced
            return run(ctx, forward, scope, tangents, cause)
