"""Whoever looks at the gradient of an output: a hook, `retain_grad` or `autograd.grad`.

In eager each output has its own node. Here they share one, so the engine visits an output where eager would not. And a
derivative is computed from the region's inputs, so its backward passes no output where eager's would.
Throughout, `node` is the region's autograd node.
"""

import itertools
import weakref
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import GradientEdge

from lazybwd._torch.dynamo import frame
from lazybwd._torch.eager import engine, hooks, subclasses
from lazybwd.core.values import ALL, AutogradNode, Gradient, Gradients, OutputMask, Value, mask_of
from lazybwd.output_hooks.marks import OutputLevels

_NO_HOOKS: Any = weakref.ref(set[None]())


class OutputRef(NamedTuple):
    slot: int
    """Or its number, if the output is a view."""
    tensor: "weakref.ref[torch.Tensor]"
    hooks: "weakref.ref[hooks.OutputHooks]"
    edge: tuple[int, int]

    def is_hooked(self, reached: OutputMask) -> bool:
        tensor, its_hooks = self.tensor(), self.hooks()
        is_hooked = (its_hooks and its_hooks.read_the_gradient()) or (tensor is not None and tensor.retains_grad)
        return bool(is_hooked and reached >> self.slot & 1)


class OutputObservers:
    """The outputs of one forward that feed others, and any that somebody has looked at.

    The outputs' hooks hold this object, so it must hold no node or tensor. It is made only once somebody looks.
    """

    def __init__(self, node: AutogradNode) -> None:
        self._levels = node.links.levels or OutputLevels([], {}, {}, {})
        self._node, self.all, self._has_feeders = weakref.ref(node), list[OutputRef](), False

    @staticmethod
    def of(ctx: AutogradNode) -> "OutputObservers":
        """`ctx` is the region's node."""
        if "observers" not in vars(ctx):
            ctx.observers = OutputObservers(ctx)
        ctx.observers.include_feeders(ctx)
        return ctx.observers

    def include_feeders(self, ctx: AutogradNode) -> None:
        """Adds all feeders but views, once linked. A feeder that has died or changed can be asked for by its edge."""
        if self._has_feeders or not hasattr(ctx, "light_nodes"):
            return
        forward = ctx.forward_state
        later, nodes = self._levels.later, [self._node, *ctx.light_nodes]
        output_numbers = [forward.region.info.tangent_positions]
        output_numbers += [{slot: number for number, slot in enumerate(level.slots)} for level in later]
        for level, reference, output_nr in zip(later, nodes, output_numbers):
            if (node := reference()) is None:
                continue
            for slot in itertools.filterfalse(self._levels.views.__contains__, level.feeders):
                output = forward.outputs[slot]()
                if output is not None and output.grad_fn is node:
                    self.add(slot, output)
                else:
                    edge = engine.edge_of(GradientEdge(node, output_nr[slot]))
                    self.all.append(OutputRef(slot, forward.outputs[slot], _NO_HOOKS, edge))
        self._has_feeders = True

    def add(self, slot: int, output: torch.Tensor) -> None:
        edge = engine.edge_of(output)
        its_hooks = hooks.OutputHooks(output, lambda: self.is_reached(slot), lambda: self._refuse_if_missed(slot, edge))
        self.all.append(OutputRef(slot, weakref.ref(output), weakref.ref(its_hooks), edge))

    def include(self, slot: int, output: torch.Tensor) -> None:
        """Adds an output, unless its hooks are looked after already."""
        if not hooks.has_output_hooks(output):
            self.add(slot, output)

    def may_be_hooked(self) -> bool:
        for output in self.all:
            if output.hooks() or ((tensor := output.tensor()) is not None and tensor.retains_grad):
                return True
        return False

    def is_reached(self, slot: int) -> bool:
        requested, passed = self.requested_and_passed()
        return bool((requested | passed) >> slot & 1)

    def requested_and_passed(self) -> tuple[OutputMask, OutputMask]:
        """The outputs whose gradient this backward asks for, and those that eager's backward would go on from."""
        if engine.all_grads_are_needed():
            return 0, ALL
        node: AutogradNode = self._node()
        edges, info = engine.requested_edges(), node.forward_state.region.info
        requested = [output.slot for output in self.all if edges is None or output.edge in edges]
        needed = engine.needed_grads(node.forward_state.next_functions(node), info.edges)

        def is_passed(number: int) -> bool:
            view = self._levels.views.get(number)
            if view and view.input is not None:
                return bool(needed >> view.input & 1)
            if not info.first.has_backward:  # Then nothing tells which gradients it leads to.
                return bool(needed)
            slot = number if view is None or view.base is None else view.base
            return bool(info.first.reach.gradients_for(1 << slot, needed))

        passed = [output.slot for output in self.all if is_passed(output.slot)]
        passed += [fed for number in requested for fed in self._levels.fed.get(number, ())]
        return mask_of(requested), mask_of(passed)

    def _refuse_if_missed(self, slot: int, edge: tuple[int, int]) -> None:
        """The engine returns a gradient from before its hooks if it runs its node, and from after them if not."""
        _, passed = self.requested_and_passed()
        is_eagers = passed >> slot & 1 or not engine.runs_current_node()
        if not is_eagers and edge in (engine.requested_edges(only_returned=True) or ()):
            node: AutogradNode = self._node()
            record = node.forward_state.region.record
            raise RuntimeError(
                f"lazybwd cannot return the gradient of an output of {record.title} as a hook has "
                "replaced it, since this autograd.grad also asks for others in that region. Ask for it by itself."
            )


