"""Saved tensors that outlive a partial backward, and those that a backward in stages reads while hooks run."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from lazybwd._torch.eager import engine
from lazybwd.compiler.backward_args import Late
from lazybwd.core.restride import restrided
from lazybwd.core.signature import SavedMask
from lazybwd.core.values import AutogradNode, Value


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
