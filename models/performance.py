"""Time and memory of every contender on one task, in one process."""

import contextlib
import gc
import math
import statistics
import sys
from dataclasses import dataclass, replace
from typing import Any

import torch

from models import compiler, meters
from models.contenders import EAGER, LIMIT, STOCK, TESTED, Contender, backend_of, contender, roles
from models.rows import Row
from models.settings import Settings
from models.task import Task

EAGER_WARMUP = 2
GB = 1e9
COMPILES = ("unique_graphs", "plans", "variants")
NOTICEABLE = 0.02
"""Of the first step's time. A step that is late by this much is taken to have compiled, even if no counter moved."""


def warmup_steps(task: Task, settings: Settings) -> int:
    """lazybwd settles by forwards, so `settings.warmup` counts those.

    The last of them begins a whole step, because a plan has to meet both a missing `.grad` and an existing one.
    A second batch shape makes Dynamo compile a dynamic region, which then has to settle by itself.
    A whole cycle follows any opening batches, so that what the timed batches compile counts as compile time.
    """
    return max(math.ceil((settings.warmup - 1) / task.micro_batches), task.opening_steps) + task.cycle


def _python_blocks() -> int:
    gc.collect()
    return sys.getallocatedblocks()


@dataclass(frozen=True)
class WarmUp:
    """A contender's steps from cold caches."""

    seconds: list[float]
    compiled: list[bool]

    def until_settled(self, steady: float) -> list[float]:
        """The times up to the last step that compiled. Later ones would add only their noise, and be slow to repeat."""
        late = steady + NOTICEABLE * self.seconds[0]
        unsettled = (index for index, seconds in enumerate(self.seconds) if self.compiled[index] or seconds > late)
        return self.seconds[: max(unsettled, default=0) + 1]


def _take_steps(runner: Contender, steps: int) -> WarmUp:
    seconds, compiled = [], []
    for _ in range(steps):
        before = compiler.counts()
        seconds.append(meters.time_steps(runner, 1).step)
        counts = compiler.counts_since(before)
        compiled.append(any(counts[name] for name in COMPILES))
    return WarmUp(seconds, compiled)


def _warm_up(runner: Contender) -> tuple[dict[str, Any], WarmUp | None]:
    """Take a contender to its steady state. Returns the columns that tell of it, and its steps if they were timed."""
    if runner.role == EAGER:
        return {}, None  # It has nothing to compile, and `measure` takes its first steps.
    # Rewrites share compiled code with each other, so their compile times would mean nothing.
    is_timed = runner.settings.compile_rounds > 0 and runner.role not in runner.task.rewrites
    with compiler.cold_caches() if is_timed else contextlib.nullcontext(), compiler.own_dynamo_state():
        (columns, warm_up), peak = meters.with_run_peak(runner, lambda: _settle(runner, is_timed))
    return columns | {"run_peak_mem": peak / GB}, warm_up


def _settle(runner: Contender, is_timed: bool) -> tuple[dict[str, Any], WarmUp | None]:
    """The times and the counts end here, so the evaluation's compile is in neither."""
    before, steps = compiler.counts(), warmup_steps(runner.task, runner.settings)
    if not is_timed:
        meters.time_steps(runner, steps)
        return dict(compiler.counts_since(before)), None
    blocks = _python_blocks()
    warm_up = _take_steps(runner, steps)
    columns = {"warmup_latency": sum(warm_up.seconds), "python_blocks": _python_blocks() - blocks}
    return columns | compiler.counts_since(before), warm_up


def _eagers_run_peak(eager: Contender) -> int:
    steps = eager.task.opening_steps + EAGER_WARMUP * eager.task.cycle
    return meters.with_run_peak(eager, lambda: meters.time_steps(eager, steps))[1]


def _cold_compiles(task: Task, settings: Settings, first: dict[str, list[float]]) -> dict[str, list[list[float]]]:
    """By role, the times of each round's steps, of which later rounds take as many as `first` has.

    `first` is the round of the warm-up, which lazybwd leads. Whoever leads pays for imports, so they take turns.
    """
    rounds = {role: [seconds] for role, seconds in first.items()}
    for lap in range(1, settings.compile_rounds if STOCK in first else 1):
        for role in (STOCK, TESTED) if lap % 2 else (TESTED, STOCK):
            torch.compiler.reset()
            runner = contender(role, task, settings)
            gc.collect()
            with compiler.cold_caches(), compiler.own_dynamo_state():
                rounds[role].append(_take_steps(runner, len(first[role])).seconds)
    return rounds


