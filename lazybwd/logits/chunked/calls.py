"""What a rewritten graph calls in the place of a head. AOTAutograd traces through these functions."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lazybwd._torch.dynamo import as_eager
from lazybwd._torch.dynamo.settings import stateless
from lazybwd._torch.eager import thread_state
from lazybwd.core.values import Value
from lazybwd.logits.analysis.steps import Scales
from lazybwd.logits.chunked.functions import Labels, Way, by_chunks
from lazybwd.logits.chunked.kernel import CAPS, KERNELS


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
    compute: Callable[..., Tensor],
    hidden: Tensor,
    weight: Tensor,
    biases: Sequence[Tensor],
    factors: tuple[Scales, Scales],
    numbers: Tensor,
    target: Tensor,
    shares: Tensor | None,
    *,
    ignore_index: int,
    reduction: str,
    constants: tuple[Value, ...],
    differentiable: bool,
    dtype: torch.dtype,
) -> Tensor:
    way = Way(*constants)
    formula = KERNELS[way.kernel].formula
    with torch.set_grad_enabled(differentiable), thread_state.autocast_set_to(()):
        labels, one = target.reshape(-1), torch.ones((), dtype=formula.precision, device=hidden.device)
        is_labelled = labels != ignore_index
        weights = torch.where(is_labelled, one if shares is None else shares.reshape(-1).to(one.dtype), 0)
        known = Labels(numbers.select(1, 0).reshape(-1), torch.where(is_labelled, labels, 0), weights, is_labelled)
        bias: Value = sum(term.reshape(-1).to(one.dtype) for term in biases) if biases else None
        scales = torch.stack([functools.reduce(_scaled, side, one) for side in factors]) if formula.is_scaled else None
        states = hidden.reshape(-1, hidden.shape[-1]).to(formula.dtype)
        result = compute(states, weight, bias, scales, known, way)
        if reduction == "none":
            return result.to(dtype).view(target.shape)
        if shares is not None:  # An ignored row's loss is zero, which an infinite share makes NaN.
            result = result + (shares * 0).sum()
        if shares is not None and bias is not None and not formula.cap:
            # A label whose class the bias rules out has an infinite loss, which a share of zero makes NaN.
            is_lost = is_labelled & (weights == 0) & bias.isinf()[known.labels.clamp(0, bias.shape[0] - 1)]
            result = result + torch.where(is_lost.any(), math.nan, 0)
        return (result / is_labelled.sum() if reduction == "mean" else result).to(dtype)


def _scaled(value: Tensor, scale: tuple[Value, bool]) -> Tensor:
    factor, divides = scale
    return (value / factor if divides else value * factor).to(value.dtype)


def _whole(states: Tensor, weight: Tensor, bias: Tensor | None, scales: Value, known: Labels, way: Way) -> Tensor:
    """As `by_chunks`, from ordinary operators, which have higher derivatives."""
    formula = KERNELS[way.kernel].formula
    scores = F.linear(states, weight.to(formula.dtype))
    scores = (scores if way.slices_late else scores[known.rows]).to(formula.precision)
    scores = scores if bias is None else scores + bias
    if scales is not None:
        scores = scores * scales[0]
        if formula.cap:
            cap, _ = CAPS[formula.cap]
            scores = cap(scores)
        scores = scores * scales[1]
    scores = scores.log_softmax(1)[known.rows] if way.slices_late else scores
    losses = known.weighted(F.cross_entropy(scores, known.labels, reduction="none", label_smoothing=formula.smoothing))
    return losses.sum() if way.is_summed else losses


@stateless
def loss(*args: Any, **kwargs: Any) -> Tensor:
    """The cross-entropy of a linear layer. See `_loss` for the arguments."""
    return _loss(by_chunks, *args, **kwargs)


as_eager.substitute(loss, functools.partial(_loss, _whole))
