"""Time and memory of every contender on one task, in one process."""

import gc
import math
import statistics
import sys
import time
from dataclasses import replace
from typing import Any

import torch

from models import compiler, meters
from models.contenders import EAGER, LIMIT, STOCK, TESTED, Contender, backend_of, contender, roles
from models.rows import Row
from models.settings import Settings
from models.task import Task

EAGER_WARMUP = 2
GB = 1e9


def warmup_steps(task: Task, settings: Settings) -> int:
    """lazybwd settles by forwards, so `settings.warmup` counts those.

    The last of them begins a whole step, because a plan has to meet both a missing `.grad` and an existing one.
    A second batch shape makes Dynamo compile a dynamic region, which then has to settle by itself.
    """
    return math.ceil((settings.warmup - 1) / task.micro_batches) + task.cycle


def _python_blocks() -> int:
    gc.collect()
    return sys.getallocatedblocks()


def _warm_up(runner: Contender) -> dict[str, Any]:
    """Take a contender from cold caches to its steady state, and return the columns that tell of it."""
    if runner.role == EAGER:
        meters.time_steps(runner, EAGER_WARMUP * runner.task.cycle)
        return {}
    before = compiler.counts()
    if not runner.settings.compile_rounds:
        with compiler.own_dynamo_state():
            meters.time_steps(runner, warmup_steps(runner.task, runner.settings))
        return dict(compiler.counts_since(before))
    with compiler.cold_caches(), compiler.own_dynamo_state():
        blocks = _python_blocks()
        start = time.perf_counter()
        first = meters.time_steps(runner, 1).step
        for _ in range(warmup_steps(runner.task, runner.settings) - 1):
            runner.step()
        seconds = meters.clock(runner.device) - start
        blocks = _python_blocks() - blocks
    columns = {"compilation_latency": first, "warmup_latency": seconds, "python_blocks": blocks}
    return columns | compiler.counts_since(before)


def _cold_compiles(task: Task, settings: Settings, first: dict[str, float]) -> dict[str, list[float]]:
    """`first` is the round of the warm-up, which lazybwd leads. Whoever leads pays for imports, so they take turns."""
    seconds = {role: [first[role]] for role in (TESTED, STOCK)}
    for lap in range(1, settings.compile_rounds):
        for role in (STOCK, TESTED) if lap % 2 else (TESTED, STOCK):
            torch.compiler.reset()
            runner = contender(role, task, settings)
            gc.collect()
            with compiler.cold_caches(), compiler.own_dynamo_state():
                seconds[role].append(meters.time_steps(runner, 1).step)
    return seconds


def _ratio(a: float | None, b: float | None) -> float | None:
    return a / b if a is not None and b else None


def warmed_up(task: Task, settings: Settings, blank: Row) -> tuple[list[Contender], dict[str, Row]]:
    """The contenders in their steady state, and by role a row for each, filled in from `blank`."""
    if settings.compile_rounds:
        compiler.pay_one_off_costs(task, settings)
    runners = [contender(role, task, settings) for role in roles(task)]
    rows = {
        runner.role: replace(
            blank, contender=runner.role, backend=backend_of(runner.role, settings), **_warm_up(runner)
        )
        for runner in runners
    }
    return runners, rows


def measure(task: Task, settings: Settings, runners: list[Contender], rows: dict[str, Row]) -> list[Row]:
    """Completes what `warmed_up` began. `runners` is emptied."""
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
        if role == LIMIT:  # one graph, with no backward of its own
            continue
        row.backward_latency = 1e3 * statistics.median(backwards[role])
        row.backward_speedup_low, row.backward_speedup, row.backward_speedup_high = meters.paired_ratio(
            backwards[baseline], backwards[role]
        )
        row.held_mem, row.held_ratio = memory[role].held / GB, _ratio(memory[role].held, memory[baseline].held)
    runners.clear()
    if baseline == STOCK and settings.compile_rounds:
        seconds = _cold_compiles(task, settings, {role: row.compilation_latency or 0 for role, row in rows.items()})
        for role, times in seconds.items():
            row = rows[role]
            row.compilation_latency = statistics.median(times)
            row.compile_ratio_low, row.compile_ratio, row.compile_ratio_high = meters.paired_ratio(
                times, seconds[STOCK]
            )
    return list(rows.values())
