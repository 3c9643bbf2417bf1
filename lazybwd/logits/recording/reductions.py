"""Records an operator that reduces the classes of lazy logits, and so ends their record."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lazybwd._torch.fx.symbols import hint
from lazybwd.core.values import Value
from lazybwd.logits.recording import steps, views
from lazybwd.logits.recording.calls import Call, have_one_shape, lazy
from lazybwd.logits.recording.terms import Constants, Recorded, Stacked, Unsupported, View

_MOST_PICKED = 4
"""A result is at most one part in this many of the logits. A larger one would gain nothing by chunks."""
_NOT_OVER_THE_CLASSES = "does not reduce the classes"


class Loss(NamedTuple):
    """How a cross-entropy weighs its labels. The rows give minus their losses."""

    ignore_index: Value
    class_weights: Value
    """They also give the denominator of a mean."""
    weighs_rows: bool
    """False if the formula has applied the class weights already."""
    is_a_mean: bool


@dataclass(frozen=True, eq=False)
class Reduction:
    """Its functions work on real tensors, so they serve only in eager."""

    source: Recorded
    name: str
    """A key of `formulas.REDUCTIONS`."""
    constants: Constants = ()
    labels: Value = None
    """For each row, the classes that are picked."""
    loss: Loss | None = None
    is_summed: bool = False
    """Whether the result is a multiple of the sum over all rows."""
    finish: Callable[..., Any] = lambda result: result
    """To the operator's result, from that sum or from the results with the source's shape but fewer classes."""
    put_back: Callable[..., object] | None = None
    """If the results are elements of the first argument: writes them, given with their classes, into its values.

    That of an index also takes the index.
    """


def may_know(name: str) -> bool:
    return name in _RULES


def is_known(call: Call) -> bool:
    """Whether the call is a reduction, and no operator of the same name that keeps the rows whole."""
    if "out" in call.kwargs or isinstance(next(iter(call.args), None), Stacked):
        return False
    if call.name == "getitem":
        return _indexes_every_dimension(call)
    if call.name in ("cross_entropy", "nll_loss"):  # ATen has an `nll_loss` too, which takes other arguments.
        return call.function is getattr(F, call.name)
    return call.name in _RULES or steps.is_a_divergence(call, ("sum", "mean", "batchmean"))


def record(call: Call, dtype: torch.dtype) -> Reduction:
    """`dtype` is that of the operator's result. May raise Unsupported."""
    if call.name not in _RULES:
        return _divergence(call, dtype)
    reduction = _RULES[call.name](call, dtype)
    if (reduction.source.term.dtype is torch.bool) != (call.name in ("any", "all")):
        raise Unsupported("computes with a mask")
    return reduction


def _separable(call: Call, dtype: torch.dtype) -> Reduction:
    """Such an operator may reduce the classes first, and any other dimensions after that."""
    given = call.bound_to(lambda input, dim=None, keepdim=False, *, dtype=None: None)
    source, dim, keepdim = lazy(given["input"]), given.get("dim"), given.get("keepdim", False)
    rank = len(source.shape)
    dims = list(range(rank)) if dim is None else list(dim) if isinstance(dim, Sequence) else [dim]
    if not all(isinstance(number, int) and -rank <= number < rank for number in dims):
        raise Unsupported(_NOT_OVER_THE_CLASSES)
    if not any(map(source.is_its_classes, dims)) or len({number % rank for number in dims}) < len(dims):
        raise Unsupported(_NOT_OVER_THE_CLASSES)
    if given.get("dtype") and not (dtype.is_floating_point and dtype.itemsize >= source.term.dtype.itemsize):
        raise Unsupported(f"rounds the logits to {dtype}")
    if call.name in ("sum", "mean") and len(dims) == rank:
        count = _rows_of(source) if call.name == "mean" else 1
        return Reduction(
            source, call.name, is_summed=True, finish=lambda total: (total / count).view([1] * rank * keepdim)
        )
    put_back = _scatter(source.dim) if call.name in ("amax", "amin") else None
    return Reduction(
        source, call.name, finish=lambda rows, *_: getattr(torch, call.name)(rows, dims, keepdim), put_back=put_back
    )


