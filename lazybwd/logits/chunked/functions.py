"""The autograd Functions around a head's operators: they differ in when they take the weight's gradient."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lazybwd.logits.chunked import chunks, counting, partial_matmul, silent_writes, skipped_rows
from lazybwd.logits.chunked.chunks import BIAS, HIDDEN, LOGITS, WEIGHT, Job, Results

_FLOAT16_GAIN = 1024
"""A float16 gradient of the logits is computed before a `GradScaler`'s scale is known, so it gets this size instead."""


class Labels(NamedTuple):
    rows: Tensor
    labels: Tensor
    """Zero where they are ignored."""
    weights: Tensor
    """Zero there too."""
    is_labelled: Tensor

    def weighted(self, losses: Tensor) -> Tensor:
        """As in eager, only an ignored row's loss is zero whatever its logits are."""
        return torch.where(self.is_labelled, losses * self.weights, 0)


class Way(NamedTuple):
    kernel: str
    skips_rows: bool
    is_summed: bool
    holds_logits: bool
    """Whether to hold the gradient of the logits, if that can be done, in place of the weight's."""
    slices_late: bool
    is_one_chunk: bool
    """These two are as in `Job`."""
    exposed: int
    """`HIDDEN` and `WEIGHT`, for those that lie in the user's memory and are multiplied there."""
    number: int


def by_chunks(states: Tensor, weight: Tensor, bias: Any, factors: Any, known: Labels, way: Way) -> Tensor:
    leaves = {HIDDEN: states, WEIGHT: weight, BIAS: bias}
    wanted = sum(bit for bit, each in leaves.items() if each is not None and each.requires_grad)
    wanted *= torch.is_grad_enabled()
    order = taken = None
    if way.skips_rows:
        is_needed = known.weights != 0
        order, taken = skipped_rows.CHOOSE(states.detach(), known.rows, is_needed, counting.start(is_needed))
    # Eager rounds each gradient once. One that is scaled or summed first must not be rounded before that.
    exact = HIDDEN | WEIGHT * (weight.dtype != chunks.wide(weight.dtype))
    operands = states, weight, bias, factors, known.rows, known.labels, known.weights, order, taken
    # Eager's backward reads the weight for the hidden state's gradient, and the hidden state for the weight's.
    fingerprinted = way.exposed & (WEIGHT * bool(wanted & HIDDEN) | HIDDEN * bool(wanted & WEIGHT))
    job = Job(*operands, way.kernel, wanted, exact, way.slices_late, False, False, fingerprinted, way.number)
    can_hold = way.skips_rows and way.is_summed and wanted & WEIGHT and states.dtype is not torch.float16
    function: Any = _GradInBackward
    if way.holds_logits and can_hold and weight.dtype in (states.dtype, chunks.wide(states.dtype)):
        function = _HoldsLogitGrad
    elif way.is_one_chunk:
        job = job._replace(is_one_chunk=True)
    elif way.is_summed or not wanted & ~HIDDEN:
        # The rows of a weight's gradient are summed as they come, so each row's tangent must be known but for a factor.
        function = _GradInForward
    return function.apply(states, weight, bias, _Call(job, known, way))


class _Call:
    """Autograd looks for no tensors inside it."""

    def __init__(self, job: Job, known: Labels, way: Way) -> None:
        self.job, self.known, self.way = job, known, way

    def result(self, losses: Tensor) -> Tensor:
        """New memory: two heads that are alike become one operator, but the user may change either's losses."""
        losses = self.known.weighted(losses)
        return losses.sum() if self.way.is_summed else losses

    def begin(self, ctx: Any) -> Job:
        """Notes on `ctx` what every backward needs."""
        job = self.job
        ctx.wanted, ctx.dtypes = job.wanted, (job.hidden.dtype, job.weight.dtype, job.weights.dtype)
        return job

    def to_check(self, results: Results) -> list[Tensor | None]:
        """What to save for `_checked`."""
        job = self.job
        weight = [job.weight, results.of_weight] if job.fingerprinted & WEIGHT else [None, None]
        return [*weight, *([job.hidden, results.of_hidden] if job.fingerprinted & HIDDEN else [None, None])]


def _checked(tangent: Tensor, fingerprinted: Sequence[Any], reader: int) -> Tensor:
    """The tangent for the gradient of `reader`, which eager would multiply by the other of the two matrices."""
    matrix, before, what = (*fingerprinted[:2], "weight") if reader == HIDDEN else (*fingerprinted[2:], "hidden state")
    return tangent if matrix is None else silent_writes.CHECK(tangent, matrix, before, what)


def _run(job: Job) -> tuple[Results, Tensor | None]:
    """With the factor that brings the gradients to their real size."""
    weights, unit = job.weights, None
    if job.hidden.dtype is torch.float16 and job.wanted:
        steepest = weights.abs().amax() * (1 if job.factors is None else job.factors.prod().abs())
        unit = torch.where(steepest > 0, steepest / _FLOAT16_GAIN, 1)
        weights = weights / unit
    return Results(*chunks.HEAD(*job._replace(weight=job.weight.to(job.hidden.dtype), weights=weights))), unit


