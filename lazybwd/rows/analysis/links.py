"""How the elements of one operand relate to those of its operator's result. A link is read in both directions.

`down` takes a set of the operand's elements to a set that holds all that they go into. `up` takes a set of the result's
elements to a set that holds all that they are computed from. Either may be larger than it need be, and never smaller.
"""

from dataclasses import dataclass

from torch.fx import Node

from lazybwd.core.values import Expr
from lazybwd.rows.analysis import formulas
from lazybwd.rows.analysis.formulas import EVERY, NOTHING, Formula, Move, Permuted, Reshaped, Shape, moved, some


@dataclass(frozen=True)
class Link:
    """Each element of the result reads the operand at its own position in some dimensions, and anywhere in the rest."""

    source: Node
    dims: tuple[int | None, ...]
    """For each of the operand's dimensions, the result's dimension that runs along it, if any."""
    rank: int
    """Of the result."""

    @property
    def forwards(self) -> Move:
        """It moves the axes that the operator treats one position at a time, and refuses the others."""
        return Permuted(self.dims)

    @property
    def backwards(self) -> Move:
        return Permuted(tuple(self.dims.index(dim) if dim in self.dims else None for dim in range(self.rank)))

    def down(self, formula: Formula) -> Formula:
        lost = frozenset(dim for dim, target in enumerate(self.dims) if target is None)
        return moved(some(formula, lost), self.forwards)

    def up(self, formula: Formula) -> Formula:
        return moved(some(formula, frozenset(range(self.rank)).difference(self.dims)), self.backwards)


class Broadcast(Link):
    """The operand is repeated along the dimensions that it lacks."""


def broadcast(source: Node, before: Shape, after: Shape) -> Link:
    dims = enumerate(before, len(after) - len(before))
    return Broadcast(source, tuple(None if size == 1 else dim for dim, size in dims), len(after))


def without(source: Node, rank: int, lost: set[int], keeps_dims: bool = True) -> Link:
    """For an operator that mixes the elements along `lost`, and no others."""
    kept = list(range(rank)) if keeps_dims else [dim for dim in range(rank) if dim not in lost]
    return Link(source, tuple(None if dim in lost else kept.index(dim) for dim in range(rank)), len(kept))


@dataclass(frozen=True)
class Reshape(Link):
    before: Shape
    after: Shape

    @property
    def forwards(self) -> Move:
        return Reshaped(self.before, self.after)

    @property
    def backwards(self) -> Move:
        return Reshaped(self.after, self.before)

    def down(self, formula: Formula) -> Formula:
        return moved(formula, self.forwards) or EVERY

    def up(self, formula: Formula) -> Formula:
        return moved(formula, self.backwards) or EVERY


@dataclass(frozen=True)
class Window(Link):
    """One of the operand and the result is a slice of the other, along a dimension that `dims` leaves out."""

    dim: int
    """Of the larger tensor."""
    start: Expr
    step: Expr
    length: Expr
    total: Expr
    takes_a_slice: bool
    """Whether the operand is the larger tensor."""
    is_of_features: bool
    """Which features are used is not worth tracking."""

    def _in_larger(self, formula: Formula) -> Formula:
        ranks = sorted([len(self.dims), self.rank])
        if ranks[0] < ranks[1]:
            formula = moved(formula, Permuted(tuple(dim for dim in range(ranks[1]) if dim != self.dim)))
        if self.is_of_features:
            return some(formula, frozenset([self.dim]))
        return formulas.along(formula, self.dim, self.length, self.total, "widen", self.start, self.step)

    def _in_smaller(self, formula: Formula) -> Formula:
        if self.dim in formulas.dims_of(formula):
            formula = formulas.along(formula, self.dim, self.total, self.length, "narrow", self.start, self.step)
        if len(self.dims) == self.rank:
            return formula
        return moved(formula, self.forwards if self.takes_a_slice else self.backwards)

    def down(self, formula: Formula) -> Formula:
        return self._in_smaller(formula) if self.takes_a_slice else self._in_larger(formula)

    def up(self, formula: Formula) -> Formula:
        return self._in_larger(formula) if self.takes_a_slice else self._in_smaller(formula)


@dataclass(frozen=True)
class Indexed(Link):
    """One of the operand and the result holds the other's elements at places that only the program's indices tell."""

    places: Formula
    """A set of the indexed tensor that holds those places."""
    is_a_read: bool

    def down(self, formula: Formula) -> Formula:
        return NOTHING if formula == NOTHING else EVERY if self.is_a_read else self.places

    def up(self, formula: Formula) -> Formula:
        return NOTHING if formula == NOTHING else self.places if self.is_a_read else EVERY
