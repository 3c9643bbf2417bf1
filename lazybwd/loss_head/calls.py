"""What a rewritten graph calls in the place of a head. AOTAutograd traces through these functions."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lazybwd._torch.dynamo import as_eager
from lazybwd._torch.eager import thread_state
from lazybwd.loss_head import chunks
from lazybwd.loss_head.kernel import CAPS, KERNELS

Factors = Sequence[tuple[Any, bool]]
"""Numbers or scalar tensors, each with whether it divides."""

_FLOAT16_GAIN = 1024
"""A float16 gradient of the logits is computed before a `GradScaler`'s scale is known, so it gets this size instead."""


def row_numbers(hidden: Tensor, weight: Tensor) -> Tensor:
    """Stands in for the logits, with their shape. Each element is the number of its row, and no row takes memory."""
    shape = hidden.shape[:-1]
    return torch.arange(math.prod(shape), device=hidden.device).view(*shape, 1).expand(*shape, weight.shape[0])


def reshaped(numbers: Tensor, before: int, after: int, method: str, *args: Any, **kwargs: Any) -> Tensor:
    """`reshape` or `flatten` for `row_numbers`. The classes are in dimension `before`, and then in `after`."""
    if method == "reshape":
        sizes = list(args[0] if isinstance(args[0], (tuple, list)) else args)
        args = ([*sizes[:after], 1, *sizes[after + 1 :]],)
    rows = getattr(numbers.narrow(before, 0, 1), method)(*args, **kwargs)
    return rows.expand(*rows.shape[:after], numbers.shape[before], *rows.shape[after + 1 :])