def _rows_of(source: Recorded) -> Value:
    return math.prod(source.shape[: source.dim]) * math.prod(source.shape[source.dim + 1 :])


def _scatter(dim: int) -> Callable[..., object]:
    return lambda tensor, values, indices: tensor.scatter_(dim, indices, values)


def _extreme(call: Call, dtype: torch.dtype) -> Reduction:
    given = call.bound_to(lambda input, dim=None, keepdim=False: None)
    source, keepdim, name = lazy(given["input"]), given.get("keepdim", False), call.name
    if name in ("max", "min") and given.get("dim") is None:
        return Reduction(
            source, f"a{name}", finish=lambda rows, _: getattr(rows, name)(), put_back=_scatter(source.dim)
        )
    if not source.is_its_classes(given.get("dim")):
        raise Unsupported(_NOT_OVER_THE_CLASSES)

    def finish(*results: Tensor) -> Any:
        shaped = [result if keepdim else result.squeeze(source.dim) for result in results]
        return getattr(torch.return_types, name)(shaped) if len(shaped) > 1 else shaped[0]

    return Reduction(source, name, finish=finish, put_back=None if name.startswith("arg") else _scatter(source.dim))


def _topk(call: Call, dtype: torch.dtype) -> Reduction:
    given = call.bound_to(lambda input, k, dim=-1, largest=True, sorted=True: None)
    source = lazy(given["input"])
    if not (source.is_its_classes(given.get("dim", -1)) and isinstance(given["k"], int)):
        raise Unsupported(_NOT_OVER_THE_CLASSES)
    _check_few(source, given["k"])
    constants = ("k", given["k"]), ("largest", bool(given.get("largest", True)))
    return Reduction(
        source, "topk", constants, finish=lambda *both: torch.return_types.topk(both), put_back=_scatter(source.dim)
    )


def _check_few(source: Recorded, picked: Value) -> None:
    if not isinstance(picked, int) or not 0 < _MOST_PICKED * picked <= (hint(source.shape[source.dim]) or 0):
        raise Unsupported("takes many of the classes")


def _labels(call: Call, labels: Value, shape: Sequence[Value]) -> None:
    example = call.tensor(labels)
    if example is None or example.dtype is not torch.int64 or not have_one_shape(example.shape, shape):
        raise Unsupported("does not have labels in int64 for each row")


def _gather(call: Call, dtype: torch.dtype) -> Reduction:
    if call.name == "gather":
        given = call.bound_to(lambda input, dim, index: None)
    else:
        given = call.bound_to(lambda input, indices, dim: None)
    source, index = lazy(given["input"]), given.get("index", given.get("indices"))
    example, dim = call.tensor(index), source.dim
    if not source.is_its_classes(given["dim"]) or example is None or example.dim() != len(source.shape):
        raise Unsupported(_NOT_OVER_THE_CLASSES)
    _check_few(source, picked := example.shape[dim])
    _labels(call, index, (*source.shape[:dim], picked, *source.shape[dim + 1 :]))
    return Reduction(source, "pick" if picked == 1 else "gather", labels=index, put_back=_scatter(dim))


def _indexes_every_dimension(call: Call) -> bool:
    source, index = call.args
    if not (isinstance(source, Recorded) and isinstance(index, tuple) and len(index) == len(source.shape) > 1):
        return False
    return all((example := call.tensor(part)) is not None and example.dtype is torch.int64 for part in index)


class _Shape(NamedTuple):
    shape: tuple[Value, ...]

    def stride(self) -> tuple[int, ...]:
        return ()


def _index(call: Call, dtype: torch.dtype) -> Reduction:
    """As in `logits[torch.arange(n), labels]`."""
    source, (*places, labels) = lazy(call.args[0]), call.args[1]
    shape = tuple(torch.broadcast_shapes(*(call.host.example(part).shape for part in call.args[1])))
    if source.dim != len(places):
        raise Unsupported(_NOT_OVER_THE_CLASSES)
    _labels(call, labels, shape)
    if (hint(math.prod(shape)) or math.inf) > (hint(_rows_of(source)) or 0):
        raise Unsupported("takes rows more than once")
    view = View(source, [len(shape)], lambda numbers: [numbers[tuple(places)].expand(*shape, 1)], None)
    (rows,) = views.viewed(call, view, [_Shape((*shape, source.shape[-1]))])

    def put_back(tensor: Tensor, values: Tensor, _: Tensor, index: Value) -> None:
        tensor[index] = values[..., 0]

    return Reduction(rows, "pick", labels=labels, finish=lambda picked: picked[..., 0], put_back=put_back)


