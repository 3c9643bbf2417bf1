"""Symbolic sizes as sympy expressions, which outlive the ShapeEnv that they were traced in.

Private APIs:
- `SymInt.node`, `sympy_interp`, `PythonReferenceAnalysis`: read an expression, and evaluate it on any kind of number.
- `PythonPrinter`, `SYMPY_INTERP`: turn expressions into Python code.
- `ShapeEnv.var_to_range`, `.divisible`: what `mark_dynamic` and `torch._check` have said of a symbol.
- `create_unbacked_symint`, `_constrain_range_for_size`, `var_to_hint_override`: a size that depends on data.
"""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, _constrain_range_for_size
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.reference import PythonReferenceAnalysis

from lazybwd.core.values import Expr, Value

Bindings = Mapping[Expr, Value]
"""The value of each symbol: an int, a SymInt or an FX proxy."""

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def expression(value: Value) -> Expr:
    if not isinstance(value, SYMBOLIC):
        return value
    expr = value.node.expr
    return expr if expr.free_symbols else evaluate(expr, {})


def hint(size: Value) -> int | None:
    """The size's value in the call being traced. None if it depends on data."""
    return size.node.hint if hasattr(size, "node") else size


def is_same_size(first: Value, second: Value) -> bool:
    """If the sizes are equal only in the call being traced, a guard keeps them so."""
    return hint(first) is not None and hint(first) == hint(second) and bool(first == second)


def new_symbol(name: str) -> Expr:
    return sympy.Symbol(name, integer=True, positive=True)


def size_from_data(fake: torch.Tensor, least: int) -> Value:
    """A new size, for the fake result of an operator that picks some of the elements of `fake`."""
    env, most = fake.fake_mode.shape_env, fake.numel()  # type: ignore[attr-defined]
    size = env.create_unbacked_symint()
    _constrain_range_for_size(size, min=least, max=most if isinstance(most, int) and most > least else None)
    env.var_to_hint_override[size.node.expr] = max(least, (hint(most) or 0) // 2)  # The min-cut weighs tensors by it.
    return size


def symbols_in(exprs: Iterable[Expr]) -> set[Expr]:
    return {symbol for expr in exprs if isinstance(expr, sympy.Basic) for symbol in expr.free_symbols}


class _Analysis(PythonReferenceAnalysis):
    int_truediv = staticmethod(operator.truediv)  # PyTorch's own gives a sympy expression for a SymInt.


def evaluate(expr: Expr, bindings: Bindings) -> Value:
    if not isinstance(expr, sympy.Basic):
        return expr
    return bindings[expr] if expr in bindings else sympy_interp(_Analysis, bindings, expr)  # type: ignore[arg-type]


def evaluate_all(exprs: Iterable[Expr], bindings: Bindings) -> tuple[Value, ...]:
    return tuple(evaluate(expr, bindings) for expr in exprs)


def as_function(symbols: Sequence[Expr], exprs: Sequence[Expr]) -> Callable[..., Any]:
    """A fast function from the values of `symbols` to those of `exprs`, each an expression or a tuple of them."""

    def code(expr: Expr) -> str:
        if isinstance(expr, (tuple, list)):
            return f"({''.join(code(part) + ', ' for part in expr)})"
        return PythonPrinter().doprint(expr) if isinstance(expr, sympy.Basic) else repr(expr)

    return eval(f"lambda {', '.join(map(str, symbols))}: {code(exprs)}", dict(SYMPY_INTERP))


def known_facts(values: Iterable[Value]) -> list[Expr]:
    """The bounds and divisors that their ShapeEnv knows for the symbols in these fake tensors and scalars."""
    facts: dict[Expr, None] = {}
    for node in _symbolic_sizes(values):
        env = node.shape_env
        for symbol in sorted(node.expr.free_symbols & env.var_to_range.keys(), key=str):
            bounds = env.var_to_range[symbol]
            if isinstance(bounds.lower, sympy.Integer) and bounds.lower > 2:
                facts[symbol >= bounds.lower] = None
            if isinstance(bounds.upper, sympy.Integer):
                facts[symbol <= bounds.upper] = None
            remainders = sorted((expr for expr in env.divisible if symbol in expr.free_symbols), key=str)
            facts.update((sympy.Eq(remainder, 0), None) for remainder in remainders)
    return list(facts)


def size_hints(values: Iterable[Value]) -> dict[Expr, int]:
    """What the symbols in these fake tensors and scalars were when they were traced."""
    return {node.expr: node.hint for node in _symbolic_sizes(values) if node.expr.is_Symbol and node.hint is not None}


def _symbolic_sizes(values: Iterable[Value]) -> list[Any]:
    """The `SymNode` of each symbolic integer among the values and among their sizes."""
    sizes = [size for value in values for size in (value.shape if isinstance(value, torch.Tensor) else [value])]
    return [size.node for size in sizes if isinstance(size, torch.SymInt)]
