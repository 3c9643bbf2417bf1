"""Rows as Markdown tables."""

import statistics
from collections.abc import Iterable, Sequence

from models.rows import Row

MIB_PER_GB = 1e9 / 2**20
Result = dict[str, Row]
"""One workload's rows, by contender."""
USUAL = ("eager", "stock", "tested", "by hand", "limit")
"""Any other contender is one of its workload's rewrites."""

STEADY_MARK = "†"
PEAK_LEGEND = (
    "A peak is that of the whole run from a cold start, evaluation included. "
    f"One marked {STEADY_MARK} is only that of a steady step."
)
LEGEND = (
    "Step and backward are speedups (higher is better). Memory and compile time are shares of the baseline's (lower is "
    f"better). A time is the median over rounds, then the quartiles. {PEAK_LEGEND}"
)


def markdown(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    """Padded, so that it reads in a terminal too."""
    cells = [[cell.replace("|", "\\|") for cell in line] for line in (header, *lines)]
    widths = [max(3, *map(len, column)) for column in zip(*cells)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in cells)


def by_workload(rows: Iterable[Row]) -> list[Result]:
    results: dict[tuple[str, str, str], Result] = {}
    for row in rows:
        results.setdefault((row.dev, row.name, row.flags), {})[row.contender] = row
    return list(results.values())


def rewrites(results: Iterable[Result]) -> list[str]:
    return list(dict.fromkeys(name for result in results for name in result if name not in USUAL))


def label(row: Row) -> str:
    extras = " ".join(word for word in (row.dev if row.dev != "cpu" else "", row.flags) if word)
    return f"{row.name} ({extras})" if extras else row.name


def notes(row: Row) -> str:
    counts = {"graph breaks": row.graph_breaks, "fallbacks": row.fallbacks, "replays": row.replays}
    words = [f"{row.status}: {row.reason}"] if row.status != "ok" else []
    words += [f"{name}: {count}" for name, count in counts.items() if count]
    return "; ".join(words + ([f"ran {row.backend}"] if row.backend != "lazybwd" else []))


def _number(value: float | None, suffix: str = "") -> str:
    return "" if value is None else f"{value:.2f}{suffix}"


def _count(value: int | None) -> str:
    return "" if value is None else str(value)


def spread(median: float | None, low: float | None, high: float | None) -> str:
    return "" if median is None else f"{median:.2f}x ({low:.2f}-{high:.2f})"


def share(ratio: float | None, amount: float | None, unit: str, scale: float = 1) -> str:
    if amount is None:
        return ""
    return f"{amount * scale:.1f} {unit}" if ratio is None else f"{ratio:.2f} ({amount * scale:.1f} {unit})"


def _mark_steady(cell: str, *rows: Row) -> str:
    return cell + STEADY_MARK if cell and any(row.has_only_steady_peak for row in rows) else cell


def peak_memory(row: Row) -> str:
    return _mark_steady(share(row.shown_peak_ratio, row.shown_peak_mem, "MiB", MIB_PER_GB), row)


def compile_time(latency: float | None, ratio: float | None, low: float | None, high: float | None) -> str:
    seconds = share(None, latency, "s")
    return seconds if ratio is None else f"{ratio:.2f} ({low:.2f}-{high:.2f}), {seconds}"


def _other(row: Row | None) -> str:
    if row is None:
        return ""
    peak = _mark_steady(_number(row.shown_peak_ratio), row)
    return " / ".join(filter(None, [_number(row.step_speedup, "x"), peak, _number(row.held_ratio)]))


def _performance_line(result: Result, others: list[str]) -> list[str]:
    row = result["tested"]
    return [
        label(row),
        f"{row.baseline}, {result[row.baseline].abs_latency:.4g} ms" if row.baseline else "",
        spread(row.step_speedup, row.step_speedup_low, row.step_speedup_high),
        spread(row.backward_speedup, row.backward_speedup_low, row.backward_speedup_high),
        peak_memory(row),
        share(row.held_ratio, row.held_mem, "MiB", MIB_PER_GB),
        compile_time(row.compilation_latency, row.compile_ratio, row.compile_ratio_low, row.compile_ratio_high),
        compile_time(row.settle_latency, row.settle_ratio, row.settle_ratio_low, row.settle_ratio_high),
        _other(result.get("eager") if row.baseline != "eager" else None),
        _other(result.get("by hand") or result.get("limit")),
        *(_other(result.get(name)) for name in others),
        notes(row),
    ]


def _mean_line(group: str, rows: list[Row], others: list[str]) -> list[str]:
    def mean(column: str, suffix: str = "") -> str:
        values = [getattr(row, column) for row in rows]
        return _number(statistics.geometric_mean(values), suffix) if all(values) else ""

    speed = [mean("step_speedup", "x"), mean("backward_speedup", "x")]
    shares = [
        _mark_steady(mean("shown_peak_ratio"), *rows),
        mean("held_ratio"),
        mean("compile_ratio"),
        mean("settle_ratio"),
    ]
    return [f"**{group}**, geometric mean of {len(rows)}", rows[0].baseline, *speed, *shares, *[""] * (3 + len(others))]


def performance_table(rows: Iterable[Row]) -> str:
    header = ["Workload", "Baseline", "Step", "Backward", "Peak memory", "Held for backward", "Cold compile"]
    header += ["Compile to steady state", "Eager: step / peak / held", "By hand or limit: step / peak / held"]
    results = by_workload(rows)
    others = rewrites(results)
    header += [*(f"{name}: step / peak / held" for name in others), "Notes"]
    groups: dict[str, list[Row]] = {}
    for row in (result["tested"] for result in results):
        if row.status == "ok" and row.group in ("layouts", "control", "higher_order"):
            groups.setdefault(label(Row(row.dev, row.group, flags=row.flags)), []).append(row)
    lines = [_performance_line(result, others) for result in results]
    lines += [_mean_line(group, members, others) for group, members in groups.items() if len(members) > 1]
    return f"{markdown(header, lines)}\n\n{LEGEND}"


def _accuracy_line(row: Row) -> list[str]:
    counts = map(_count, (row.chunked_forwards, row.rows_skipped))
    return [label(row), row.accuracy, _number(row.error_ratio), *counts, notes(row)]


def accuracy_table(rows: Iterable[Row]) -> str:
    header = ["Workload", "Accuracy", "Worst error / allowed", "Chunked forwards", "Rows skipped", "Notes"]
    return markdown(header, map(_accuracy_line, rows))
