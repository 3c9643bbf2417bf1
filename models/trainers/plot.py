"""The jobs' speed and peak memory against stock, as bars."""

from collections.abc import Iterable
from pathlib import Path

from matplotlib.figure import Figure

from models.contenders import TESTED
from models.plot import STYLES
from models.rows import Row
from models.table import label
from models.trainers.catalog import JOBS


def plot_jobs(rows: Iterable[Row], path: Path) -> None:
    measured = (row for row in rows if row.contender == TESTED and row.step_speedup)
    jobs = sorted(measured, key=lambda row: row.step_speedup or 0)
    titles = [JOBS[row.name].title if row.name in JOBS and not row.flags else label(row) for row in jobs]
    figure = Figure(figsize=(9, 0.9 + 0.27 * len(jobs)), layout="constrained")
    speed, peak = figure.subplots(1, 2, sharey=True)
    panels = (
        (speed, "Speed against stock (longer is better)", "{:.2f}x", [row.step_speedup or 0 for row in jobs]),
        (peak, "Peak memory (shorter is better)", "{:.2f}", [row.shown_peak_ratio or 0 for row in jobs]),
    )
    for axes, title, form, values in panels:
        axes.barh(titles, values, color=STYLES[TESTED][0])
        for line, value in enumerate(values):
            axes.annotate(form.format(value), (0, line), (4, 0), textcoords="offset points", color="white", va="center")
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_title(title, fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    quartiles = [row.step_speedup_low or 0 for row in jobs], [row.step_speedup_high or 0 for row in jobs]
    speed.hlines(titles, *quartiles, color="black", linewidth=1)
    figure.savefig(path, dpi=100)
