"""Links a region's outputs as in eager, so that a hooked output that feeds later ones gets its whole gradient.

The outputs are sorted into levels, each fed by the one before. Each level after the first gets a light node, which also
takes the feeding outputs of the level before. While none is hooked, the node only passes its tangents on. Otherwise
it computes what the later outputs contribute to them, and the region's node then takes their tangents as whole. Each
of these parts of the backward is a variant of the same plan, so nothing is replayed.
"""

import contextlib
import functools
import operator
import threading
import weakref
from collections.abc import Callable, Sequence

import torch
from torch.fx import GraphModule, Node

from lazybwd._torch.aot.forward import entered_directly
from lazybwd._torch.aot.traced import Traced
from lazybwd._torch.dynamo import frame, probe
from lazybwd._torch.eager import engine, hooks, subclasses
from lazybwd.core.signature import HookedOutputs
from lazybwd.core.values import ALL, AutogradNode, Gradients, OutputMask, Run, Tangents, Value, Values, mask_of
from lazybwd.forward.state import ForwardState
from lazybwd.output_hooks.hooked_outputs import OutputObservers, OutputRef, hooked_among, undo_retain_grad
from lazybwd.output_hooks.marks import Level, OutputLevels
from lazybwd.planning.region_info import RegionInfo

Serve = Callable[[AutogradNode, Tangents, HookedOutputs | None], Gradients]
"""Runs a backward of the region's node with these tangents."""


_linked = threading.local()
"""Carries the views that `link` has made past AOTAutograd's wrapper, which would make others."""
_detach = operator.methodcaller("detach")


class NestedViews:
    """Restores the link between two outputs of which one is a view of the other, its parent, which is a view too.

    AOTAutograd takes both from their base, so the gradient of the first would not pass through the parent.
    """

    def __init__(self, module: GraphModule) -> None:
        self._parents = _parents(module)

    def linked(self, outputs: dict[int, Value]) -> dict[int, Value]:
        """`outputs` may be only some of them, by their positions."""
        outputs = dict(outputs)
        for index, (parent, is_same) in self._parents.items():
            if index in outputs and parent in outputs:
                outputs[index] = outputs[parent] if is_same else _as_a_view_of(outputs[parent], outputs[index])
        return outputs

    def around(self, region: Run) -> Run:
        return functools.partial(self._run, region) if self._parents else region

    def _run(self, region: Run, *inputs: Value) -> list[Value]:
        return list(self.linked(dict(enumerate(region(*inputs)))).values())


def _parents(module: GraphModule) -> dict[int, tuple[int, bool]]:
    """For each output that has any, its nearest parent and whether that is the same tensor. Parents come first."""
    examples = (probe.example(node) if isinstance(node, Node) else None for node in frame.outputs_of(module))
    views: dict[int, tuple[Value, torch.Tensor]] = {
        index: (view, base) for index, view in enumerate(examples) if (base := engine.base_of(view)) is not None
    }
    by_edge: dict[tuple[object, int], int] = {}
    for index, (view, _) in views.items():
        by_edge.setdefault(engine.gradient_edge(view), index)
    found = []
    for index, (view, base) in views.items():
        edge, path = engine.gradient_edge(view), list[int]()
        while edge[0] not in (None, base.grad_fn) and len(edge[0].next_functions) == 1:
            path += [by_edge[edge]] if by_edge.get(edge, index) != index else []
            edge = edge[0].next_functions[0]
        if path:
            parent, _ = views[path[0]]
            found.append((len(path), index, (path[0], parent is view)))
    return {index: parent for _, index, parent in sorted(found)}


def _as_a_view_of(parent: torch.Tensor, view: torch.Tensor) -> torch.Tensor:
    if (base := engine.base_of(view)) is None or base is not engine.base_of(parent):
        return view
    is_plain = subclasses.is_plain(parent) and subclasses.is_plain(view) and parent.dtype == view.dtype
    if not is_plain or _may_overlap(parent):
        return _refusing_to_miss(parent, view)
    if hooks.has_output_hooks(view):  # The view feeds other outputs, and was linked before they took it.
        return view
    with torch.enable_grad():  # The graph may have ended with grad mode off.
        return parent.as_strided(view.shape, view.stride(), view.storage_offset())


def _may_overlap(tensor: torch.Tensor) -> bool:
    """An address would then not tell which of its elements a view has taken."""
    end = 0
    for step, size in sorted(zip(tensor.stride(), tensor.shape)):
        if size > 1 and step <= end:
            return True
        end += (size - 1) * step
    return False


def _refusing_to_miss(parent: torch.Tensor, view: Value) -> torch.Tensor:
    its_hooks, edge = hooks.OutputHooks.of(parent), engine.edge_of(parent)
    output = OutputRef(0, weakref.ref(parent), weakref.ref(its_hooks), edge)

    def check(tangents: Gradients, _held: object = (its_hooks, parent.grad_fn)) -> None:
        is_asked_for = not engine.all_grads_are_needed() and edge in (engine.requested_edges() or ())
        if any(tangent is not None for tangent in tangents) and (is_asked_for or output.is_hooked(ALL)):
            raise RuntimeError(
                "lazybwd cannot pass the gradient of an output through another that it is a view of, where a hook, "
                "retain_grad() or autograd.grad looks at it. That one is a view with overlapping elements, of another "
                "dtype, or of a subclass. Take the second view outside the compiled code."
            )

    view.grad_fn.register_prehook(check)
    return view


