"""The autograd Functions around a head's operators: they differ in when they take the weight's gradient."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lazybwd.core.values import AutogradNode, Gradient, Gradients
from lazybwd.logits.chunked import chunks, counting, head_products
from lazybwd.logits.chunked.chunks import BIAS, HIDDEN, LOGITS, WEIGHT, GradientMask, Job, Results
from lazybwd.logits.chunked.kernel import KERNELS
from lazybwd.logits.chunked.labels import Labels
from lazybwd.logits.chunked.program import wide
from lazybwd.logits.chunked.silent_writes import CHECK


class Way(NamedTuple):
    """How a head is computed. A graph has it as a plain tuple of constants, so that AOTAutograd can cache the graph."""

    kernel: str
    skips_rows: bool
    is_summed: bool
    holds_logits: bool
    """Whether to hold the gradient of the logits, if that can be done, in place of the weight's."""
    exposed: GradientMask
    """Which of the hidden state and the weight lie in the user's memory, and are multiplied there."""
    slices_late: bool
    is_one_chunk: bool
    number: int
    """These three are as in `Job`."""


def by_chunks(
    states: Tensor, weight: Tensor, bias: Tensor | None, numbers: Tensor | None, rows: Tensor, known: Labels, way: Way
) -> Tensor:
    leaves = {HIDDEN: states, WEIGHT: weight, BIAS: bias}
    wanted = sum(bit for bit, leaf in leaves.items() if leaf is not None and leaf.requires_grad)
    wanted *= torch.is_grad_enabled()
    order = taken = None
    if way.skips_rows:
        is_needed = known.weights != 0
        order, taken = counting.choose_rows(states.detach(), rows, is_needed, early=True)
    # Eager rounds each gradient once. A gradient that is scaled or summed first must not be rounded before that.
    exact = HIDDEN | WEIGHT * (weight.dtype != wide(weight.dtype))
    operands = states, weight, bias, numbers, rows, known.labels, known.weights, order, taken
    # Eager's backward reads the weight for the hidden state's gradient, and the hidden state for the weight's.
    fingerprinted = way.exposed & (WEIGHT * bool(wanted & HIDDEN) | HIDDEN * bool(wanted & WEIGHT))
    job = Job(*operands, way.kernel, wanted, exact, way.slices_late, False, fingerprinted, way.number)
    can_hold = way.skips_rows and way.is_summed and wanted & WEIGHT and states.dtype is not torch.float16
    function: type[torch.autograd.Function] = _GradInBackward
    if way.holds_logits and can_hold and weight.dtype in (states.dtype, wide(states.dtype)):
        function = _HoldsLogitGrad
    elif way.is_one_chunk:
        job = job._replace(is_one_chunk=True)
    elif way.is_summed or not wanted & ~HIDDEN:
        # The rows of a weight's gradient are summed as they come, so each row's tangent must be known but for a factor.
        function = _GradInForward
    return function.apply(states, weight, bias, _Call(job, known, way))


class _Call:
    """The other arguments of a Function. It is no tuple, so that autograd looks for no tensors inside it."""

    def __init__(self, job: Job, known: Labels, way: Way) -> None:
        self.job, self.known, self.way = job, known, way

    def result(self, scores: Tensor) -> Tensor:
        """Returns new memory: two heads that are alike become one operator, and the user may write to either loss."""
        losses = self.known.weighted(scores)
        return losses.sum() if self.way.is_summed else losses

    def begin(self, ctx: AutogradNode) -> Job:
        """Notes on `ctx` what every backward needs."""
        job = self.job
        ctx.wanted, ctx.dtypes = job.wanted, (job.hidden.dtype, job.weight.dtype, job.weights.dtype)
        return job


class _Checks(NamedTuple):
    """The matrices that a backward checks for silent writes, each with its fingerprint from the forward."""

    weight: Tensor | None
    of_weight: Tensor | None
    hidden: Tensor | None
    of_hidden: Tensor | None

    @staticmethod
    def of(job: Job, results: Results) -> "_Checks":
        weight = (job.weight, results.of_weight) if job.fingerprinted & WEIGHT else (None, None)
        hidden = (job.hidden, results.of_hidden) if job.fingerprinted & HIDDEN else (None, None)
        return _Checks(*weight, *hidden)

    def for_hidden(self, tangent: Tensor) -> Tensor:
        """The tangent for the hidden state's gradient, which eager would multiply by the weight."""
        return tangent if self.weight is None else CHECK(tangent, self.weight, self.of_weight, "weight")

    def for_weight(self, tangent: Tensor) -> Tensor:
        return tangent if self.hidden is None else CHECK(tangent, self.hidden, self.of_hidden, "hidden state")


def _run(job: Job) -> tuple[Results, Tensor | None]:
    """Also returns the factor that brings the gradients to their real size."""
    weights, unit = job.weights, None
    if job.hidden.dtype is torch.float16 and job.wanted:
        unit = KERNELS[job.kernel].program.float16_unit(weights, job.numbers)
        weights = weights / unit
    return Results(*chunks.HEAD(*job._replace(weight=job.weight.to(job.hidden.dtype), weights=weights))), unit


