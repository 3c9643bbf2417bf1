"""The autograd node of a loss that the body computes by chunks, without the logits that the user gets.

In eager its gradient passes through those logits, where a hook may see it or change it. So the node has two ways back.
While nobody looks at the logits' gradient, it hands its tangent to the body. Otherwise it takes eager's way.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from lazybwd._torch.dynamo import frame
from lazybwd._torch.eager import engine, hooks, thread_state
from lazybwd.core.signature import ALL
from lazybwd.logits.analysis.layers import Exposed
from lazybwd.logits.chunked import silent_writes
from lazybwd.logits.lazy.layer import WithHistoryOf
from lazybwd.logits.lazy.recipe import Recipe
from lazybwd.logits.lazy.tail import Part, Values
from lazybwd.output_hooks.hooked_outputs import OutputRef


class LongWay(NamedTuple):
    """From the layer's result to the loss, as eager goes."""

    layer: Node
    finishing: Part
    logits: tuple[Node, Node]
    """Their name at the end of `finishing`, and at the start of `reducing`."""
    reducing: Part
    loss: Node
    operands: dict[Node, bool]
    """Each with whether somebody else may write to it."""
    on_taken: Callable[[], None]


class _Kept(NamedTuple):
    """What one forward holds for the long way, beside the weight, which autograd saves."""

    hidden: Tensor
    bias: Tensor | None
    of_weight: Tensor | None
    """The weight's fingerprint, if it is the user's own. Eager's backward reads it too then."""
    operands: Values
    anchor: Tensor
    """It has the logits' history, and no memory."""


def with_a_shortcut(
    way: LongWay, loss: Tensor, logits: Tensor, factors: Recipe, exposed: Exposed, values: Values
) -> Tensor:
    is_read_by_eager = factors.hidden.requires_grad
    hidden, weight = (
        _owned(factors.hidden, exposed.hidden),
        _owned(factors.weight, exposed.weight and not is_read_by_eager),
    )
    of_weight = silent_writes.note(weight) if exposed.weight and is_read_by_eager else None
    operands = {node: _owned(values[node], is_exposed) for node, is_exposed in way.operands.items()}
    reference = OutputRef(0, weakref.ref(logits), weakref.ref(hooks.OutputHooks.of(logits)), engine.edge_of(logits))
    with torch.enable_grad():
        hollow = torch.empty((), dtype=logits.dtype, device=logits.device).expand(logits.shape)
        kept = _Kept(
            hidden, _owned(factors.bias, True), of_weight, operands, WithHistoryOf.apply(logits, hollow.detach)
        )
        return ChunkedLoss.apply((way, kept, reference, weight), loss, logits)


def _owned(value: Any, is_exposed: bool) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.detach().clone() if is_exposed else value.detach()


class ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, start: tuple[LongWay, _Kept, OutputRef, Tensor], loss: Tensor, _: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.way, ctx.kept, ctx.logits, weight = start
        ctx.save_for_backward(weight)
        return loss.detach()

    @staticmethod
    @frame.untraced
    def backward(ctx: Any, tangent: Tensor | None) -> Any:
        kept = ctx.kept
        if not engine.graph_is_retained():  # The user may keep the loss, and with it this node, for the whole run.
            ctx.kept = None
        if tangent is None or not _is_hooked(ctx):
            return None, tangent, None
        (weight,) = ctx.saved_tensors
        return None, None, _for_the_logits(ctx.way, kept, weight, tangent)


def _is_hooked(ctx: Any) -> bool:
    """Whether anybody may look at the logits' gradient. A second derivative passes them too, whenever it comes."""
    edges = () if engine.all_grads_are_needed() else engine.requested_edges()
    if edges is None or ctx.logits.edge in edges:
        return True
    is_hooked = ctx.logits.is_hooked(ALL) or hooks.has_node_hook(ctx.next_functions[1][0])
    return (is_hooked or torch.is_grad_enabled()) and ctx.logits.hooks().is_reached()


def _for_the_logits(way: LongWay, kept: _Kept, weight: Tensor, tangent: Tensor) -> Tensor:
    """The logits are computed again, since the user may have changed those that were returned."""
    way.on_taken()
    with thread_state.as_at_the_top():
        if kept.of_weight is not None:
            silent_writes.assert_unchanged(weight.new_ones(()), weight, kept.of_weight, "weight")
        values = kept.operands | {way.layer: Recipe(kept.hidden, weight, kept.bias).compute()}
        way.finishing.run(values, with_history=False)
        logits = WithHistoryOf.apply(kept.anchor, values[way.logits[0]].detach)
        values = kept.operands | {way.logits[1]: logits}
        way.reducing.run(values)
        ends = torch.autograd.graph.get_gradient_edge(values[way.loss]), torch.autograd.graph.get_gradient_edge(logits)
        del values, logits
    return engine.gradients_between(ends[0], ends[1:], tangent)[0]
