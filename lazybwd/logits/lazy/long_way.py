"""The long way back from a loss that the body has computed by chunks: it runs the graph's own nodes on whole logits."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.fx import Node

from lazybwd._torch.eager import engine, thread_state
from lazybwd.core.values import Gradients, Value
from lazybwd.logits.analysis.layers import Exposed
from lazybwd.logits.chunked import silent_writes
from lazybwd.logits.lazy import shortcut
from lazybwd.logits.lazy.recipe import Factors
from lazybwd.logits.lazy.shortcut import LongWay, Watch, WithHistoryOf
from lazybwd.logits.lazy.tail import ByNode, Part


class Route(NamedTuple):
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


def with_both_ways(
    route: Route, loss: Tensor, logits: Tensor, factors: Factors, exposed: Exposed, values: ByNode
) -> Tensor:
    is_read_by_eager = factors.hidden.requires_grad
    hidden = _owned(factors.hidden, exposed.hidden)
    weight = _owned(factors.weight, exposed.weight and not is_read_by_eager)
    of_weight = silent_writes.note(weight) if exposed.weight and is_read_by_eager else None
    operands = {node: _owned(values[node], is_exposed) for node, is_exposed in route.operands.items()}
    kept = _Kept(hidden, _owned(factors.bias, True), of_weight, operands, shortcut.anchor_of(logits))
    way = LongWay(functools.partial(_is_needed, Watch.of(logits)), functools.partial(_take, route, kept), [weight])
    return shortcut.with_a_shortcut(loss, [logits], way)


def _owned(value: Value, is_exposed: bool) -> Value:
    if not isinstance(value, Tensor):
        return value
    return value.detach().clone() if is_exposed else value.detach()


def _is_needed(watch: Watch, _: Tensor) -> bool:
    """A later second derivative would pass the logits too."""
    return shortcut.is_asked_for([watch]) or ((watch.is_hooked() or torch.is_grad_enabled()) and watch.is_reached())


def _take(route: Route, kept: _Kept, tangent: Tensor, weight: Tensor) -> Gradients:
    """The logits are computed again, since the user may have changed those that were returned."""
    route.on_taken()
    with thread_state.as_at_the_top():
        if kept.of_weight is not None:
            silent_writes.assert_unchanged(weight.new_ones(()), weight, kept.of_weight, "weight")
        values = kept.operands | {route.layer: Factors(kept.hidden, weight, kept.bias).product()}
        route.finishing.run(values, with_history=False)
        logits = WithHistoryOf.apply(kept.anchor, values[route.logits].detach)
        values = kept.operands | {route.alias: logits}
        route.reducing.run(values)
        loss_edge, logits_edge = get_gradient_edge(values[route.loss]), get_gradient_edge(logits)
        del values, logits
    return engine.gradients_between(loss_edge, (logits_edge,), tangent)