class OutputLinks:
    """There is one for each region. Its autograd nodes have it as their `links`."""

    def __init__(self, info: RegionInfo, levels: OutputLevels | None, nested: NestedViews, serve: Serve) -> None:
        self._positions, self.levels, self._nested, self.serve = info.tangent_positions, levels, nested, serve

    def around(self, run: Run) -> Run:
        """Wraps what runs the whole region, so that its outputs that are views are linked too."""
        if self.levels and self.levels.views:
            run = functools.partial(_with_linked_views, run)
        return self._nested.around(run)

    def link(self, levels: OutputLevels, traced: Traced, arguments: Values, results: Values) -> list[Value]:
        """What the user gets in place of the `results` of the region's node."""
        outputs, positions = list(results), self._positions
        ctx = outputs[positions[levels.later[0].slots[0]]].grad_fn
        views: dict[int, torch.Tensor] = {}
        light_nodes = []
        for level in levels.later:
            if levels.views:
                new = {levels.views[n].output: n for n in level.feeders if n in levels.views}
                made = {index: traced.view_from(levels.views[n], arguments, outputs) for index, n in new.items()}
                views |= {new[index]: view for index, view in self._nested.linked(made).items()}
            inputs = [views[n] if n in views else outputs[positions[n]] for n in level.slots + level.feeders]
            for slot, output in zip(level.slots, CompiledOutputs.apply((ctx, level), *inputs)):
                outputs[positions[slot]] = output
            light_nodes.append(weakref.ref(output.grad_fn))
            for slot, original in levels.repeats.items():
                if slot < len(positions):
                    outputs[positions[slot]] = outputs[positions[original]]
        ctx.light_nodes = light_nodes
        ctx.forward_state.on_outputs_replaced(outputs)
        if views:  # A view has one of PyTorch's nodes, which would not tell of its first hook.
            for number, view in views.items():
                OutputObservers.of(ctx).add(number, view)
            vars(_linked)["views"] = {view.output: views[levels.repeats.get(n, n)] for n, view in levels.views.items()}
        return outputs


def look_after_hooks(output: torch.Tensor) -> None:
    """Has an output's hooks called only when eager's would be, also if the work that it feeds has been cut off."""
    node: AutogradNode = output.grad_fn
    _, output_nr = engine.edge_of(output)
    if hasattr(node, "region_node"):
        OutputObservers.of(node.region_node).include(node.level.slots[output_nr], output)
    elif hasattr(node, "forward_state"):  # Otherwise the output is a view, whose node only its own gradient reaches.
        positions = node.forward_state.region.info.tangent_positions
        OutputObservers.of(node).include(positions.index(output_nr), output)


def _with_linked_views(run: Run, *inputs: Value) -> Values:
    """Runs a whole region whose feeding outputs include views."""
    outputs = run(*inputs)
    return list(map(vars(_linked).pop("views").get, range(len(outputs)), outputs))


class _Arrived:
    """What the light nodes of one forward have seen in one backward."""

    def __init__(self, ctx: AutogradNode, forward: ForwardState) -> None:
        """`ctx` is the region's node."""
        self.tangents: Tangents = [None] * len(forward.region.info.tangent_positions)
        self.whole, stack = 0, contextlib.ExitStack()
        with subclasses.outside_either_vmap():  # Dynamo would compile a checkpoint's recomputation again.
            stack.enter_context(forward.unpacking_once(ctx))
        self.close = weakref.finalize(self, stack.close)
        ctx.has_hooked_outputs = True

    def contributions(self, node: AutogradNode, asked: OutputMask) -> Gradients:
        """What the tangents so far give to each `asked` output, by slot."""
        if all(tangent is None for tangent in self.tangents):
            return [None] * asked.bit_length()
        found = node.links.serve(node, list(self.tangents), HookedOutputs(self.whole, asked))
        self.whole |= mask_of(slot for slot, gradient in enumerate(found) if gradient is not None)
        return found

    def add(self, slots: Sequence[int], tangents: Gradients) -> None:
        for slot, tangent in zip(slots, tangents):
            self.tangents[slot] = tangent


def finish(node: AutogradNode, tangents: Tangents) -> Gradients:
    """The backward of the region's own node, some of whose tangents may be whole."""
    arrived: _Arrived | None = engine.backward_memo().pop(node.forward_state, None)
    if arrived is None:
        return node.links.serve(node, tangents, None)
    arrived.tangents.clear()
    with contextlib.closing(arrived):
        return node.links.serve(node, tangents, HookedOutputs(arrived.whole) if arrived.whole else None)


@entered_directly
class CompiledOutputs(torch.autograd.Function):
    """A light node. It takes the outputs of its level, and then that level's feeders."""

    @staticmethod
    def forward(ctx: AutogradNode, setup: tuple[AutogradNode, Level], *outputs: torch.Tensor) -> Sequence[torch.Tensor]:
        ctx.set_materialize_grads(False)
        ctx.region_node, ctx.level = setup
        return tuple(map(_detach, outputs[: len(ctx.level.slots)]))

    @staticmethod
    @frame.untraced
    def backward(ctx: AutogradNode, *tangents: torch.Tensor | None) -> Gradients:
        node, level = ctx.region_node, ctx.level
        if not engine.all_grads_are_needed():
            undo_retain_grad(node, ctx, level.slots, tangents)
        slots = hooked_among(node, level.earlier)
        if not slots:
            return None, *tangents, *[None] * len(level.feeders)
        memo, forward = engine.backward_memo(), node.forward_state
        arrived = memo[forward] = memo.get(forward) or _Arrived(node, forward)
        arrived.add(level.slots, tangents)
        asked = mask_of(slots) & mask_of(level.feeders)
        found = arrived.contributions(node, asked) if asked else ()
        return None, *tangents, *[found[slot] if asked >> slot & 1 else None for slot in level.feeders]


hooks.on_first_output_hook(CompiledOutputs, look_after_hooks)
