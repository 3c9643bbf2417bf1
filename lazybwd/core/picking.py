"""Takes fixed positions from the lists that every step passes around."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

Pick = Callable[[Sequence[Any]], Sequence[Any]]


def picker(positions: Sequence[int]) -> Pick:
    """As `itemgetter`, which makes no call for each item, but it gives a sequence for one position or none too."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))
