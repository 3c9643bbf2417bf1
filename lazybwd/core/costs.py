"""What forwards and backwards cost, as read from their graphs. It is plain data, with no graph and no tensor in it."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Amount:
    """A sum of products of sizes, which may be symbolic. Adding them up with sympy would slow the compile down."""

    terms: tuple[tuple[int, tuple[Any, ...]], ...] = ()
    """Each is a number, and the symbolic sizes that it is multiplied by."""

    @staticmethod
    def of(products: Iterable[Iterable[Any]]) -> "Amount":
        terms: dict[tuple[Any, ...], int] = {}
        for product in map(tuple, products):
            symbolic = tuple(each for each in product if not isinstance(each, int))
            terms[symbolic] = terms.get(symbolic, 0) + math.prod(each for each in product if isinstance(each, int))
        return Amount(tuple((number, symbolic) for symbolic, number in terms.items()))

    def at(self, value_of: Callable[[Any], int]) -> int:
        return sum(number * math.prod(map(value_of, symbolic)) for number, symbolic in self.terms)


@dataclass(frozen=True)
class Shape:
    """Stands for a tensor among an operation's arguments."""

    size: tuple[Any, ...]
    dtype: "torch.dtype"


@dataclass(frozen=True)
class Number:
    """Stands for a number there, which may be symbolic."""

    value: Any


class Operation(NamedTuple):
    """A call that may be a matmul, a convolution or attention, or be made of those."""

    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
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
    symbols: tuple[Any, ...]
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
    """Those of the leaves."""
    added: Amount
    """Those of them that go straight into `.grad`."""


@dataclass(frozen=True, eq=False)
class PlanCost:
    saved: Amount
    """Parameters aside."""
    backward: BackwardCost
    """With nothing left out."""
    symbols: tuple[Any, ...]
