"""Whoever looks at the gradient of an output: a hook, `retain_grad` or `autograd.grad`.

In eager each output has its own node. Here they share one, so the engine visits an output where eager would not. And a
derivative is computed from the region's inputs, so its backward passes no output where eager's would.
"""

import weakref
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import GradientEdge

from lazybwd._torch.dynamo import frame
from lazybwd._torch.eager import engine, hooks, subclasses
from lazybwd.core.signature import ALL, mask_of
from lazybwd.output_hooks.output_levels import OutputLevels

_NO_HOOKS: Any = weakref.ref(set[None]())


class OutputRef(NamedTuple):
    slot: int
    tensor: "weakref.ref[torch.Tensor]"
    hooks: "weakref.ref[hooks.OutputHooks]"
    edge: tuple[int, int]

    def is_hooked(self, reached: int) -> bool:
        tensor, its_hooks = self.tensor(), self.hooks()
        is_hooked = (its_hooks and its_hooks.read_the_gradient()) or (tensor is not None and tensor.retains_grad)
        return bool(is_hooked and reached >> self.slot & 1)


class OutputObservers:
    """The outputs of one forward that feed others, and any that somebody has looked at.

    Their hooks hold this, so it holds no node or tensor. It is made only once somebody looks.
    """

    def __init__(self, node: Any) -> None:
        self._levels = node.links.levels or OutputLevels([], {}, {}, {})
        self._node, self.all, self._has_feeders = weakref.ref(node), list[OutputRef](), False

    @staticmethod
    def of(ctx: Any) -> "OutputObservers":
        """`ctx` is the region's node."""
        if "observers" not in vars(ctx):
            ctx.observers = OutputObservers(ctx)
        ctx.observers.include_feeders(ctx)
        return ctx.observers

    def include_feeders(self, ctx: Any) -> None:
        """All but the views, once they are linked. One that has died or changed may still be asked for, by its edge."""
        if self._has_feeders or not hasattr(ctx, "light_nodes"):
            return
        forward = ctx.forward_state
        later, nodes = self._levels.later, [self._node, *ctx.light_nodes]
        output_numbers = [forward.region.info.tangent_positions]
        output_numbers += [{slot: number for number, slot in enumerate(level.slots)} for level in later]
        for level, reference, output_nr in zip(later, nodes, output_numbers):
            if (node := reference()) is None:
                continue
            for slot in (each for each in level.feeders if each not in self._levels.views):
                output = forward.outputs[slot]()
                if output is not None and output.grad_fn is node:
                    self.add(slot, output)
                else:
                    edge = engine.edge_of(GradientEdge(node, output_nr[slot]))
                    self.all.append(OutputRef(slot, forward.outputs[slot], _NO_HOOKS, edge))
        self._has_feeders = True

    def add(self, slot: int, output: Any) -> None:
        edge = engine.edge_of(output)
        its_hooks = hooks.OutputHooks(output, lambda: self.is_reached(slot), lambda: self._refuse_if_missed(slot, edge))
        self.all.append(OutputRef(slot, weakref.ref(output), weakref.ref(its_hooks), edge))

    def include(self, slot: int, output: Any) -> None:
        """Adds an output, unless its hooks are looked after already."""
        if not hooks.has_output_hooks(output):
            self.add(slot, output)

    def is_reached(self, slot: int) -> bool:
        requested, passed = self.requested_and_passed()
        return bool((requested | passed) >> slot & 1)

    def requested_and_passed(self) -> tuple[int, int]:
        """A bit for each whose gradient this backward asks for, and for each that eager's would go on from."""
        if engine.all_grads_are_needed():
            return 0, ALL
        node: Any = self._node()
        edges, info = engine.requested_edges(), node.forward_state.region.info
        requested = [each.slot for each in self.all if edges is None or each.edge in edges]
        needed = engine.needed_grads(node.forward_state.next_functions(node), info.edges)

        def is_passed(number: int) -> bool:
            view = self._levels.views.get(number)
            if view and view.input is not None:
                return bool(needed >> view.input & 1)
            if not info.first.has_backward:  # Then nothing tells which gradients it leads to.
                return bool(needed)
            slot = number if view is None or view.base is None else view.base
            return bool(info.first.reach.gradients_for(1 << slot, needed))

        passed = [each.slot for each in self.all if is_passed(each.slot)]
        return mask_of(requested), mask_of([*passed, *(s for r in requested for s in self._levels.fed.get(r, ()))])

    def _refuse_if_missed(self, slot: int, edge: tuple[int, int]) -> None:
        """The engine returns a gradient from before its hooks if it runs its node, and from after them if not."""
        is_eagers = self.requested_and_passed()[1] >> slot & 1 or not engine.runs_current_node()
        if not is_eagers and edge in (engine.requested_edges(only_returned=True) or ()):
            node: Any = self._node()
            record = node.forward_state.region.record
            raise RuntimeError(
                f"lazybwd cannot return the gradient of an output of {record.title} as a hook has "
                "replaced it, since this autograd.grad also asks for others in that region. Ask for it by itself."
            )