def _cross_entropy(call: Call, dtype: torch.dtype) -> Reduction:
    """Also `nll_loss`, which has no softmax of its own."""
    given = call.bound_to(call.function)
    source, target, weights = lazy(given["input"]), given["target"], given.get("weight")
    smoothing, reduction = given.get("label_smoothing", 0.0), given.get("reduction", "mean")
    if source.dim != 1:
        raise Unsupported("has other classes than the layer's outputs")
    if given.get("size_average") is not None or given.get("reduce") is not None:
        raise Unsupported("is given size_average or reduce")
    if reduction not in ("mean", "sum", "none") or not (isinstance(smoothing, (int, float)) and 0 <= smoothing <= 1):
        raise Unsupported("has no constant reduction and label smoothing")
    example = call.tensor(weights)
    if weights is not None and (
        example is None or example.requires_grad or not have_one_shape(example.shape, source.shape[1:2])
    ):
        raise Unsupported("does not have one constant weight for each class")
    if call.name == "cross_entropy":
        source = steps.step(call, "log_softmax", {"input": source}, dtype)
    is_soft = isinstance(target, Recorded) or ((its := call.tensor(target)) is not None and its.is_floating_point())
    if weights is not None and (is_soft or smoothing):
        if len(source.shape) > 2:
            raise Unsupported("has class weights for logits of more than two dimensions")
        source = steps.step(call, "mul", {"input": source, "other": weights}, dtype)
    if is_soft:
        return _with_probabilities(call, source, target, smoothing, reduction)
    _labels(call, target, source.shape[:1] + source.shape[2:])
    constants = (("smoothing", float(smoothing)),) if smoothing else ()
    loss = Loss(given.get("ignore_index", -100), weights, not smoothing, reduction == "mean")
    return Reduction(source, "pick", constants, target, loss, reduction != "none", _unless_summed(reduction))


def _unless_summed(reduction: str) -> Callable[[Tensor], Tensor]:
    return lambda result: result.squeeze(1) if reduction == "none" else result


def _with_probabilities(call: Call, scores: Recorded, target: Value, smoothing: float, reduction: str) -> Reduction:
    shape = target.shape if isinstance(target, Recorded) else call.host.example(target).shape
    if call.name != "cross_entropy" or not have_one_shape(shape, scores.shape):
        raise Unsupported("does not have a probability for each logit")
    dtype = scores.term.dtype
    terms = steps.step(call, "mul", {"input": scores, "other": target}, dtype)
    if smoothing:
        uniform = steps.step(call, "div", {"input": scores, "other": hint(scores.shape[1])}, dtype)
        terms = steps.step(call, "lerp", {"input": terms, "end": uniform, "weight": smoothing}, dtype)
    count = _rows_of(scores) if reduction == "mean" else 1
    return Reduction(
        terms, "sum", is_summed=reduction != "none", finish=lambda sums: _unless_summed(reduction)(-sums / count)
    )


def _divergence(call: Call, dtype: torch.dtype) -> Reduction:
    source, reduction = steps.divergence(call, dtype)
    count = {"sum": 1, "mean": math.prod(source.shape), "batchmean": source.shape[0]}[reduction]
    return Reduction(source, "sum", is_summed=True, finish=lambda total: total / count)


_RULES: dict[str, Callable[[Call, torch.dtype], Reduction]] = {
    **dict.fromkeys(("sum", "mean", "logsumexp", "amax", "amin", "any", "all"), _separable),
    **dict.fromkeys(("max", "min", "argmax", "argmin"), _extreme),
    **dict.fromkeys(("gather", "take_along_dim"), _gather),
    **dict.fromkeys(("cross_entropy", "nll_loss"), _cross_entropy),
    "topk": _topk,
    "getitem": _index,
}
