"""Finds the `.grad`s that a backward may add into by itself: those for which nobody could tell."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from lazybwd._torch.eager import accumulators, engine, hooks, muting, subclasses
from lazybwd.accumulation.rewrite import grad_spec
from lazybwd.compiler.backward_args import Late, SavedMetadata
from lazybwd.core.layout import ALIGNMENT
from lazybwd.core.records import Feature, RegionRecord
from lazybwd.core.signature import InputMask, bits
from lazybwd.dispatch import Dispatcher, PreparedCall
from lazybwd.forward.backward import Partial
from lazybwd.forward.parts import InputsPart
from lazybwd.forward.state import ForwardState
from lazybwd.graph.specs import TensorSpec
from lazybwd.planning import savings
from lazybwd.planning.region_info import RegionInfo

SMALLEST_ADDED = 32 * 1024
"""A smaller gradient, such as a bias's, is left for autograd to add, so the kernel that makes it is compiled once."""

LEAST_ADDED = 256 * 1024
"""The gradients that are added in place must come to this much, and to `savings.LEAST_SHARE` of what the plan saves."""


_LOOKS = 8
"""A region that never adds in place looks for a `.grad` in this many backwards, so that its report can say why."""
_RIVAL = "another thread runs backwards too"


class _Leaf(NamedTuple):
    input: int
    edge: int
    layout: TensorSpec
    """That of its `.grad`."""
    nbytes: int


class _Found(NamedTuple):
    leaf: _Leaf
    node: Any
    grad: torch.Tensor


class Accumulation:
    """There is one for each region."""

    def __init__(self, info: RegionInfo, record: RegionRecord, is_enabled: bool) -> None:
        self._info, self._record, self._looks_left, self.is_active = info, record, _LOOKS, True
        self._leaves: list[_Leaf] = []
        self._never: list[tuple[int, int, str]] = []
        """The other leaves, each with its edge and the reason."""
        first = info.first
        for edge, index in info.edges:
            leaf = first.leaves.get(index)
            if reason := _why_never(info, leaf, is_enabled):
                self._never += [(edge, index, reason)] if index in first.traced.leaves else []
            elif leaf:
                self._leaves.append(_Leaf(index, edge, grad_spec(leaf), leaf.nbytes({})))
        if sum(leaf.nbytes for leaf in self._leaves) < LEAST_ADDED:
            self._never += [(leaf.edge, leaf.input, "they are too small to gain") for leaf in self._leaves]
            self._leaves = []
        self._transient = [index for index in info.unmutated if index not in first.traced.leaves]

    def find(
        self, ctx: Any, forward: ForwardState[InputsPart], needed: InputMask, tangents: list[Any]
    ) -> "Additions | None":
        edges = forward.next_functions(ctx)
        if self._looks_left:
            self._note_never(edges)
        present = [
            _Found(leaf, node, grad)
            for leaf in self._leaves
            if type(node := edges[leaf.edge][0]) is engine.Accumulator
            if (grad := node.variable.grad) is not None and needed >> leaf.input & 1
        ]
        if not present:
            return None
        reason, found = self._why_none(ctx, present), []
        read = _storages([*tangents, *map(forward.inputs.alive, self._transient)])
        for each in present:
            if why := reason or _why_not(each, read):
                self._note(why, [each])
            else:
                found.append(each)
        if overlapping := _overlapping(found):
            self._note("their .grads share memory", [each for each in found if each.leaf.input in overlapping])
            found = [each for each in found if each.leaf.input not in overlapping]
        least = max(1, LEAST_ADDED, savings.LEAST_SHARE * forward.dispatcher.saved_bytes)
        if sum(each.leaf.nbytes for each in found) < least:
            self._note("they are too small to gain", found)
            return None
        return Additions(found, self._record)

    def _why_none(self, ctx: Any, found: Sequence[_Found]) -> str | None:
        if torch.is_anomaly_enabled():
            return "anomaly detection checks each gradient"
        if ctx.lazybwd_hooks and ctx.lazybwd_hooks():
            return "a hook on the region's node is given each gradient"
        return _RIVAL if _may_have_rivals(found) and accumulators.has_rival_thread() else None

    def _note(self, reason: str, found: Sequence[_Found]) -> None:
        if found:
            self._record.why_not(
                Feature.ACCUMULATION, reason, (self._info.first.input_names[each.leaf.input] for each in found)
            )

    def _note_never(self, edges: Sequence[Any]) -> None:
        self._looks_left -= 1
        self.is_active = bool(self._leaves or self._looks_left > 0)
        for edge, index, reason in self._never:
            if type(node := edges[edge][0]) is engine.Accumulator and node.variable.grad is not None:
                self._record.why_not(Feature.ACCUMULATION, reason, [self._info.first.input_names[index]])


def _why_never(info: RegionInfo, leaf: TensorSpec | None, is_enabled: bool) -> str | None:
    if not is_enabled:
        return "fuse_accumulation is off"
    if info.cudagraphs:
        return "a CUDA graph writes only to addresses that never change"
    if leaf is None:
        return "the region has tensor subclasses, effects, or inputs that it changes and that share memory"
    if leaf.dynamic:
        return "their sizes are dynamic"
    if not leaf.dtype.is_floating_point:
        return "they are complex"
    return "they are too small to gain" if leaf.nbytes({}) < max(1, SMALLEST_ADDED) else None


