"""What a job's steps say about settling and paying back. Steps are numbered from 1."""

import math
import statistics
from collections.abc import Iterable, Sequence

from models.trainers.messages import MEMORY_STEPS, Step

COMPILES = ("unique_graphs", "inductor", "regions", "plans", "variants")
SHORTCUTS = ("deferred_forwards", "chunked_forwards")


def last_moved(steps: Sequence[Step], counters: Sequence[str] = COMPILES) -> int:
    """The last step in which one of these counters moved, or 0."""
    return max((number for number, step in enumerate(steps, 1) if any(map(step.counts.get, counters))), default=0)


def steady_window(runs: Iterable[Sequence[Step]], settling: int) -> slice:
    """The steps to time: after the settling ones and anybody's last compile, and before those that measure memory."""
    return slice(max(settling, *map(last_moved, runs)), -MEMORY_STEPS)


def seconds(steps: Sequence[Step]) -> list[float]:
    return [step.seconds for step in steps]


def settle_seconds(steps: Sequence[Step], steady: float, eager: Sequence[Step], window: slice) -> float:
    """The time of the steps up to the last that compiled, less what they take once steady.

    What the same steps cost eager beyond its own steady time is taken off too. That is the trainer's start, the
    evaluation and the checkpoint, which are no part of compiling.
    """
    count = last_moved(steps)
    not_compiling = sum(seconds(eager[:count])) - count * statistics.median(seconds(eager[window]))
    return sum(seconds(steps[:count])) - count * steady - not_compiling


def break_even(extra_seconds: float, baseline_step: float, speedups: tuple[float, float, float], settled: int) -> float:
    """The step by which faster steps have paid for extra compile time, and not before the last compile at `settled`.

    `speedups` are quartiles. Unless the lower one is above 1 the gain is not resolved, and the answer is infinity.
    """
    low, median, _ = speedups
    if low <= 1:
        return math.inf
    return max(settled, math.ceil(extra_seconds / (baseline_step - baseline_step / median)))


def steps_at_stocks_speed(steps: Sequence[Step], steady: Sequence[Step]) -> int:
    """How many come before lazybwd's gain: that of lazy logits or chunks if `steady` steps have it, or of its plan."""
    if last_moved(steady, SHORTCUTS):
        return next((index for index, step in enumerate(steps) if last_moved([step], SHORTCUTS)), 0)
    return max(0, last_moved(steps, ["plans"]) - 1)


def first_settled(steps: Sequence[Step], steady: Sequence[Step]) -> int | None:
    """The first step that ran the settled plan: no plan comes later, and it takes the shortcuts of `steady` steps."""
    wanted = [name for name in SHORTCUTS if last_moved(steady, [name])]
    numbers = range(max(1, last_moved(steps, ["plans"])), len(steps) + 1)
    return next((number for number in numbers if all(map(steps[number - 1].counts.get, wanted))), None)