def zero_losses(target: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros(target.shape, dtype=dtype, device=target.device).requires_grad_()


def shares_in(total: Tensor, losses: Tensor) -> Tensor:
    """The weight of each of `zero_losses` in a scalar that is linear in them."""
    with thread_state.autocast_off():
        return torch.autograd.grad(total, losses)[0]


class _Labels(NamedTuple):
    rows: Tensor
    labels: Tensor
    """Zero where they are ignored."""
    weights: Tensor
    """Zero there too."""


def _loss(
    compute: Any,
    hidden: Tensor,
    weight: Tensor,
    biases: Sequence[Tensor],
    scales: tuple[Factors, Factors],
    numbers: Tensor,
    target: Tensor,
    shares: Tensor | None,
    *,
    ignore_index: int,
    reduction: str,
    kernel: str,
    skips_rows: bool,
    differentiable: bool,
    dtype: torch.dtype,
) -> Tensor:
    formula = KERNELS[kernel].formula
    with torch.set_grad_enabled(differentiable), thread_state.autocast_set_to(()):
        labels, one = target.reshape(-1), torch.ones((), dtype=formula.precision, device=hidden.device)
        is_labelled = labels != ignore_index
        weights = torch.where(is_labelled, one if shares is None else shares.reshape(-1).to(one.dtype), 0)
        known = _Labels(numbers.select(1, 0).reshape(-1), torch.where(is_labelled, labels, 0), weights)
        bias = sum(each.reshape(-1).to(one.dtype) for each in biases) if biases else None
        factors = torch.stack([functools.reduce(_scaled, each, one) for each in scales]) if formula.is_scaled else None
        states = hidden.reshape(-1, hidden.shape[-1]).to(formula.dtype)
        result = compute(states, weight, bias, factors, known, kernel, skips_rows, reduction != "none")
        if reduction == "none":
            return result.to(dtype).view(target.shape)
        if shares is not None:  # An ignored row's loss is zero, which an infinite share makes NaN.
            result = result + (shares * 0).sum()
        return (result / is_labelled.sum() if reduction == "mean" else result).to(dtype)


def _scaled(value: Tensor, factor: tuple[Any, bool]) -> Tensor:
    return (value / factor[0] if factor[1] else value * factor[0]).to(value.dtype)


def _whole(
    states: Tensor, weight: Tensor, bias: Any, factors: Any, known: _Labels, kernel: str, _: bool, is_summed: bool
) -> Tensor:
    formula = KERNELS[kernel].formula
    scores = F.linear(states[known.rows], weight.to(formula.dtype)).to(formula.precision)
    scores = scores if bias is None else scores + bias
    if factors is not None:
        scores = scores * factors[0]
        scores = (CAPS[formula.cap][0](scores) if formula.cap else scores) * factors[1]
    losses = F.cross_entropy(scores, known.labels, reduction="none", label_smoothing=formula.smoothing)
    losses = torch.where(known.weights != 0, losses * known.weights, 0)
    return losses.sum() if is_summed else losses


def _by_chunks(
    states: Tensor, weight: Tensor, bias: Any, factors: Any, known: _Labels, kernel: str, skips: bool, is_summed: bool
) -> Tensor:
    leaves = {chunks.HIDDEN: states, chunks.WEIGHT: weight, chunks.BIAS: bias}
    wanted = sum(bit for bit, each in leaves.items() if each is not None and each.requires_grad)
    wanted *= torch.is_grad_enabled()
    order = chunks.LABELLED_ROWS(known.weights != 0) if skips else (None, None)
    # The rows of a weight's gradient are summed as they come, so each row's tangent must be known but for a factor.
    function = _Early if is_summed or not wanted & ~chunks.HIDDEN else _Late
    return function.apply(states, weight, bias, (factors, known, order, kernel, wanted, is_summed))


def loss(*args: Any, **kwargs: Any) -> Tensor:
    """The cross-entropy of a linear layer. See `_loss` for the arguments."""
    return _loss(_by_chunks, *args, **kwargs)


as_eager.substitute(loss, functools.partial(_loss, _whole))


def _run(
    states: Tensor, weight: Tensor, bias: Any, factors: Any, known: _Labels, order: Any, kernel: str, wanted: int
) -> tuple[Tensor, list[Tensor], Tensor | None]:
    """The losses, the gradients, and the factor that brings those to their real size."""
    weights, unit = known.weights, None
    weight_dtype = weight.dtype if weight.dtype == states.dtype == torch.bfloat16 else chunks.wide(states.dtype)
    if states.dtype is torch.float16 and wanted:
        steepest = weights.abs().amax() * (1 if factors is None else factors.prod().abs())
        unit = torch.where(steepest > 0, steepest / _FLOAT16_GAIN, 1)
        weights = weights / unit
    operands = states, weight.to(states.dtype), bias, factors, known.rows, known.labels, weights
    losses, *gradients = chunks.HEAD(*operands, *order, kernel, wanted, weight_dtype)
    return losses, gradients, unit


def _times(ctx: Any, gradients: Sequence[Tensor], factor: Tensor | None) -> tuple[Tensor | None, ...]:
    """A zero stays one, as an ignored row's gradient does in eager when the tangent is infinite."""
    found: list[Tensor | None] = [None] * 4
    for index, gradient in enumerate(gradients):
        if ctx.wanted >> index & 1:
            if factor is not None:
                gradient = torch.where(gradient == 0, 0, gradient.to(factor.dtype) * factor)
            found[index] = gradient.to(ctx.dtypes[index])
    return tuple(found)


class _Early(torch.autograd.Function):
    """The forward computes the gradients for a tangent of one, so the logits are computed once."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, bias: Any, rest: Any) -> Tensor:
        factors, known, order, kernel, ctx.wanted, ctx.is_summed = rest
        losses, gradients, unit = _run(states, weight, bias, factors, known, order, kernel, ctx.wanted)
        ctx.dtypes = states.dtype, weight.dtype, losses.dtype
        ctx.save_for_backward(known.rows, unit if unit is None else chunks.PRIVATE_COPY(unit), *gradients)
        return (losses * known.weights).sum() if ctx.is_summed else losses

    @staticmethod
    def backward(ctx: Any, tangent: Tensor) -> Any:  # type: ignore[override]
        rows, unit, *gradients = ctx.saved_tensors
        if not ctx.is_summed:
            tangent = tangent.new_zeros(gradients[0].shape[0]).index_put((rows,), tangent)[:, None]
        return _times(ctx, gradients, tangent if unit is None else tangent * unit)


class _Late(torch.autograd.Function):
    """The backward computes the logits again. It reads copies of all that eager's would not read."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, bias: Any, rest: Any) -> Tensor:
        factors, known, order, ctx.kernel, ctx.wanted, _ = rest
        ctx.dtypes = states.dtype, weight.dtype, known.weights.dtype
        is_read_by_eager = ctx.wanted & chunks.HIDDEN and weight.dtype == states.dtype  # Not if autocast has cast it.
        weight = weight.to(states.dtype)
        read = [(states, not ctx.wanted & chunks.WEIGHT), (weight, not is_read_by_eager)]
        read += [(each, each is not None) for each in (bias, factors, *known)]
        ctx.save_for_backward(*[chunks.PRIVATE_COPY(each) if copied else each for each, copied in read], *order)
        return _run(states, weight, bias, factors, known, order, ctx.kernel, 0)[0]

    @staticmethod
    def backward(ctx: Any, tangent: Tensor) -> Any:  # type: ignore[override]
        states, weight, bias, factors, rows, labels, weights, *order = ctx.saved_tensors
        known = _Labels(rows, labels, torch.where(weights != 0, tangent, 0))
        return _times(ctx, *_run(states, weight, bias, factors, known, order, ctx.kernel, ctx.wanted)[1:])
