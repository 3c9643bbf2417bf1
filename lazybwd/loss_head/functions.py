"""The autograd Functions around a head's operators: they differ in when they take the weight's gradient."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lazybwd.loss_head import chunks
from lazybwd.passes import partial_matmul

_FLOAT16_GAIN = 1024
"""A float16 gradient of the logits is computed before a `GradScaler`'s scale is known, so it gets this size instead."""


class Labels(NamedTuple):
    rows: Tensor
    labels: Tensor
    """Zero where they are ignored."""
    weights: Tensor
    """Zero there too."""


class Way(NamedTuple):
    kernel: str
    skips_rows: bool
    is_summed: bool
    holds_logits: bool
    """Whether to hold the gradient of the logits, if that can be done, in place of the weight's."""


def by_chunks(states: Tensor, weight: Tensor, bias: Any, factors: Any, known: Labels, way: Way) -> Tensor:
    leaves = {chunks.HIDDEN: states, chunks.WEIGHT: weight, chunks.BIAS: bias}
    wanted = sum(bit for bit, each in leaves.items() if each is not None and each.requires_grad)
    wanted *= torch.is_grad_enabled()
    order = chunks.LABELLED_ROWS(known.weights != 0) if way.skips_rows else (None, None)
    can_hold = way.skips_rows and way.is_summed and wanted & chunks.WEIGHT and states.dtype is not torch.float16
    if way.holds_logits and can_hold and weight.dtype in (states.dtype, chunks.wide(states.dtype)):
        return _Halfway.apply(states, weight, bias, (factors, known, order, way.kernel, wanted))
    # The rows of a weight's gradient are summed as they come, so each row's tangent must be known but for a factor.
    function = _Early if way.is_summed or not wanted & ~chunks.HIDDEN else _Late
    return function.apply(states, weight, bias, (factors, known, order, way.kernel, wanted, way.is_summed))


def _run(
    states: Tensor,
    weight: Tensor,
    bias: Any,
    factors: Any,
    known: Labels,
    order: Any,
    kernel: str,
    wanted: int,
    key: Tensor | None = None,
) -> tuple[Tensor, list[Tensor], Tensor | None]:
    """The losses, the gradients, and the factor that brings those to their real size."""
    weights, unit = known.weights, None
    weight_dtype = weight.dtype if weight.dtype == states.dtype == torch.bfloat16 else chunks.wide(states.dtype)
    if wanted & chunks.LOGITS:
        weight_dtype = states.dtype
    if states.dtype is torch.float16 and wanted:
        steepest = weights.abs().amax() * (1 if factors is None else factors.prod().abs())
        unit = torch.where(steepest > 0, steepest / _FLOAT16_GAIN, 1)
        weights = weights / unit
    operands = states, weight.to(states.dtype), bias, factors, known.rows, known.labels, weights
    losses, *gradients = chunks.HEAD(*operands, *order, key, kernel, wanted, weight_dtype)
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


class _Halfway(torch.autograd.Function):
    """As `_Early`, but the backward does the weight's matmul, which can then add straight into `.grad`."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, bias: Any, rest: Any) -> Tensor:
        factors, known, (order, count), kernel, wanted = rest
        ctx.wanted, ctx.classes = wanted & ~chunks.WEIGHT, weight.shape[0]
        losses, gradients, _ = _run(
            states, weight, bias, factors, known, (order, count), kernel, ctx.wanted | chunks.LOGITS
        )
        ctx.dtypes = states.dtype, weight.dtype, losses.dtype
        ctx.save_for_backward(chunks.PRIVATE_COPY(states[known.rows[order]]), count, *gradients)
        return (losses * known.weights).sum()

    @staticmethod
    def backward(ctx: Any, tangent: Tensor) -> Any:  # type: ignore[override]
        states, count, *gradients = ctx.saved_tensors
        for_states, _, for_bias, _ = _times(ctx, gradients, tangent)
        scaled = (states.to(tangent.dtype) * tangent).to(states.dtype)
        for_weight = partial_matmul.MULTIPLY(gradients[1][:, : ctx.classes], scaled, count, ctx.dtypes[1])
        return for_states, for_weight, for_bias, None


class _Late(torch.autograd.Function):
    """The backward computes the gradients. It reads copies of all that eager's would not read."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, bias: Any, rest: Any) -> Tensor:
        factors, known, order, ctx.kernel, ctx.wanted, _ = rest
        ctx.dtypes = states.dtype, weight.dtype, known.weights.dtype
        is_read_by_eager = ctx.wanted & chunks.HIDDEN and weight.dtype == states.dtype  # Not if autocast has cast it.
        weight = weight.to(states.dtype)
        read = [(states, not ctx.wanted & chunks.WEIGHT), (weight, not is_read_by_eager)]
        read += [(each, each is not None) for each in (bias, factors, *known)]
        saved = [chunks.PRIVATE_COPY(each) if copied else each for each, copied in read]
        ctx.save_for_backward(*saved, *order)
        return _run(states, weight, bias, factors, known, order, ctx.kernel, 0, key=saved[-1])[0]

    @staticmethod
    def backward(ctx: Any, tangent: Tensor) -> Any:  # type: ignore[override]
        states, weight, bias, factors, rows, labels, weights, *order = ctx.saved_tensors
        known = Labels(rows, labels, torch.where(weights != 0, tangent, 0))
        return _times(ctx, *_run(states, weight, bias, factors, known, order, ctx.kernel, ctx.wanted, key=weights)[1:])
