"""The usual way to run a backward: from the tensors that its forward saved."""

from collections.abc import Sequence
from typing import Any

from lazybwd._torch.eager import engine, streams
from lazybwd.core.signature import ALL, Scope, mask_of
from lazybwd.runtime.forward_state import ForwardState


def from_saved(
    ctx: Any, forward: ForwardState, scope: Scope, tangents: list[Any], may_borrow: bool = True, retain: bool = False
) -> Sequence[Any]:
    region, dispatcher, retained = forward.region, forward.dispatcher, retain or engine.graph_is_retained()
    hold = 0 if retained or scope is region.info.full_scope else forward.to_hold_after(scope)
    if forward.finished_backwards and forward.available != ALL:
        may_borrow = False
    donates = not retained and region.retention.allows_donation
    at_risk = hold and hold & mask_of(dispatcher.plan.args.saved_among(dispatcher.plan.traced.donated))
    if hold == ALL or (at_risk and at_risk & dispatcher.plan.saved_read_for(scope)):
        donates = False
    call = dispatcher.prepare(scope, forward.metadata, tangents, donates, may_borrow)
    if at_risk and call.variant.signature.donates and at_risk & mask_of(call.saved_reads):  # It was borrowed.
        call = dispatcher.prepare(scope, forward.metadata, tangents, False, may_borrow)
    try:
        saved = forward.take_saved(ctx, scope, call.saved_reads, retained, hold)
    except RuntimeError:
        if not call.borrowed:
            raise
        # The scope's own variant may not read what has changed.
        return from_saved(ctx, forward, scope, tangents, False, retain)
    if forward.streams:
        streams.restore(forward.streams)
    return dispatcher.run(call, forward.metadata, saved, tangents)
