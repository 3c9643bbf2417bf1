"""The autograd node of a result that was computed by chunks, without the logits that the user has.

In eager its gradient passes through those logits, where a hook may see or change it. So the node has two ways back: a
shortcut to the head while nobody looks at the logits' gradient, and otherwise eager's long way.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lazybwd._torch.dynamo import frame
from lazybwd._torch.eager import engine, hooks
from lazybwd.core.values import ALL, AutogradNode, Gradient, Gradients
from lazybwd.output_hooks.hooked_outputs import OutputRef


class Watch(NamedTuple):
    """Tells whether anybody looks at the gradient of one tensor, which may have died."""

    output: OutputRef
    node: AutogradNode

    @staticmethod
    def of(tensor: Tensor) -> "Watch":
        its_hooks = weakref.ref(hooks.OutputHooks.of(tensor))
        return Watch(OutputRef(0, weakref.ref(tensor), its_hooks, engine.edge_of(tensor)), tensor.grad_fn)

    def is_hooked(self) -> bool:
        return self.output.is_hooked(ALL) or hooks.has_node_hook(self.node)

    def is_reached(self) -> bool:
        """Whether eager's backward would compute that gradient."""
        its_hooks = self.output.hooks()
        return its_hooks is None or its_hooks.is_reached()


def is_asked_for(watches: Sequence[Watch]) -> bool:
    edges = () if engine.all_grads_are_needed() else engine.requested_edges()
    return edges is None or any(watch.output.edge in edges for watch in watches)


class LongWay(NamedTuple):
    is_needed: Callable[[Tensor], bool]
    take: Callable[..., Gradients]
    """From the tangent and the saved tensors to the gradients of the logits."""
    saved: Sequence[Tensor] = ()


def with_a_shortcut(result: Tensor, logits: Sequence[Tensor], way: LongWay) -> Tensor:
    """The history that `result` has is the shortcut."""
    with torch.enable_grad():
        return ChunkedLoss.apply(way, result, *logits)


class ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: AutogradNode, way: LongWay, result: Tensor, *logits: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.way, ctx.nothing = way._replace(saved=()), (None,) * len(logits)
        ctx.save_for_backward(*way.saved)
        return result.detach()

    @staticmethod
    @frame.untraced
    def backward(ctx: AutogradNode, tangent: Gradient) -> tuple[Gradient, ...]:
        way = ctx.way
        if way is None:
            engine.raise_second_time(ctx)
        if not engine.graph_is_retained():  # The user may keep the loss, and with it this node, for the whole run.
            ctx.way = None
        if tangent is None or way is None or not way.is_needed(tangent):
            return None, tangent, *ctx.nothing
        return None, None, *way.take(tangent, *ctx.saved_tensors)


class WithHistoryOf(torch.autograd.Function):
    """Returns what `make` gives, and passes its gradient on to `tensor` unchanged."""

    @staticmethod
    def forward(ctx: AutogradNode, tensor: Tensor, make: Callable[[], Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        return make()

    @staticmethod
    def backward(ctx: AutogradNode, tangent: Gradient) -> tuple[Gradient, None]:
        return tangent, None


def anchor_of(logits: Tensor) -> Tensor:
    """A tensor with the history that the logits have now, and no memory."""
    with torch.enable_grad():
        hollow = torch.empty((), dtype=logits.dtype, device=logits.device).expand(logits.shape)
        return WithHistoryOf.apply(logits, hollow.detach)
