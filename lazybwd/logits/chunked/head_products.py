"""The three matmuls of a loss head, in the sizes and precision that a device needs. The weight's is also an operator.

cuBLAS has its fast kernels only for rows whose size, and not only whose stride, is a multiple of 16 bytes. So the last
few classes of an odd vocabulary go into a matmul of their own. Padding the weight instead would copy it at every step.
"""

import contextlib

import torch
from torch import Tensor

from lazybwd._torch.eager import thread_state
from lazybwd.graph import operators

_WITH_CUBLAS = ("cuda",)
_ALIGNMENT = 16
_BLOCK = 1024
"""Without cuBLAS, a product is widened this many rows at a time, so that no temporary has the weight's size."""


def aligned(weight: Tensor) -> Tensor:
    """A weight with the classes in its columns has their number as a stride, which `_parts` cannot align."""
    step = _ALIGNMENT // weight.element_size()
    is_odd = weight.device.type in _WITH_CUBLAS and max(weight.stride()) % step and not weight.shape[1] % step
    return weight.contiguous() if is_odd else weight


def for_logits(logits: Tensor, states: Tensor, weight: Tensor) -> None:
    for part in _parts(logits):
        torch.mm(states, weight[part].t(), out=logits[:, part])


def for_hidden(total: Tensor, gradient: Tensor, weight: Tensor, *, exact: bool) -> None:
    """`gradient` is that of the logits. See `_product` for `exact`."""
    for number, part in enumerate(_parts(gradient)):
        _product(total, gradient[:, part], weight[part], adds=number > 0, exact=exact)


def for_weight(total: Tensor, gradient: Tensor, states: Tensor, *, adds: bool, exact: bool) -> None:
    for part in _parts(gradient):
        _product(total[part], gradient[:, part].t(), states, adds=adds, exact=exact)


def _parts(logits: Tensor) -> list[slice]:
    """Slices of the classes. The odd few come first, so that a sum in half precision rounds only their share twice."""
    classes = logits.shape[1]
    most = classes - classes % (_ALIGNMENT // logits.element_size())
    if logits.device.type in _WITH_CUBLAS and 0 < most < classes:
        return [slice(most, classes), slice(most)]
    return [slice(classes)]


def _product(total: Tensor, left: Tensor, right: Tensor, *, adds: bool, exact: bool) -> None:
    """Adds to `total` or replaces it. `total` may be in float32 where the factors are in half precision.

    A CPU rounds a product of bfloat16 factors. With `exact`, a second matmul finds what that has lost, which is faster
    than a float32 matmul on a CPU that has bfloat16 instructions.
    """
    if total.dtype == left.dtype:
        total.addmm_(left, right) if adds else torch.mm(left, right, out=total)
    elif total.device.type in _WITH_CUBLAS:
        with thread_state.summing_in_float32() if left.dtype is torch.float16 else contextlib.nullcontext():
            torch.addmm(total, left, right, out_dtype=total.dtype, beta=int(adds), out=total)
    else:
        if left.dtype is torch.float16:  # The product might overflow, since it is not scaled to its real size yet.
            right = right.float()
        for part, rows in zip(total.split(_BLOCK), left.split(_BLOCK)):
            result = rows.to(right.dtype) @ right
            part.add_(result) if adds else part.copy_(result)
            if exact and result.dtype != total.dtype:
                part.add_(result.addmm_(rows, right, beta=-1))


def _into(total: Tensor, left: Tensor, right: Tensor, count: Tensor, *, adds: bool) -> Tensor:
    with thread_state.autocast_off():
        for_weight(total, left[: int(count)], right[: int(count)], adds=adds, exact=False)
    return total


def _empty(left: Tensor, right: Tensor, count: Tensor, dtype: torch.dtype) -> Tensor:
    return left.new_empty(left.shape[1], right.shape[1], dtype=dtype)


def _multiply(left: Tensor, right: Tensor, count: Tensor, dtype: torch.dtype) -> Tensor:
    return _into(_empty(left, right, count, dtype), left, right, count, adds=False)


def _add(total: Tensor, order: list[int], left: Tensor, right: Tensor, count: Tensor, _: torch.dtype) -> None:
    _into(total.permute(order).view(left.shape[1], right.shape[1]), left, right, count, adds=True)


_OPERANDS, _ANY_STRIDES = "Tensor left, Tensor right, Tensor count, ScalarType dtype", torch.Tag.flexible_layout
MULTIPLY = operators.define("partial_matmul", f"({_OPERANDS}) -> Tensor", _multiply, _empty, _ANY_STRIDES)
"""A weight's gradient from the first `count` rows of two matrices. As a tensor, `count` is no size to compile for.

A head puts this operator into its backward, where the passes treat it as a matmul.
"""
operators.OWN_MATMULS[MULTIPLY] = operators.define(
    "add_partial_matmul", f"(Tensor(a!) total, int[] order, {_OPERANDS}) -> ()", _add, lambda *_: None, _ANY_STRIDES
)
