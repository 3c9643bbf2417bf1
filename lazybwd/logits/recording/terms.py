"""What the recorder makes of logits: a formula for one row, over the rows of heads and of other tensors.

The recorder never touches a tensor. Its `Host` knows whether a value is a node of a graph or a real tensor.
"""

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from lazybwd.core.values import Value

Width = int | None
"""The size of a row. None stands for a dynamic number of classes."""
Constants = tuple[tuple[str, Any], ...]


class Unsupported(Exception):
    """The message says why a head does not go by chunks, or why its logits are not lazy."""


class Role(enum.Enum):
    NUMBER = enum.auto()
    """One number, without a gradient."""
    SHARED = enum.auto()
    """The same for every row, as a bias or a trained temperature is."""
    BY_ROW = enum.auto()
    """A number or a whole row for each row, as a mask or a teacher's plain logits are."""


@dataclass(frozen=True, eq=False)
class Product:
    """Rows of a head's linear layer, with its bias."""

    head: Any
    rows: Any
    """Which of the head's rows lies where. Equal objects mean equal rows, and all else about it is the host's."""
    dtype: torch.dtype
    width: Width
    has_bias: bool
    history: Any
    """None unless a gradient goes back through these rows."""


@dataclass(frozen=True, eq=False)
class Operand:
    """A number or a plain tensor."""

    value: Value
    role: Role
    dtype: torch.dtype
    width: Width = 1
    rows: Any = None
    is_trained: bool = False


@dataclass(frozen=True, eq=False)
class Step:
    name: str
    """A key of `formulas.STEPS`."""
    inputs: tuple[tuple[str, "Term"], ...]
    constants: Constants
    dtype: torch.dtype


Leaf = Product | Operand
Term = Product | Operand | Step


def terms_in(term: Term) -> list[Term]:
    """Each one once, after those that it is computed from."""
    _visit(term, found := dict[Term, None]())
    return list(found)


def _visit(term: Term, found: dict[Term, None]) -> None:
    """A nested function that calls itself would be a cycle, and keep the operands until the next collection."""
    if term not in found:
        for _, source in term.inputs if isinstance(term, Step) else ():
            _visit(source, found)
        found[term] = None


def substituted(term: Term, new: Mapping[Term, Term]) -> Term:
    found = dict(new)
    for old in terms_in(term):
        if isinstance(old, Step) and old not in found:
            found[old] = replace(old, inputs=tuple((name, found.get(source, source)) for name, source in old.inputs))
    return found.get(term, term)


def with_leaves(term: Term, change: Callable[[Any], Leaf]) -> Term:
    return substituted(term, {leaf: change(leaf) for leaf in terms_in(term) if not isinstance(leaf, Step)})


def products_in(term: Term) -> list[Product]:
    return [leaf for leaf in terms_in(term) if isinstance(leaf, Product)]


def is_trained(term: Term) -> bool:
    """For a leaf: whether it takes a gradient."""
    return term.history is not None if isinstance(term, Product) else isinstance(term, Operand) and term.is_trained


@dataclass(frozen=True, eq=False)
class Recorded:
    """Lazy logits, as the recorder sees them."""

    term: Term
    shape: tuple[Value, ...]
    stride: tuple[Value, ...]
    dim: int
    """The dimension that has the classes."""
    width: Width

    @staticmethod
    def like(example: Tensor, term: Term, dim: int, width: Width) -> "Recorded":
        return Recorded(term, tuple(example.shape), example.stride(), dim, width)

    def is_its_classes(self, dim: object) -> bool:
        return isinstance(dim, int) and dim in (self.dim, self.dim - len(self.shape))


@dataclass(frozen=True, eq=False)
class Stacked:
    """Several lazy logits along a new dimension, as in the mixture of a Jensen-Shannon divergence."""

    parts: Sequence[Recorded]
    dim: int


class View(NamedTuple):
    """How an operator moves, drops or repeats rows."""

    source: Recorded
    dims: Sequence[int]
    """For each result, the dimension that has the classes."""
    of_numbers: Callable[[Tensor], Sequence[Tensor]]
    """The same operator, for a real tensor that has the source's shape but a single class."""
    key: str | None
    """Equal keys mean the same view. None if it depends on a tensor."""


class Host(Protocol):
    def example(self, value: Value) -> Value:
        """The tensor or the number that an argument stands for."""

    def operand(self, operand: Operand, beside: Recorded) -> Operand:
        """Makes the operand safe to read later, and gives it its rows if it needs any."""

    def viewed(self, rows: Any, view: View) -> Sequence[Any]:
        """The `rows` of each result."""

    def detached(self, value: Value) -> Value: ...


def detached(term: Term, host: Host) -> Term:
    def without_history(leaf: Leaf) -> Leaf:
        if isinstance(leaf, Product):
            return replace(leaf, history=None)
        return replace(leaf, value=host.detached(leaf.value), is_trained=False) if leaf.is_trained else leaf

    return with_leaves(term, without_history) if any(map(is_trained, terms_in(term))) else term
