"""Counts the steps of the whole process, as a region's `History` counts its own. Threads share the count."""

from collections.abc import Callable, Sequence
from typing import Any

Run = Callable[..., Any]


class Clock:
    """Every step runs its methods, and each further Python call in them adds about 0.4% to a tiny region's step."""

    def __init__(self) -> None:
        self.step, self._backward_ran = 0, False

    def counting(
        self, run: Run, backward_id: Callable[[], int], on_forward: Callable[[Sequence[Any], bool], None]
    ) -> Run:
        """Wraps what runs a graph from Dynamo. `on_forward` is told its inputs, and whether it is inside a backward."""

        def count_and_run(*inputs: Any) -> Any:
            in_backward = backward_id() != -1
            if self._backward_ran and not in_backward:
                self.step, self._backward_ran = self.step + 1, False
            on_forward(inputs, in_backward)
            return run(*inputs)

        return count_and_run

    def on_backward(self) -> None:
        self._backward_ran = True


CLOCK = Clock()
