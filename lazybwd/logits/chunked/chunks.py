"""The operator that runs a head. It is opaque to the compilers, so the number of labelled rows is no size.

Two things pass beside the graph, since they are known only when the head runs and must compile nothing: the logits
that a head of one chunk keeps for its backward, and what the returned logits ask of the forward's chunks.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor

from lazybwd._torch.eager import thread_state
from lazybwd._torch.fx.nodes import ASSERT_TENSOR
from lazybwd.core import activity
from lazybwd.core.values import Value
from lazybwd.graph import operators
from lazybwd.logits.chunked import counting, head_products, silent_writes
from lazybwd.logits.chunked.kernel import KERNELS, new_chunk, row_stride
from lazybwd.logits.chunked.program import wide
from lazybwd.logits.recording.formulas import CAPS

GradientMask = int
HIDDEN, WEIGHT, BIAS, LOGITS = 1, 2, 4, 8
"""The bits of that mask. The logits' gradient is returned in the place of the weight's, with labelled rows first."""

_CPU_ROWS, _DEVICE_ROWS = (256, 512), (2048, 4096)
"""The least and the most rows of a full chunk. Each chunk reads the whole weight, and adds to all of its gradient."""
_WITHOUT_A_MATMUL = 16
"""A chunk that goes into no matmul is this many times smaller."""
_MOST_ELEMENTS = 2**30
"""So that a kernel's indices fit in 32 bits."""
_kept_logits: "weakref.WeakKeyDictionary[torch.UntypedStorage, Tensor]" = weakref.WeakKeyDictionary()
"""The logits that a head of one chunk keeps for its backward.

How many rows they have is known only when the head runs, so they are no saved tensor. They live as long as their key,
which is the memory of a saved tensor. A backward that does not find them, as after saved-tensor hooks or a first
backward, computes them again.

A key must be a result of the call that keeps the logits. The compilers merge calls that have the same arguments, so
any tensor that is made beforehand may be another head's key too.
"""

OnChunk = Callable[[Tensor, Tensor, Tensor | None], None]
"""Is shown a chunk of a head's product, the number of each of its rows, and the bias that it lacks."""


class Request(NamedTuple):
    """What the returned logits ask of a head's forward, so that no row of them is multiplied twice."""

    on_whole: Callable[[Tensor], None] | None = None
    """Is given the whole product, without its bias."""
    on_chunk: OnChunk | None = None


_requests: ContextVar[Mapping[int, Request] | None] = ContextVar("requests", default=None)


@contextlib.contextmanager
def requesting(requests: Mapping[int, Request]) -> Iterator[None]:
    """Each key is a `Job.number`."""
    token = _requests.set(requests)
    try:
        yield
    finally:
        _requests.reset(token)


