"""The operators that run a head. They are opaque to the compilers, so the number of labelled rows is no size."""

from typing import Any

import torch
from torch import Tensor

from lazybwd._torch.eager import cudagraphs, thread_state
from lazybwd._torch.fx import operators
from lazybwd.core import activity
from lazybwd.loss_head import kept_logits
from lazybwd.loss_head.kernel import KERNELS, row_stride
from lazybwd.passes.partial_matmul import product

HIDDEN, WEIGHT, BIAS, LOGITS = 1, 2, 4, 8
"""A bit for each gradient. That of the logits comes in the place of the weight's, with the labelled rows first."""

_CPU_ROWS, _DEVICE_ROWS = (256, 512), (2048, 4096)
"""The least and the most rows of a full chunk. Each chunk reads the whole weight, and adds to all of its gradient."""
_MOST_ELEMENTS = 2**30
"""So that a kernel's indices fit in 32 bits."""
_MOST_ROUNDED_SUMS = 4
"""Up to so many chunks add into a bfloat16 gradient. More would make its error grow, so they add up in float32."""


def rows_per_chunk(rows: int, classes: int, device: torch.device) -> int:
    least, most = _CPU_ROWS if device.type == "cpu" else _DEVICE_ROWS
    return max(4, min(max(least, rows // 4), most, _MOST_ELEMENTS // row_stride(classes)))


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _labelled_rows(is_labelled: Tensor) -> tuple[Tensor, Tensor]:
    """Their places, followed by the others', and their count, on the CPU. This is the head's one wait for a device."""
    count = torch.tensor(len(is_labelled), device="cpu") if cudagraphs.is_capturing() else is_labelled.sum().cpu()
    return is_labelled.argsort(descending=True, stable=True), count


def _fake_labelled_rows(is_labelled: Tensor) -> tuple[Tensor, Tensor]:
    order = is_labelled.new_empty(is_labelled.shape, dtype=torch.int64)
    return order, order.new_empty((), device="cpu")


def _head(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    factors: Tensor | None,
    rows: Tensor,
    labels: Tensor,
    weights: Tensor,
    order: Tensor | None,
    count: Tensor | None,
    key: Tensor | None,
    kernel: str,
    wanted: int,
    weight_dtype: torch.dtype,
) -> tuple[Tensor, ...]:
    """A loss for each of `labels`, and the gradients that are `wanted` of their sum under `weights`.

    Each label belongs to one of the `rows` of `hidden`. One whose weight is zero gets zeros. With `order` and `count`,
    from `LABELLED_ROWS`, it costs nothing either. A call that wants no gradient keeps logits under its `key`, for the
    next call with that key.
    """
    (classes, width), precision = weight.shape, weights.dtype
    operators.ASSERT_TENSOR(((labels >= 0) & (labels < classes)).all(), "A cross-entropy's target is out of bounds.")
    used = len(labels) if count is None else int(count)
    chunks = -(-used // rows_per_chunk(len(labels), classes, hidden.device))
    summed_in = wide(weight_dtype) if chunks > _MOST_ROUNDED_SUMS and wanted & WEIGHT else weight_dtype
    losses, for_hidden, for_weight, for_bias = _results(hidden, weight, weights, wanted, summed_in)
    for each in (losses, for_hidden, for_bias, *([] if chunks and wanted & WEIGHT else [for_weight])):
        each.zero_()
    if not chunks:
        activity.note_chunks(0, 0, 0)
        return losses, for_hidden, for_weight, for_bias
    order = torch.arange(used, device=labels.device) if order is None else order[:used]
    kept = {} if key is None else kept_logits.take(key) if wanted else kept_logits.new(key)
    to_keep = 0 if key is None or wanted else kept_logits.chunks_to_keep(chunks, used, len(hidden))
    _note_cost(weight, used, chunks, wanted, len(kept), to_keep)
    more = [each.contiguous() for each in (bias, factors) if each is not None]
    logits: Any = None
    start = 0
    with thread_state.autocast_off():
        for number, places in enumerate(order.tensor_split(chunks)):
            # A kernel is compiled for two rows or more, so a single one goes twice.
            size, read = len(places), places.repeat(2) if len(places) == 1 else places
            its_rows = rows[read]
            states = hidden.index_select(0, its_rows)
            if number in kept:
                logits = kept.pop(number)
            else:
                if wanted & LOGITS:
                    logits, start = for_weight[start:, :classes], start + size
                elif number <= to_keep:  # Otherwise the last chunk's memory serves, which is no smaller.
                    logits = hidden.new_empty(len(read), row_stride(classes))[:, :classes]
                logits = torch.mm(states, weight.t(), out=logits[: len(read)])
            if number < to_keep:
                kept[number] = logits
            its_losses = KERNELS[kernel](bool(wanted), logits, labels[read], weights[read], *more)
            losses.index_copy_(0, places, its_losses[:size])
            gradient = logits[:size]
            if wanted & HIDDEN:
                by_states = product(for_hidden.new_empty(size, width), gradient, weight, adds=False)
                for_hidden.index_copy_(0, its_rows[:size], by_states)
            if wanted & WEIGHT:
                product(for_weight, gradient.t(), states[:size], adds=number > 0)
            if wanted & BIAS:
                for_bias += gradient.sum(0, dtype=precision)
    del logits, gradient
    return losses, for_hidden, for_weight.to(weight_dtype), for_bias


def _note_cost(weight: Tensor, rows: int, chunks: int, wanted: int, reused: int, to_keep: int) -> None:
    """For the report. `reused` and `to_keep` count chunks of logits."""
    (classes, width), computed = weight.shape, rows - rows * reused // chunks
    products = computed + rows * (bool(wanted & HIDDEN) + bool(wanted & (WEIGHT | LOGITS)))
    row = classes * weight.element_size()
    held = 0 if wanted & LOGITS else rows * min(chunks, 1 + to_keep) // chunks
    activity.note_chunks(2 * products * classes * width, row * (computed + rows * bool(wanted)), row * held)


def _results(hidden: Tensor, weight: Tensor, weights: Tensor, wanted: int, weight_dtype: torch.dtype) -> list[Tensor]:
    """A gradient that is not wanted has no elements."""
    hidden_dtype = torch.float32 if hidden.dtype is torch.float16 else hidden.dtype
    for_weight: tuple[int, ...] = weight.shape if wanted & WEIGHT else (0,)
    if wanted & LOGITS:  # With a row to spare, for a single one that goes twice.
        for_weight = weights.shape[0] + 1, row_stride(weight.shape[0])
    return [
        weights.new_empty(weights.shape),
        hidden.new_empty(hidden.shape if wanted & HIDDEN else 0, dtype=hidden_dtype),
        weight.new_empty(for_weight, dtype=weight_dtype),
        weights.new_empty(weight.shape[0] if wanted & BIAS else 0),
    ]


def _fake_head(hidden: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return tuple(_results(hidden, weight, rest[4], *rest[-2:]))


LABELLED_ROWS = operators.define(
    "labelled_rows", "(Tensor is_labelled) -> (Tensor, Tensor)", _labelled_rows, _fake_labelled_rows
)
HEAD = operators.define(
    "head",
    "(Tensor hidden, Tensor weight, Tensor? bias, Tensor? factors, Tensor rows, Tensor labels, Tensor weights, "
    "Tensor? order, Tensor? count, Tensor? key, str kernel, int wanted, ScalarType weight_dtype) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    _head,
    _fake_head,
)
PRIVATE_COPY = operators.define(
    "private_copy",
    "(Tensor value) -> Tensor",
    lambda value: value.clone(memory_format=torch.contiguous_format),
    lambda value: value.new_empty(value.shape),
)
"""Inductor would drop a `clone`, and let the backward read the original."""
