"""Counts the steps of the whole process, as a region's `History` counts its own. Threads share the count."""

from collections.abc import Callable, Sequence
from typing import Any

OnForward = Callable[[Sequence[object], bool], None]
"""Is told a forward's inputs, and whether that forward runs inside a backward."""


class Clock:
    """Every step runs its methods, and each further Python call in them adds about 0.4% to a tiny region's step."""

    def __init__(self) -> None:
        self.step, self._backward_ran = 0, False

    def counting(
        self, run: Callable[..., Any], backward_id: Callable[[], int], on_forward: OnForward
    ) -> Callable[..., Any]:
        """Wraps `run`, so that the first forward after a backward begins a step."""

        def count_and_run(*inputs: Any) -> Any:
            in_backward = backward_id() != -1
            if self._backward_ran and not in_backward:
                self.step, self._backward_ran = self.step + 1, False
            on_forward(inputs, in_backward)
            return run(*inputs)

        return count_and_run

    def step_in_progress(self, in_backward: bool) -> int:
        """Counts the step that the next forward will begin, since Dynamo compiles that forward before it runs."""
        return self.step + (self._backward_ran and not in_backward)

    def on_backward(self) -> None:
        self._backward_ran = True


CLOCK = Clock()
