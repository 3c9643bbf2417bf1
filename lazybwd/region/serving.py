"""Reads a backward's scope, picks one way to run it, and falls back if that cannot."""

import contextlib
import functools
from collections.abc import Callable, Hashable

import torch

from lazybwd._torch.eager import engine, subclasses, thread_state
from lazybwd.core.signature import NO_BACKWARD, HookedOutputs, Scope
from lazybwd.core.values import ALL, AutogradNode, Gradients, Tangents, Value
from lazybwd.forward import backward
from lazybwd.higher_order.derivatives import Derivatives
from lazybwd.planning.region_info import RegionInfo
from lazybwd.region.unreached import for_unreached_inputs
from lazybwd.replay import fallbacks, rerun
from lazybwd.replay.kept_inputs import CannotReplay, Forward
from lazybwd.stages.chain import StageChain


def gradients(ctx: AutogradNode, tangents: Tangents, hooked: HookedOutputs | None = None) -> Gradients:
    """A gradient for each input, or for each output if `hooked` asks for any. `ctx` is the region's node."""
    forward: Forward = ctx.forward_state
    info, full = forward.region.info, forward.region.info.full_scope
    defined, plain = 0, info.first.args.plain
    for slot, tangent in enumerate(tangents):
        if tangent is not None:
            defined |= 1 << slot
            plain = plain and subclasses.is_plain(tangent)
    tangent = None  # Only the list may hold a tangent, so that the variant can free it.
    if hooked and hooked.asked:
        needed = ALL
    elif engine.all_grads_are_needed():
        needed = full.needed_grads
    else:
        needed = engine.needed_grads(forward.next_functions(ctx), info.edges)
    is_full = defined == full.defined_tangents and needed == full.needed_grads and not hooked
    scope = full if is_full else Scope(defined, needed, hooked=hooked)
    if plain and not thread_state.autocast_is_on():
        found = _serve(ctx, forward, scope, tangents)
    else:
        found = _run_unwrapped(info, scope, tangents, lambda scope: _serve(ctx, forward, scope, tangents))
    if (defined == full.defined_tangents and not info.has_idle_edges) or needed == ALL:
        return found
    return for_unreached_inputs(ctx, forward, needed, found)


def _serve(ctx: AutogradNode, forward: Forward, scope: Scope, tangents: Tangents) -> Gradients:
    """`tangents` may be emptied."""
    region, info, plan = forward.region, forward.region.info, forward.dispatcher.plan
    derivatives: Derivatives = ctx.features.derivatives
    is_separate, hooked = bool(forward.finished_backwards), scope.hooked
    create_graph = bool(scope.defined_tangents) and torch.is_grad_enabled()
    if scope.defined_tangents and not ctx.had_a_tangent:
        ctx.had_a_tangent = True
        if region.history.before_first_backward:
            region.history.on_first_backward()
        if create_graph or derivatives.streak:
            derivatives.on_first_backward(create_graph)
    if is_separate and forward.repeats(scope) and (info.first.saved_read_for(scope) or not info.first.has_backward):
        engine.raise_second_time(ctx)
    if not scope.defined_tangents and not info.has_effects:
        region.history.on_backward(NO_BACKWARD)
        forward.before_reading(())
        forward.release_unread(ctx, NO_BACKWARD)
        return [None] * plan.traced.num_inputs
    if not (hooked and hooked.asked):  # A derivative reads nothing that was saved.
        region.history.on_backward(NO_BACKWARD if create_graph else scope._replace(hooked=None) if hooked else scope)
    if create_graph or is_separate or scope.tangent_types or scope.autocast or hooked or not info.first.has_backward:
        region.record.count("beyond_stock")
    elif scope is info.full_scope and plan is info.first:  # The usual step, which needs none of the checks below.
        return _hand_over(ctx, forward, scope, tangents)
    is_served = forward.can_serve(scope)
    if is_separate:
        region.retention.on_separate_backward(forward.first_came_in, must_replay=not (is_served or create_graph))
    if is_served and not create_graph:
        is_final = not (scope.tangent_types or (hooked and hooked.asked))
        return (_hand_over if is_final else backward.from_saved)(ctx, forward, scope, tangents)
    # A plan can be cut at an output only if all its tangents are plain.
    needs_autograd = create_graph or (hooked and (scope.tangent_types or not info.first.args.plain))
    with forward.unpacking_once(ctx):
        try:
            if needs_autograd:
                return rerun.through_autograd(ctx, forward, scope, tangents, derivatives)
            return rerun.first_order(ctx, forward, scope, tangents)
        except CannotReplay as cause:
            run = fallbacks.only_first_order if create_graph else fallbacks.as_traced
            return run(ctx, forward, scope, tangents, cause)


