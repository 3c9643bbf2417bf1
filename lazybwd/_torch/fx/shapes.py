"""Sizes and strides as expressions that outlive the ShapeEnv they were traced in.

Dynamo fixes its guards before any backward runs, and its ShapeEnv then drops new ones silently. So everything that is
compiled later gets a fresh ShapeEnv, filled from these specs, and checks that ShapeEnv's guards for itself.

Private APIs:
- `SymInt.node.expr`, `torch.utils._sympy.interp`: read an expression, and evaluate it on ints, SymInts or FX proxies.
- `ShapeEnv`, `FakeTensorMode`, `LocalSource`, `SYMPY_INTERP`: make fresh symbols and fake tensors, and collect guards.
- `ShapeEnv.var_to_range`, `.divisible`: what `mark_dynamic` and `torch._check` have said of a symbol.
"""

import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch._dynamo.source import LocalSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, DimDynamic, ShapeEnv
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.reference import PythonReferenceAnalysis

Expr = Any
"""A Python number, or a sympy expression."""
Bindings = Mapping[Any, Any]
Guard = Callable[[Sequence[int]], bool]

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def expression(value: Any) -> Expr:
    if not isinstance(value, SYMBOLIC):
        return value
    expr = value.node.expr
    return expr if expr.free_symbols else evaluate(expr, {})


def hint(size: Any) -> int | None:
    """What it is in the call being traced. None if it depends on data."""
    return size.node.hint if hasattr(size, "node") else size


def is_same_size(first: Any, second: Any) -> bool:
    """If they are equal only in the call being traced, a guard keeps them so."""
    return hint(first) is not None and hint(first) == hint(second) and bool(first == second)


def new_symbol(name: str) -> Expr:
    return sympy.Symbol(name, integer=True, positive=True)


def symbols_in(exprs: Iterable[Expr]) -> set[Any]:
    return {symbol for expr in exprs if isinstance(expr, sympy.Basic) for symbol in expr.free_symbols}


def evaluate(expr: Expr, bindings: Bindings) -> Any:
    if not isinstance(expr, sympy.Basic):
        return expr
    return bindings[expr] if expr in bindings else sympy_interp(PythonReferenceAnalysis, bindings, expr)  # type: ignore[arg-type]


def evaluate_all(exprs: Iterable[Expr], bindings: Bindings) -> tuple[Any, ...]:
    return tuple(evaluate(expr, bindings) for expr in exprs)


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


def spec_of(value: Any) -> TensorSpec | ScalarSpec | None:
    if isinstance(value, torch.Tensor) and value.layout is torch.strided:
        size, stride = (tuple(map(expression, values)) for values in (value.shape, value.stride()))
        return TensorSpec(size, stride, expression(value.storage_offset()), value.dtype, value.device)
    for python_type, symbolic_type in ((bool, torch.SymBool), (int, torch.SymInt), (float, torch.SymFloat)):
        if isinstance(value, (python_type, symbolic_type)):
            return ScalarSpec(expression(value), python_type)
    return None


def known_facts(values: Iterable[Any]) -> list[Expr]:
    """The bounds and divisors that their ShapeEnv knows for the symbols in these fake tensors and scalars."""
    sizes: list[Any] = [n for value in values for n in (value.shape if isinstance(value, torch.Tensor) else [value])]
    facts: dict[Expr, None] = {}
    for node in (size.node for size in sizes if isinstance(size, torch.SymInt)):
        env: Any = node.shape_env
        for symbol in sorted(node.expr.free_symbols & env.var_to_range.keys(), key=str):
            bounds = env.var_to_range[symbol]
            if isinstance(bounds.lower, sympy.Integer) and bounds.lower > 2:
                facts[symbol >= bounds.lower] = None
            if isinstance(bounds.upper, sympy.Integer):
                facts[symbol <= bounds.upper] = None
            remainders = sorted((each for each in env.divisible if symbol in each.free_symbols), key=str)
            facts.update((sympy.Eq(remainder, 0), None) for remainder in remainders)
    return list(facts)


def size_hints(values: Iterable[Any]) -> dict[Expr, int]:
    """What the symbols in these fake tensors and scalars were when they were traced."""
    sizes: list[Any] = [n for value in values for n in (value.shape if isinstance(value, torch.Tensor) else [value])]
    nodes: list[Any] = [size.node for size in sizes if isinstance(size, torch.SymInt)]
    return {node.expr: node.hint for node in nodes if node.expr.is_Symbol and node.hint is not None}


