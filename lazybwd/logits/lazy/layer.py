"""A head's linear layer, after the body: the choice of lazy or plain logits, and the autograd node that both share."""

import functools
import math
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from lazybwd._torch.dynamo import frame, logs
from lazybwd._torch.dynamo.probe import example
from lazybwd._torch.eager import cudagraphs, engine, thread_state
from lazybwd._torch.eager.lazy_tensor import LazyTensor
from lazybwd.core.activity import EventKind
from lazybwd.core.clock import CLOCK
from lazybwd.core.records import Feature, RegionRecord
from lazybwd.core.values import AutogradNode, Gradient
from lazybwd.graph.specs import TensorSpec
from lazybwd.logits.analysis.examples import has_history
from lazybwd.logits.analysis.finding import Logits, Room
from lazybwd.logits.analysis.layers import TOO_SMALL, Exposed, Linear
from lazybwd.logits.lazy.recipe import Factors, Listener, Original, Pending, Recipe, copy_of
from lazybwd.logits.lazy.tail import ByNode

_READS = 3
"""Once the lazy logits of this many forwards in a row have been read, the head pauses: it computes logits at once."""
_FIRST_PAUSE, _LONGEST_PAUSE = 32, 512
"""A pause lasts this many forwards. Then lazy logits are tried again, and if they are read the pause doubles."""
_FORWARDS_WITHOUT_A_BACKWARD = 16
"""Without a loss, more forwards than this count as inference. Its benchmarks drop the logits, but want them timed."""


class Habit:
    """Whether a head's next logits should be lazy, from whether earlier logits were read. A mistake costs only time."""

    def __init__(self, has_loss: bool) -> None:
        self._has_loss = has_loss
        self._lazy_forwards = self._last_read = self._reads = self._plain_left = 0
        self._pause, self._step, self._forwards_in_step = _FIRST_PAUSE, -1, 0

    def on_forward(self, step: int) -> bool:
        """Returns whether the logits should be lazy. `step` changes after each backward."""
        self._step, self._forwards_in_step = step, self._forwards_in_step + 1 if step == self._step else 1
        if self._plain_left:
            self._plain_left -= 1
            return False
        return self._has_loss or self._forwards_in_step <= _FORWARDS_WITHOUT_A_BACKWARD

    def on_lazy(self) -> int:
        """Returns the number for `on_read`."""
        self._lazy_forwards += 1
        return self._lazy_forwards

    def on_read(self, number: int) -> None:
        if number != self._last_read + 1:
            self._reads, self._pause = 0, _FIRST_PAUSE
        self._last_read, self._reads = number, self._reads + 1
        if self._reads >= _READS and not self._plain_left:
            self._plain_left, self._pause = self._pause, min(2 * self._pause, _LONGEST_PAUSE)


