"""Runs work side by side as far as cores and device memory allow, and pauses all the rest while one is timed."""

import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from models import isolate

POLL_SECONDS = 0.1
WORK_SECONDS, TURN_SECONDS = 1200, 180
"""Work that takes longer without its pauses, or that takes longer to be timed, is taken to hang."""


class Needs(NamedTuple):
    cores: int
    gigabytes: float


class Work(Protocol):
    title: str
    is_main: bool
    needs: Needs

    def start(self, folder: Path) -> isolate.Child:
        """`folder` is its own, and empty. Its parent is shared by all the work of this call, and removed after it."""

    def poll(self) -> bool:
        """Whether it has added to the results since it was last asked."""

    @property
    def is_ready(self) -> bool:
        """Whether it has compiled, and waits to be timed."""

    def take_turn(self) -> None: ...

    def finish(self, outcome: Any, output: str) -> bool:
        """`outcome` is what its process returned, its failure, or None if time ran out.

        Returns whether it ran out of device memory.
        """


@dataclass(eq=False)
class _Running:
    work: Work
    child: isolate.Child
    had_company: bool = False
    seconds: float = 0
    """Since it started or got its turn, without its waits."""


class Schedule:
    def __init__(self, works: Sequence[Work], capacity: Needs, scratch: Path, on_news: Callable[[], None]) -> None:
        """`works` start in their order, but smaller ones may pass one that does not fit, unless that is a main one."""
        self._queue, self._capacity, self._scratch, self._on_news = list(works), capacity, scratch, on_news
        self._running: list[_Running] = []
        self._timed: _Running | None = None
        self._started, self._began = 0, time.monotonic()

    def run(self, must_stop: Callable[[], bool]) -> None:
        """No process is left when it returns, however it does."""
        try:
            while (self._queue or self._running) and not must_stop():
                if not self._timed:
                    self._give_a_turn()
                if not self._timed:
                    self._start_what_fits()
                before = time.monotonic()
                time.sleep(POLL_SECONDS)
                self._look_at_each(time.monotonic() - before)
        finally:
            for each in self._running:
                each.child.kill()
            for each in self._running:
                each.work.poll()
                each.work.finish(None, each.child.output())
            self._on_news()  # Before the wait, since a process takes a while to give a GPU's memory back.
            for each in self._running:
                each.child.close()

    def _start_what_fits(self) -> None:
        for work in list(self._queue):
            together = [work.needs, *(each.work.needs for each in self._running)]
            if not self._running or all(sum(needs) <= most for *needs, most in zip(*together, self._capacity)):
                self._queue.remove(work)
                self._started += 1
                (folder := self._scratch / str(self._started)).mkdir()
                self._running.append(_Running(work, work.start(folder)))
                self._say(work, "started")
            elif work.is_main:
                break
        for each in self._running:
            each.had_company |= len(self._running) > 1

    def _give_a_turn(self) -> None:
        candidates = [each for each in self._running if each.work.is_main] or self._running
        if timed := next((each for each in candidates if each.work.is_ready), None):
            self._timed, timed.seconds = timed, 0
            self._signal_the_others(signal.SIGSTOP)
            timed.work.take_turn()

    def _signal_the_others(self, number: int) -> None:
        for each in self._running:
            if each is not self._timed:
                each.child.signal_all(number)

    def _look_at_each(self, seconds: float) -> None:
        for each in list(self._running):
            is_timed, has_ended = each is self._timed, each.child.has_ended()
            if is_timed or not (self._timed or each.work.is_ready):
                each.seconds += seconds
            has_news, limit = each.work.poll(), TURN_SECONDS if is_timed else WORK_SECONDS
            if has_ended:
                self._finish(each, _outcome_of(each.child))
            elif each.seconds > limit:
                self._finish(each, isolate.ProcessFailed("timeout", f"still running after {limit} s", ""))
            elif has_news:
                self._on_news()

    def _finish(self, ended: _Running, outcome: Any) -> None:
        work, output = ended.work, ended.child.output()
        ended.child.close()
        self._running.remove(ended)
        if ended is self._timed:
            self._signal_the_others(signal.SIGCONT)
            self._timed = None
        if work.finish(outcome, output) and ended.had_company:  # The estimates of memory were too low.
            work.needs = self._capacity
            self._queue.insert(0 if work.is_main else len(self._queue), work)
        self._say(work, f"ended: {outcome.reason}" if isinstance(outcome, isolate.ProcessFailed) else "ended")
        self._on_news()

    def _say(self, work: Work, what: str) -> None:
        print(f"{time.monotonic() - self._began:4.0f} s  {work.title} {what}", flush=True)


def _outcome_of(child: isolate.Child) -> Any:
    try:
        return child.result()
    except isolate.ProcessFailed as failure:
        return failure
