"""Sets of a tensor's elements, as formulas over boolean arrays that are computed only when the program runs.

An atom lays a flat array over some axes of a tensor, and repeats it along the others. A view only moves the axes, so a
set that passes through a model's layers stays one formula, and each array is computed once.
"""

import functools
import itertools
import math
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy

from lazybwd.core.values import Expr

Shape = tuple[Expr, ...]
ORDINARY = 2**14
"""No ordinary score is larger. That is far from the least float of every type, so types may be mixed."""
_remembered = functools.lru_cache(4096)


def normal(expr: Expr) -> Expr:
    """Equal sizes are equal objects in this form."""
    return expr if isinstance(expr, int) else _expanded(expr)


@_remembered
def _expanded(expr: Expr) -> Expr:
    return int(expr) if (expr := sympy.expand(expr)).is_Integer else expr


def product(sizes: Iterable[Expr]) -> Expr:
    return normal(math.prod(sizes))


@_remembered
def quotient(whole: Expr, part: Expr) -> Expr | None:
    """None unless `part` divides `whole` at every size."""
    numerator, denominator = sympy.cancel(sympy.sympify(whole) / part).as_numer_denom()
    return normal(numerator) if denominator == 1 else None


class Axis(NamedTuple):
    """A factor of one dimension. An element's position along it is `index // stride % size`."""

    dim: int
    stride: Expr
    size: Expr


@dataclass(frozen=True, eq=False)
class Array:
    """The result of one of `program.STEPS`. Make it with `array`, so that equal arrays are one object."""

    step: str
    source: "Block | None"
    facts: tuple[int, ...]
    """The numbers of the tensors that the step reads."""
    numbers: tuple[Shape, ...]


_arrays: "weakref.WeakValueDictionary[object, Array]" = weakref.WeakValueDictionary()


def array(step: str, source: "Block | None", facts: tuple[int, ...], *numbers: Iterable[Expr]) -> Array:
    key = step, source, facts, tuple(tuple(map(normal, group)) for group in numbers)
    return _arrays.setdefault(key, Array(*key))


class Atom(NamedTuple):
    array: Array | None
    """None in a marker, which only tells where some axes go."""
    axes: tuple[Axis, ...]
    """The array's elements run over these axes, with the last one innermost."""
    is_negated: bool = False


class Join(NamedTuple):
    is_and: bool
    terms: "frozenset[Atom | Join]"


Formula = Atom | Join
EVERY, NOTHING = Join(True, frozenset()), Join(False, frozenset())


def over(array: Array | None, shape: Shape, dims: Iterable[int]) -> Atom:
    """The atom whose array runs over those whole dimensions."""
    return Atom(array, tuple(Axis(dim, 1, shape[dim]) for dim in dims if shape[dim] != 1))


def atoms(formula: Formula) -> Iterator[Atom]:
    if isinstance(formula, Atom):
        yield formula
    else:
        for term in formula.terms:
            yield from atoms(term)


@_remembered
def facts_of(formula: Formula) -> frozenset[int]:
    arrays = [atom.array for atom in atoms(formula) if atom.array]
    inner = (facts_of(array.source.formula) for array in arrays if array.source)
    return frozenset(fact for array in arrays for fact in array.facts).union(*inner)


@_remembered
def dims_of(formula: Formula) -> frozenset[int]:
    return frozenset(axis.dim for atom in atoms(formula) for axis in atom.axes)


@_remembered
def implies(first: Formula, second: Formula) -> bool:
    """Whether their form alone shows that the first set lies within the second."""
    if first == second:
        return True
    if isinstance(first, Join) and not first.is_and:
        return all(implies(term, second) for term in first.terms)
    if isinstance(second, Join) and second.is_and:
        return all(implies(first, term) for term in second.terms)
    choices = second.terms if isinstance(second, Join) else frozenset()
    if first in choices or any(implies(first, term) for term in choices if isinstance(term, Join)):
        return True
    return isinstance(first, Join) and any(implies(term, second) for term in first.terms)


def either(*formulas: Formula) -> Formula:
    return _joined(False, frozenset(formulas))


def both(*formulas: Formula) -> Formula:
    return _joined(True, frozenset(formulas))


@_remembered
def _joined(is_and: bool, formulas: frozenset[Formula]) -> Formula:
    terms = {term for f in formulas for term in (f.terms if isinstance(f, Join) and f.is_and == is_and else [f])}
    if (absorbing := NOTHING if is_and else EVERY) in terms:
        return absorbing
    for term in [term for term in terms if isinstance(term, Join)]:
        rest = Join(is_and, frozenset(terms - {term}))
        if implies(rest, term) if is_and else implies(term, rest):
            terms.remove(term)
    return terms.pop() if len(terms) == 1 else Join(is_and, frozenset(terms))


def negated(formula: Formula) -> Formula:
    if isinstance(formula, Atom):
        return formula._replace(is_negated=not formula.is_negated)
    return Join(not formula.is_and, frozenset(map(negated, formula.terms)))


class Permuted(NamedTuple):
    dims: tuple[int | None, ...]
    """Where each dimension goes. None for one that is lost."""

    def __call__(self, axis: Axis) -> list[Axis] | None:
        return None if (dim := self.dims[axis.dim]) is None else [axis._replace(dim=dim)]


