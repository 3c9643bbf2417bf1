"""Saved tensors for a backward in stages, between which hooks run and may change anything."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch

from lazybwd._torch.eager import engine
from lazybwd.compiler.staged import Late
from lazybwd.core.restride import restrided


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
