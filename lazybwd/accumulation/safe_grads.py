"""Finds the `.grad`s that a backward may add into by itself: those for which nobody could tell."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from lazybwd._torch.eager import accumulators, engine, hooks, muting, subclasses
from lazybwd.accumulation.rewrite import grad_spec
from lazybwd.compiler.backward_args import Late
from lazybwd.core.layout import ALIGNMENT
from lazybwd.core.records import Feature, RegionRecord
from lazybwd.core.values import AutogradNode, Gradients, InputMask, Tangents, Values, bits
from lazybwd.forward.backward import Partial
from lazybwd.forward.parts import NextFunctions
from lazybwd.forward.state import ForwardState
from lazybwd.graph.specs import TensorSpec
from lazybwd.planning import planner
from lazybwd.planning.region_info import RegionInfo

SMALLEST_ADDED = 32 * 1024
"""A smaller gradient, such as a bias's, is left for autograd to add, so the kernel that makes it is compiled once."""
LEAST_ADDED = 256 * 1024
"""The gradients that are added in place must come to this much, and to `planner.LEAST_SHARE` of what the plan saves."""
_LOOKS = 8
"""A region that never adds in place looks for a `.grad` in this many backwards, so that its report can say why."""


class _Leaf(NamedTuple):
    input: int
    edge: int
    layout: TensorSpec
    """The layout of the leaf's `.grad`."""
    nbytes: int


class _Target(NamedTuple):
    """A leaf that has a `.grad` in this backward."""

    leaf: _Leaf
    node: AutogradNode
    grad: torch.Tensor


class Accumulation:
    """There is one for each region. It knows which leaves could ever gain, and checks those in every backward."""

    def __init__(self, info: RegionInfo, record: RegionRecord, is_enabled: bool) -> None:
        self._names, self._record, self._looks_left, self.is_active = info.first.input_names, record, _LOOKS, True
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
        self, ctx: AutogradNode, forward: ForwardState, needed: InputMask, tangents: Tangents
    ) -> "Additions | None":
        edges = forward.next_functions(ctx)
        if self._looks_left:
            self._note_never(edges)
        present = [
            _Target(leaf, node, grad)
            for leaf in self._leaves
            if type(node := edges[leaf.edge][0]) is engine.Accumulator
            if (grad := node.variable.grad) is not None and needed >> leaf.input & 1
        ]
        if not present:
            return None
        reason, found = self._why_none(ctx, present), []
        read = _storages([*tangents, *map(forward.inputs.alive, self._transient)])
        for target in present:
            if why := reason or _why_not(target, read):
                self._note(why, [target])
            else:
                found.append(target)
        if overlapping := _overlapping(found):
            self._note("their .grads share memory", [target for target in found if target.leaf.input in overlapping])
            found = [target for target in found if target.leaf.input not in overlapping]
        least = max(1, LEAST_ADDED, planner.LEAST_SHARE * forward.dispatcher.saved_bytes)
        if sum(target.leaf.nbytes for target in found) < least:
            self._note("they are too small to gain", found)
            return None
        return Additions(found, self._record)

    def _why_none(self, ctx: AutogradNode, found: Sequence[_Target]) -> str | None:
        if torch.is_anomaly_enabled():
            return "anomaly detection checks each gradient"
        if ctx.lazybwd_hooks and ctx.lazybwd_hooks():
            return "a hook on the region's node is given each gradient"
        has_rival = _may_have_rivals(found) and accumulators.has_rival_thread()
        return "another thread runs backwards too" if has_rival else None

    def _note(self, reason: str, found: Sequence[_Target]) -> None:
        if found:
            self._record.why_not(Feature.ACCUMULATION, reason, (self._names[target.leaf.input] for target in found))

    def _note_never(self, edges: NextFunctions) -> None:
        self._looks_left -= 1
        self.is_active = bool(self._leaves or self._looks_left > 0)
        for edge, index, reason in self._never:
            if type(node := edges[edge][0]) is engine.Accumulator and node.variable.grad is not None:
                self._record.why_not(Feature.ACCUMULATION, reason, [self._names[index]])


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