def fill_compile_times(rows: dict[str, Row], rounds: dict[str, list[list[float]]], steady: dict[str, float]) -> None:
    """`rounds` is as `_cold_compiles` gives it, and `steady` has the seconds of a step once nothing compiles."""
    firsts = {role: [seconds[0] for seconds in laps] for role, laps in rounds.items()}
    settles = {role: [sum(seconds) - len(seconds) * steady[role] for seconds in laps] for role, laps in rounds.items()}
    # Noise can outweigh a very short compile. No figure is then better than a negative one.
    settles = {role: times for role, times in settles.items() if min(times) > 0}
    for role, times in firsts.items():
        row, paired = rows[role], role in (TESTED, STOCK)
        row.compilation_latency = statistics.median(times)
        if paired and STOCK in firsts:
            row.compile_ratio_low, row.compile_ratio, row.compile_ratio_high = meters.paired_ratio(times, firsts[STOCK])
        if role in settles:
            row.settle_latency = statistics.median(settles[role])
            if paired and STOCK in settles:
                row.settle_ratio_low, row.settle_ratio, row.settle_ratio_high = meters.paired_ratio(
                    settles[role], settles[STOCK]
                )


def _ratio(a: float | None, b: float | None) -> float | None:
    return a / b if a is not None and b else None


def warmed_up(task: Task, settings: Settings, blank: Row) -> tuple[list[Contender], dict[str, Row], dict[str, WarmUp]]:
    """The contenders with nothing left to compile, and by role each one's row, made from `blank`, and its warm-up."""
    if settings.compile_rounds:
        compiler.pay_one_off_costs(task, settings)
    runners, rows, warm_ups = [], {}, {}
    # Other processes may be compiling on the same GPU, so each model is made late and cached memory is given back.
    for role in roles(task):
        runners.append(runner := contender(role, task, settings))
        columns, warm_up = _warm_up(runner)
        torch.cuda.empty_cache()
        rows[runner.role] = replace(blank, contender=runner.role, backend=backend_of(runner.role, settings), **columns)
        if warm_up:
            warm_ups[runner.role] = warm_up
    return runners, rows, warm_ups


def measure(
    task: Task, settings: Settings, runners: list[Contender], rows: dict[str, Row], warm_ups: dict[str, WarmUp]
) -> list[Row]:
    """Completes what `warmed_up` began. `runners` is emptied."""
    # Eager needs the most memory, so it has waited until every other process is paused.
    rows[EAGER].run_peak_mem = _eagers_run_peak(next(runner for runner in runners if runner.role == EAGER)) / GB
    # A full collection of what the compilers left would land in somebody's sample.
    gc.freeze()
    try:
        samples = meters.interleave(runners, settings.repeat)
    finally:
        gc.unfreeze()
    steps = {role: [sample.step for sample in times] for role, times in samples.items()}
    backwards = {role: [sample.backward for sample in times] for role, times in samples.items()}
    memory = {runner.role: meters.memory(runner) for runner in runners}
    calls = {runner.role: meters.python_calls(runner) for runner in runners}
    run_peak = {role: max(row.run_peak_mem or 0, memory[role].peak / GB) for role, row in rows.items()}

    baseline = STOCK if STOCK in rows else EAGER
    for role, row in rows.items():
        row.baseline, row.python_calls = baseline, calls[role]
        row.abs_latency = 1e3 * statistics.median(steps[role])
        row.speedup = meters.paired_ratio(steps[EAGER], steps[role])[1]
        row.step_speedup_low, row.step_speedup, row.step_speedup_high = meters.paired_ratio(
            steps[baseline], steps[role]
        )
        row.eager_peak_mem, row.dynamo_peak_mem = memory[EAGER].peak / GB, memory[role].peak / GB
        row.compression_ratio = _ratio(memory[EAGER].peak, memory[role].peak)
        row.peak_ratio = _ratio(memory[role].peak, memory[baseline].peak)
        row.run_peak_mem, row.run_peak_ratio = run_peak[role], _ratio(run_peak[role], run_peak[baseline])
        if role == LIMIT:  # one graph, with no backward of its own
            continue
        row.backward_latency = 1e3 * statistics.median(backwards[role])
        row.backward_speedup_low, row.backward_speedup, row.backward_speedup_high = meters.paired_ratio(
            backwards[baseline], backwards[role]
        )
        row.held_mem, row.held_ratio = memory[role].held / GB, _ratio(memory[role].held, memory[baseline].held)
    runners.clear()
    steady = {role: statistics.median(times) for role, times in steps.items()}
    first = {role: warm_up.until_settled(steady[role]) for role, warm_up in warm_ups.items()}
    fill_compile_times(rows, _cold_compiles(task, settings, first), steady)
    return list(rows.values())
