"""One call of an operator on lazy logits, and what its other arguments become."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lazybwd._torch.fx.symbols import is_same_size
from lazybwd.core.values import Value, Values
from lazybwd.logits.recording.terms import Host, Operand, Recorded, Role, Term, Unsupported

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)
_NUMPYS = {"axis": "dim", "keepdims": "keepdim"}
_signature = functools.cache(inspect.signature)


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    name: str
    """The operator's one name, as `operator_spelled` gives it."""
    args: Values
    kwargs: Mapping[str, Value]
    """In these two, `Recorded` or `Stacked` stands for lazy logits."""
    host: Host

    def bound_to(self, function: Callable[..., Any]) -> dict[str, Value]:
        """The arguments that were given, by the names of that function's parameters."""
        try:
            kwargs = {_NUMPYS.get(name, name): value for name, value in self.kwargs.items()}
            return _signature(function).bind(*self.args, **kwargs).arguments
        except TypeError:
            raise Unsupported("has arguments that lazybwd does not know") from None

    def tensor(self, value: Value) -> Tensor | None:
        """The example of a plain tensor."""
        example = None if isinstance(value, Recorded) else self.host.example(value)
        return example if isinstance(example, Tensor) else None

    def term(self, value: Value, beside: Recorded) -> Term:
        """For an argument that is broadcast against `beside`, which it may not enlarge."""
        if isinstance(value, Recorded):
            if value.dim != beside.dim or not have_one_shape(value.shape, beside.shape):
                raise Unsupported("joins logits of different shapes")
            return value.term
        if isinstance(example := self.host.example(value), _NUMBERS):
            return self.host.operand(Operand(value, Role.NUMBER, torch.float32), beside)
        if not isinstance(example, Tensor) or example.is_complex() or example.dim() > len(beside.shape):
            raise Unsupported("takes something other than numbers, rows and columns")
        shape = [1] * (len(beside.shape) - example.dim()) + list(example.shape)
        if not all(is_same_size(size, 1) or is_same_size(size, own) for size, own in zip(shape, beside.shape)):
            raise Unsupported("repeats the logits")
        has_classes, is_trained = not is_same_size(shape.pop(beside.dim), 1), example.requires_grad
        role = Role.SHARED if is_same_size(math.prod(shape), 1) else Role.BY_ROW
        if role is Role.BY_ROW and has_classes and is_trained:
            raise Unsupported("takes a trained tensor of the logits' size")
        if role is Role.SHARED and not (has_classes or is_trained or example.dtype is torch.bool):
            role = Role.NUMBER
        operand = Operand(value, role, example.dtype, beside.width if has_classes else 1, is_trained=is_trained)
        return self.host.operand(operand, beside)


def lazy(value: Value) -> Recorded:
    if not isinstance(value, Recorded):
        raise Unsupported("takes the logits as another argument")
    return value


def have_one_shape(first: Values, second: Values) -> bool:
    return len(first) == len(second) and all(map(is_same_size, first, second))
