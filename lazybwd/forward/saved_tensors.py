"""Saved tensors that need care: those that outlive a partial backward, that stages read late, or that are sources.

A source is a large input or output from which a backward recomputes. Eager saves it too, but also the values that are
recomputed here. A copy would cost the memory that this is meant to save, so a fingerprint shows a change instead.
"""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from lazybwd._torch.eager import cudagraphs, engine
from lazybwd.compiler.backward_args import Late
from lazybwd.compiler.plan import Plan
from lazybwd.core.fingerprint import fingerprint, sample
from lazybwd.core.layout import restrided
from lazybwd.core.signature import SavedIndex
from lazybwd.core.values import AutogradNode, SavedMask, Value, Values

CHANGED = "has changed since the forward, perhaps through .data, NumPy or a fused optimiser"


class Held(NamedTuple):
    mask: SavedMask
    """A bit for each saved value that is here. The others are None."""
    tensors: list[Value]
    """The checked saved values, and then their version sentinels."""
    unchecked: list[Value]


class Leftovers:
    """The saved values that outlive a partial backward, although autograd has freed them."""

    def __init__(self, held: Held, outputs: Sequence[torch.Tensor] | None) -> None:
        """If `outputs` are given, the values last only as long as one of those does, as they would in eager."""
        self._held = held if outputs is None else None
        self._by_output = WeakIdKeyDictionary()
        for output in outputs or ():
            self._by_output[output] = held

    def get(self) -> Held | None:
        return self._held or next(self._by_output.values(), None)


def unpacked_when_read(ctx: AutogradNode, strides: Sequence[Sequence[int] | None]) -> list[Late]:
    """All that the node has saved under hooks. Each tensor is unpacked once, and given its `strides` unless None."""

    def late(stride: Sequence[int] | None, unpack: Callable[[object], torch.Tensor], box: list[object]) -> Late:
        @functools.cache
        def get() -> torch.Tensor:
            tensor = unpack(box.pop())
            return tensor if stride is None else restrided(tensor, stride)

        return Late(get)

    return [late(strides[index], unpack, [data]) for index, (unpack, data) in enumerate(engine.packed(ctx))]


def check_when_read(saved: list[Value], versioned: Iterable[tuple[int, Value]], exposed: Collection[int]) -> None:
    """Makes each `exposed` value raise autograd's error if a hook changes it before a stage reads it.

    `versioned` pairs a saved value's index with the value itself, and with each version sentinel that aliases it.
    """
    versions_of, indices = defaultdict[int, list[tuple[torch.Tensor, int]]](list), set(exposed)
    for index, tensor in versioned:
        if index in indices and tensor is not None:
            versions_of[index].append((tensor, engine.version(tensor)))
    for index, versions in versions_of.items():
        saved[index] = Late(functools.partial(_checked, saved[index], versions))


def _checked(value: torch.Tensor, versions: Sequence[tuple[torch.Tensor, int]]) -> torch.Tensor:
    for tensor, version in versions:
        engine.check_version(tensor, version, "a tensor that a later stage of the backward reads")
    return value


class Sources:
    def __init__(self, plan: Plan, saved: Values, expects_a_check: bool) -> None:
        self._plan, self._expects_a_check = plan, expects_a_check
        self._before = {
            index: (weakref.ref(saved[index].untyped_storage()), self._fingerprint(index, saved[index]))
            for index in plan.sources
        }

    def _fingerprint(self, index: SavedIndex, tensor: torch.Tensor) -> torch.Tensor:
        """What stock recomputes too is bound by memory, so a pass over its source at every step would lose to stock."""
        is_whole = self._expects_a_check or self._plan.sources[index].for_a_lost_bet
        return fingerprint(tensor) if is_whole else sample(tensor)

    def changed(self, saved: Values, among: Iterable[SavedIndex]) -> list[str]:
        """The names of the changed sources, after a wait for the device. A saved-tensor hook's copy cannot change."""
        if cudagraphs.is_capturing():
            return []
        names = {alias: self._plan.input_names[index] for alias, index in self._plan.aliases.inputs}
        found = []
        for index in among:
            storage, before = self._before[index]
            if saved[index].untyped_storage() is storage() and not before.equal(self._fingerprint(index, saved[index])):
                found.append(names.get(index, "an output"))
        return found
