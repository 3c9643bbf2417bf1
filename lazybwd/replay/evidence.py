"""Checks a replay against what its forward left behind.

A write through `.data` or NumPy, another thread's use of the generator, and an operator with a generator of its own all
go unannounced. Each makes the replay compute other values than the forward did.
"""

from collections.abc import Sequence
from typing import Any

import torch

from lazybwd._torch.eager import subclasses
from lazybwd.core.fingerprint import fingerprint
from lazybwd.core.signature import bits

Fingerprints = dict[int, list[torch.Tensor]]
"""By a value's position, one for each of its plain tensors."""


def fingerprints(values: Sequence[Any], mask: int) -> Fingerprints:
    """For each value with a bit in `mask`."""
    return {index: list(map(fingerprint, _parts(values[index]))) for index in bits(mask, len(values))}


def has_fingerprints(value: Any, expected: list[torch.Tensor]) -> bool:
    return all(map(torch.equal, map(fingerprint, _parts(value)), expected))


def _parts(value: Any) -> list[torch.Tensor]:
    return [part.detach() for part in subclasses.plain_parts([value])]


def rounding(values: Sequence[Any]) -> float:
    """The relative distance between two runs of one compiled forward, whose atomic adds may come in any order."""
    dtypes = {part.dtype for part in subclasses.plain_parts(values) if part.is_floating_point() or part.is_complex()}
    return min(1e-2, 256 * max(torch.finfo(dtype).eps for dtype in {*dtypes, torch.float64}))


def agree(first: Any, second: Any, tolerance: float) -> bool:
    return all(_agree(*pair, tolerance) for pair in zip(_parts(first), _parts(second)))


def _agree(first: torch.Tensor, second: torch.Tensor, tolerance: float) -> bool:
    if first.shape != second.shape:
        return False
    if torch.equal(first, second):
        return True
    if not (first.is_floating_point() or first.is_complex()):
        return bool((first != second).sum() <= tolerance * first.numel())
    first, second = _finite(first), _finite(second)
    return bool((first - second).norm() <= tolerance * first.norm())


def _finite(tensor: torch.Tensor) -> torch.Tensor:
    """A mask of minus infinity is the same in both runs, and would hide every other difference."""
    wide = tensor if tensor.is_complex() or tensor.dtype == torch.float64 else tensor.float()
    return wide.masked_fill(~(wide.abs() < 1e30), 0)
