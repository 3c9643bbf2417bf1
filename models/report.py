"""Make the table and the plot again from CSV files. A workload in a later file replaces the same in an earlier one."""

import argparse
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from models.rows import Row, read_csv, write_csv
from models.table import accuracy_table, performance_table
from models.trainers import catalog
from models.trainers.table import LEGEND, jobs_table


def merge(runs: Iterable[list[Row]]) -> list[Row]:
    merged: dict[tuple[str, str, str, bool], list[Row]] = {}
    for rows in runs:
        latest: dict[tuple[str, str, str, bool], list[Row]] = {}
        for row in rows:
            latest.setdefault((row.dev, row.name, row.flags, bool(row.accuracy)), []).append(row)
        merged.update(latest)
    return [row for rows in merged.values() for row in rows]


def publish(rows: list[Row], beside: Path) -> None:
    """Print the tables, and write them (.md) and the plots (.png) under this file's name."""
    measured, checked = [row for row in rows if not row.accuracy], [row for row in rows if row.accuracy]
    jobs = [row for row in measured if row.suite == catalog.SUITE]
    others = [row for row in measured if row.suite != catalog.SUITE]
    tables = [jobs_table(jobs), LEGEND] if jobs else []
    tables += [make(part) for make, part in ((performance_table, others), (accuracy_table, checked)) if part]
    print("\n\n".join(tables))
    beside.parent.mkdir(parents=True, exist_ok=True)
    beside.with_suffix(".md").write_text("\n\n".join(tables) + "\n")
    if measured:
        from models.plot import plot  # matplotlib is slow to import

        plot(measured, beside.with_suffix(".png"))
    if jobs:
        from models.trainers.plot import plot_jobs

        plot_jobs(jobs, beside.with_name(f"{beside.stem}-jobs.png"))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m models.report", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="CSV")
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("results/report.csv"),
        help="the merged CSV (%(default)s); table and plot go beside it",
    )
    flags = parser.parse_args(argv)
    try:
        rows = merge(map(read_csv, flags.files))
    except (OSError, ValueError) as error:
        parser.error(str(error))
    write_csv(rows, flags.output.with_suffix(".csv"))
    publish(rows, flags.output)
    return 0


if __name__ == "__main__":
    sys.exit(main())
