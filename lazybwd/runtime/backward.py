"""The usual way to run a backward: from the tensors that its forward saved."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from lazybwd._torch.eager import engine, streams
from lazybwd.compiler.staged import Progress, StagedBackward, now
from lazybwd.core.activity import Kind
from lazybwd.core.signature import ALL, Scope, bits, mask_of
from lazybwd.dispatch import Dispatcher, PreparedCall
from lazybwd.runtime.accumulation import Additions
from lazybwd.runtime.forward_state import ForwardState
from lazybwd.runtime.gradients import Partial
from lazybwd.runtime.stage_chain import Chain


def from_saved(
    ctx: Any,
    forward: ForwardState,
    scope: Scope,
    tangents: list[Any],
    may_borrow: bool = True,
    retain: bool = False,
    to_engine: bool = False,
) -> Sequence[Any]:
    """`to_engine` says that the node returns the result as it is. Only then may a gradient take another way."""
    region, dispatcher, retained = forward.region, forward.dispatcher, retain or engine.graph_is_retained()
    plan, staging, additions = dispatcher.plan, forward.chain.staging if forward.chain else None, None
    if scope.watch:
        dispatcher = dispatcher.watching(scope.watch)
        if scope.watch.asked:  # The backward for the inputs is still to come.
            retained, to_engine, staging = True, False, None
    hold = 0 if retained or scope is region.info.full_scope else forward.to_hold_after(scope)
    if forward.finished_backwards and forward.available != ALL:
        may_borrow = False
    donates = not retained and region.retention.allows_donation
    at_risk = hold and hold & mask_of(plan.args.saved_among(plan.traced.donated))
    if hold == ALL or (at_risk and at_risk & plan.saved_read_for(scope)):
        donates = False
    if to_engine and region.accumulation.is_active:
        edges, saved_bytes = forward.next_functions(ctx), dispatcher.record.saved_bytes
        additions = region.accumulation.find(ctx, edges, scope.needed_grads, forward.inputs, tangents, saved_bytes)
    addable = additions.mask if additions else 0
    call = dispatcher.prepare(scope, forward.metadata, tangents, donates, may_borrow, staging, addable)
    if at_risk and call.variant.signature.donates and at_risk & mask_of(call.saved_reads):  # It was borrowed.
        call = dispatcher.prepare(scope, forward.metadata, tangents, False, may_borrow, staging, addable)
    # A hook on the node itself is given all that the node returns.
    in_stages = to_engine and type(call.run) is StagedBackward and not (ctx.lazybwd_hooks and ctx.lazybwd_hooks())
    try:
        saved = forward.take_saved(ctx, scope, call.saved_reads, retained, hold, in_stages)
    except RuntimeError:
        if not call.borrowed:
            raise
        # The scope's own variant may not read what has changed.
        return from_saved(ctx, forward, scope, tangents, False, retain, to_engine)
    if forward.streams:
        streams.restore(forward.streams)
    if in_stages:
        return _first_stage(forward, dispatcher, call, saved, tangents, additions)
    if additions and (added := call.variant.signature.added):
        indices = list(bits(added, plan.traced.num_inputs))
        with additions.exclusively():
            grads = list(map(now, additions.grads(indices)))
            gradients = list(dispatcher.run(call, forward.metadata, saved, tangents, grads))
        del grads
        return Partial(gradients, additions.finish(indices), added)
    return dispatcher.run(call, forward.metadata, saved, tangents)


def _first_stage(
    forward: ForwardState,
    dispatcher: Dispatcher,
    call: PreparedCall,
    saved: list[Any],
    tangents: list[Any],
    additions: Additions | None,
) -> Sequence[Any]:
    chain, signature, count = forward.chain, call.variant.signature, dispatcher.plan.traced.num_inputs
    assert chain and isinstance(call.run, StagedBackward)
    grads = additions.grads(bits(signature.added, count)) if additions else ()
    progress = Progress(call.run, dispatcher.begin(call, forward.metadata, saved, tangents, grads))
    stages, in_use = enumerate(chain.staging.gradients, 1), forward.streams
    last, note_stages = len(chain.staging.gradients), _stages_note(forward, chain, signature.needed_grads)

    def run_next() -> dict[int, Any]:
        streams.restore(in_use)
        with additions.exclusively() if additions else contextlib.nullcontext():
            gradients = progress.run_next()
        number, stage = next(stages)
        if number == last:
            note_stages()
        added = [index for index in stage if signature.added >> index & 1]
        return gradients | additions.finish(added) if additions and added else gradients

    forward.region.record.count_staged()
    first = run_next()
    chain.continue_with(run_next)
    return Partial([None] * count, first, signature.needed_grads)


def _stages_note(forward: ForwardState, chain: Chain, needed: int) -> Callable[[], None]:
    """Call the result in the last stage. Stages save no gradient's memory unless a hook has freed it by then."""
    stages, leaves, unpacks = chain.staging.gradients, forward.dispatcher.plan.leaves, chain.unpacks
    early = next((index for stage in stages[:-1] for index in stage if needed >> index & 1 and index in leaves), None)
    leaf = forward.inputs.alive(early) if early is not None and engine.all_grads_are_needed() else None
    note = forward.region.record.activity.note
    return lambda: note(Kind.STAGED, len(stages), leaf is not None and leaf.is_leaf and leaf.grad is None, unpacks)
