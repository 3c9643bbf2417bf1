"""Records an operator that keeps the rows of lazy logits whole."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lazybwd.core.values import Value
from lazybwd.logits.recording import formulas, terms, views
from lazybwd.logits.recording.calls import Call, have_one_shape, lazy
from lazybwd.logits.recording.terms import Recorded, Stacked, Step, Term, Unsupported

Result = Recorded | Stacked | list[Recorded]
_MOST_STEPS = 64
"""A longer formula would take long to compile. A loop that changes logits again and again reaches this."""


def may_know(name: str) -> bool:
    return name in _RULES


def is_known(call: Call) -> bool:
    """Whether the operator is one that may keep rows whole. None of those is random."""
    return "out" not in call.kwargs and (call.name in _RULES or _reduces_a_stack(call))


def record(call: Call, result: Any) -> Result:
    """`result` is an example of the operator's result. May raise Unsupported."""
    if _reduces_a_stack(call):
        recorded: Result = _mixture(call, result)
    elif any(isinstance(value, Stacked) for value in (*call.args, *call.kwargs.values())):
        raise Unsupported("takes a stack of logits")
    else:
        recorded = _RULES[call.name](call, result)
    if isinstance(recorded, list):
        return [_checked(call, part, example) for part, example in zip(recorded, result)]
    return recorded if isinstance(recorded, Stacked) else _checked(call, recorded, result)


def _checked(call: Call, recorded: Recorded, result: Tensor) -> Recorded:
    if not (result.is_floating_point() or result.dtype is torch.bool):
        raise Unsupported(f"gives {result.dtype}")
    if sum(isinstance(term, Step) for term in terms.terms_in(recorded.term)) > _MOST_STEPS:
        raise Unsupported(f"follows {_MOST_STEPS} other operators")
    return recorded if result.grad_fn else replace(recorded, term=terms.detached(recorded.term, call.host))


def step(call: Call, name: str, arguments: dict[str, Value], dtype: torch.dtype) -> Recorded:
    """It has the layout of its first lazy argument."""
    given = {parameter: value for parameter, value in arguments.items() if value is not None}
    constants = tuple((parameter, given.pop(parameter)) for parameter in formulas.CONSTANTS if parameter in given)
    if not all(isinstance(value, (int, float)) for _, value in constants):
        raise Unsupported(f"has no constant {constants[0][0]}")
    source = lazy(next((value for value in given.values() if isinstance(value, Recorded)), None))
    inputs = tuple((parameter, call.term(value, source)) for parameter, value in given.items())
    return replace(source, term=Step(name, inputs, constants, dtype))


def _laid_out_as(result: Tensor, recorded: Recorded) -> Recorded:
    return Recorded.like(result, recorded.term, recorded.dim, recorded.width)


def _pointwise(call: Call, result: Tensor) -> Recorded:
    if call.kwargs.get("inplace") is False:
        call = replace(call, kwargs={name: value for name, value in call.kwargs.items() if name != "inplace"})
    is_a_method = call.function is Tensor.where
    arguments = call.bound_to(_where_as_a_method if is_a_method else formulas.POINTWISE[call.name])
    if call.name not in ("where", "masked_fill", "mul", "logical_not", "invert") and _has_a_mask(call, arguments):
        raise Unsupported("computes with a mask")
    return _laid_out_as(result, step(call, call.name, arguments, result.dtype))


def _where_as_a_method(input: Value, condition: Value, other: Value) -> None: ...


def _has_a_mask(call: Call, arguments: dict[str, Value]) -> bool:
    typed = [value.term if isinstance(value, Recorded) else call.tensor(value) for value in arguments.values()]
    return any(value is not None and value.dtype is torch.bool for value in typed)


def _softmax(call: Call, result: Tensor) -> Recorded:
    given = call.bound_to(lambda input, dim=None, _stacklevel=None, dtype=None: None)
    if not lazy(given["input"]).is_its_classes(given.get("dim")):
        raise Unsupported("is not over the classes")
    source = _cast(given["input"], result.dtype)
    return _laid_out_as(result, step(call, call.name, {"input": source}, result.dtype))


