"""A head's linear layer, after the body. Its autograd node is the same whether its logits are lazy or plain."""

import functools
import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lazybwd._torch.dynamo import frame, logs
from lazybwd._torch.dynamo.probe import example
from lazybwd._torch.eager import cudagraphs, engine, thread_state
from lazybwd._torch.eager.lazy_tensor import LazyTensor
from lazybwd.core.activity import Kind
from lazybwd.core.clock import CLOCK
from lazybwd.core.costs import HeadCost
from lazybwd.core.records import Feature, RegionRecord
from lazybwd.graph.specs import TensorSpec
from lazybwd.logits.analysis.examples import has_history
from lazybwd.logits.analysis.finding import Logits
from lazybwd.logits.analysis.layers import TOO_SMALL, Exposed, Linear
from lazybwd.logits.analysis.room import Room
from lazybwd.logits.lazy.recipe import Listener, Original, Pending, Recipe, copy_of
from lazybwd.logits.lazy.tail import Values

_READS = 3
"""After so many lazy logits in a row were read, the next are computed at once."""
_FIRST_PAUSE, _LONGEST_PAUSE = 32, 512
"""So many are, before a lazy one is tried again. Each trial that is read doubles that."""
_FORWARDS_WITHOUT_A_BACKWARD = 16
"""Without a loss, more than this is taken for inference. Whoever times that drops the logits, and wants them timed."""


class Habit:
    """Whether a head's next logits should be lazy, from what became of its last. A wrong choice costs only time."""

    def __init__(self, has_loss: bool) -> None:
        self._has_loss = has_loss
        self._lazy_forwards = self._last_read = self._reads = self._plain_left = 0
        self._pause, self._step, self._forwards_in_step = _FIRST_PAUSE, -1, 0

    def on_forward(self, step: int) -> bool:
        """Returns whether it should be lazy. `step` changes after each backward."""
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
    def __init__(self, logits: Logits, exposed: Exposed, room: Room, cost: HeadCost, record: RegionRecord) -> None:
        self.exposed, self._room, self._cost, self._record = exposed, room, cost, record
        self._linear, self._name, self._habit = logits.linear, f"output {logits.output}", Habit(bool(logits.head))
        self._dtype, self._has_history = example(logits.linear.node).dtype, has_history(logits.linear.node)
        self._was_lazy, self._was_traced = True, False
        self._latest: Callable[[], Tensor | None] = lambda: None
        """The copy of the weight that the latest lazy logits own, until they die or are read."""

    def factors(self, values: Values) -> Recipe:
        """As eager's matmul takes them, with their history."""
        linear = self._linear
        with torch.set_grad_enabled(self._has_history):
            weight = values[linear.weight].to(self._dtype)
            bias = values[linear.bias].to(self._dtype) if linear.bias else None
            return Recipe(values[linear.hidden].to(self._dtype), weight.t() if linear.is_transposed else weight, bias)

    def choose(self, shape: tuple[int, ...], values: Values) -> bool:
        """Whether the coming forward's logits, of that shape, will be lazy. `values` has the inputs."""
        if (
            thread_state.is_on_fake_tensors() or cudagraphs.is_capturing()
        ):  # A capture would record the copy, and no read.
            return False
        if engine.current_backward() == -1:  # A checkpoint's recomputation is no new forward.
            # A compiled reader that has only seen plain logits would have to be compiled again.
            may_be_lazy = self._was_lazy or self._was_traced or logs.optional_compiles_allowed()
            self._was_lazy = self._habit.on_forward(CLOCK.step) and may_be_lazy and self._fits(shape, values)
        return self._was_lazy

    def _fits(self, shape: tuple[int, ...], values: Values) -> bool:
        # Stock has one tangent for all the logits that are kept.
        room = self._room if self._latest() is None else Room()
        weights = [values[each] for each in room.weights if each in values]
        is_accumulating = any(each.is_leaf and each.grad is not None for each in weights)
        if why := why_not(self._linear, room, math.prod(shape[:-1]), shape[-1], is_accumulating):
            self._record.why_not(Feature.LAZY_LOGITS, why, [self._name])
        return not why

    def lazy(self, factors: Recipe) -> Tensor:
        hidden, weight, bias = (None if each is None else each.detach() for each in factors[:3])
        assert hidden is not None and weight is not None
        recipe = Recipe(
            hidden.clone() if self.exposed.hidden else hidden,
            copy_of(weight) if self.exposed.weight else weight,
            None if bias is None else bias.clone(),
            Original.of(weight) if self.exposed.weight else None,
        )
        self._latest = weakref.ref(recipe.weight)
        self._record.count_deferred(self._name, hidden.nbytes + weight.nbytes * self.exposed.weight)
        number = self._habit.on_lazy() if engine.current_backward() == -1 else None
        on_read = functools.partial(self._on_read, [number])
        spec = TensorSpec((*hidden.shape[:-1], len(weight)), (), 0, hidden.dtype, hidden.device).contiguous()
        return self._with_history(factors, LazyTensor.of(Pending(recipe, Listener(on_read, self._on_traced)), spec))

    def plain(self, factors: Recipe, product: Tensor | None) -> Tensor:
        """`product` is what a loss by chunks has left, if any."""
        with torch.no_grad(), thread_state.autocast_off():
            if product is None:
                product = factors.compute()
            elif factors.bias is not None:
                product += factors.bias.reshape(-1)
        self._record.activity.note(Kind.COMPUTED, self._cost)
        return self._with_history(factors, product.view(*factors.hidden.shape[:-1], len(factors.weight)).detach())

    def of_the_usual_type(self, logits: Tensor) -> Tensor:
        """A function that was compiled for lazy logits would be compiled again for plain ones."""
        if not self._was_traced or thread_state.is_on_fake_tensors():
            return logits
        with torch.enable_grad():
            return WithHistoryOf.apply(logits, lambda: LazyTensor.holding(logits))

    def _with_history(self, factors: Recipe, logits: Tensor) -> Tensor:
        if not self._has_history:
            return logits
        on_backward = functools.partial(self._record.activity.note, Kind.HEAD_BACKWARD, self._cost)
        with torch.enable_grad():  # The graph may have ended with grad mode off.
            return LinearHead.apply((logits, on_backward), *factors[:3])

    def _on_read(self, unread: list[int | None]) -> None:
        """Clones and casts of one forward's logits share `unread`, which has its number until one is read."""
        self._record.activity.note(Kind.COMPUTED, self._cost)
        if unread:
            self._record.count_read()
            if (number := unread.pop()) is not None:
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


