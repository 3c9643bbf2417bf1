"""What a rewritten graph calls in the place of a head. AOTAutograd traces through these functions."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lazybwd._torch.dynamo import as_eager
from lazybwd._torch.dynamo.settings import stateless
from lazybwd._torch.eager import thread_state
from lazybwd.logits.chunked.functions import Labels, Way, by_chunks
from lazybwd.logits.chunked.kernel import CAPS, KERNELS

Factors = Sequence[tuple[Any, bool]]
"""Numbers or scalar tensors, each with whether it divides."""


@stateless
def row_numbers(hidden: Tensor, weight: Tensor) -> Tensor:
    """Stands in for the logits, with their shape. Each element is the number of its row, and no row takes memory."""
    shape = hidden.shape[:-1]
    return torch.arange(math.prod(shape), device=hidden.device).view(*shape, 1).expand(*shape, weight.shape[0])


@stateless
def reshaped(numbers: Tensor, before: int, after: int, method: str, *args: Any, **kwargs: Any) -> Tensor:
    """`reshape` or `flatten` for `row_numbers`. The classes are in dimension `before`, and then in `after`."""
    if method == "reshape":
        sizes = list(args[0] if isinstance(args[0], (tuple, list)) else args)
        args = ([*sizes[:after], 1, *sizes[after + 1 :]],)
    rows = getattr(numbers.narrow(before, 0, 1), method)(*args, **kwargs)
    return rows.expand(*rows.shape[:after], numbers.shape[before], *rows.shape[after + 1 :])


@stateless
def zero_losses(target: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros(target.shape, dtype=dtype, device=target.device).requires_grad_()


@stateless
def shares_in(total: Tensor, losses: Tensor) -> Tensor:
    """The weight of each of `zero_losses` in a scalar that is linear in them."""
    with thread_state.autocast_off():
        return torch.autograd.grad(total, losses)[0]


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
    holds_logits: bool,
    slices_late: bool,
    is_one_chunk: bool,
    exposed: int,
    number: int,
    differentiable: bool,
    dtype: torch.dtype,
) -> Tensor:
    formula = KERNELS[kernel].formula
    with torch.set_grad_enabled(differentiable), thread_state.autocast_set_to(()):
        labels, one = target.reshape(-1), torch.ones((), dtype=formula.precision, device=hidden.device)
        is_labelled = labels != ignore_index
        weights = torch.where(is_labelled, one if shares is None else shares.reshape(-1).to(one.dtype), 0)
        known = Labels(numbers.select(1, 0).reshape(-1), torch.where(is_labelled, labels, 0), weights, is_labelled)
        bias: Any = sum(each.reshape(-1).to(one.dtype) for each in biases) if biases else None
        factors = torch.stack([functools.reduce(_scaled, each, one) for each in scales]) if formula.is_scaled else None
        states = hidden.reshape(-1, hidden.shape[-1]).to(formula.dtype)
        way = Way(kernel, skips_rows, reduction != "none", holds_logits, slices_late, is_one_chunk, exposed, number)
        result = compute(states, weight, bias, factors, known, way)
        if reduction == "none":
            return result.to(dtype).view(target.shape)
        if shares is not None:  # An ignored row's loss is zero, which an infinite share makes NaN.
            result = result + (shares * 0).sum()
        if shares is not None and bias is not None and not formula.cap:
            # A label whose class the bias rules out has an infinite loss, which a share of zero makes NaN.
            is_lost = is_labelled & (weights == 0) & bias.isinf()[known.labels.clamp(0, bias.shape[0] - 1)]
            result = result + torch.where(is_lost.any(), math.nan, 0)
        return (result / is_labelled.sum() if reduction == "mean" else result).to(dtype)


def _scaled(value: Tensor, factor: tuple[Any, bool]) -> Tensor:
    return (value / factor[0] if factor[1] else value * factor[0]).to(value.dtype)


def _whole(states: Tensor, weight: Tensor, bias: Any, factors: Any, known: Labels, way: Way) -> Tensor:
    formula = KERNELS[way.kernel].formula
    scores = F.linear(states, weight.to(formula.dtype))
    scores = (scores if way.slices_late else scores[known.rows]).to(formula.precision)
    scores = scores if bias is None else scores + bias
    if factors is not None:
        scores = scores * factors[0]
        scores = (CAPS[formula.cap][0](scores) if formula.cap else scores) * factors[1]
    scores = scores.log_softmax(1)[known.rows] if way.slices_late else scores
    losses = known.weighted(F.cross_entropy(scores, known.labels, reduction="none", label_smoothing=formula.smoothing))
    return losses.sum() if way.is_summed else losses


@stateless
def loss(*args: Any, **kwargs: Any) -> Tensor:
    """The cross-entropy of a linear layer. See `_loss` for the arguments."""
    return _loss(by_chunks, *args, **kwargs)


as_eager.substitute(loss, functools.partial(_loss, _whole))