def _why_not(found: _Found, read: set[int]) -> str | None:
    """`read` has the storages that the backward reads, and that might be a `.grad`'s."""
    (_, _, layout, _), node, grad = found
    if not engine.all_grads_are_needed() and not engine.accumulates_into(node):
        return "autograd.grad leaves .grad alone"
    if hooks.sees_the_gradient(node):
        return "a hook is given each gradient before it is added"
    if not subclasses.is_plain(grad) or grad.requires_grad or grad.is_inference():
        return "their .grads are sparse, of a subclass, or have a history"
    if (grad.dtype, grad.shape, grad.device) != (layout.dtype, layout.size, layout.device) or (
        grad.stride() != layout.stride
        and any(n > 1 and have != want for n, have, want in zip(layout.size, grad.stride(), layout.stride))
    ):
        return "their .grads have another dtype or other strides than they do"
    if not grad.is_cpu and grad.data_ptr() % ALIGNMENT:
        return "their .grads are not aligned"
    if accumulators.is_held_elsewhere(grad) or grad.untyped_storage().data_ptr() in read:
        return "autograd holds their .grads for another purpose too"
    return None


def _may_have_rivals(found: Iterable[_Found]) -> bool:
    """A device's own thread makes every addition on that device, whichever thread has started the backward."""
    return not accumulators.is_engines_thread() or any(each.grad.is_cpu for each in found)


def _storages(values: Sequence[Any]) -> set[int]:
    return {part.untyped_storage().data_ptr() for part in subclasses.plain_parts(values)}


def _overlapping(found: Sequence[_Found]) -> set[int]:
    """The inputs whose `.grad` overlaps another. Each is dense, and one kernel may add into several."""
    spans = sorted((each.grad.data_ptr(), each.grad.nbytes, each.leaf.input) for each in found)
    ends = itertools.accumulate((start + size for start, size, _ in spans), max)
    return {index for (start, _, index), end in zip(spans[1:], ends) if start < end}


class Additions:
    """The `.grad`s that one backward adds into."""

    def __init__(self, found: Sequence[_Found], record: RegionRecord) -> None:
        self._found, self._record = {each.leaf.input: each for each in found}, record
        self.mask = sum(1 << index for index in self._found)
        self._stand_ins: dict[int, torch.Tensor] = {}
        self._is_alone = True

    @contextlib.contextmanager
    def exclusively(self) -> Iterator[None]:
        """Enter this before reading a `Late`, and stay until the addition is over."""
        found = self._found.values()
        if not all(each.grad.is_cpu for each in found):
            accumulators.follow_earlier_additions()
        with contextlib.ExitStack() as stack:
            if _may_have_rivals(found):
                self._is_alone = stack.enter_context(accumulators.closed_to_other_threads(each.node for each in found))
            yield

    def run(
        self, dispatcher: Dispatcher, call: PreparedCall, metadata: SavedMetadata, saved: list[Any], tangents: list[Any]
    ) -> Sequence[Any]:
        """`Dispatcher.run`, for a variant that adds into some of these `.grad`s."""
        added = call.variant.signature.added
        indices = list(bits(added, added.bit_length()))
        with self.exclusively():
            gradients = dispatcher.run(call, metadata, saved, tangents, list(map(self._grad, indices)))
        return Partial(gradients, self.finish(indices), added)

    def late_grads(self, added: InputMask) -> list[Late]:
        """For a variant in stages, between which a hook may replace a `.grad`."""
        return [Late(functools.partial(self._grad, index)) for index in bits(added, added.bit_length())]

    def _grad(self, index: int) -> torch.Tensor:
        """If a hook has replaced the `.grad`, or a rival has begun, zeros collect the gradient for autograd."""
        (_, _, layout, _), node, grad = self._found[index]
        if node.variable.grad is grad and self._is_alone and index not in self._stand_ins:
            return grad if grad.stride() == layout.stride else grad.as_strided(layout.size, layout.stride)
        zeros = torch.empty_strided(layout.size, layout.stride, dtype=layout.dtype, device=layout.device).zero_()
        return self._stand_ins.setdefault(index, zeros)

    def finish(self, indices: Iterable[int]) -> dict[int, torch.Tensor]:
        """Call this once these gradients have been added. Returns those that autograd must add after all."""
        found = [self._found.pop(index) for index in indices]
        added = [each for each in found if each.leaf.input not in self._stand_ins]
        torch.autograd.graph.increment_version([each.grad for each in added])
        muting.note_added(each.node.variable for each in added)
        if on_device := [each.node for each in added if not each.grad.is_cpu]:
            accumulators.follow_this_stream(on_device)
        self._record.count_added(sum(each.leaf.nbytes for each in added))
        return {i: self._stand_ins.pop(i) for i in [each.leaf.input for each in found] if i in self._stand_ins}