def _hand_over(ctx: AutogradNode, forward: Forward, scope: Scope, tangents: Tangents) -> Gradients:
    """A backward from the saved tensors whose result the node returns as it is.

    Only then may a gradient take another way to its leaf: straight into `.grad`, or through the node of a later stage.
    """
    accumulation, chain = ctx.features.accumulation, forward.chain
    additions = accumulation.find(ctx, forward, scope.needed_grads, tangents) if accumulation.is_active else None
    if chain and ctx.lazybwd_hooks and ctx.lazybwd_hooks():
        chain = None  # A hook on the node itself is given all that the node returns.
    addable = additions.mask if additions else 0
    rows = ctx.features.rows and ctx.features.rows.find(ctx, forward, scope, tangents)
    dispatcher, call, saved = backward.prepare(ctx, forward, scope, tangents, addable, bool(chain), rows=rows)
    signature = call.variant.signature
    if signature.staging and isinstance(chain, StageChain):
        grads = additions.late_grads(signature.added) if additions else ()
        arguments = dispatcher.begin(call, forward.metadata, saved, tangents, grads)
        return chain.run_first_stage(forward, call, arguments, additions)
    if additions and signature.added:
        run = functools.partial(dispatcher.run, call, forward.metadata, saved, tangents)
        return additions.run(run, signature.added)
    return dispatcher.run(call, forward.metadata, saved, tangents)


def _run_unwrapped(info: RegionInfo, scope: Scope, tangents: Tangents, run: Callable[[Scope], Gradients]) -> Gradients:
    """Completes the scope of a backward that runs under autocast or vmap, or whose tangents are tensor subclasses.

    It converts `tangents` in place to what a plan can take, and calls `run` outside vmap and autocast.
    """
    autocast = thread_state.autocast_state()
    if autocast and info.follows_autocast(autocast):
        scope = scope._replace(autocast=autocast)
    batch, traced = subclasses.Batch.of(tangents), info.first.args.tangent_types
    if batch:
        tangents[:] = [None if tangent is None else batch.unwrap(tangent) for tangent in tangents]
    with batch.suspended() if batch else contextlib.nullcontext(), thread_state.autocast_off():
        tangents[:] = [None if tangent is None else subclasses.simplify(tangent) for tangent in tangents]
        types = [(slot, _type_of(info, slot, tangents, batch)) for slot, t in enumerate(tangents) if t is not None]
        untraced = tuple((slot, type_) for slot, type_ in types if type_ != traced[slot])
        gradients = run(scope._replace(tangent_types=untraced))
    return [None if gradient is None else batch.wrap(gradient) for gradient in gradients] if batch else gradients


def _type_of(info: RegionInfo, slot: int, tangents: list[Value], batch: subclasses.Batch | None) -> Hashable:
    """The type of one tangent, which may be converted in place."""
    type_, first = subclasses.tangent_type(tangents[slot]), info.first
    if batch:
        return subclasses.Batched(batch.size, plain=type_ == subclasses.PLAIN and first.args.plain)
    if type_ != first.args.tangent_types[slot] and not info.can_replay:
        # A replay would run the forward's collectives again. Stock redistributes the tangent instead.
        coerced = subclasses.coerce(tangents[slot], first.traced.tangents[slot])
        if coerced is not None:
            tangents[slot] = subclasses.simplify(coerced)
            return subclasses.tangent_type(tangents[slot])
    return type_