def _times(ctx: Any, gradients: Sequence[Any], factors: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    """A zero stays one, as an ignored row's gradient does in eager when the tangent is infinite."""
    found: list[Tensor | None] = [None] * 4
    for index, (gradient, factor) in enumerate(zip(gradients, factors)):
        if ctx.wanted >> index & 1 and gradient is not None:
            if factor is not None:
                gradient = torch.where(gradient == 0, 0, gradient.to(factor.dtype) * factor)
            found[index] = gradient.to(ctx.dtypes[index])
    return tuple(found)


class _GradInForward(torch.autograd.Function):
    """The forward computes the gradients for a tangent of one, so the logits are computed once."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, bias: Any, call: _Call) -> Tensor:
        results, unit = _run(call.begin(ctx))
        fingerprinted, ctx.is_summed = call.to_check(results), call.way.is_summed
        unit = unit if unit is None else chunks.PRIVATE_COPY(unit)
        ctx.save_for_backward(
            call.job.rows, unit, results.for_hidden, results.for_weight, results.for_bias, *fingerprinted
        )
        return call.result(results.losses)

    @staticmethod
    def backward(ctx: Any, tangent: Tensor) -> Any:  # type: ignore[override]
        rows, unit, for_hidden, for_weight, for_bias, *fingerprinted = ctx.saved_tensors
        if not ctx.is_summed:
            tangent = tangent.new_zeros(for_hidden.shape[0]).index_put((rows,), tangent)[:, None]
        factor = tangent if unit is None else tangent * unit
        factors = _checked(factor, fingerprinted, HIDDEN), _checked(factor, fingerprinted, WEIGHT), factor
        return _times(ctx, (for_hidden, for_weight, for_bias), factors)


class _HoldsLogitGrad(torch.autograd.Function):
    """As `_GradInForward`, but the backward does the weight's matmul, which can then add straight into `.grad`."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, bias: Any, call: _Call) -> Tensor:
        job, ctx.classes = call.begin(ctx), weight.shape[0]
        results, _ = _run(job._replace(wanted=job.wanted & ~WEIGHT | LOGITS))
        gradients = results.for_hidden, results.for_weight, results.for_bias
        ctx.save_for_backward(*gradients, results.states, results.taken, *call.to_check(results))
        return call.result(results.losses)

    @staticmethod
    def backward(ctx: Any, tangent: Tensor) -> Any:  # type: ignore[override]
        for_hidden, for_logits, for_bias, states, taken, *fingerprinted = ctx.saved_tensors
        factors = _checked(tangent, fingerprinted, HIDDEN), None, tangent
        for_hidden, _, for_bias, _ = _times(ctx, (for_hidden, None, for_bias), factors)
        scaled = (states.to(tangent.dtype) * _checked(tangent, fingerprinted, WEIGHT)).to(states.dtype)
        for_weight = partial_matmul.MULTIPLY(for_logits[:, : ctx.classes], scaled, taken, ctx.dtypes[1])
        return for_hidden, for_weight, for_bias, None


class _GradInBackward(torch.autograd.Function):
    """The backward computes the gradients. It reads copies of all that eager's would not read."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, bias: Any, call: _Call) -> Tensor:
        job = call.begin(ctx)._replace(weight=weight.to(states.dtype), keeps_logits=True)
        is_read_by_eager = job.wanted & HIDDEN and weight.dtype == states.dtype  # Not if autocast has cast it.
        read: list[tuple[Any, bool]] = [(states, not job.wanted & WEIGHT), (job.weight, not is_read_by_eager)]
        read += [(each, each is not None) for each in (bias, job.factors, job.rows, job.labels, job.weights)]
        saved = [chunks.PRIVATE_COPY(each) if copied else each for each, copied in read]
        results, _ = _run(job._replace(wanted=0))
        ctx.constants = job.kernel, job.wanted, job.exact & ~HIDDEN, job.slices_late, True, job.is_one_chunk
        ctx.save_for_backward(*call.to_check(results), *saved, job.order, None if job.taken is None else results.taken)
        return call.result(results.losses)

    @staticmethod
    def backward(ctx: Any, tangent: Tensor) -> Any:  # type: ignore[override]
        saved = ctx.saved_tensors
        fingerprinted, job = saved[:4], Job(*saved[4:], *ctx.constants)
        tangent = _checked(
            _checked(tangent, fingerprinted, HIDDEN), fingerprinted, WEIGHT
        )  # The logits are computed from both.
        results, unit = _run(job._replace(weights=torch.where(job.weights != 0, tangent * job.weights, 0)))
        return _times(ctx, (results.for_hidden, results.for_weight, results.for_bias), [unit] * 3)
