"""Gives an output that feeds later outputs its whole gradient, if a hook, `retain_grad` or `autograd.grad` wants it.

The outputs are sorted into levels, each fed by the one before. Each level after the first gets a light node, which also
takes the feeding outputs of the level before. While nobody watches those, it only passes its tangents on. Otherwise it
computes what the later outputs contribute to them, and the region's node then takes their tangents as whole.
"""

import contextlib
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from lazybwd._torch.aot.traced import Traced
from lazybwd._torch.dynamo import frame
from lazybwd._torch.eager import engine, hooks, vmap
from lazybwd.core.records import RegionRecord
from lazybwd.core.signature import ALL, Watch, mask_of
from lazybwd.runtime import serving
from lazybwd.runtime.forward_state import ForwardState
from lazybwd.runtime.output_levels import Level, OutputLevels


class Feeder(NamedTuple):
    slot: int
    tensor: "weakref.ref[torch.Tensor]"
    hooks: "weakref.ref[hooks.OutputHooks]"
    edge: tuple[int, int]

    def has_watcher(self, reached: int) -> bool:
        tensor, its_hooks = self.tensor(), self.hooks()
        is_hooked = bool(its_hooks and its_hooks.read_the_gradient() and reached >> self.slot & 1)
        return is_hooked or (tensor is not None and tensor.retains_grad)


class _Feeders:
    """Those of one forward, earlier levels first. Their hooks hold this, so it holds no node or tensor."""

    def __init__(self, levels: OutputLevels, node: Any) -> None:
        self._levels, self._node, self.all = levels, weakref.ref(node), list[Feeder]()

    def add(self, slot: int, output: Any) -> None:
        edge = engine.edge_of(output)
        its_hooks = hooks.OutputHooks(output, lambda: self._is_reached(slot), lambda: self._warn_if_missed(slot, edge))
        self.all.append(Feeder(slot, weakref.ref(output), weakref.ref(its_hooks), edge))

    def _is_reached(self, slot: int) -> bool:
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
            return bool(
                info.first.reach.gradients_for(
                    1 << (number if view is None or view.base is None else view.base), needed
                )
            )

        passed = [each.slot for each in self.all if is_passed(each.slot)]
        return mask_of(requested), mask_of([*passed, *(s for r in requested for s in self._levels.fed.get(r, ()))])

    def _warn_if_missed(self, slot: int, edge: tuple[int, int]) -> None:
        """The engine returns a gradient from before its hooks if it runs its node, and from after them if not."""
        is_eagers = self.requested_and_passed()[1] >> slot & 1 or not engine.runs_current_node()
        if not is_eagers and edge in (engine.requested_edges(only_returned=True) or ()):
            node: Any = self._node()
            record = node.forward_state.region.record
            warnings.warn(
                f"lazybwd: autograd.grad returns the gradient of an output of {record.name} ({record.source}) as it "
                "was before a hook replaced it, where eager returns the hook's. Ask for that output by itself.",
                RuntimeWarning,
                stacklevel=1,
            )

    def warn_if_differentiated(self, gradients: Sequence[Any], record: RegionRecord) -> None:
        """A derivative is computed from the region's inputs, so its own backward passes none of these outputs."""
        was_watched = any(each.has_watcher(ALL) for each in self.all)

        def warn(tangent: torch.Tensor | None) -> None:
            edges = () if engine.all_grads_are_needed() else engine.requested_edges() or ()
            alive = [each for each in self.all if each.hooks() is not None]
            is_watched = any(each.has_watcher(ALL) or each.edge in edges for each in alive)
            if tangent is not None and (was_watched or is_watched):
                warnings.warn(
                    f"lazybwd: a derivative of {record.name} ({record.source}) is being differentiated. That backward "
                    "does not pass through the outputs that feed its other outputs, so their hooks, retain_grad() and "
                    "autograd.grad miss this part of the gradient. Compile the code before and after them separately.",
                    RuntimeWarning,
                    stacklevel=1,
                )

        for gradient in gradients:
            if gradient is not None and gradient.grad_fn is not None:
                gradient.register_hook(warn)