class LinearHead(torch.autograd.Function):
    """It saves what eager's matmul saves, and its backward is eager's, so it can be differentiated to any order."""

    @staticmethod
    def forward(ctx: Any, start: tuple[Tensor, Callable[[], None]], hidden: Tensor, weight: Tensor, bias: Any) -> Any:
        ctx.set_materialize_grads(False)
        logits, ctx.on_backward = start
        ctx.save_for_backward(hidden if weight.requires_grad else None, weight if hidden.requires_grad else None)
        ctx.is_transposed, ctx.bias_shape = weight.stride(1) != 1, None if bias is None else bias.shape
        return logits

    @staticmethod
    @frame.untraced
    def backward(ctx: Any, tangent: Tensor | None) -> Any:
        if tangent is None:
            return None, None, None, None
        ctx.on_backward()
        hidden, weight = ctx.saved_tensors
        needed = [node is not None and engine.will_reach(node) for node, _ in ctx.next_functions]
        rows, found = tangent.reshape(-1, tangent.shape[-1]), list[Any]([None] * 4)
        if needed[0]:
            found[1] = (rows @ weight).reshape(*tangent.shape[:-1], weight.shape[1])
        if needed[1]:
            states = hidden.reshape(-1, hidden.shape[-1])
            found[2] = (states.t() @ rows).t() if ctx.is_transposed else rows.t() @ states
        if any(needed[2:]):
            found[3] = rows.sum(0).reshape(ctx.bias_shape)
        return tuple(found)


class WithHistoryOf(torch.autograd.Function):
    """Returns what `make` gives, and passes its gradient on to `tensor` unchanged."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, make: Callable[[], Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        return make()

    @staticmethod
    def backward(ctx: Any, tangent: Tensor | None) -> tuple[Tensor | None, None]:
        return tangent, None
