"""Follows the rows of a matmul through the operators that work row by row, in both directions."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch.fx import Node

from lazybwd.rows.analysis import formulas
from lazybwd.rows.analysis.facts import is_float
from lazybwd.rows.analysis.formulas import EVERY, Atom, Formula, Move, Shape, moved
from lazybwd.rows.analysis.links import Link
from lazybwd.rows.analysis.liveness import Liveness

Edge = tuple[Node, Node, list[Move], list[Move]]
"""An operand, its reader, and the moves of an axis from the first to the second and back."""


class Rows(NamedTuple):
    """Where a value has its rows."""

    stream: int
    """The values of one stream have the same rows."""
    marker: Atom

    @property
    def count(self) -> Any:
        return formulas.product(axis.size for axis in self.marker.axes)

    @property
    def dims(self) -> tuple[int, ...]:
        return tuple(axis.dim for axis in self.marker.axes)

    def are_whole_dims(self, shape: Shape) -> bool:
        return all(axis.size == shape[axis.dim] for axis in self.marker.axes)

    def with_any(self, formula: Formula, shape: Shape) -> Formula:
        """The rows that have an element in the set, as a set of a flat tensor. They must be whole dimensions."""
        dims, everything = self.dims, range(len(shape))
        rows = formulas.some(formula, frozenset(everything).difference(dims))
        rows = moved(rows, formulas.Permuted(tuple(dims.index(dim) if dim in dims else None for dim in everything)))
        rows = moved(rows, formulas.Reshaped(tuple(shape[dim] for dim in dims), (self.count,)))
        return rows if rows and formulas.dims_of(rows) else EVERY


class Place(NamedTuple):
    number: int
    """Of its set."""
    dims: tuple[int, ...]
    """The value's dimensions that make up its rows, outermost first."""


def place_of_operand(liveness: Liveness, node: Node, link: Link, place: Place) -> Place | None:
    """None unless the operand has all the rows, as whole dimensions."""
    facts, result = liveness.facts, liveness.rules[node].result
    moves = [result.forwards, link.backwards] if result else [link.backwards]
    marker = through(formulas.over(None, facts.shape(node), place.dims), moves)
    if marker and (rows := Rows(0, marker)).are_whole_dims(facts.shape(link.source)):
        return Place(place.number, rows.dims)
    return None


def edges_of(liveness: Liveness, crosses: Callable[[Node, int], bool]) -> Iterator[Edge]:
    """`crosses` is given a node, and the position of one of its links."""
    facts = liveness.facts
    # A mask has the same rows as the keys of attention's scores, and as any other stream that it is used in.
    masks = {n for n in facts.from_the_batch if facts.shape(n) is not None and (facts.is_small(n) or not is_float(n))}
    for node, rule in liveness.rules.items():
        after, before = ([rule.result.backwards], [rule.result.forwards]) if rule.result else ([], [])
        for place, link in enumerate(rule.links):
            if link.source not in masks and crosses(node, place):
                yield link.source, node, [link.forwards, *after], [*before, link.backwards]


def streams(seeds: Iterable[tuple[Node, Atom]], edges: Iterable[Edge], *, in_order: bool = False) -> dict[Node, Rows]:
    """A value belongs to the first seed that reaches it.

    With `in_order`, a stream ends where one dimension has its rows in another order, as in `nn.MultiheadAttention`.
    """
    neighbours: dict[Node, list[tuple[Node, list[Move]]]] = {}
    for source, reader, down, up in edges:
        neighbours.setdefault(source, []).append((reader, down))
        neighbours.setdefault(reader, []).append((source, up))
    found: dict[Node, Rows] = {}
    for stream, (seed, marker) in enumerate(seeds):
        if seed in found or not marker.axes:
            continue
        found[seed], queue = Rows(stream, marker), [seed]
        for node in queue:
            for other, moves in neighbours.get(node, ()):
                moved_on = other not in found and through(found[node].marker, moves)
                if moved_on and not (in_order and len(formulas.dims_of(moved_on)) < len(moved_on.axes)):
                    found[other] = Rows(stream, moved_on)
                    queue.append(other)
    return found


def through(formula: Any, moves: Iterable[Move]) -> Any:
    for move in moves:
        formula = formula and moved(formula, move)
    return formula
