"""Whether a head's next logits should be lazy, from what became of its last. A wrong choice costs only time."""

_READS = 3
"""After so many lazy logits in a row were read, the next are computed at once."""
_FIRST_PAUSE, _LONGEST_PAUSE = 32, 512
"""So many are, before a lazy one is tried again. Each trial that is read doubles that."""
_FORWARDS_WITHOUT_A_BACKWARD = 16
"""Without a loss, more than this is taken for inference. Whoever times that drops the logits, and wants them timed."""


class Habit:
    def __init__(self, has_loss: bool) -> None:
        self._has_loss = has_loss
        self._lazy_forwards = self._last_read = self._reads = self._plain_left = 0
        self._pause, self._step, self._forwards_in_step = _FIRST_PAUSE, -1, 0

    def on_forward(self, step: int) -> bool:
        """Returns whether it should be lazy. `step` changes after each backward."""
        self._step, self._forwards_in_step = step, self._forwards_in_step + 1 if step == self._step else 1
        if self._plain_left:
            self._plain_left -= 1
            return False
        return self._has_loss or self._forwards_in_step <= _FORWARDS_WITHOUT_A_BACKWARD

    def on_lazy(self) -> int:
        """Returns the number for `on_read`."""
        self._lazy_forwards += 1
        return self._lazy_forwards

    def on_read(self, number: int) -> None:
        if number != self._last_read + 1:
            self._reads, self._pause = 0, _FIRST_PAUSE
        self._last_read, self._reads = number, self._reads + 1
        if self._reads >= _READS and not self._plain_left:
            self._plain_left, self._pause = self._pause, min(2 * self._pause, _LONGEST_PAUSE)
