"""Checks a replay against what its forward left behind.

A write through `.data` or NumPy, another thread's use of the generator, and an operator with a generator of its own all
go unannounced. Each makes the replay compute other values than the forward did.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from lazybwd._torch.eager import subclasses


class Evidence(NamedTuple):
    saved: Sequence[Any] | None
    """All that the forward saved, unless an earlier backward has freed it."""
    saved_sums: dict[int, torch.Tensor] | None
    output_sums: dict[int, torch.Tensor] | None
    changed: list[str]
    """Saved inputs and outputs that have changed. They alias the replay's own, so they would agree with them."""
    through_hooks: bool
    """Whether the saved values came back from the user's hooks, which may have compressed them."""


def checksums(values: Sequence[Any], mask: int) -> dict[int, torch.Tensor]:
    """For each tensor with a bit in `mask`."""
    parts = {index: _parts(value) for index, value in enumerate(values) if mask >> index & 1}
    return {index: _widened_sum(found[0]) for index, found in parts.items() if found}


def _parts(value: Any) -> list[torch.Tensor]:
    return [part.detach() for part in subclasses.plain_parts([value])]


def _widened_sum(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.sum(dtype=torch.float32 if tensor.element_size() < 4 else None)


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


def has_sum(value: Any, expected: torch.Tensor, tolerance: float) -> bool:
    (part, *_), found = _parts(value), checksums([value], 1)[0]
    if torch.equal(found, expected):
        return True
    found, expected = _finite(found), _finite(expected)
    return bool((found - expected).abs() <= tolerance * (_finite(part).norm() + expected.abs() / 64))


def _finite(tensor: torch.Tensor) -> torch.Tensor:
    """A mask of minus infinity is the same in both runs, and would hide every other difference."""
    wide = tensor if tensor.is_complex() or tensor.dtype == torch.float64 else tensor.float()
    return wide.masked_fill(~(wide.abs() < 1e30), 0)
