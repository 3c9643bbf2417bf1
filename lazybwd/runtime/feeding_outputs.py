"""Gives an output that feeds later outputs its whole gradient, if a hook, `retain_grad` or `autograd.grad` wants it.

The outputs are sorted into levels, each fed by the one before. Each level after the first gets a light node, which also
takes the feeding outputs of the level before. While nobody watches those, it only passes its tangents on. Otherwise it
computes what the later outputs contribute to them, and the region's node then takes their tangents as whole.
"""

import contextlib
import operator
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from lazybwd._torch.aot import calls
from lazybwd._torch.aot.traced import Traced
from lazybwd._torch.dynamo import frame
from lazybwd._torch.eager import engine, hooks, vmap
from lazybwd.core.signature import Watch, mask_of
from lazybwd.runtime import output_watchers, serving
from lazybwd.runtime.forward_state import ForwardState
from lazybwd.runtime.output_levels import Level, OutputLevels
from lazybwd.runtime.output_watchers import Watchers
from lazybwd.runtime.region_info import RegionInfo


class _LinkedViews(threading.local):
    """Takes the views that `link` has made past AOTAutograd's wrapper, which would make others."""

    def put(self, by_position: dict[int, torch.Tensor]) -> None:
        self.by_position = by_position

    def take(self) -> dict[int, torch.Tensor]:
        return vars(self).pop("by_position")


_linked = _LinkedViews()
_detach = operator.methodcaller("detach")


def link(levels: OutputLevels, info: RegionInfo, traced: Traced, arguments: Sequence[Any], results: Any) -> list[Any]:
    """What the user gets in place of the `results` of the region's node."""
    outputs, positions, nested = list(results), info.tangent_positions, info.nested_views
    node = outputs[positions[levels.later[0].slots[0]]].grad_fn
    views: dict[int, torch.Tensor] = {}
    light_nodes = []
    for level in levels.later:
        if levels.views:
            new = {levels.views[n].output: n for n in level.feeders if n in levels.views}
            made = {index: traced.view_from(levels.views[n], arguments, outputs) for index, n in new.items()}
            views |= {new[index]: view for index, view in nested.linked(made).items()}
        inputs = [views[n] if n in views else outputs[positions[n]] for n in level.slots + level.feeders]
        for slot, output in zip(level.slots, CompiledOutputs.apply((node, level), *inputs)):
            outputs[positions[slot]] = output
        light_nodes.append(weakref.ref(output.grad_fn))
        for slot, original in levels.repeats.items():
            if slot < len(positions):
                outputs[positions[slot]] = outputs[positions[original]]
    node.forward_state.on_outputs_replaced(outputs, light_nodes)
    if views:  # A view has one of PyTorch's nodes, which would not tell of its first hook.
        for number, view in views.items():
            Watchers.of(node).add(number, view)
        _linked.put({view.output: views[levels.repeats.get(n, n)] for n, view in levels.views.items()})
    return outputs


def feeds_later_work(output: torch.Tensor) -> None:
    """Keeps the hooks of any output of ours as quiet as eager's, also if the work that it feeds has been cut off."""
    node: Any = output.grad_fn
    if hasattr(node, "start"):
        Watchers.of(node.start[0]).include(node.start[1].slots[engine.edge_of(output)[1]], output)
    elif hasattr(node, "forward_state"):  # Otherwise it is a view, whose node only its own gradient reaches.
        positions = node.forward_state.region.info.tangent_positions
        Watchers.of(node).include(positions.index(engine.edge_of(output)[1]), output)


def with_linked_views(run: Callable[..., Sequence[Any]], *inputs: Any) -> Sequence[Any]:
    """Runs a whole region whose feeding outputs include views."""
    outputs = run(*inputs)
    return list(map(_linked.take().get, range(len(outputs)), outputs))


class _Watched:
    """What the light nodes of one forward have seen in one backward."""

    def __init__(self, node: Any, forward: ForwardState) -> None:
        self.tangents: list[Any] = [None] * len(forward.region.info.tangent_positions)
        self.whole, stack = 0, contextlib.ExitStack()
        with vmap.outside_either_vmap():  # Dynamo would compile a checkpoint's recomputation again.
            stack.enter_context(forward.unpacking_once(node))
        self.close = weakref.finalize(self, stack.close)
        forward.on_watched()

    def contributions(self, node: Any, asked: int) -> Sequence[Any]:
        """What the tangents so far give to each of those outputs, by slot."""
        if all(tangent is None for tangent in self.tangents):
            return [None] * asked.bit_length()
        found = serving.gradients(node, node.forward_state, list(self.tangents), Watch(self.whole, asked))
        self.whole |= mask_of(slot for slot, each in enumerate(found) if each is not None)
        return found

    def add(self, slots: Sequence[int], tangents: Sequence[Any]) -> None:
        for slot, tangent in zip(slots, tangents):
            self.tangents[slot] = tangent


def finish(node: Any, tangents: list[Any]) -> Sequence[Any]:
    """The backward of the region's own node, some of whose tangents may be whole."""
    watched: _Watched | None = engine.backward_memo().pop(node.forward_state, None)
    if watched is None:
        return serving.gradients(node, node.forward_state, tangents, None)
    watched.tangents.clear()
    with contextlib.closing(watched):
        return serving.gradients(node, node.forward_state, tangents, Watch(watched.whole) if watched.whole else None)


@calls.entered_directly
class CompiledOutputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, start: tuple[Any, Level], *outputs: torch.Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.start = start
        return tuple(map(_detach, outputs[: len(start[1].slots)]))

    @staticmethod
    @frame.untraced
    def backward(ctx: Any, *tangents: Any) -> Any:
        node, level = ctx.start
        if not engine.all_grads_are_needed():
            output_watchers.undo_retain_grad(node, ctx, level.slots, tangents)
        slots = output_watchers.watched_among(node, level.earlier)
        if not slots:
            return None, *tangents, *[None] * len(level.feeders)
        memo, forward = engine.backward_memo(), node.forward_state
        watched = memo[forward] = memo.get(forward) or _Watched(node, forward)
        watched.add(level.slots, tangents)
        asked = mask_of(slots) & mask_of(level.feeders)
        found = watched.contributions(node, asked) if asked else ()
        return None, *tangents, *[found[slot] if asked >> slot & 1 else None for slot in level.feeders]


hooks.on_first_output_hook(CompiledOutputs, feeds_later_work)
