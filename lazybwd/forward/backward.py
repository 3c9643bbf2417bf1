"""The usual way to run a backward: from the tensors that its forward saved."""

from collections.abc import Mapping

from lazybwd._torch.eager import engine, thread_state
from lazybwd.core.signature import Scope
from lazybwd.core.values import ALL, AutogradNode, Gradient, Gradients, InputMask, Tangents, Value
from lazybwd.dispatch import Dispatcher, LiveRows, PreparedCall
from lazybwd.forward.state import ForwardState


def from_saved(
    ctx: AutogradNode, forward: ForwardState, scope: Scope, tangents: Tangents, retain: bool = False
) -> Gradients:
    """Every gradient, at once. With `retain`, the saved tensors stay even if the graph is not retained."""
    dispatcher, call, saved = prepare(ctx, forward, scope, tangents, retain=retain)
    return dispatcher.run(call, forward.metadata, saved, tangents)


def prepare(
    ctx: AutogradNode,
    forward: ForwardState,
    scope: Scope,
    tangents: Tangents,
    addable: InputMask = 0,
    in_stages: bool = False,
    retain: bool = False,
    rows: LiveRows | None = None,
) -> tuple[Dispatcher, PreparedCall, list[Value]]:
    """Finds the variant, and takes the saved values for it. The caller must then run it.

    The variant may add the gradients in `addable` into their `.grad`. `in_stages` says that the caller will run its
    stages one by one, if it has any. Some of the saved values are then `Late`.
    """
    region, dispatcher, retained = forward.region, forward.dispatcher, retain or engine.graph_is_retained()
    plan, staging = dispatcher.plan, forward.chain.staging if forward.chain else None
    if scope.hooked:
        dispatcher = dispatcher.with_hooked(scope.hooked)
        if scope.hooked.asked:  # The backward for the inputs is still to come.
            retained, staging = True, None
    hold = 0 if retained or scope is region.info.full_scope else forward.to_hold_after(scope)
    kept = ALL if retained or hold == ALL or not region.retention.allows_donation else hold & plan.donated
    may_borrow = not forward.finished_backwards or forward.available == ALL

    while True:
        call = dispatcher.prepare(scope, forward.metadata, tangents, kept, may_borrow, staging, addable, rows)
        is_late = in_stages and call.variant.signature.staging is not None
        try:
            saved = forward.take_saved(ctx, scope, call.saved_reads, retained, hold, is_late)
        except RuntimeError:
            if not call.borrowed:
                raise
            may_borrow = False  # The scope's own variant may not read the tensor that has changed.
        else:
            if forward.streams:
                thread_state.restore_streams(forward.streams)
            return dispatcher, call, saved


class Partial(list[Gradient]):
    """Gradients among which None may also stand for one that has been added to `.grad`, or that a later stage gives."""

    def __init__(self, gradients: Gradients, further: Mapping[int, Gradient], delivered: InputMask) -> None:
        super().__init__(map(further.get, range(len(gradients)), gradients))
        self.delivered = delivered
        """The inputs for which None does not mean that there is no gradient."""
