"""Takes fixed positions from the lists that every step passes around."""

import operator
from collections.abc import Callable, Sequence

from lazybwd.core.values import Value

Pick = Callable[[Sequence[Value]], Sequence[Value]]


def picker(positions: Sequence[int]) -> Pick:
    """An `itemgetter`, which makes no Python call, that returns a sequence even for one position or none."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))
