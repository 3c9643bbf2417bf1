"""Runs a reduction of lazy logits by chunks, and gives its result a history."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from lazybwd._torch.eager import engine, subclasses, thread_state
from lazybwd._torch.fx.trees import tree_leaves, tree_map, tree_map_only
from lazybwd.core.signature import Autocast
from lazybwd.core.values import Gradients, Value
from lazybwd.logits.chunked.labels import Labels
from lazybwd.logits.lazy import shortcut
from lazybwd.logits.lazy.recipe import Factors
from lazybwd.logits.lazy.shortcut import LongWay, Watch, WithHistoryOf
from lazybwd.logits.recording import terms
from lazybwd.logits.recording.calls import Call
from lazybwd.logits.recording.reductions import Reduction
from lazybwd.logits.recording.terms import Recorded, Term, Unsupported
from lazybwd.logits.reducing.gradients import Early, Owing, Reduced
from lazybwd.logits.reducing.heads import Forward
from lazybwd.logits.reducing.job import Job, Totals

_SELECTIONS = ("pick", "gather", "amax", "amin", "max", "min", "topk")
"""Their results may be compared for equality, so they are never taken from another reduction's chunks."""


class Results(NamedTuple):
    result: Any
    """As the operator returns it."""
    elements: Sequence[Tensor]
    """For `Reduction.put_back`."""


def factors_of(term: Term) -> dict[Forward, Factors]:
    found = {product.head: product.head.owned.factors for product in terms.products_in(term)}
    if None in found.values():
        raise Unsupported("takes logits that have been computed")
    return found


def whole(recorded: Recorded, factors: Mapping[Forward, Factors]) -> Tensor:
    """The values of lazy logits, from their record."""
    with torch.no_grad(), thread_state.autocast_off():
        return _shaped(Job(recorded.term, "rows", (), None, factors).whole(), recorded).to(recorded.term.dtype)


def _shaped(matrix: Tensor, like: Recorded) -> Tensor:
    return matrix.view(*like.shape[: like.dim], *like.shape[like.dim + 1 :], matrix.shape[1]).movedim(-1, like.dim)


def run(reduction: Reduction, dtype: torch.dtype, logits: Sequence[Tensor]) -> Results:
    """`logits` are the arguments that have a history. It raises Unsupported before any work."""
    source, loss, factors = reduction.source, reduction.loss, factors_of(reduction.source.term)
    known = Labels.of(reduction.labels, loss, torch.promote_types(dtype, torch.float32)) if loss else None
    labels = known.labels[:, None] if known else _as_a_matrix(reduction.labels, source)
    if labels is not None and ((labels < 0) | (labels >= source.shape[source.dim])).any():
        raise Unsupported("has a label out of range")
    job = Job(source.term, reduction.name, reduction.constants, labels, factors)
    weights = known.weights.to(job.program.precision)[:, None] if known else None
    has_history = bool(logits) and job.is_differentiable and reduction.name not in ("argmax", "argmin", "any", "all")
    with torch.no_grad(), thread_state.autocast_off():
        (first, *indices), owing = _forward(job, weights, reduction.is_summed, has_history)
        first = known.weighted(first[:, 0])[:, None] if known else first
        first = first.sum() if reduction.is_summed else first
    for forward in factors:
        forward.events.on_reduced(has_history)
    if owing:
        first = Reduced.apply((first, owing), *(operand.value for operand in job.trained), *logits)
    if loss and known and loss.is_a_mean:
        first = first / known.denominator
    shaped = [part if reduction.is_summed else _shaped(part, source) for part in (first, *indices)]
    with thread_state.autocast_off():
        result = tree_map(lambda part: _as_a_result(part, dtype), reduction.finish(*shaped))
    picked = shaped[1:] if labels is None else [_shaped(labels, source)]
    return Results(result, [shaped[0].detach().to(source.term.dtype), *picked] if reduction.put_back else ())


def _as_a_matrix(index: Tensor | None, source: Recorded) -> Tensor | None:
    if index is None:
        return None
    index = index.movedim(source.dim, -1) if index.dim() == len(source.shape) else index[..., None]
    return index.clone(memory_format=torch.contiguous_format).view(-1, index.shape[-1])


def _as_a_result(part: Tensor, dtype: torch.dtype) -> Tensor:
    """It has memory of its own, which the user may write to."""
    return part.to(dtype if part.is_floating_point() else part.dtype, copy=True, memory_format=torch.contiguous_format)


