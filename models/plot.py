"""Performance rows as a picture: one line a workload, one panel a measure."""

import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, NullLocator

from models.rows import Row
from models.table import by_workload, label, rewrites

PANELS = {
    "step_speedup": "Step speedup\n(right is better)",
    "backward_speedup": "Backward speedup\n(right is better)",
    "shown_peak_ratio": "Peak memory\n(left is better)",
    "compile_ratio": "Cold compile time\n(left is better)",
}
STYLES = {
    "eager": ("#999999", "x", -0.2),
    "by hand": ("#e69f00", "s", 0.2),
    "limit": ("#009e73", "D", 0.2),
    "tested": ("#0072b2", "o", 0.0),
}
"""Colour, marker and offset from the workload's line."""
REWRITE_STYLES = (("#d55e00", "^", 0.2), ("#cc79a7", "v", -0.3), ("#000000", "+", 0.35))
PALE = 0.35


def plot(rows: Iterable[Row], path: Path) -> None:
    results = by_workload(rows)
    figure = Figure(figsize=(13, 1.9 + 0.32 * len(results)), layout="constrained")
    panels = figure.subplots(1, len(PANELS), sharey=True)
    legend, styles = {}, dict(zip(rewrites(results), itertools.cycle(REWRITE_STYLES))) | STYLES
    for axes, (column, title) in zip(panels, PANELS.items()):
        axes.axvline(1, color="black", linewidth=0.8)
        for line, result in enumerate(results):
            for contender, (colour, marker, offset) in styles.items():
                row = result.get(contender)
                if row is None or contender == row.baseline or not (value := getattr(row, column)):
                    continue
                low, high = (getattr(row, f"{column}_{end}", None) or value for end in ("low", "high"))
                is_pale = column == "shown_peak_ratio" and row.has_only_steady_peak
                style: dict[str, Any] = {
                    "color": colour,
                    "fmt": marker,
                    "markersize": 5,
                    "alpha": PALE if is_pale else 1,
                }
                bar = axes.errorbar(value, line + offset, xerr=[[value - low], [high - value]], **style)
                legend[row.backend if contender == "tested" else contender] = bar
        axes.set_title(title, fontsize=10)
        axes.set_xscale("log", base=2)
        left, right = axes.get_xlim()
        axes.set_xlim(min(left, 0.48), max(right, 2.1))
        axes.xaxis.set_major_locator(LogLocator(base=2, numticks=7))
        axes.xaxis.set_major_formatter(FormatStrFormatter("%g"))
        axes.xaxis.set_minor_locator(NullLocator())
        axes.grid(alpha=0.25)
    panels[0].set_yticks(range(len(results)), [_line_label(result["tested"]) for result in results])
    panels[0].set_ylim(len(results) - 0.5, -0.5)
    caption = "Against stock, unless marked. Bars are quartiles. A peak is the whole run's, or if pale a steady step's."
    figure.suptitle(caption, fontsize=11)
    if legend:
        figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=len(legend))
    figure.savefig(path, dpi=110)


def _line_label(row: Row) -> str:
    if row.status != "ok":
        return f"{label(row)} [{row.status}]"
    return label(row) + (" [against eager]" if row.baseline == "eager" else "")
