"""The package's small types: names for what PyTorch gives no precise type, and sets of positions."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import torch

Value: TypeAlias = Any
"""An input, an output or a saved value of a graph: mostly a tensor, but also a size, a number or an opaque object."""
Values = Sequence[Value]
Run = Callable[..., Values]
"""From the inputs of a graph to its outputs."""
Expr: TypeAlias = Any
"""A size or another number: a Python number, or a sympy expression."""
Gradient: TypeAlias = torch.Tensor | None
"""A gradient or a tangent. None means that there is none, which is not the same as zeros."""
Gradients = Sequence[Gradient]
Tangents = list[Gradient]
"""Those of one backward, by their slots. Whoever runs it may empty the list, so that each is freed once read."""
AutogradNode: TypeAlias = Any
"""A node of the autograd graph. A custom Function's node is its `ctx`."""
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


def picker(positions: Sequence[int]) -> Callable[[Values], Values]:
    """An `itemgetter`, which makes no Python call, that returns a sequence even for one position or none."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))
