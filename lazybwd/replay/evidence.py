"""Compares a replay's values with its forward's: exactly by their fingerprints, or tensor by tensor within rounding."""

import torch

from lazybwd._torch.eager import subclasses
from lazybwd.core.fingerprint import fingerprint
from lazybwd.core.values import Value, Values, bits

Fingerprints = dict[int, list[torch.Tensor]]
"""By a value's position, one for each of its plain tensors."""


def fingerprints(values: Values, mask: int) -> Fingerprints:
    """`mask` has a bit for each of the `values` to take them of."""
    return {index: list(map(fingerprint, _parts(values[index]))) for index in bits(mask, len(values))}


def has_fingerprints(value: Value, expected: list[torch.Tensor]) -> bool:
    return all(map(torch.equal, map(fingerprint, _parts(value)), expected))


def _parts(value: Value) -> list[torch.Tensor]:
    return [part.detach() for part in subclasses.plain_parts([value])]


def rounding(values: Values) -> float:
    """The relative distance between two runs of one compiled forward, whose atomic adds may come in any order."""
    dtypes = {part.dtype for part in subclasses.plain_parts(values) if part.is_floating_point() or part.is_complex()}
    return min(1e-2, 256 * max(torch.finfo(dtype).eps for dtype in {*dtypes, torch.float64}))


def agree(first: Value, second: Value, tolerance: float) -> bool:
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
