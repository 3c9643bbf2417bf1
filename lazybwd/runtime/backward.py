"""The usual way to run a backward: from the tensors that its forward saved."""

from collections.abc import Sequence
from typing import Any

from lazybwd._torch.eager import engine, streams
from lazybwd.core.signature import Scope
from lazybwd.runtime.forward_state import ForwardState


def from_saved(
    ctx: Any, forward: ForwardState, scope: Scope, tangents: list[Any], may_borrow: bool = True
) -> Sequence[Any]:
    region, retained = forward.region, engine.graph_is_retained()
    hold = not retained and scope is not region.info.full_scope and forward.holds_saved_after(scope)
    donates = not (retained or hold) and region.retention.allows_donation
    call = forward.dispatcher.prepare(scope, forward.metadata, tangents, donates, may_borrow)
    try:
        saved = forward.take_saved(ctx, scope, call.saved_reads, retained, hold)
    except RuntimeError:
        if not call.borrowed:
            raise
        # The scope's own variant may not read what has changed.
        return from_saved(ctx, forward, scope, tangents, may_borrow=False)
    if forward.streams:
        streams.restore(forward.streams)
    return forward.dispatcher.run(call, forward.metadata, saved, tangents)
