"""How long the program has waited for compiles, and the line that tells a terminal of one in the middle of a run."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from lazybwd.core.clock import CLOCK


class Waits:
    def __init__(self) -> None:
        self.seconds: list[tuple[Any, float]] = []
        """Each wait, after the `origins.Origin` that tells whose compile it was."""
        self._depth, self._began, self._lock = 0, 0.0, threading.Lock()
        self._announced_step = 0

    @contextlib.contextmanager
    def timed(self, origin: object) -> Iterator[None]:
        """Time in which several compiles are open, as one inside another, counts once."""
        with self._lock:
            if not self._depth:
                self._began = time.perf_counter()
            self._depth += 1
        try:
            yield
        finally:
            with self._lock:
                self._depth -= 1
                if not self._depth:
                    self.seconds.append((origin, time.perf_counter() - self._began))

    def announce(self, what: str, in_backward: bool) -> None:
        """Everyone expects the first step to compile. Any other gets one line at most, from a machine's first rank."""
        step = CLOCK.step_in_progress(in_backward)
        if step > self._announced_step and os.environ.get("LOCAL_RANK", "0") == "0" and _is_a_terminal():
            self._announced_step = step
            # It takes the place of a progress bar, which draws itself again.
            sys.stderr.write(f"\r\x1b[Klazybwd is compiling {what}. announce_compiles=False hides this line.\n")

    def clear(self) -> None:
        """A new run begins, whose first step is the coming one."""
        self.seconds.clear()
        self._announced_step = CLOCK.step_in_progress(in_backward=False)


def _is_a_terminal() -> bool:
    """Scripts replace `sys.stderr` with objects that can only write."""
    return getattr(sys.stderr, "isatty", bool)()


WAITS = Waits()