class _LinkedViews(threading.local):
    """Takes the views that `link` has made past AOTAutograd's wrapper, which would make others."""

    def put(self, by_position: dict[int, torch.Tensor]) -> None:
        self.by_position = by_position

    def take(self) -> dict[int, torch.Tensor]:
        return vars(self).pop("by_position")


_linked = _LinkedViews()


def link(levels: OutputLevels, traced: Traced, arguments: Sequence[Any], results: Sequence[Any]) -> Sequence[Any]:
    """What the user gets in place of the `results` of the region's node."""
    outputs, positions = list(results), [slot.position for slot in traced.slots]
    node = outputs[positions[levels.later[0].slots[0]]].grad_fn
    feeders, views = _Feeders(levels, node), dict[int, torch.Tensor]()
    for level in levels.later:
        views |= {n: traced.view_from(levels.views[n], arguments, outputs) for n in level.feeders if n in levels.views}
        inputs = [views[n] if n in views else outputs[positions[n]] for n in (*level.slots, *level.feeders)]
        for number, output in zip(level.feeders, inputs[len(level.slots) :]):
            feeders.add(number, output)
        for slot, output in zip(level.slots, CompiledOutputs.apply((node, level, feeders, len(feeders.all)), *inputs)):
            outputs[positions[slot]] = output
        for slot, original in levels.repeats.items():
            if slot < len(positions):
                outputs[positions[slot]] = outputs[positions[original]]
    if views:
        _linked.put({view.output: views[levels.repeats.get(n, n)] for n, view in levels.views.items()})
    node.forward_state.on_outputs_replaced(outputs)
    return outputs


def feeds_later_work(output: torch.Tensor) -> None:
    """For an output that feeds work which has been cut off its region: its hooks stay as quiet as if it had not."""
    node: Any = output.grad_fn
    if node is None or hooks.has_output_hooks(output):
        return
    if hasattr(node, "start"):
        _, level, feeders, _ = node.start
        feeders.add(level.slots[engine.edge_of(output)[1]], output)
    elif hasattr(node, "forward_state"):  # Otherwise it is a view, whose node only its own gradient reaches.
        slot = node.forward_state.region.info.tangent_positions.index(engine.edge_of(output)[1])
        _Feeders(OutputLevels([], {}, {}, {}), node).add(slot, output)


def with_linked_views(run: Callable[..., Sequence[Any]], *inputs: Any) -> Sequence[Any]:
    """Runs a whole region whose feeding outputs include views."""
    outputs = run(*inputs)
    return list(map(_linked.take().get, range(len(outputs)), outputs))


class _Watched:
    """What the light nodes of one forward have seen in one backward."""

    def __init__(self, node: Any, forward: ForwardState, feeders: _Feeders) -> None:
        self._feeders = feeders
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
        found = self.gradients(node, list(self.tangents), Watch(self.whole, asked))
        self.whole |= mask_of(slot for slot, each in enumerate(found) if each is not None)
        return found

    def gradients(self, node: Any, tangents: list[Any], watch: Watch | None) -> Sequence[Any]:
        found = serving.gradients(node, node.forward_state, tangents, watch)
        if torch.is_grad_enabled():
            self._feeders.warn_if_differentiated(found, node.forward_state.region.record)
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
        return watched.gradients(node, tangents, Watch(watched.whole) if watched.whole else None)


class CompiledOutputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, start: tuple[Any, Level, _Feeders, int], *outputs: torch.Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.start = start
        return tuple([each.detach() for each in outputs[: len(start[1].slots)]])

    @staticmethod
    @frame.untraced
    def backward(ctx: Any, *tangents: Any) -> Any:
        node, level, feeders, num_earlier = ctx.start
        requested, passed = feeders.requested_and_passed()
        earlier = feeders.all[:num_earlier]
        slots = [each.slot for each in earlier if requested >> each.slot & 1 or each.has_watcher(passed)]
        if not slots:
            return None, *tangents, *[None] * len(level.feeders)
        memo, forward = engine.backward_memo(), node.forward_state
        watched = memo[forward] = memo.get(forward) or _Watched(node, forward, feeders)
        watched.add(level.slots, tangents)
        asked = mask_of(slots) & mask_of(level.feeders)
        found = watched.contributions(node, asked) if asked else ()
        return None, *tangents, *[found[slot] if asked >> slot & 1 else None for slot in level.feeders]
