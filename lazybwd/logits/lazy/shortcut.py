"""The autograd node of a loss that the body computes by chunks, without the logits that the user gets.

In eager the loss's gradient passes through those logits, where a hook may see or change it. So the node has two ways
back: a shortcut straight to the body while nobody looks at the logits' gradient, and otherwise eager's long way.
"""

import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.fx import Node

from lazybwd._torch.dynamo import frame
from lazybwd._torch.eager import engine, hooks, thread_state
from lazybwd.core.values import ALL, AutogradNode, Gradient, Value
from lazybwd.logits.analysis.layers import Exposed
from lazybwd.logits.chunked import silent_writes
from lazybwd.logits.lazy.layer import WithHistoryOf
from lazybwd.logits.lazy.recipe import Factors
from lazybwd.logits.lazy.tail import ByNode, Part
from lazybwd.output_hooks.hooked_outputs import OutputRef


class LongWay(NamedTuple):
    """From the layer's result to the loss, as eager goes."""

    layer: Node
    finishing: Part
    logits: Node
    alias: Node
    """The same logits, under the name by which `reducing` reads them."""
    reducing: Part
    loss: Node
    operands: dict[Node, bool]
    """The other inputs of both parts, each with whether somebody else may write to it."""
    on_taken: Callable[[], None]


class _Kept(NamedTuple):
    """What one forward holds for the long way, beside the weight, which autograd saves."""

    hidden: Tensor
    bias: Tensor | None
    of_weight: Tensor | None
    """The weight's fingerprint, if the user's own weight is saved. That happens only if eager's backward reads it."""
    operands: ByNode
    anchor: Tensor
    """A tensor with the logits' history, and no memory."""


def with_a_shortcut(
    way: LongWay, loss: Tensor, logits: Tensor, factors: Factors, exposed: Exposed, values: ByNode
) -> Tensor:
    is_read_by_eager = factors.hidden.requires_grad
    hidden = _owned(factors.hidden, exposed.hidden)
    weight = _owned(factors.weight, exposed.weight and not is_read_by_eager)
    of_weight = silent_writes.note(weight) if exposed.weight and is_read_by_eager else None
    operands = {node: _owned(values[node], is_exposed) for node, is_exposed in way.operands.items()}
    reference = OutputRef(0, weakref.ref(logits), weakref.ref(hooks.OutputHooks.of(logits)), engine.edge_of(logits))
    with torch.enable_grad():
        hollow = torch.empty((), dtype=logits.dtype, device=logits.device).expand(logits.shape)
        bias, anchor = _owned(factors.bias, True), WithHistoryOf.apply(logits, hollow.detach)
        kept = _Kept(hidden, bias, of_weight, operands, anchor)
        return ChunkedLoss.apply((way, kept, reference, weight), loss, logits)


def _owned(value: Value, is_exposed: bool) -> Value:
    if not isinstance(value, Tensor):
        return value
    return value.detach().clone() if is_exposed else value.detach()


class ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: AutogradNode, start: tuple[LongWay, _Kept, OutputRef, Tensor], loss: Tensor, _: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.way, ctx.kept, ctx.logits, weight = start
        ctx.save_for_backward(weight)
        return loss.detach()

    @staticmethod
    @frame.untraced
    def backward(ctx: AutogradNode, tangent: Gradient) -> tuple[Gradient, ...]:
        kept = ctx.kept
        if not engine.graph_is_retained():  # The user may keep the loss, and with it this node, for the whole run.
            ctx.kept = None
        if tangent is None or not _is_hooked(ctx):
            return None, tangent, None
        (weight,) = ctx.saved_tensors
        return None, None, _for_the_logits(ctx.way, kept, weight, tangent)


def _is_hooked(ctx: AutogradNode) -> bool:
    """Whether anybody may look at the logits' gradient. A later second derivative would pass the logits too."""
    edges = () if engine.all_grads_are_needed() else engine.requested_edges()
    if edges is None or ctx.logits.edge in edges:
        return True
    _, (logits_node, _) = ctx.next_functions
    is_hooked = ctx.logits.is_hooked(ALL) or hooks.has_node_hook(logits_node)
    return (is_hooked or torch.is_grad_enabled()) and ctx.logits.hooks().is_reached()


def _for_the_logits(way: LongWay, kept: _Kept, weight: Tensor, tangent: Tensor) -> Tensor:
    """The logits are computed again, since the user may have changed those that were returned."""
    way.on_taken()
    with thread_state.as_at_the_top():
        if kept.of_weight is not None:
            silent_writes.assert_unchanged(weight.new_ones(()), weight, kept.of_weight, "weight")
        values = kept.operands | {way.layer: Factors(kept.hidden, weight, kept.bias).product()}
        way.finishing.run(values, with_history=False)
        logits = WithHistoryOf.apply(kept.anchor, values[way.logits].detach)
        values = kept.operands | {way.alias: logits}
        way.reducing.run(values)
        loss_edge, logits_edge = get_gradient_edge(values[way.loss]), get_gradient_edge(logits)
        del values, logits
    return engine.gradients_between(loss_edge, (logits_edge,), tangent)[0]
