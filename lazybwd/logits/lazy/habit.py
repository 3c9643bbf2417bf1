"""Whether a head's next logits should be lazy, from what became of earlier ones. A mistake costs only time."""

_READS = 3
"""Once the lazy logits of this many forwards in a row have been read, the head pauses: it computes logits at once."""
_FIRST_PAUSE, _LONGEST_PAUSE = 32, 512
"""A pause lasts this many forwards. Then lazy logits are tried again, and if they are read the pause doubles."""
_FORWARDS_WITHOUT_A_BACKWARD = 16
"""Without a loss or a reduction, more forwards than this count as inference, whose benchmarks want the logits timed."""


class Habit:
    def __init__(self, has_loss: bool) -> None:
        self._has_loss = has_loss
        self._lazy_forwards = self._last_read = self._reads = self._plain_left = 0
        self._pause, self._step, self._forwards_in_step = _FIRST_PAUSE, -1, 0
        self._measured: dict[int, None] | None = {}
        """This step's forwards whose logits have only gone into a metric. None if a loss has taken any."""

    def only_measured_before(self, step: int) -> list[int]:
        """When a step begins: the forwards of the last one, if their logits had a history and yet fed only metrics.

        Chunks then spare no matmul and the weight's copy costs time, so these count as read.
        """
        if step == self._step:
            return []
        measured, self._measured = self._measured, {}
        return list(measured or ())

    def on_forward(self, step: int) -> bool:
        """Returns whether the logits should be lazy. `step` changes after each backward."""
        self._step, self._forwards_in_step = step, self._forwards_in_step + 1 if step == self._step else 1
        if self._plain_left:
            self._plain_left -= 1
            return False
        return self._has_loss or self._forwards_in_step <= _FORWARDS_WITHOUT_A_BACKWARD

    def on_lazy(self) -> int:
        """Returns the number for `on_read`."""
        self._lazy_forwards += 1
        return self._lazy_forwards

    def on_reduced(self, number: int | None, is_differentiable: bool) -> None:
        """`number` is None unless the logits have a history."""
        self._forwards_in_step = 0
        if is_differentiable or self._has_loss:
            self._measured = None
        elif self._measured is not None and number is not None:
            self._measured[number] = None

    def on_read(self, number: int) -> None:
        if self._measured:
            self._measured.pop(number, None)
        if number != self._last_read + 1:
            self._reads, self._pause = 0, _FIRST_PAUSE
        self._last_read, self._reads = number, self._reads + 1
        if self._reads >= _READS and not self._plain_left:
            self._plain_left, self._pause = self._pause, min(2 * self._pause, _LONGEST_PAUSE)
