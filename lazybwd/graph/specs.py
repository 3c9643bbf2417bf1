"""What a traced value is like, with no fake tensor, and where a call's values hold the symbols of its sizes."""

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch

from lazybwd._torch.fx.symbols import Bindings, Expr, as_function, evaluate, expression, symbols_in
from lazybwd.core.values import Value


@dataclass(frozen=True)
class ScalarSpec:
    expr: Expr
    type: type


@dataclass(frozen=True)
class TensorSpec:
    size: tuple[Expr, ...]
    stride: tuple[Expr, ...]
    offset: Expr
    dtype: torch.dtype
    device: torch.device

    @property
    def dynamic(self) -> bool:
        return not all(isinstance(expr, int) for expr in (*self.size, *self.stride))

    @property
    def differentiable(self) -> bool:
        return self.dtype.is_floating_point or self.dtype.is_complex

    @property
    def is_channels_last(self) -> bool:
        return len(self.size) >= 4 and self.size[1] != 1 and self.stride[1] == 1 and self.stride[-1] != 1

    def nbytes(self, bindings: Bindings) -> int:
        """Expanded dimensions take no memory."""
        total = self.dtype.itemsize
        for size, stride in zip(self.size, self.stride):
            if stride != 0:
                total *= evaluate(size, bindings) if symbols_in([size]) <= bindings.keys() else 1
        return total

    def contiguous(self) -> "TensorSpec":
        stride = tuple(math.prod(self.size[dim + 1 :]) for dim in range(len(self.size)))
        return replace(self, stride=stride, offset=0)

    def dense_order(self) -> list[int] | None:
        """The dimensions, outermost first, if they fill one block of memory at every size."""
        left, end = [dim for dim, size in enumerate(self.size) if size != 1], 1
        order: list[int] = []
        while left:
            dim = next((dim for dim in left if _equal(self.stride[dim], end)), None)
            if dim is None:
                return None
            left.remove(dim)
            order.insert(0, dim)
            end *= self.size[dim]
        for dim, size in enumerate(self.size):
            if size == 1:
                order.insert(order.index(dim - 1) + 1 if dim else 0, dim)
        return order


def _equal(stride: Expr, product: Expr) -> bool:
    if stride == product:
        return True
    # A contiguous stride multiplies max(1, size), where the size might be 0.
    return isinstance(stride, sympy.Basic) and product == stride.replace(
        lambda e: type(e).__name__ == "Max" and len(e.args) == 2 and e.args[0] == 1, lambda e: e.args[1]
    )


def spec_of(value: object) -> TensorSpec | ScalarSpec | None:
    if isinstance(value, torch.Tensor) and value.layout is torch.strided:
        size, stride = (tuple(map(expression, values)) for values in (value.shape, value.stride()))
        return TensorSpec(size, stride, expression(value.storage_offset()), value.dtype, value.device)
    for python_type, symbolic_type in ((bool, torch.SymBool), (int, torch.SymInt), (float, torch.SymFloat)):
        if isinstance(value, (python_type, symbolic_type)):
            return ScalarSpec(expression(value), python_type)
    return None


class SymbolTable:
    """Where in a list of values each symbol of their specs can be read."""

    def __init__(self, specs: Sequence[object], *, sizes_only: Container[int] = ()) -> None:
        scalars = [(index, spec) for index, spec in enumerate(specs) if isinstance(spec, ScalarSpec)]
        tensors = [(index, spec) for index, spec in enumerate(specs) if isinstance(spec, TensorSpec)]
        # A symbol is read from its first place, so scalars go before sizes, and sizes before strides.
        places = [(spec.expr, index, "", 0) for index, spec in scalars if spec.type is int]
        places += [(expr, index, "size", dim) for index, spec in tensors for dim, expr in enumerate(spec.size)]
        for index, spec in tensors:
            if index not in sizes_only:
                places += [(expr, index, "stride", dim) for dim, expr in enumerate(spec.stride)]
                places.append((spec.offset, index, "offset", 0))
        self._places: dict[Expr, tuple[int, str, int]] = {}
        for expr, index, attribute, dim in places:
            if isinstance(expr, sympy.Symbol):
                self._places.setdefault(expr, (index, attribute, dim))
        self.symbols = list(self._places)

    def read(self, values: Sequence[Value]) -> tuple[int, ...]:
        return tuple([_read(values[index], attribute, dim) for index, attribute, dim in self._places.values()])

    def knows(self, spec: TensorSpec) -> bool:
        return symbols_in([*spec.size, *spec.stride]) <= self._places.keys()

    def evaluator(self, exprs: Sequence[Expr]) -> Callable[[Sequence[int]], Any]:
        """A fast function from the symbols' values to those of `exprs`, each an expression or a tuple of them."""
        function = as_function(self.symbols, exprs)
        return lambda values: function(*values)

    def bind(self, values: Sequence[Value]) -> dict[Expr, Value]:
        return dict(zip(self.symbols, values))


def _read(value: Value, attribute: str, dim: int) -> int:
    if not attribute:
        return value
    return value.storage_offset() if attribute == "offset" else getattr(value, attribute)(dim)
