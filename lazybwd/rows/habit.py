"""Whether skipping rows pays in this loop. Either answer gives the same values, so a wrong one costs only time."""

PATIENCE = 8
"""After this many batches in a row that gained too little, dense code is worth a compile. From then on, one batch in
this many is still looked at."""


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