class SymbolTable:
    """Where in a list of values each symbol of their specs can be read."""

    def __init__(self, specs: Sequence[Any], *, sizes_only: Container[int] = ()) -> None:
        places: list[tuple[Expr, int, str, int]] = [
            (spec.expr, index, "", 0)
            for index, spec in enumerate(specs)
            if isinstance(spec, ScalarSpec) and spec.type is int
        ]
        tensors = [(index, spec) for index, spec in enumerate(specs) if isinstance(spec, TensorSpec)]
        places += [(expr, index, "size", dim) for index, spec in tensors for dim, expr in enumerate(spec.size)]
        for index, spec in tensors:
            if index not in sizes_only:
                places += [(expr, index, "stride", dim) for dim, expr in enumerate(spec.stride)]
                places.append((spec.offset, index, "offset", 0))
        self._places: dict[Any, tuple[int, str, int]] = {}
        for expr, index, attribute, dim in places:
            if isinstance(expr, sympy.Symbol):
                self._places.setdefault(expr, (index, attribute, dim))
        self.symbols = list(self._places)

    def read(self, values: Sequence[Any]) -> tuple[int, ...]:
        return tuple([_read(values[index], attribute, dim) for index, attribute, dim in self._places.values()])

    def knows(self, spec: TensorSpec) -> bool:
        return symbols_in([*spec.size, *spec.stride]) <= self._places.keys()

    def evaluator(self, exprs: Sequence[Any]) -> Callable[[Sequence[int]], Any]:
        """A fast function from the symbols' values to those of `exprs`, each an expression or a tuple of them."""

        def code(expr: Any) -> str:
            if isinstance(expr, (tuple, list)):
                return f"({''.join(code(each) + ', ' for each in expr)})"
            return PythonPrinter().doprint(expr) if isinstance(expr, sympy.Basic) else repr(expr)

        function = eval(f"lambda {', '.join(map(str, self.symbols))}: {code(exprs)}", dict(SYMPY_INTERP))
        return lambda values: function(*values)

    def bind(self, values: Sequence[Any]) -> dict[Any, Any]:
        return dict(zip(self.symbols, values))


def _read(value: Any, attribute: str, dim: int) -> int:
    if not attribute:
        return value
    return value.storage_offset() if attribute == "offset" else getattr(value, attribute)(dim)


class FreshShapes:
    """A new ShapeEnv with one symbol for each of `values`, and the guards that compiling in it leaves."""

    def __init__(self, values: Sequence[int]) -> None:
        self._env = ShapeEnv(duck_shape=False)
        self.fake_mode = FakeTensorMode(shape_env=self._env, allow_non_fake_inputs=True)
        self.symints = [self._symint(index, value) for index, value in enumerate(values)]

    def _symint(self, index: int, value: int) -> Any:
        source = LocalSource(f"symbol{index}")
        create = self._env.create_symbol if value >= 0 else self._env.create_unspecified_symbol
        return self._env.create_symintnode(create(value, source, DimDynamic.DYNAMIC), hint=value, source=source)

    def assume(self, facts: Iterable[Expr], bindings: Bindings) -> None:
        """Inductor picks its kernels by these. Each becomes a guard, so a wrong one would only cost a compile."""
        for fact in facts:
            if symbols_in([fact]) <= bindings.keys():
                bool(evaluate(fact, bindings))

    def example(self, spec: TensorSpec | ScalarSpec, bindings: Bindings) -> Any:
        if isinstance(spec, ScalarSpec):
            if symbols_in([spec.expr]) <= bindings.keys():
                return evaluate(spec.expr, bindings)
            with self._env.ignore_fresh_unbacked_symbols():
                return getattr(self._env, f"create_unbacked_sym{spec.type.__name__}")()
        size, stride = evaluate_all(spec.size, bindings), evaluate_all(spec.stride, bindings)
        offset = evaluate(spec.offset, bindings)
        # Making the tensor asks whether it is contiguous, which no kernel relies on.
        with self.fake_mode, self._env.suppress_guards(), torch.no_grad():
            if isinstance(offset, int) and offset == 0:
                tensor = torch.empty_strided(size, stride, dtype=spec.dtype, device=spec.device)
            else:
                extent = offset + 1 + sum((n - 1) * step for n, step in zip(size, stride))
                storage = torch.empty(torch.sym_max(extent, 0), dtype=spec.dtype, device=spec.device)
                tensor = storage.as_strided(size, stride, offset).detach()
        return tensor

    def example_like(self, tensor: torch.Tensor) -> torch.Tensor:
        """For a tensor subclass, whose parts no spec describes. Its sizes are static."""
        return self.fake_mode.from_tensor(tensor.detach(), static_shapes=True)

    def empty_like(self, example: torch.Tensor, *, contiguous: bool) -> torch.Tensor:
        """For a fake tensor of this ShapeEnv: one that shares nothing with it."""
        with self.fake_mode, self._env.suppress_guards(), torch.no_grad():
            if contiguous:
                return example.new_empty(example.shape)
            return example.new_empty_strided(example.shape, example.stride())

    def differentiable(self, example: torch.Tensor, *, leaf: bool) -> torch.Tensor:
        if leaf:
            return example.requires_grad_()
        with self.fake_mode, self._env.suppress_guards(), torch.enable_grad():
            return _Computed.apply(torch.empty(0, requires_grad=True), [example])

    def guard(self) -> Guard:
        """Call this after Inductor has finished: it adds guards of its own."""
        checks = [f"L['t{i}'] == {s}" for i, s in enumerate(self.symints) if isinstance(s, int)]
        if self.symints:
            checks.append(self._env.produce_guards_expression(self.symints, ignore_static=False) or "True")
        code = compile(" and ".join(checks) or "True", "<lazybwd guard>", "eval")
        names = [f"t{index}" for index in range(len(self.symints))]
        return lambda values: bool(eval(code, SYMPY_INTERP, {"L": dict(zip(names, values))}))


class _Computed(torch.autograd.Function):
    """Gives a tensor a history, and leaves its strides alone."""

    @staticmethod
    def forward(ctx: Any, _: torch.Tensor, box: list[torch.Tensor]) -> torch.Tensor:
        return box[0].detach()
