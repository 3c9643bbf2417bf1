"""How far from eager's a contender's weights ended."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor


def load(path: Path) -> list[Tensor]:
    return torch.load(path, map_location="cpu", mmap=True)


def _distance(these: Sequence[Tensor], those: Sequence[Tensor]) -> float:
    return math.hypot(*(torch.dist(a.double(), b.double()).item() for a, b in zip(these, those)))


def relative_distance(last: Sequence[Tensor], eager_last: Sequence[Tensor], first: Sequence[Tensor]) -> float | None:
    """As a share of eager's whole update. None if eager did not move, or an edited model has other parameters."""
    if [each.shape for each in last] != [each.shape for each in eager_last]:
        return None
    update = _distance(eager_last, first)
    return _distance(last, eager_last) / update if update else None