class Reshaped(NamedTuple):
    before: Shape
    after: Shape

    def __call__(self, axis: Axis) -> list[Axis] | None:
        low = product([axis.stride, *self.before[axis.dim + 1 :]])
        high, found = product([low, axis.size]), list[Axis]()
        for dim in reversed(range(len(self.after))):
            start, end = product(self.after[dim + 1 :]), product(self.after[dim:])
            if quotient(low, end) is not None:
                continue
            top = high if quotient(end, high) is not None else end
            stride, size = quotient(low, start), quotient(top, low)
            if stride is None or size is None or quotient(high, top) is None:
                return None
            found.insert(0, Axis(dim, stride, size))
            if (low := top) == high:
                return found
        return None


Move = Any
"""From an axis to the axes that it becomes, or to None. It must be hashable."""


@_remembered
def moved(formula: Formula, move: Move) -> Any:
    """The same set after a view, or None if its axes do not fit the new dimensions."""
    if isinstance(formula, Join):
        terms = frozenset(moved(term, move) for term in formula.terms)
        return None if None in terms else Join(formula.is_and, terms)
    axes: list[Axis] = []
    for parts in map(move, formula.axes):
        if parts is None:
            return None
        for axis in parts:
            if axes and axes[-1].dim == axis.dim and axes[-1].stride == product([axis.stride, axis.size]):
                axis = axis._replace(size=product([axes.pop().size, axis.size]))
            axes.append(axis)
    return formula._replace(axes=tuple(axes))


class Block(NamedTuple):
    """A formula over a small tensor of its own, each of whose axes is one whole dimension."""

    formula: Formula
    shape: Shape


def block_of(formula: Formula, whole: Mapping[int, Expr]) -> tuple[Block, list[Axis]] | None:
    """Also returns the axis that each of the block's dimensions stands for. They cover the dimensions in `whole`."""
    spans = {axis for atom in atoms(formula) for axis in atom.axes} | {Axis(dim, 1, n) for dim, n in whole.items()}
    axes: list[Axis] = []
    for dim in sorted({span.dim for span in spans}):
        ends = {end for span in spans if span.dim == dim for end in (span.stride, product(span[1:]))}
        cuts = sorted(ends, key=lambda cut: sum(quotient(other, cut) is not None for other in ends))
        for high, low in itertools.pairwise(cuts):
            if (size := quotient(high, low)) is None:
                return None
            axes += [axis for axis in [Axis(dim, low, size)] if any(_lies_in(axis, span) for span in spans)]

    def local(span: Axis) -> list[Axis]:
        return [Axis(index, 1, axis.size) for index, axis in enumerate(axes) if _lies_in(axis, span)]

    return Block(moved(formula, local), tuple(axis.size for axis in axes)), axes


def _lies_in(axis: Axis, span: Axis) -> bool:
    starts_inside = axis.dim == span.dim and quotient(axis.stride, span.stride) is not None
    return starts_inside and quotient(product(span[1:]), product(axis[1:])) is not None


def _atom(array: Array, axes: Iterable[Axis]) -> Atom:
    return moved(Atom(array, tuple(axis for axis in axes if axis.size != 1)), _unmoved)


def _unmoved(axis: Axis) -> list[Axis]:
    return [axis]


def exactly_some(formula: Formula, dims: Collection[int]) -> Formula | None:
    """Where some element along `dims` is in the set. None if its atoms' axes do not fit together."""
    if dims_of(formula).isdisjoint(dims):
        return formula
    if isinstance(formula, Join) and not formula.is_and:
        terms: Any = [exactly_some(term, dims) for term in formula.terms]
        return None if None in terms else either(*terms)
    factors = formula.terms if isinstance(formula, Join) else [formula]
    inside = [term for term in factors if not dims_of(term).isdisjoint(dims)]
    if not (found := block_of(both(*inside), {})):
        return None
    block, axes = found
    result = array("any", block, (), [index for index, axis in enumerate(axes) if axis.dim in dims])
    return both(_atom(result, (axis for axis in axes if axis.dim not in dims)), *set(factors).difference(inside))


@_remembered
def some(formula: Formula, dims: frozenset[int]) -> Formula:
    """A set that holds `exactly_some`. It is not worth a test that tells only whether a whole tensor is dead."""
    if dims_of(formula).isdisjoint(dims):
        return formula
    if isinstance(formula, Join) and not formula.is_and:
        return either(*(some(term, dims) for term in formula.terms))
    found = exactly_some(formula, dims) or EVERY
    return both(*filter(dims_of, found.terms if isinstance(found, Join) and found.is_and else [found]))


def along(formula: Formula, dim: int, before: Expr, after: Expr, step: str, *numbers: Expr) -> Formula:
    """Runs a step along one dimension, whose size it changes from `before` to `after`."""
    if isinstance(formula, Join) and not formula.is_and:
        return either(*(along(term, dim, before, after, step, *numbers) for term in formula.terms))
    factors = formula.terms if isinstance(formula, Join) else [formula]
    inside = [term for term in factors if dim in dims_of(term)]
    if not (found := block_of(both(*inside), {dim: before})):
        return EVERY
    block, axes = found
    outer, inner = [axis for axis in axes if axis.dim < dim], [axis for axis in axes if axis.dim > dim]
    shape = product(axis.size for axis in outer), before, product(axis.size for axis in inner)
    result = array(step, block, (), shape, (after, *numbers))
    return both(_atom(result, [*outer, Axis(dim, 1, after), *inner]), *set(factors).difference(inside))


def whole(formula: Formula, shape: Shape) -> Block | None:
    """A block with every element of a tensor of that shape, in their order."""
    found = block_of(formula, dict(enumerate(shape)))
    return found and found[0]
