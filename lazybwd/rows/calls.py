"""The operators that find and list a batch's live rows. Listing them is the one wait for the device."""

from collections.abc import Sequence
from contextvars import ContextVar

import torch
from torch import Tensor

from lazybwd._torch.eager import cudagraphs
from lazybwd._torch.fx.nodes import ASSERT_TENSOR
from lazybwd._torch.fx.symbols import size_from_data
from lazybwd.graph import operators
from lazybwd.rows import program

LEAST_ROWS = 2
"""Compilers treat the sizes 0 and 1 apart, so a smaller set also takes the first rows."""
Counts = list[tuple[int, int]]
"""For each set, how many rows it takes, and of how many."""
latest: ContextVar[Counts] = ContextVar("latest")
"""What a compiled forward has just counted."""


def count(masks: Sequence[Tensor]) -> Counts:
    """Adds the first rows to all the masks, in place, if one of them has too few."""
    too_few = torch.stack([mask.sum() for mask in masks]).amin() < LEAST_ROWS
    for mask in masks:
        mask[:LEAST_ROWS] |= too_few
    return list(zip(torch.stack([mask.sum() for mask in masks]).tolist(), map(len, masks)))


def indices(masks: Sequence[Tensor], counts: Counts) -> list[Tensor]:
    """Two for each set: the numbers of its rows, and every row's place among those, which is -1 for a dead row."""
    found = []
    for mask, (live, _) in zip(masks, counts):
        found += [torch.nonzero_static(mask, size=live).view(-1), mask.cumsum(0).mul_(mask).sub_(1)]
    return found


def _find(text: str, facts: list[Tensor], sizes: list[int], _: list[int], like: Tensor) -> list[Tensor]:
    return program.run(text, facts, sizes, like.device)


def _find_fake(text: str, facts: list[Tensor], sizes: list[int], lengths: list[int], like: Tensor) -> list[Tensor]:
    return [like.new_empty(length, dtype=torch.bool) for length in lengths]


def _list(masks: list[Tensor]) -> list[Tensor]:
    masks = [mask.clone() for mask in masks]
    latest.set(counts := count(masks))
    return indices(masks, counts)


def _list_fake(masks: list[Tensor]) -> list[Tensor]:
    sizes = ((mask, size) for mask in masks for size in (size_from_data(mask, LEAST_ROWS), mask.shape[0]))
    return [mask.new_empty(size, dtype=torch.int64) for mask, size in sizes]


def _refuse(tangent: Tensor, keep: Tensor) -> Tensor:
    """Returns the tangent, so that the check runs only for a backward that reads it."""
    is_clean = (keep | (tangent == 0)).all()
    message = (
        "A gradient arrived for padding, which the option skip_padding=True has replaced by zeros. "
        "Leave the rows that the attention mask hides out of the loss, or leave that option off."
    )
    if cudagraphs.is_capturing():
        ASSERT_TENSOR(is_clean, message)
    elif not is_clean:
        raise RuntimeError(message)
    return tangent.clone()


FIND = operators.define(
    "find_rows",
    "(str program, Tensor[] facts, SymInt[] sizes, SymInt[] lengths, Tensor like) -> Tensor[]",
    _find,
    _find_fake,
    torch.Tag.flexible_layout,
)
"""Runs a program on the device of `like`. Its results have those `lengths`."""
LIST = operators.define("list_rows", "(Tensor[] masks) -> Tensor[]", _list, _list_fake)
REFUSE = operators.define(
    "refuse_padding", "(Tensor tangent, Tensor keep) -> Tensor", _refuse, lambda tangent, _: torch.empty_like(tangent)
)
operators.TANGENT_CHECKS.add(REFUSE)
