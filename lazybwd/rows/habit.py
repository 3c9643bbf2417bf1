"""Whether skipping rows pays in this loop. Either answer gives the same values, so a wrong one costs only time."""

from collections.abc import Sequence

from lazybwd.rows.calls import Counts

PATIENCE = 8
"""After this many batches in a row that gained too little, dense code is worth a compile. From then on, one batch in
this many is still looked at."""


def spared(shares: Sequence[float], counts: Counts) -> float:
    """The part of the work that is skipped. `shares` has the part that runs on each set."""
    return sum(share * (1 - live / total) for share, (live, total) in zip(shares, counts))


class Habit:
    def __init__(self) -> None:
        self._misses = 0

    @property
    def is_dense(self) -> bool:
        return self._misses >= PATIENCE

    def looks(self) -> bool:
        """Whether to count this batch's rows. If so, tell `note` of the result."""
        if self.is_dense and self._misses % PATIENCE:
            self._misses += 1
            return False
        return True

    def note(self, pays: bool) -> None:
        self._misses = 0 if pays else self._misses + 1
