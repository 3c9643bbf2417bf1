"""The rules of the operators that move, drop or repeat whole rows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from lazybwd._torch.fx.symbols import is_same_size
from lazybwd.core.values import Value, Values
from lazybwd.logits.recording import terms
from lazybwd.logits.recording.calls import Call, lazy
from lazybwd.logits.recording.terms import Leaf, Recorded, Step, Unsupported, View

RESHAPES = ("reshape", "flatten", "unflatten")
STRIDED = ("transpose", "permute", "movedim", "t", "squeeze", "unsqueeze", "narrow", "select", "getitem")
SPLITS = ("unbind", "split", "chunk")
_ALL = slice(None)
_MIXES = "mixes or splits the rows"


def viewed(call: Call, view: View, results: Sequence[Any]) -> list[Recorded]:
    """`results` are examples, or anything else with their shape and strides."""
    source, moved = view.source, dict[Any, Sequence[Any]]()

    def with_rows(number: int) -> Callable[[Leaf], Leaf]:
        def change(leaf: Leaf) -> Leaf:
            if leaf.rows is not None and leaf.rows not in moved:
                moved[leaf.rows] = call.host.viewed(leaf.rows, view)
            return leaf if leaf.rows is None else replace(leaf, rows=moved[leaf.rows][number])

        return change

    parts = enumerate(zip(results, view.dims))
    return [
        Recorded.like(part, terms.with_leaves(source.term, with_rows(n)), dim, source.width) for n, (part, dim) in parts
    ]


def reshape(call: Call, result: Tensor) -> Recorded:
    source = lazy(call.args[0])
    inner, classes = math.prod(source.shape[source.dim + 1 :]), source.shape[source.dim]
    dims = (dim for dim, size in enumerate(result.shape) if is_same_size(size, classes))
    dim = next((dim for dim in dims if is_same_size(math.prod(result.shape[dim + 1 :]), inner)), None)
    if dim is None or result.dtype != source.term.dtype:
        raise Unsupported(_MIXES)
    shape = (*result.shape[:dim], 1, *result.shape[dim + 1 :])
    return viewed(call, View(source, [dim], lambda numbers: [numbers.reshape(shape)], str((shape, dim))), [result])[0]


def strided(call: Call, result: Tensor | Sequence[Tensor]) -> Recorded | list[Recorded]:
    """A view has the classes in the dimension that has their size and their stride."""
    source, rest, results = lazy(call.args[0]), call.args[1:], [result] if isinstance(result, Tensor) else result
    if _has_tensors(call, (rest, call.kwargs)):
        raise Unsupported("is given a tensor")
    if call.name == "getitem" and (part := _slice_of_the_classes(source, rest[0])):
        source, rest = _narrowed(source, part), ((*_as_tuple(rest[0])[:-1], _ALL),)
    size, stride = source.shape[source.dim], source.stride[source.dim]

    def classes_in(part: Tensor) -> int:
        for dim in reversed(range(part.dim())):
            if is_same_size(part.shape[dim], size) and is_same_size(part.stride(dim), stride):
                return dim
        raise Unsupported(_MIXES)

    def of_numbers(numbers: Tensor) -> list[Tensor]:
        found = call.function(numbers.expand(source.shape), *rest, **call.kwargs)
        return [part.narrow(dim, 0, 1) for part, dim in zip([found] if isinstance(found, Tensor) else found, dims)]

    dims = list(map(classes_in, results))
    parts = viewed(call, View(source, dims, of_numbers, str((call.function, rest, call.kwargs))), results)
    return parts[0] if isinstance(result, Tensor) else parts


def _slice_of_the_classes(source: Recorded, index: Value) -> slice | None:
    """As where a padded vocabulary is cut back."""
    parts = _as_tuple(index)
    reaches_the_end = Ellipsis in parts[:-1] or sum(part is not None for part in parts) == len(source.shape)
    is_sliced = bool(parts) and isinstance(parts[-1], slice) and parts[-1] != _ALL
    return parts[-1] if is_sliced and reaches_the_end and source.dim == len(source.shape) - 1 else None


def _narrowed(source: Recorded, part: slice) -> Recorded:
    if source.width is None or not all(isinstance(end, int | None) for end in (part.start, part.stop, part.step)):
        raise Unsupported("slices a dynamic number of classes")
    kept = range(source.width)[part]
    if len(kept) < 2:
        raise Unsupported(_MIXES)
    constants = ("start", kept.start), ("stop", kept.stop), ("step", kept.step)
    term = Step("narrow", (("input", source.term),), constants, source.term.dtype)
    shape, stride = (*source.shape[:-1], len(kept)), (*source.stride[:-1], source.stride[-1] * kept.step)
    return Recorded(term, shape, stride, source.dim, len(kept))


def indexes_with_tensors(call: Call) -> bool:
    return call.name == "getitem" and (_has_tensors(call, call.args[1]) or list in map(type, _as_tuple(call.args[1])))


def index(call: Call, result: Tensor) -> Recorded:
    """A mask of rows, or their numbers."""
    source, parts = lazy(call.args[0]), _as_tuple(call.args[1])
    if any(part is Ellipsis for part in parts[:-1]):
        leaves_the_classes = isinstance(parts[-1], slice) and parts[-1] == _ALL
    else:
        while parts and (parts[-1] is Ellipsis or (isinstance(parts[-1], slice) and parts[-1] == _ALL)):
            parts = parts[:-1]
        leaves_the_classes = sum(_dims_taken(call, part) for part in parts) < len(source.shape)
    if not leaves_the_classes or source.dim != len(source.shape) - 1:
        raise Unsupported(_MIXES)
    return viewed(call, View(source, [result.dim() - 1], lambda numbers: [numbers[call.args[1]]], None), [result])[0]


def index_select(call: Call, result: Tensor) -> Recorded:
    given = call.bound_to(lambda input, dim, index: None)
    source, dim = lazy(given["input"]), given["dim"]
    if source.is_its_classes(dim) or not isinstance(dim, int):
        raise Unsupported(_MIXES)
    view = View(source, [source.dim], lambda numbers: [numbers.index_select(dim, given["index"])], None)
    return viewed(call, view, [result])[0]


def _dims_taken(call: Call, part: Value) -> int:
    if isinstance(part, list) and not all(isinstance(number, int) for number in part):
        raise Unsupported("is given nested lists")
    mask = call.tensor(part)
    return mask.dim() if mask is not None and mask.dtype in (torch.bool, torch.uint8) else int(part is not None)


def _as_tuple(index: Value) -> Values:
    return index if isinstance(index, tuple) else (index,)


def _has_tensors(call: Call, arguments: Value) -> bool:
    found: list[bool] = []
    map_aggregate(arguments, lambda value: found.append(isinstance(value, Recorded) or call.tensor(value) is not None))
    return any(found)
