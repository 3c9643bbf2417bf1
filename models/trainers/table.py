"""The rows of training jobs as Markdown tables."""

import math
from collections.abc import Callable, Iterable

from models.rows import Row
from models.table import PEAK_LEGEND, by_workload, compile_time, label, markdown, notes, peak_memory, share, spread

STEADY_LEGEND = (
    "Speeds are medians over steady steps, then the quartiles. Peak memory is beyond weights and optimiser state, as a "
    f"share of stock's. {PEAK_LEGEND}"
)
LEGEND = (
    f"{STEADY_LEGEND} A start is the time that compiling or loading adds, as a share of stock's. It has paid off when "
    "faster steps have made up for its extra time. The distance of the last weights from eager's is a share of "
    "eager's whole update, in a run without dropout."
)


def _step(number: float | None) -> str:
    return "-" if number is None else "never" if math.isinf(number) else f"{number:.0f}"


def _throughput(row: Row) -> str:
    return "" if row.throughput is None else f"{row.throughput:,.{1 if row.throughput < 100 else 0}f} {row.unit}/s"


def _against(baseline: str, cell: Callable[[Row], str]) -> Callable[[Row], str]:
    return lambda row: "" if row.contender == baseline else cell(row)


def _notes(row: Row) -> str:
    if row.contender != "tested":
        return f"graph breaks: {row.graph_breaks}" if row.graph_breaks else ""
    counts = {"chunked forwards": row.chunked_forwards, "forwards with lazy logits": row.deferred_forwards}
    counts |= {"rows skipped": row.rows_skipped}
    return "; ".join(filter(None, [notes(row), *(f"{name}: {count}" for name, count in counts.items() if count)]))


def _pays_off(row: Row) -> str:
    return "" if row.break_even_eager is None else f"{_step(row.break_even)} / {_step(row.break_even_eager)}"


def _warm_start(row: Row) -> str:
    ratio = None if row.contender == "stock" or row.warm_ratio_low is None else row.warm_ratio
    words = [compile_time(row.warm_latency, ratio, row.warm_ratio_low, row.warm_ratio_high)]
    words += [] if row.warm_kernels is None else [f"kernels: {row.warm_kernels}"]
    return ", ".join(filter(None, words))


STEADY_COLUMNS: dict[str, Callable[[Row], str]] = {
    "Padding": lambda r: f"{r.padding:.0%}" if r.contender == "eager" and r.padding is not None else "",
    "Speed": _throughput,
    "Against stock": _against("stock", lambda r: spread(r.step_speedup, r.step_speedup_low, r.step_speedup_high)),
    "Against eager": _against("eager", lambda r: spread(r.speedup, r.speedup_low, r.speedup_high)),
    "Peak memory": peak_memory,
}
START_COLUMNS: dict[str, Callable[[Row], str]] = {
    "Distance from eager": lambda r: "" if r.weight_distance is None else f"{r.weight_distance:.1e}",
    "Cold start": lambda r: share(r.settle_ratio, r.settle_latency, "s"),
    "Pays off at step: stock / eager": _pays_off,
    "Warm start": _warm_start,
}


def jobs_table(rows: Iterable[Row], starts: bool = True) -> str:
    """A line for each contender. `starts` adds the columns that need caches of the job's own."""
    columns = STEADY_COLUMNS | (START_COLUMNS if starts else {}) | {"Notes": _notes}
    lines = []
    for result in by_workload(rows):
        for index, row in enumerate(result.values()):
            name = row.backend if row.contender == "tested" else row.contender
            lines.append(["" if index else label(row), name, *(cell(row) for cell in columns.values())])
    return markdown(["Job", "Run", *columns], lines)