def _why_not(target: _Target, read: set[int]) -> str | None:
    """`read` has the storages that the backward reads, and that might be a `.grad`'s."""
    layout, node, grad = target.leaf.layout, target.node, target.grad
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


def _may_have_rivals(found: Iterable[_Target]) -> bool:
    """A device's own thread makes every addition on that device, whichever thread has started the backward."""
    return not accumulators.is_engines_thread() or any(target.grad.is_cpu for target in found)


def _storages(values: Values) -> set[int]:
    return {part.untyped_storage().data_ptr() for part in subclasses.plain_parts(values)}


def _overlapping(found: Sequence[_Target]) -> set[int]:
    """The inputs whose `.grad` overlaps another. Every `.grad` here is dense, and one kernel may add into several."""
    spans = sorted((target.grad.data_ptr(), target.grad.nbytes, target.leaf.input) for target in found)
    ends = itertools.accumulate((start + size for start, size, _ in spans), max)
    return {index for (start, _, index), end in zip(spans[1:], ends) if start < end}


class Additions:
    """The `.grad`s that one backward adds into."""

    def __init__(self, found: Sequence[_Target], record: RegionRecord) -> None:
        self._found, self._record = {target.leaf.input: target for target in found}, record
        self.mask = sum(1 << index for index in self._found)
        self._stand_ins: dict[int, torch.Tensor] = {}
        self._is_alone = True

    @contextlib.contextmanager
    def exclusively(self) -> Iterator[None]:
        """Enter this before reading a `Late`, and stay until the addition is over."""
        found = self._found.values()
        if not all(target.grad.is_cpu for target in found):
            accumulators.follow_earlier_additions()
        with contextlib.ExitStack() as stack:
            if _may_have_rivals(found):
                nodes = (target.node for target in found)
                self._is_alone = stack.enter_context(accumulators.closed_to_other_threads(nodes))
            yield

    def run(self, variant: Callable[[list[torch.Tensor]], Gradients], added: InputMask) -> Partial:
        """Calls `variant` with the `.grad`s of the inputs in `added`, which it adds into."""
        indices = list(bits(added, added.bit_length()))
        with self.exclusively():
            gradients = variant(list(map(self._grad, indices)))
        return Partial(gradients, self.finish(indices), added)

    def late_grads(self, added: InputMask) -> list[Late]:
        """For a variant in stages, between which a hook may replace a `.grad`."""
        return [Late(functools.partial(self._grad, index)) for index in bits(added, added.bit_length())]

    def _grad(self, index: int) -> torch.Tensor:
        """If a hook has replaced the `.grad`, or a rival has begun, zeros collect the gradient for autograd."""
        leaf, node, grad = self._found[index]
        layout = leaf.layout
        if node.variable.grad is grad and self._is_alone and index not in self._stand_ins:
            return grad if grad.stride() == layout.stride else grad.as_strided(layout.size, layout.stride)
        zeros = torch.empty_strided(layout.size, layout.stride, dtype=layout.dtype, device=layout.device).zero_()
        return self._stand_ins.setdefault(index, zeros)

    def finish(self, indices: Sequence[int]) -> dict[int, torch.Tensor]:
        """Call this once these gradients have been added. Returns those that autograd must add after all."""
        found = [self._found.pop(index) for index in indices]
        added = [target for target in found if target.leaf.input not in self._stand_ins]
        torch.autograd.graph.increment_version([target.grad for target in added])
        muting.note_added(target.node.variable for target in added)
        if on_device := [target.node for target in added if not target.grad.is_cpu]:
            accumulators.follow_this_stream(on_device)
        self._record.count("bytes_added_in_place", sum(target.leaf.nbytes for target in added))
        return {index: self._stand_ins.pop(index) for index in indices if index in self._stand_ins}
