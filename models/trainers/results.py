"""A job's runs as rows."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace

from lazybwd.core.options import BACKENDS
from models.contenders import EAGER, STOCK, TESTED, backend_of
from models.meters import paired_ratio
from models.performance import GB
from models.rows import Row
from models.settings import Settings
from models.trainers.contest import Run, WarmRun
from models.trainers.messages import Step
from models.trainers.steps import break_even, first_settled, last_moved, seconds, settle_seconds, steps_at_stocks_speed

FEWEST_SAMPLES = 3
_COUNTS = (
    "unique_graphs",
    "graph_breaks",
    "fallbacks",
    "plans",
    "variants",
    "replays",
    "copies",
    "chunked_forwards",
    "rows_skipped",
)


def objection(runs: dict[str, Run], window: slice, settings: Settings) -> str | None:
    """Why these runs cannot be compared, if they cannot."""
    for role, run in runs.items():
        if run.trained != runs[EAGER].trained:
            return f"{role}: trained on {run.trained}, and eager on {runs[EAGER].trained}"
        if role != EAGER and not last_moved(run.steps):
            return f"{role}: compiled nothing"
        if role == TESTED and settings.backend in BACKENDS and not run.ending.counts["regions"]:
            return f"{role}: no compile reached lazybwd"
    if len(runs[EAGER].steps[window]) < min(FEWEST_SAMPLES, settings.repeat):
        role = max(runs, key=lambda role: last_moved(runs[role].steps))
        return f"{role}: still compiled in step {window.start}, which leaves too few to time: raise --settling-steps"
    return None


def _share(amount: float | None, whole: float | None) -> float | None:
    return amount / whole if amount is not None and whole else None


def _positive(time: float) -> float | None:
    """Noise can outweigh a very short compile. No figure is then better than a negative one."""
    return time if time > 0 else None


def _start_seconds(steps: Sequence[Step], role: str, runs: dict[str, Run], window: slice) -> float:
    """What compiling or loading adds. Steps that lazybwd still takes at stock's speed are neither."""
    own, stocks = (statistics.median(seconds(runs[each].steps[window])) for each in (role, STOCK))
    slow = steps_at_stocks_speed(steps, runs[role].steps[window])
    return settle_seconds(steps, own, runs[EAGER].steps, window) - min(slow, last_moved(steps)) * (stocks - own)


def rows(runs: dict[str, Run], window: slice, blank: Row, settings: Settings) -> dict[str, Row]:
    samples = {role: seconds(run.steps[window]) for role, run in runs.items()}
    steady = {role: statistics.median(times) for role, times in samples.items()}
    settle = {role: settle_seconds(run.steps, steady[role], runs[EAGER].steps, window) for role, run in runs.items()}
    peak = {role: run.ending.steady_peak / GB for role, run in runs.items()}
    run_peak = {role: run.ending.run_peak / GB for role, run in runs.items()}
    made = {}
    for role, run in runs.items():
        row = made[role] = replace(blank, contender=role, backend=backend_of(role, settings), baseline=STOCK)
        row.padding = run.padding
        row.steady_steps, row.abs_latency = len(samples[role]), 1e3 * steady[role]
        row.throughput = run.trained / len(run.steps) / steady[role]
        over_stock, over_eager = (paired_ratio(samples[other], samples[role]) for other in (STOCK, EAGER))
        row.step_speedup_low, row.step_speedup, row.step_speedup_high = over_stock
        row.speedup_low, row.speedup, row.speedup_high = over_eager
        row.eager_peak_mem, row.dynamo_peak_mem = peak[EAGER], peak[role]
        row.compression_ratio, row.peak_ratio = _share(peak[EAGER], peak[role]), _share(peak[role], peak[STOCK])
        row.run_peak_mem, row.run_peak_ratio = run_peak[role], _share(run_peak[role], run_peak[STOCK])
        if role == EAGER:
            continue
        for name in (*_COUNTS, "deferred_forwards"):
            setattr(row, name, run.ending.counts[name])
        row.weight_distance, row.kernels = run.weight_distance, run.kernels
        row.compilation_latency = run.steps[0].seconds
        row.compile_ratio = run.steps[0].seconds / runs[STOCK].steps[0].seconds
        row.settle_latency = _positive(_start_seconds(run.steps, role, runs, window))
        row.settle_ratio = _share(row.settle_latency, _positive(settle[STOCK]))
        row.last_compile_step = last = last_moved(run.steps)
        row.break_even_eager = break_even(settle[role], steady[EAGER], over_eager, last)
        if role != STOCK:
            row.break_even = break_even(settle[role] - settle[STOCK], steady[STOCK], over_stock, last)
        if role == TESTED:
            row.settled_step = first_settled(run.steps, run.steps[window])
    return made


def add_warm_start(
    made: dict[str, Row], rounds: Sequence[Mapping[str, WarmRun]], runs: dict[str, Run], window: slice
) -> None:
    """A full garbage collection takes up to 0.4 s in these jobs, so it can move a short start's ratio by a tenth."""
    times = {role: [_start_seconds(warm[role].steps, role, runs, window) for warm in rounds] for role in rounds[0]}
    for role, samples in times.items():
        row = made[role]
        row.warm_latency = _positive(statistics.median(samples))
        row.warm_kernels = sum(warm[role].kernels or 0 for warm in rounds)
        if min(*samples, *times[STOCK]) > 0:
            row.warm_ratio_low, row.warm_ratio, row.warm_ratio_high = paired_ratio(samples, times[STOCK])
