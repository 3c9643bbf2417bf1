"""A head's linear layer, after the body: the choice of lazy or plain logits, and the autograd node that both share."""

import functools
import math
import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from lazybwd._torch.dynamo import frame, logs
from lazybwd._torch.dynamo.probe import example
from lazybwd._torch.eager import cudagraphs, engine, thread_state
from lazybwd._torch.eager.lazy_tensor import LazyTensor
from lazybwd.core.activity import EventKind
from lazybwd.core.clock import CLOCK
from lazybwd.core.records import Feature
from lazybwd.core.values import AutogradNode, Gradient, Gradients
from lazybwd.graph.specs import TensorSpec
from lazybwd.logits.analysis.examples import has_history
from lazybwd.logits.analysis.layers import Exposed, Linear
from lazybwd.logits.analysis.room import Room, why_not_lazy
from lazybwd.logits.lazy.habit import Habit
from lazybwd.logits.lazy.recipe import Factors, Original, Owned, Pending, copy_of
from lazybwd.logits.lazy.shortcut import WithHistoryOf
from lazybwd.logits.lazy.tail import ByNode
from lazybwd.logits.reducing import gradients, tracks
from lazybwd.logits.reducing.heads import Forward, Head, Passes


class Counting(NamedTuple):
    """What the report counts for a layer. Of layers whose logits are joined, as under LoRA, only the first counts."""

    output: str | None
    """The name of its logits, if they are returned."""
    reductions: bool
    """False too if the body has a loss of its own for them, which counts every forward."""


class Layer:
    def __init__(self, linear: Linear, head: Head, exposed: Exposed, room: Room, counting: Counting) -> None:
        self.head, self.exposed, self._room, self._counting = head, exposed, room, counting
        self._linear, self._record, self._habit = linear, head.record, Habit(head.cost.has_loss)
        self._dtype, self._has_history = example(linear.node).dtype, has_history(linear.node)
        self._was_lazy, self._was_traced = True, False
        self._latest: Callable[[], Tensor | None] = lambda: None
        """The copy of the weight that the latest lazy logits own, until they die or are read."""

    def factors(self, values: ByNode) -> Factors:
        """They keep their autograd history."""
        linear = self._linear
        with torch.set_grad_enabled(self._has_history):
            weight = values[linear.weight].to(self._dtype)
            bias = values[linear.bias].to(self._dtype) if linear.bias else None
            return Factors(values[linear.hidden].to(self._dtype), weight.t() if linear.is_transposed else weight, bias)

    def choose(self, shape: tuple[int, ...], values: ByNode) -> bool:
        """Whether the coming forward's logits, of that shape, will be lazy. `values` has the inputs."""
        # A user's CUDA graph capture would record the weight's copy, and no read.
        if thread_state.is_on_fake_tensors() or cudagraphs.is_capturing():
            return False
        if engine.current_backward() == -1:  # A checkpoint's recomputation is no new forward.
            for number in self._habit.only_measured_before(CLOCK.step):
                self._habit.on_read(number)
                self._tell("a metric takes every row of them, and no loss does")
            # A compiled reader that has only seen plain logits would have to be compiled again.
            may_be_lazy = self._was_lazy or self._was_traced or logs.optional_compiles_allowed()
            self._was_lazy = self._habit.on_forward(CLOCK.step) and may_be_lazy and self._fits(shape, values)
        return self._was_lazy

    def _fits(self, shape: tuple[int, ...], values: ByNode) -> bool:
        # Stock has one tangent however many logits the user keeps, so only one copy may count on that room.
        room = self._room if self._latest() is None else Room()
        weights = [values[node] for node in room.weights if node in values]
        is_accumulating = any(weight.is_leaf and weight.grad is not None for weight in weights)
        if why := why_not_lazy(self._linear, room, math.prod(shape[:-1]), shape[-1], is_accumulating):
            self._tell(why)
        return not why

    def _tell(self, why: str) -> None:
        output = self._counting.output
        self._record.why_not(Feature.LAZY_LOGITS if output else Feature.CHUNKED_LOSS, why, [output or self.head.name])

    def lazy(self, factors: Factors, passes: Passes) -> Tensor:
        hidden, weight = factors.hidden.detach(), factors.weight.detach()
        copies = Factors(
            hidden.clone() if self.exposed.hidden else hidden,
            copy_of(weight) if self.exposed.weight else weight,
            None if factors.bias is None else factors.bias.detach().clone(),
        )
        self._latest = weakref.ref(copies.weight)
        self._record.activity.note(EventKind.DEFERRED, hidden.nbytes + weight.nbytes * self.exposed.weight)
        if self._counting.output:
            self._record.count_deferred(self._counting.output)
        events = _Events(self, self._habit.on_lazy() if engine.current_backward() == -1 else None)
        owned = Owned(copies, Original.of(weight) if self.exposed.weight else None, events)
        forward = Forward(self.head, owned, passes, events)
        spec = TensorSpec((*hidden.shape[:-1], len(weight)), (), 0, hidden.dtype, hidden.device).contiguous()
        logits = self._with_history(factors, LazyTensor.of(Pending(owned.recipe()), spec), forward.key)
        tracks.begin(logits, forward, self._linear.fixed_classes is None)
        return logits

    def plain(self, factors: Factors, product: Tensor | None) -> Tensor:
        """`product` is what a loss by chunks has left, if any."""
        with torch.no_grad(), thread_state.autocast_off():
            if product is None:
                product = factors.product()
            elif factors.bias is not None:
                product += factors.bias.reshape(-1)
        self._record.activity.note(EventKind.COMPUTED, self.head.cost)
        return self._with_history(factors, product.view(*factors.hidden.shape[:-1], len(factors.weight)).detach(), None)

    def of_the_usual_type(self, logits: Tensor) -> Tensor:
        """A function that was compiled for lazy logits would be compiled again for plain ones."""
        if not self._was_traced or thread_state.is_on_fake_tensors():
            return logits
        with torch.enable_grad():
            return WithHistoryOf.apply(logits, lambda: LazyTensor.holding(logits))

    def _with_history(self, factors: Factors, logits: Tensor, key: object) -> Tensor:
        if not self._has_history:
            return logits
        on_backward = functools.partial(self._record.activity.note, EventKind.HEAD_BACKWARD, self.head.cost)
        with torch.enable_grad():  # The graph may have ended with grad mode off.
            return LinearHead.apply(_Start(logits, on_backward, key), *factors)

    def on_whole(self, number: int | None, why: str | None) -> None:
        """Lazy logits were read, for that reason, or a backward computed them. `number` is from `Habit.on_lazy`."""
        self._record.activity.note(EventKind.COMPUTED if why else EventKind.LONG_WAY, self.head.cost)
        if why and self._counting.output:
            self._record.count("deferred_computed")
        self._tell(why or "a hook, autograd.grad or create_graph needed their whole gradient")
        if number is not None:
            self._habit.on_read(number)

    def on_reduced(self, number: int | None, is_first: bool, is_differentiable: bool) -> None:
        self._habit.on_reduced(number if self._has_history else None, is_differentiable)
        self._record.activity.note(EventKind.REDUCED, self.head.cost, is_differentiable)
        if is_first and self._counting.reductions:
            self._record.count_chunked([self.head.name])

    def on_traced(self) -> None:
        self._was_traced = True