def _cast(source: Recorded, dtype: torch.dtype) -> Recorded:
    """Only a cast that loses digits changes a value."""
    before, term = source.term.dtype, source.term
    if not before.is_floating_point:
        raise Unsupported("computes with a mask")
    if before == dtype:
        return source
    is_rounded = not dtype.is_floating_point or dtype.itemsize <= before.itemsize
    inputs = (("input", term),)
    return replace(
        source,
        term=Step("round", inputs, (("dtype", dtype),), dtype) if is_rounded else Step("widen", inputs, (), dtype),
    )


def _copy(call: Call, result: Any) -> Recorded:
    if not isinstance(result, Tensor):  # As `type()` without a type.
        raise Unsupported("gives no tensor")
    return _laid_out_as(result, _cast(lazy(call.args[0]), result.dtype))


def _index(call: Call, result: Tensor) -> Result:
    return views.index(call, result) if views.indexes_with_tensors(call) else views.strided(call, result)


def _stack(call: Call, result: Tensor) -> Stacked:
    given = call.bound_to(lambda tensors, dim=0: None)
    parts, dim = list(map(lazy, given["tensors"])), given.get("dim", 0)
    if any(part.dim != parts[0].dim or not have_one_shape(part.shape, parts[0].shape) for part in parts):
        raise Unsupported("joins logits of different shapes")
    return Stacked(parts, dim % result.dim())


def _reduces_a_stack(call: Call) -> bool:
    return call.name in ("logsumexp", "sum", "mean") and isinstance(next(iter(call.args), None), Stacked)


def _mixture(call: Call, result: Tensor) -> Recorded:
    given = call.bound_to(lambda input, dim: None)
    stack: Stacked = given["input"]
    if given["dim"] not in (stack.dim, stack.dim - result.dim() - 1):
        raise Unsupported("takes a stack of logits")

    def joined(first: Term, second: Term) -> Term:
        return Step(
            "logaddexp" if call.name == "logsumexp" else "add", (("input", first), ("other", second)), (), result.dtype
        )

    total = replace(stack.parts[0], term=functools.reduce(joined, (part.term for part in stack.parts)))
    if call.name == "mean":
        total = step(call, "div", {"input": total, "other": len(stack.parts)}, result.dtype)
    return _laid_out_as(result, total)


def divergence(call: Call, dtype: torch.dtype) -> tuple[Recorded, str]:
    """The elements of a `kl_div` or an `mse_loss`, and its reduction."""
    given = call.bound_to(_DIVERGENCES[call.name])
    if any(given.get(name) is not None for name in ("size_average", "reduce", "weight")):
        raise Unsupported("is given size_average, reduce or weight")
    if call.name == "kl_div":
        arguments = {name: given.get(name) for name in ("input", "target", "log_target")}
        return step(call, "kl_div", arguments, dtype), given.get("reduction", "mean")
    difference = step(call, "sub", {"input": given["input"], "other": given["target"]}, dtype)
    return step(call, "square", {"input": difference}, dtype), given.get("reduction", "mean")


_DIVERGENCES: dict[str, Callable[..., None]] = {
    "kl_div": lambda input, target, size_average=None, reduce=None, reduction="mean", log_target=False: None,
    "mse_loss": lambda input, target, size_average=None, reduce=None, reduction="mean", weight=None: None,
}


def is_a_divergence(call: Call, reductions: Sequence[str]) -> bool:
    """ATen has functions of these names too, which take other arguments."""
    is_one = call.name in _DIVERGENCES and call.function is getattr(torch.nn.functional, call.name)
    return is_one and call.bound_to(_DIVERGENCES[call.name]).get("reduction", "mean") in reductions


def _unreduced(call: Call, result: Tensor) -> Recorded:
    if not is_a_divergence(call, ["none"]):
        raise Unsupported("has arguments that lazybwd does not know")
    return _laid_out_as(result, divergence(call, result.dtype)[0])


COPIES = ("to", "contiguous", "clone", "detach", "data")
_RULES: dict[str, Callable[[Call, Any], Result]] = {
    **dict.fromkeys(formulas.POINTWISE, _pointwise),
    **dict.fromkeys(("softmax", "log_softmax"), _softmax),
    **dict.fromkeys(COPIES, _copy),
    **dict.fromkeys(views.RESHAPES, views.reshape),
    **dict.fromkeys((*views.STRIDED, *views.SPLITS), views.strided),
    **dict.fromkeys(_DIVERGENCES, _unreduced),
    "getitem": _index,
    "index_select": views.index_select,
    "stack": _stack,
}