def _forward(job: Job, weights: Tensor | None, is_summed: bool, has_history: bool) -> tuple[list[Tensor], Owing | None]:
    """A row is skipped if its weight is zero, or if an earlier pass has found its results."""
    passes, every, is_alone = job.matmuls[0].forward.passes, len(job.matmuls[0].hidden), len(job.matmuls) > 1
    is_spoiled = ~job.has_finite_rows()
    is_taken = torch.ones_like(is_spoiled) if weights is None else (weights[:, 0] != 0) | is_spoiled
    places = is_taken.nonzero()[:, 0]
    if has_history and not (is_alone or job.trained):
        passes.on_trained(len(places), every)
    if has_history and is_summed and len(places) and passes.may_be_early(is_alone or bool(job.trained)):
        tangent = torch.ones_like(is_spoiled, dtype=job.program.precision)[:, None] if weights is None else weights
        is_float16 = any(chunk.dtype is torch.float16 for chunk in job.program.chunks)
        unit = job.program.float16_unit(tangent, job.numbers) if is_float16 else 1.0
        totals = [_totals_for(*both) for both in zip(job.matmuls, job.products)]
        results, of_operands = job.run(places, tangent / unit, totals, passes.begin())
        return results, Owing(job, weights, is_spoiled, Early(totals, of_operands, unit))
    statistic = None if job.program.reduction in _SELECTIONS else job.statistic
    on_chunk = passes.begin(statistic)
    if found := passes.found(statistic, job.rows[0], every):
        is_found, earlier = found
        results = job.run((~is_found).nonzero()[:, 0]).results
        results = [torch.where(is_found[:, None], *both) for both in zip(earlier, results)]
    else:
        results = job.run(places, on_chunk=on_chunk).results
    return results, Owing(job, weights, is_spoiled | ~results[0].isfinite().all(1), None) if has_history else None


def _totals_for(matmul: Any, product: terms.Product) -> Totals | None:
    return product.history and Totals(matmul, [edge is not None for edge, _ in product.history.next_functions])


def with_the_long_way(result: Any, call: Call, logits: Mapping[Recorded, Tensor], watches: Sequence[Watch]) -> Any:
    """`logits` are the call's arguments that have a history, and `watches` all that lies on their way to the heads."""
    first, *others = tree_leaves(result)
    if first.grad_fn is None:
        return result
    arguments = tree_map_only(Tensor, call.host.copy, (tuple(call.args), dict(call.kwargs)))  # type: ignore[attr-defined]
    lazy = [value for value in tree_leaves(arguments) if isinstance(value, Recorded)]
    factors = {head: its for recorded in lazy for head, its in factors_of(recorded.term).items()}
    anchors = {recorded: shortcut.anchor_of(tensor) for recorded, tensor in logits.items()}
    again = _Again(call.function, arguments, thread_state.autocast_state(), factors, anchors)
    way = LongWay(functools.partial(_is_needed, watches), again.take)
    first = shortcut.with_a_shortcut(first, list(logits.values()), way)
    return type(result)([first, *others]) if others else first


def _is_needed(watches: Sequence[Watch], tangent: Tensor) -> bool:
    """The chunks have no second derivative, and take neither a subclass nor a batch of tangents."""
    is_unusual = torch.is_grad_enabled() or not subclasses.is_plain(tangent)
    return is_unusual or shortcut.is_asked_for(watches) or any(watch.is_hooked() for watch in watches)


class _Again(NamedTuple):
    """Calls the operator once more, on whole logits. Those that the user has may have been changed."""

    function: Any
    arguments: Value
    autocast: Autocast
    factors: Mapping[Forward, Factors]
    anchors: Mapping[Recorded, Tensor]

    def take(self, tangent: Tensor) -> Gradients:
        for forward in self.factors:
            forward.events.on_long_way()
        with thread_state.as_at_the_top():
            lazy = dict.fromkeys(value for value in tree_leaves(self.arguments) if isinstance(value, Recorded))
            values = {recorded: whole(recorded, self.factors) for recorded in lazy}
            values |= {key: WithHistoryOf.apply(anchor, values[key].detach) for key, anchor in self.anchors.items()}
            args, kwargs = tree_map_only(Recorded, values.__getitem__, self.arguments)
            with thread_state.autocast_set_to(self.autocast):
                result = get_gradient_edge(tree_leaves(self.function(*args, **kwargs))[0])
            edges = [get_gradient_edge(values[recorded]) for recorded in self.anchors]
            del values, args, kwargs
        return engine.gradients_between(result, edges, tangent)