class Layer:
    def __init__(self, logits: Logits, exposed: Exposed, room: Room, record: RegionRecord) -> None:
        self.exposed, self._room, self._record = exposed, room, record
        self._linear, self._name, self._habit = logits.linear, f"output {logits.output}", Habit(bool(logits.head))
        self._dtype, self._has_history = example(logits.linear.node).dtype, has_history(logits.linear.node)
        self.cost = logits.linear.cost(self._has_history, has_loss=bool(logits.head), is_returned=True)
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
            # A compiled reader that has only seen plain logits would have to be compiled again.
            may_be_lazy = self._was_lazy or self._was_traced or logs.optional_compiles_allowed()
            self._was_lazy = self._habit.on_forward(CLOCK.step) and may_be_lazy and self._fits(shape, values)
        return self._was_lazy

    def _fits(self, shape: tuple[int, ...], values: ByNode) -> bool:
        # Stock has one tangent however many logits the user keeps, so only one copy may count on that room.
        room = self._room if self._latest() is None else Room()
        weights = [values[node] for node in room.weights if node in values]
        is_accumulating = any(weight.is_leaf and weight.grad is not None for weight in weights)
        if why := why_not(self._linear, room, math.prod(shape[:-1]), shape[-1], is_accumulating):
            self._record.why_not(Feature.LAZY_LOGITS, why, [self._name])
        return not why

    def lazy(self, factors: Factors) -> Tensor:
        hidden, weight = factors.hidden.detach(), factors.weight.detach()
        owned = Factors(
            hidden.clone() if self.exposed.hidden else hidden,
            copy_of(weight) if self.exposed.weight else weight,
            None if factors.bias is None else factors.bias.detach().clone(),
        )
        recipe = Recipe(owned, Original.of(weight) if self.exposed.weight else None)
        self._latest = weakref.ref(owned.weight)
        self._record.count_deferred(self._name, hidden.nbytes + weight.nbytes * self.exposed.weight)
        number = self._habit.on_lazy() if engine.current_backward() == -1 else None
        listener = Listener(functools.partial(self._on_read, number), self._on_traced)
        spec = TensorSpec((*hidden.shape[:-1], len(weight)), (), 0, hidden.dtype, hidden.device).contiguous()
        return self._with_history(factors, LazyTensor.of(Pending(recipe, listener), spec))

    def plain(self, factors: Factors, product: Tensor | None) -> Tensor:
        """`product` is what a loss by chunks has left, if any."""
        with torch.no_grad(), thread_state.autocast_off():
            if product is None:
                product = factors.product()
            elif factors.bias is not None:
                product += factors.bias.reshape(-1)
        self._record.activity.note(EventKind.COMPUTED, self.cost)
        return self._with_history(factors, product.view(*factors.hidden.shape[:-1], len(factors.weight)).detach())

    def of_the_usual_type(self, logits: Tensor) -> Tensor:
        """A function that was compiled for lazy logits would be compiled again for plain ones."""
        if not self._was_traced or thread_state.is_on_fake_tensors():
            return logits
        with torch.enable_grad():
            return WithHistoryOf.apply(logits, lambda: LazyTensor.holding(logits))

    def _with_history(self, factors: Factors, logits: Tensor) -> Tensor:
        if not self._has_history:
            return logits
        on_backward = functools.partial(self._record.activity.note, EventKind.HEAD_BACKWARD, self.cost)
        with torch.enable_grad():  # The graph may have ended with grad mode off.
            return LinearHead.apply((logits, on_backward), *factors)

    def _on_read(self, number: int | None, is_first: bool) -> None:
        """`number` is from `Habit.on_lazy`, or None for a checkpoint's recomputation."""
        self._record.activity.note(EventKind.COMPUTED, self.cost)
        if is_first:
            self._record.count("deferred_computed")
            if number is not None:
                self._habit.on_read(number)

    def _on_traced(self) -> None:
        self._was_traced = True


def why_not(linear: Linear, room: Room, rows: int, classes: int, is_accumulating: bool = False) -> str | None:
    """Why logits of these sizes are computed at once."""
    value = example(linear.node)
    if linear.is_too_small(rows, classes):
        return TOO_SMALL
    if (rows + classes) * linear.width * value.itemsize > room.beside(rows * classes * value.itemsize, is_accumulating):
        return "a copy of its weight would take more memory than stock does"
    return None


_Start = tuple[Tensor, Callable[[], None]]
"""The logits, in a tuple so that autograd does not take them for an input, and what each backward calls."""


class LinearHead(torch.autograd.Function):
    """Saves what eager's matmul saves and has eager's backward, so it can be differentiated to any order."""

    @staticmethod
    def forward(ctx: AutogradNode, start: _Start, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.set_materialize_grads(False)
        logits, ctx.on_backward = start
        ctx.save_for_backward(hidden if weight.requires_grad else None, weight if hidden.requires_grad else None)
        ctx.is_transposed, ctx.bias_shape = weight.stride(1) != 1, None if bias is None else bias.shape
        return logits

    @staticmethod
    @frame.untraced
    def backward(ctx: AutogradNode, tangent: Gradient) -> tuple[Gradient, ...]:
        if tangent is None:
            return None, None, None, None
        ctx.on_backward()
        hidden, weight = ctx.saved_tensors
        needed = [node is not None and engine.will_reach(node) for node, _ in ctx.next_functions]
        needs_hidden, needs_weight, *needs_bias = needed
        rows = tangent.reshape(-1, tangent.shape[-1])
        for_hidden = (rows @ weight).reshape(*tangent.shape[:-1], weight.shape[1]) if needs_hidden else None
        for_weight = None
        if needs_weight:
            states = hidden.reshape(-1, hidden.shape[-1])
            for_weight = (states.t() @ rows).t() if ctx.is_transposed else rows.t() @ states
        return None, for_hidden, for_weight, rows.sum(0).reshape(ctx.bias_shape) if any(needs_bias) else None


class WithHistoryOf(torch.autograd.Function):
    """Returns what `make` gives, and passes its gradient on to `tensor` unchanged."""

    @staticmethod
    def forward(ctx: AutogradNode, tensor: Tensor, make: Callable[[], Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        return make()

    @staticmethod
    def backward(ctx: AutogradNode, tangent: Gradient) -> tuple[Gradient, None]:
        return tangent, None
