"""Saved tensors that outlive a partial backward, and those that a backward in stages reads while hooks run."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from lazybwd._torch.eager import engine
from lazybwd.compiler.backward_args import Late
from lazybwd.core.restride import restrided
from lazybwd.core.signature import SavedMask


class Held(NamedTuple):
    mask: SavedMask
    """A bit for each saved value that is here. The others are None."""
    tensors: list[Any]
    """The checked saved values, and then their version sentinels."""
    unchecked: list[Any]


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


def unpacked_when_read(ctx: Any, strides: Any) -> list[Late]:
    """For all that the node has saved under hooks. Each is unpacked once, and given its `strides` if it has any."""

    def late(index: int, unpack: Callable[[Any], torch.Tensor], box: list[Any]) -> Late:
        @functools.cache
        def get() -> torch.Tensor:
            tensor = unpack(box.pop())
            return tensor if strides[index] is None else restrided(tensor, strides[index])

        return Late(get)

    return [late(index, unpack, [data]) for index, (unpack, data) in enumerate(engine.packed(ctx))]


def check_when_read(saved: list[Any], versioned: Iterable[tuple[int, Any]], exposed: Collection[int]) -> None:
    """Makes each `exposed` value raise autograd's error if a hook changes it before a stage reads it.

    `versioned` pairs a saved value's index with each tensor whose version speaks for it.
    """
    witnesses, indices = defaultdict[int, list[Any]](list), set(exposed)
    for index, tensor in versioned:
        if index in indices and tensor is not None:
            witnesses[index].append((tensor, engine.version(tensor)))
    for index, versions in witnesses.items():
        saved[index] = Late(functools.partial(_checked, saved[index], versions))


def _checked(value: torch.Tensor, versions: Sequence[tuple[torch.Tensor, int]]) -> torch.Tensor:
    for tensor, version in versions:
        engine.check_version(tensor, version, "a tensor that a later stage of the backward reads")
    return value