class _Events:
    """Tells a layer what becomes of one forward's lazy logits. It holds no tensor."""

    def __init__(self, layer: Layer, number: int | None) -> None:
        """A checkpoint's recomputation has no `number`, and the habit hears of a forward only once."""
        self._layer, self._number, self._is_reduced, self.on_traced = layer, number, False, layer.on_traced

    def on_read(self) -> None:
        self._on_whole(tracks.why_read())

    def on_long_way(self) -> None:
        self._on_whole(None)

    def _on_whole(self, why: str | None) -> None:
        number, self._number = self._number, None
        self._layer.on_whole(number, why)

    def on_reduced(self, is_differentiable: bool) -> None:
        is_first, self._is_reduced = not self._is_reduced, True
        self._layer.on_reduced(self._number, is_first, is_differentiable)


class _Start(NamedTuple):
    """In a tuple, autograd does not take the logits for an input."""

    logits: Tensor
    on_backward: Callable[[], None]
    key: object
    """Under which reductions by chunks leave their gradients. None for plain logits."""


class LinearHead(torch.autograd.Function):
    """Saves what eager's matmul saves and has eager's backward, so it can be differentiated to any order."""

    @staticmethod
    def forward(ctx: AutogradNode, start: _Start, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.set_materialize_grads(False)
        logits, ctx.on_backward, ctx.key = start
        ctx.save_for_backward(hidden if weight.requires_grad else None, weight if hidden.requires_grad else None)
        ctx.is_transposed, ctx.dtype = weight.stride(1) != 1, hidden.dtype
        ctx.shapes = hidden.shape, weight.shape, None if bias is None else bias.shape
        return logits

    @staticmethod
    @frame.untraced
    def backward(ctx: AutogradNode, tangent: Gradient) -> tuple[Gradient, ...]:
        is_owed = ctx.key is not None and gradients.is_owed(ctx.key)
        if tangent is None and not is_owed:
            return None, None, None, None
        factors = ctx.saved_tensors  # As in eager, this raises an error if they have been changed or freed.
        parts = [gradients.collect(ctx.key, ctx)] if is_owed else []
        parts += [] if tangent is None else [_from_a_tangent(ctx, tangent, *factors)]
        found: list[Gradient] = []
        for shape, (first, *others) in zip(ctx.shapes, zip(*parts)):
            is_missing = any(part is None for part in (first, *others))
            total = None if is_missing else sum((other.reshape(shape) for other in others), first.reshape(shape))
            found.append(total.to(ctx.dtype) if total is not None and is_owed else total)
        return None, *found


def _from_a_tangent(ctx: AutogradNode, tangent: Tensor, hidden: Tensor, weight: Tensor) -> Gradients:
    ctx.on_backward()
    needs_hidden, needs_weight, *needs_bias = gradients.wanted_by(ctx)
    rows, for_weight = tangent.reshape(-1, tangent.shape[-1]), None
    for_hidden = rows @ weight if needs_hidden else None
    if needs_weight:
        states = hidden.reshape(-1, hidden.shape[-1])
        for_weight = (states.t() @ rows).t() if ctx.is_transposed else rows.t() @ states
    return for_hidden, for_weight, rows.sum(0) if any(needs_bias) else None