def hooked_among(node: Any, numbers: Sequence[int]) -> list[int]:
    """Those of these feeding outputs whose gradient this backward must make whole. `node` is the region's."""
    if (
        "observers" not in vars(node) and engine.all_grads_are_needed()
    ):  # That leaves `retain_grad`, which tells nobody.
        outputs = node.forward_state.outputs
        for slot in numbers:
            if (output := outputs[slot]()) is not None and output.retains_grad:
                break
        else:
            return []
    observers = OutputObservers.of(node)
    requested, passed = observers.requested_and_passed()
    return [
        output.slot
        for output in observers.all
        if output.slot in numbers and (requested >> output.slot & 1 or output.is_hooked(passed))
    ]


def undo_retain_grad(node: Any, ctx: Any, slots: Iterable[int], tangents: Sequence[Any]) -> None:
    """Takes back what the engine has just retained for those of `ctx`'s outputs that eager would stop short of."""
    for slot, tangent in zip(slots, tangents):
        output = node.forward_state.outputs[slot]()
        if tangent is None or output is None or not output.retains_grad or output.grad_fn is not ctx:
            continue
        OutputObservers.of(node).include(slot, output)
        if subclasses.is_plain(tangent) and not OutputObservers.of(node).is_reached(slot):
            hooks.take_back_retained(output, tangent)


def refusing_to_miss(node: Any, gradients: Sequence[Any], passed: Collection[int]) -> list[Any]:
    """The `gradients` of a derivative, whose own backward raises if anybody watches the outputs that eager's passes."""
    forward, observers = node.forward_state, OutputObservers.of(node)
    for slot in set(passed).intersection(range(len(forward.outputs))) - {each.slot for each in observers.all}:
        if (output := forward.outputs[slot]()) is not None and output.grad_fn and not hooks.has_gradient_hook(output):
            observers.add(slot, output)
    outputs = [each for each in observers.all if each.slot in passed]
    positions = [position for position, each in enumerate(gradients) if each is not None and each.requires_grad]
    if not (outputs and positions):
        return list(gradients)
    # The engine runs the check for an `autograd.grad` of such an output only if it has an edge to that output.
    linked = [
        tensor for each in outputs if (tensor := each.tensor()) is not None and engine.edge_of(tensor) == each.edge
    ]
    forward.on_derivative_linked()
    record = forward.region.record
    start = record.title, outputs, len(positions)
    checked = dict(zip(positions, _MissesOutputs.apply(start, *[gradients[each] for each in positions], *linked)))
    return list(map(checked.get, range(len(gradients)), gradients))


class _MissesOutputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, start: tuple[str, list[OutputRef], int], *tensors: torch.Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.region, ctx.outputs, count = start
        ctx.hooks = [each.hooks() for each in ctx.outputs]  # The forward's node may die first, and they with it.
        ctx.edges = list(map(engine.edge_of, tensors[count:]))
        return tuple([each.detach() for each in tensors[:count]])

    @staticmethod
    @frame.untraced
    def backward(ctx: Any, *tangents: Any) -> Any:
        requested = set() if engine.all_grads_are_needed() else engine.requested_edges() or set()
        is_hooked = any(each.is_hooked(ALL) for each in ctx.outputs) or not requested.isdisjoint(ctx.edges)
        if is_hooked and any(each is not None for each in tangents):
            raise RuntimeError(
                f"lazybwd cannot differentiate a derivative of {ctx.region} while an output has a hook or "
                "retain_grad(), or is asked for: eager's backward would pass through that output, and this one does "
                "not. End the compiled code before the operator that makes that output."
            )
        return None, *tangents, *[None] * len(ctx.edges)