def rows_per_chunk(rows: int, classes: int, device: torch.device, chunks_at_once: int = 1) -> int:
    least, most = _CPU_ROWS if device.type == "cpu" else _DEVICE_ROWS
    return max(4, min(max(least, rows // (4 * chunks_at_once)), most, _MOST_ELEMENTS // row_stride(classes)))


class Job(NamedTuple):
    """The arguments of the operator, which picks a score for each label, with the gradients of their weighted sum."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    numbers: Tensor | None
    """Those that the kernel's program takes, such as a temperature."""
    rows: Tensor
    """For each label, its row of `hidden`."""
    labels: Tensor
    weights: Tensor
    order: Tensor | None
    taken: Tensor | None
    """With these two, from `counting.choose_rows`, the other rows cost nothing and get zeros."""
    kernel: str
    wanted: GradientMask
    exact: GradientMask
    """The gradients that will be rounded to half precision later, and so must not be rounded here."""
    slices_late: bool
    """Whether the rows that have no label leave only after a cap or a softmax."""
    is_one_chunk: bool
    """The weight's gradient then needs no wider type to be summed in. A call that wants no gradient keeps the chunk,
    for the call that is given its result `taken`."""
    fingerprinted: GradientMask = 0
    """Which of `hidden` and `weight` to fingerprint. A separate operator would be moved into the backward."""
    number: int = -1
    """Tells the head from the region's other heads, for `requesting`."""


class Results(NamedTuple):
    """What is not wanted has no elements."""

    scores: Tensor
    for_hidden: Tensor
    for_weight: Tensor
    for_bias: Tensor
    states: Tensor
    """With `LOGITS`, the row of `hidden` for each row of their gradient."""
    taken: Tensor
    """How many rows the call took. Its memory is the key of any kept logits, and no other call's result shares it."""
    of_hidden: Tensor
    of_weight: Tensor
    """These two are fingerprints."""


class Spoiled(NamedTuple):
    """What a head owes for the rows that it skips: NaN where the hidden state puts one in eager's result, or else zero.

    Eager multiplies an ignored row by zero, so a NaN or an infinity in it still spreads through the gradients, where a
    `GradScaler` or a check for divergence looks for it.
    """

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


def _head(*arguments: Value) -> tuple[Tensor, ...]:
    job = Job(*arguments)
    labels, classes = job.labels, len(job.weight)
    ASSERT_TENSOR(((labels >= 0) & (labels < classes)).all(), "A cross-entropy's target is out of bounds.")
    used = len(labels) if job.taken is None else int(job.taken)
    with thread_state.autocast_off():
        whole, request = None, (_requests.get() or {}).get(job.number, Request())
        if request.on_whole:
            request.on_whole(whole := torch.mm(job.hidden, job.weight.t()))
        results = _by_chunks(job, used, whole, request.on_chunk)
        if not counting.is_queued(labels) and (results.scores.sum() + results.for_hidden.sum()).isnan():
            # The weight may be to blame, and then it spoils the skipped rows too.
            if used < len(labels):
                del results
                results = _by_chunks(job, len(labels), whole, None)
            if job.wanted & HIDDEN:
                is_sliced_off = job.rows.new_ones(len(job.hidden), dtype=torch.bool).index_fill_(0, job.rows, False)
                results.for_hidden[is_sliced_off] += (job.weight * 0).sum(0)
    for bit, matrix, before in ((HIDDEN, job.hidden, results.of_hidden), (WEIGHT, job.weight, results.of_weight)):
        if job.fingerprinted & bit:
            before.copy_(silent_writes.note(matrix))
    return tuple(results)


def _by_chunks(job: Job, used: int, whole: Tensor | None, on_chunk: OnChunk | None) -> Results:
    """The chunks are copied from the `whole` logits, if those exist."""
    hidden, weight, wanted, kernel = job.hidden, head_products.aligned(job.weight), job.wanted, KERNELS[job.kernel]
    classes, width = weight.shape
    rows = rows_per_chunk(len(job.labels), classes, hidden.device)
    chunks = -(-used // (rows if whole is None or wanted else max(4, rows // _WITHOUT_A_MATMUL)))
    chunks = min(chunks, 1) if job.is_one_chunk else chunks
    spoiled = Spoiled.of(hidden, job.rows, kernel.program.has(*CAPS), job.slices_late)
    results = _for_skipped_rows(job, used, spoiled)
    if not chunks:
        activity.note_chunks(0, 0, 0)
        return results
    order = torch.arange(used, device=hidden.device) if job.order is None else job.order[:used]
    kept = None
    if job.is_one_chunk and wanted and job.taken is not None and used == int(job.taken):
        kept = _kept_logits.pop(job.taken.untyped_storage(), None)
    _note_cost(weight, used, chunks, wanted, is_reused=not (whole is None and kept is None))
    shared = [vector.contiguous() for vector in (job.bias, job.numbers) if vector is not None]
    start = 0
    for number, places in enumerate(order.tensor_split(chunks)):
        # A kernel is compiled for two rows or more, so a single row goes twice.
        size, read = len(places), places.repeat(2) if len(places) == 1 else places
        its_rows = job.rows[read]
        states = hidden.index_select(0, its_rows)
        if kept is not None:
            logits = kept
        else:
            if wanted & LOGITS:
                logits = results.for_weight[start:, :classes]
            elif not number:  # The later chunks are no larger.
                logits = new_chunk(hidden, len(read), classes)
            logits = logits[: len(read)]
            if whole is None:
                head_products.for_logits(logits, states, weight)
            else:
                torch.index_select(whole, 0, its_rows, out=logits)
        if job.is_one_chunk and not wanted:
            _kept_logits[results.taken.untyped_storage()] = logits
        if on_chunk:
            on_chunk(logits, its_rows, job.bias)
        (scores,) = kernel([logits, job.labels[read, None]], shared, job.weights[read, None] if wanted else None)
        results.scores.index_copy_(0, places, scores[:size, 0])
        gradient, states = logits[:size], states[:size]
        if spoiled and not number:
            states += spoiled.columns
        if wanted & HIDDEN:
            by_states = results.for_hidden.new_empty(size, width)
            head_products.for_hidden(by_states, gradient, weight, exact=bool(job.exact & HIDDEN))
            results.for_hidden.index_copy_(0, its_rows[:size], by_states)
        if wanted & WEIGHT:
            exact = bool(job.exact & WEIGHT)
            head_products.for_weight(results.for_weight, gradient, states, adds=number > 0, exact=exact)
        if wanted & LOGITS:
            results.states[start : start + size] = states
        if wanted & BIAS:
            results.for_bias.add_(gradient.sum(0, dtype=job.weights.dtype))
        start += size
    return results


def _for_skipped_rows(job: Job, used: int, spoiled: Spoiled | None) -> Results:
    """The results before any chunk."""
    results = _empty_results(job)
    results.taken.fill_(used)
    for result in (results.scores, results.for_hidden, results.for_bias, results.states):
        result.zero_()
    if not (used and job.wanted & WEIGHT):
        results.for_weight.zero_()
    if spoiled:
        results.scores.add_(spoiled.rows[job.rows])
        results.for_bias.add_(spoiled.bias)
        if job.wanted & HIDDEN:
            results.for_hidden.add_(spoiled.rows[:, None])
    return results


def _note_cost(weight: Tensor, rows: int, chunks: int, wanted: GradientMask, *, is_reused: bool) -> None:
    """For the report."""
    (classes, width), computed = weight.shape, 0 if is_reused else rows
    products = computed + rows * (bool(wanted & HIDDEN) + bool(wanted & (WEIGHT | LOGITS)))
    row = classes * weight.element_size()
    held = 0 if wanted & LOGITS else rows // chunks
    activity.note_chunks(2 * products * classes * width, row * (computed + rows * bool(wanted)), row * held)


def _empty_results(job: Job) -> Results:
    hidden, weight, weights, wanted = job.hidden, job.weight, job.weights, job.wanted
    is_wide = hidden.dtype is torch.float16 or job.exact & HIDDEN
    if wanted & LOGITS:  # With a row to spare, for a single row that goes twice.
        for_weight = hidden.new_empty(weights.shape[0] + 1, row_stride(weight.shape[0]))
    else:
        dtype = weight.dtype if job.is_one_chunk else wide(weight.dtype)
        for_weight = weight.new_empty(weight.shape if wanted & WEIGHT else 0, dtype=dtype)
    return Results(
        weights.new_empty(weights.shape),
        hidden.new_empty(hidden.shape if wanted & HIDDEN else 0, dtype=wide(hidden.dtype) if is_wide else hidden.dtype),
        for_weight,
        weights.new_empty(weight.shape[0] if wanted & BIAS else 0),
        hidden.new_empty((weights.shape[0], hidden.shape[1]) if wanted & LOGITS else 0),
        (job.labels if job.taken is None else job.taken).new_empty(()),
        *(job.labels.new_empty(() if job.fingerprinted & bit else 0) for bit in (HIDDEN, WEIGHT)),
    )


HEAD = operators.define(
    "head",
    "(Tensor hidden, Tensor weight, Tensor? bias, Tensor? numbers, Tensor rows, Tensor labels, Tensor weights, "
    "Tensor? order, Tensor? taken, str kernel, int wanted, int exact, bool slices_late, "
    f"bool is_one_chunk, int fingerprinted, int number) -> ({', '.join(['Tensor'] * len(Results.__annotations__))})",
    _head,
    lambda *arguments: tuple(_empty_results(Job(*arguments))),
)
PRIVATE_COPY = operators.define(
    "private_copy",
    "(Tensor value) -> Tensor",
    lambda value: value.clone(memory_format=torch.contiguous_format),
    lambda value: value.new_empty(value.shape),
)
"""Inductor would drop a `clone`, and let the backward read the original. Two copies of one value may be merged."""
