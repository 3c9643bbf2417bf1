"""What forwards and backwards cost, as read from their graphs. It is plain data, with no graph and no tensor in it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from lazybwd.core.values import Expr, Value, Values


@dataclass(frozen=True)
class Amount:
    """A sum of products of sizes, which may be symbolic. Adding them up with sympy would slow the compile down."""

    terms: tuple[tuple[int, tuple[Expr, ...]], ...] = ()
    """Each term is a number, and the symbolic sizes that it is multiplied by."""

    @staticmethod
    def of(products: Iterable[Iterable[Expr]]) -> Amount:
        terms: dict[tuple[Expr, ...], int] = {}
        for product in map(tuple, products):
            symbolic = tuple(size for size in product if not isinstance(size, int))
            terms[symbolic] = terms.get(symbolic, 0) + math.prod(size for size in product if isinstance(size, int))
        return Amount(tuple((number, symbolic) for symbolic, number in terms.items()))

    def at(self, value_of: Callable[[Expr], int]) -> int:
        return sum(number * math.prod(map(value_of, symbolic)) for number, symbolic in self.terms)


def rows_spared(shares: Iterable[float], counts: Iterable[tuple[int, int]]) -> float:
    """The part of a graph's work that is skipped. Each set of rows has its part, its live rows and all its rows."""
    return sum(share * (1 - live / total) for share, (live, total) in zip(shares, counts))


class Operation(NamedTuple):
    """A call that may be a matmul, a convolution or attention, or be made of those. Specs stand for its inputs."""

    function: Callable[..., Value]
    args: Values
    kwargs: Mapping[str, Value]
    results: Amount
    """In bytes."""


@dataclass(frozen=True, eq=False)
class Work:
    operations: tuple[Operation, ...]
    ends: Amount
    """The bytes of the graph's inputs and results."""


@dataclass(frozen=True, eq=False)
class ForwardCost:
    """Of a whole region as stock runs it, in Dynamo's symbols."""

    work: Work
    weights: Amount
    outputs: Amount
    symbols: tuple[Expr, ...]
    on_cpu: bool


@dataclass(frozen=True, eq=False)
class HeadCost:
    """Of a head as stock runs it, in Dynamo's symbols."""

    flops: Amount
    """Of one matmul over all its rows."""
    logits: Amount
    gradients: int
    """How many matmuls its backward has."""
    has_loss: bool
    is_returned: bool


@dataclass(frozen=True, eq=False)
class BackwardCost:
    """In the symbols of its plan."""

    work: Work
    tangents: Amount
    gradients: Amount
    """The bytes of the leaves' gradients."""
    added: Amount
    """The part of `gradients` that goes straight into `.grad`."""


@dataclass(frozen=True, eq=False)
class PlanCost:
    saved: Amount
    """The bytes that the forward saves, parameters aside."""
    backward: BackwardCost
    """The whole backward, with nothing pruned."""
    symbols: tuple[Expr, ...]
