"""Symbolic sizes as sympy expressions, which outlive the ShapeEnv that they were traced in.

Private APIs:
- `SymInt.node`, `torch.utils._sympy.interp`: read an expression, and evaluate it on ints, SymInts or FX proxies.
- `PythonPrinter`, `SYMPY_INTERP`: turn expressions into Python code.
- `ShapeEnv.var_to_range`, `.divisible`: what `mark_dynamic` and `torch._check` have said of a symbol.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.reference import PythonReferenceAnalysis

Expr = Any
"""A Python number, or a sympy expression."""

Bindings = Mapping[Any, Any]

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


def as_function(symbols: Sequence[Expr], exprs: Sequence[Any]) -> Callable[..., Any]:
    """A fast function from the values of `symbols` to those of `exprs`, each an expression or a tuple of them."""

    def code(expr: Any) -> str:
        if isinstance(expr, (tuple, list)):
            return f"({''.join(code(part) + ', ' for part in expr)})"
        return PythonPrinter().doprint(expr) if isinstance(expr, sympy.Basic) else repr(expr)

    return eval(f"lambda {', '.join(map(str, symbols))}: {code(exprs)}", dict(SYMPY_INTERP))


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