def hooked_among(node: AutogradNode, numbers: Sequence[int]) -> list[int]:
    """The feeding outputs among `numbers` whose gradient this backward must make whole."""
    if "observers" not in vars(node) and engine.all_grads_are_needed():  # Then only `retain_grad` can be looking.
        outputs = node.forward_state.outputs
        for slot in numbers:
            if (output := outputs[slot]()) is not None and output.retains_grad:
                break
        else:
            return []
    observers = OutputObservers.of(node)
    if engine.all_grads_are_needed() and not observers.may_be_hooked():
        return []
    requested, passed = observers.requested_and_passed()
    among = [output for output in observers.all if output.slot in numbers]
    return [output.slot for output in among if requested >> output.slot & 1 or output.is_hooked(passed)]


def undo_retain_grad(node: AutogradNode, ctx: AutogradNode, slots: Iterable[int], tangents: Gradients) -> None:
    """Takes back what the engine has just retained for the outputs of `ctx` that eager would stop short of."""
    for slot, tangent in zip(slots, tangents):
        output = node.forward_state.outputs[slot]()
        if tangent is None or output is None or not output.retains_grad or output.grad_fn is not ctx:
            continue
        OutputObservers.of(node).include(slot, output)
        if subclasses.is_plain(tangent) and not OutputObservers.of(node).is_reached(slot):
            hooks.take_back_retained(output, tangent)


def refusing_to_miss(node: AutogradNode, gradients: Gradients, passed: Collection[int]) -> list[Gradient]:
    """A derivative's `gradients`, whose own backward raises if any output that eager's has `passed` is hooked."""
    forward, observers = node.forward_state, OutputObservers.of(node)
    for slot in set(passed).intersection(range(len(forward.outputs))) - {known.slot for known in observers.all}:
        if (output := forward.outputs[slot]()) is not None and output.grad_fn and not hooks.has_gradient_hook(output):
            observers.add(slot, output)
    outputs = [known for known in observers.all if known.slot in passed]
    positions = [position for position, grad in enumerate(gradients) if grad is not None and grad.requires_grad]
    if not (outputs and positions):
        return list(gradients)
    # The engine runs the check for an `autograd.grad` of such an output only if it has an edge to that output.
    linked = [tensor for ref in outputs if (tensor := ref.tensor()) is not None and engine.edge_of(tensor) == ref.edge]
    forward.on_derivative_linked()
    tensors = [gradients[position] for position in positions] + linked
    checked = dict(zip(positions, _MissesOutputs.apply(forward.region.record.title, outputs, len(positions), *tensors)))
    return list(map(checked.get, range(len(gradients)), gradients))


class _MissesOutputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: AutogradNode, title: str, outputs: list[OutputRef], count: int, *tensors: torch.Tensor) -> Value:
        """The first `count` tensors are the gradients, and the rest are outputs to have an edge to."""
        ctx.set_materialize_grads(False)
        ctx.title, ctx.outputs = title, outputs
        ctx.hooks = [output.hooks() for output in outputs]  # The forward's node may die first, and the hooks with it.
        ctx.edges = list(map(engine.edge_of, tensors[count:]))
        return tuple([gradient.detach() for gradient in tensors[:count]])

    @staticmethod
    @frame.untraced
    def backward(ctx: AutogradNode, *tangents: Gradient) -> tuple[Gradient, ...]:
        requested = set() if engine.all_grads_are_needed() else engine.requested_edges() or set()
        is_hooked = any(output.is_hooked(ALL) for output in ctx.outputs) or not requested.isdisjoint(ctx.edges)
        if is_hooked and any(tangent is not None for tangent in tangents):
            raise RuntimeError(
                f"lazybwd cannot differentiate a derivative of {ctx.title} while an output has a hook or "
                "retain_grad(), or is asked for: eager's backward would pass through that output, and this one does "
                "not. End the compiled code before the operator that makes that output."
            )
        return None, None, None, *tangents, *[None] * len(ctx.edges)