def _times(ctx: AutogradNode, gradients: Gradients, factors: Sequence[Tensor | None]) -> tuple[Gradient, ...]:
    """A zero stays zero, as an ignored row's gradient does in eager when the tangent is infinite."""
    found: list[Gradient] = [None] * 4
    for index, (gradient, factor) in enumerate(zip(gradients, factors)):
        if ctx.wanted >> index & 1 and gradient is not None:
            if factor is not None:
                gradient = torch.where(gradient == 0, 0, gradient.to(factor.dtype) * factor)
            found[index] = gradient.to(ctx.dtypes[index])
    return tuple(found)


class _GradInForward(torch.autograd.Function):
    """The forward computes the gradients for a tangent of one, so the logits are computed once."""

    @staticmethod
    def forward(ctx: AutogradNode, states: Tensor, weight: Tensor, bias: Tensor | None, call: _Call) -> Tensor:
        results, unit = _run(call.begin(ctx))
        checks, ctx.is_summed = _Checks.of(call.job, results), call.way.is_summed
        unit = unit if unit is None else chunks.PRIVATE_COPY(unit)
        ctx.save_for_backward(call.job.rows, unit, results.for_hidden, results.for_weight, results.for_bias, *checks)
        return call.result(results.scores)

    @staticmethod
    def backward(ctx: AutogradNode, tangent: Tensor) -> tuple[Gradient, ...]:  # type: ignore[override]
        rows, unit, for_hidden, for_weight, for_bias, *fingerprinted = ctx.saved_tensors
        if not ctx.is_summed:
            tangent = tangent.new_zeros(for_hidden.shape[0]).index_put((rows,), tangent)[:, None]
        checks, factor = _Checks(*fingerprinted), tangent if unit is None else tangent * unit
        factors = checks.for_hidden(factor), checks.for_weight(factor), factor
        return _times(ctx, (for_hidden, for_weight, for_bias), factors)


class _HoldsLogitGrad(torch.autograd.Function):
    """As `_GradInForward`, but the backward does the weight's matmul, which can then add straight into `.grad`."""

    @staticmethod
    def forward(ctx: AutogradNode, states: Tensor, weight: Tensor, bias: Tensor | None, call: _Call) -> Tensor:
        job, ctx.classes = call.begin(ctx), weight.shape[0]
        results, _ = _run(job._replace(wanted=job.wanted & ~WEIGHT | LOGITS))
        gradients = results.for_hidden, results.for_weight, results.for_bias
        ctx.save_for_backward(*gradients, results.states, results.taken, *_Checks.of(job, results))
        return call.result(results.scores)

    @staticmethod
    def backward(ctx: AutogradNode, tangent: Tensor) -> tuple[Gradient, ...]:  # type: ignore[override]
        for_hidden, for_logits, for_bias, states, taken, *fingerprinted = ctx.saved_tensors
        checks = _Checks(*fingerprinted)
        factors = checks.for_hidden(tangent), None, tangent
        for_hidden, _, for_bias, _ = _times(ctx, (for_hidden, None, for_bias), factors)
        scaled = (states.to(tangent.dtype) * checks.for_weight(tangent)).to(states.dtype)
        _, weight_dtype, _ = ctx.dtypes
        for_weight = head_products.MULTIPLY(for_logits[:, : ctx.classes], scaled, taken, weight_dtype)
        return for_hidden, for_weight, for_bias, None


class _GradInBackward(torch.autograd.Function):
    """The backward computes the gradients. It reads copies of all that eager's would not read."""

    @staticmethod
    def forward(ctx: AutogradNode, states: Tensor, weight: Tensor, bias: Tensor | None, call: _Call) -> Tensor:
        job = call.begin(ctx)._replace(weight=weight.to(states.dtype))
        is_read_by_eager = job.wanted & HIDDEN and weight.dtype == states.dtype  # Not if autocast has cast it.
        read: list[tuple[Tensor | None, bool]] = [(states, not job.wanted & WEIGHT), (job.weight, not is_read_by_eager)]
        read += [(tensor, tensor is not None) for tensor in (bias, job.numbers, job.rows, job.labels, job.weights)]
        saved = [chunks.PRIVATE_COPY(tensor) if copied else tensor for tensor, copied in read]
        results, _ = _run(job._replace(wanted=0))
        ctx.constants = job.kernel, job.wanted, job.exact & ~HIDDEN, job.slices_late, job.is_one_chunk
        taken = None if job.taken is None else results.taken
        ctx.save_for_backward(*_Checks.of(call.job, results), *saved, job.order, taken)
        return call.result(results.scores)

    @staticmethod
    def backward(ctx: AutogradNode, tangent: Tensor) -> tuple[Gradient, ...]:  # type: ignore[override]
        weight, of_weight, hidden, of_hidden, *operands = ctx.saved_tensors
        checks, job = _Checks(weight, of_weight, hidden, of_hidden), Job(*operands, *ctx.constants)
        tangent = checks.for_weight(checks.for_hidden(tangent))  # The logits are computed from both matrices.
        job = job._replace(weights=torch.where(job.weights != 0, tangent * job.weights, 0))
        if job.order is not None and not job.is_one_chunk:  # A row whose tangent is zero is skipped too.
            order, taken = counting.choose_rows(job.hidden, job.rows, job.weights != 0, early=False)
            job = job._replace(order=order, taken=taken)
        results, unit = _run(job)
        return _times(ctx, (results.for_hidden, results.for_weight, results.for_bias), [unit] * 3)
