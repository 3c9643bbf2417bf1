"""The package's small types: names for what PyTorch gives no precise type, positions in lists, and sets of those."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NewType, TypeAlias

import torch

Value: TypeAlias = Any
"""An input, an output or a saved value of a graph: mostly a tensor, but also a size, a number or an opaque object."""
Expr: TypeAlias = Any
"""A size or another number: a Python number, or a sympy expression."""
Gradient: TypeAlias = torch.Tensor | None
"""A gradient or a tangent. None means that there is none, which is not the same as zeros."""
AutogradNode: TypeAlias = Any
"""A node of the autograd graph. A custom Function's node is its `ctx`."""


ArgIndex = NewType("ArgIndex", int)
"""A position among the arguments of a plan's backward graph, before any is pruned."""

SavedIndex = NewType("SavedIndex", int)
"""A position among the values that a forward saves, scalars aside."""

TangentMask = int
"""A bit for each tangent slot: each output of a region's autograd node that can get a gradient."""

OutputMask = int
"""As `TangentMask`, with higher bits for the outputs that are views, which have no tangent of their own."""

InputMask = int
"""A bit for each input of a region, or for its gradient."""

SavedMask = int
"""A bit for each `SavedIndex`."""

ALL = -1
"""The mask with every bit set."""


def bits(mask: int, count: int) -> Iterator[int]:
    """The positions below `count` whose bit is set."""
    return (index for index in range(count) if mask >> index & 1)


def mask_of(positions: Iterable[int]) -> int:
    return sum(1 << position for position in set(positions))


Pick = Callable[[Sequence[Value]], Sequence[Value]]


def picker(positions: Sequence[int]) -> Pick:
    """An `itemgetter`, which makes no Python call, that returns a sequence even for one position or none."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))
