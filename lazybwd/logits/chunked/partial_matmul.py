"""A weight's gradient from the first rows of two matrices. Their number is a tensor, so it is no size to compile for.

The loss head puts it into a backward, and the passes treat it as they do a matmul.
"""

import torch
from torch import Tensor

from lazybwd._torch.eager import thread_state
from lazybwd.graph import operators
from lazybwd.logits.chunked import head_products


def _into(total: Tensor, left: Tensor, right: Tensor, count: Tensor, *, adds: bool) -> Tensor:
    with thread_state.autocast_off():
        head_products.for_weight(total, left[: int(count)], right[: int(count)], adds=adds, exact=False)
    return total


def _empty(left: Tensor, right: Tensor, count: Tensor, dtype: torch.dtype) -> Tensor:
    return left.new_empty(left.shape[1], right.shape[1], dtype=dtype)


def _multiply(left: Tensor, right: Tensor, count: Tensor, dtype: torch.dtype) -> Tensor:
    return _into(_empty(left, right, count, dtype), left, right, count, adds=False)


def _add(total: Tensor, order: list[int], left: Tensor, right: Tensor, count: Tensor, _: torch.dtype) -> None:
    _into(total.permute(order).view(left.shape[1], right.shape[1]), left, right, count, adds=True)


_OPERANDS, _ANY_STRIDES = "Tensor left, Tensor right, Tensor count, ScalarType dtype", torch.Tag.flexible_layout
MULTIPLY = operators.define("partial_matmul", f"({_OPERANDS}) -> Tensor", _multiply, _empty, _ANY_STRIDES)
operators.OWN_MATMULS[MULTIPLY] = operators.define(
    "add_partial_matmul", f"(Tensor(a!) total, int[] order, {_OPERANDS}) -> ()", _add, lambda *_: None, _ANY_STRIDES
)
