"""Which rows a head may skip, and what it owes for those that it does.

Eager multiplies an ignored row by zero, so a NaN or an infinity in it still spreads through the gradients, where a
`GradScaler` or a check for divergence looks for it.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lazybwd._torch.eager import cudagraphs
from lazybwd.graph import operators
from lazybwd.logits.chunked import counting

_SPARE_ROWS = 8
"""Asking a GPU which ignored rows may overflow would wait for the body. So it takes this many, the largest first."""


def _choose(hidden: Tensor, rows: Tensor, is_needed: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
    """The places of `rows` in the order in which to take them, and on the CPU how many to take.

    `count` is from `counting.start(is_needed)`. One row is always taken, so that a NaN in the weight shows.
    """
    harmless = math.sqrt(torch.finfo(hidden.dtype).max)
    sizes = torch.linalg.vector_norm(hidden, dim=1)[rows].nan_to_num(torch.finfo(hidden.dtype).max)
    sizes = sizes.masked_fill(is_needed, math.inf)
    if not counting.is_queued(hidden):
        taken = int((sizes >= harmless).sum())
    else:
        taken = len(rows) if cudagraphs.is_capturing() else counting.read(count) + _SPARE_ROWS
    return sizes.argsort(descending=True, stable=True), torch.tensor(min(max(taken, 1), len(rows)), device="cpu")


CHOOSE = operators.define(
    "choose_rows",
    "(Tensor hidden, Tensor rows, Tensor is_needed, Tensor count) -> (Tensor, Tensor)",
    _choose,
    lambda hidden, rows, *_: (rows.new_empty(rows.shape), rows.new_empty((), device="cpu")),
)


class Spoiled(NamedTuple):
    """Each holds NaN where eager's result has it for the sake of the hidden state, and zero elsewhere."""

    rows: Tensor
    """Of the logits' gradient."""
    bias: Tensor
    columns: Tensor
    """Of the weight's gradient."""

    @staticmethod
    def of(hidden: Tensor, rows: Tensor, is_capped: bool, slices_late: bool) -> "Spoiled | None":
        """None if all is known to be well. A row that is sliced off before any cap or softmax has a zero gradient."""
        if not counting.is_queued(hidden) and hidden.sum().isfinite():
            return None
        zeros = hidden * 0
        by_row = (hidden.clamp(-1, 1) * 0 if is_capped else zeros).sum(1)
        if not slices_late:
            by_row = torch.zeros_like(by_row).index_copy_(0, rows, by_row[rows])
        anywhere = by_row.sum()
        return Spoiled(by_row, anywhere, zeros.sum(0) + anywhere)
