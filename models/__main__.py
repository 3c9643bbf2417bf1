"""Compare eager, stock Inductor and lazybwd on real models, for speed and memory or for accuracy."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from models import runner, suites
from models.report import publish
from models.rows import Row, write_csv
from models.settings import Settings, add_job_flags, add_model_flags, add_process_flags, base_parser, positive, regex
from models.table import markdown
from models.task import Workload
from models.trainers import catalog, commands

LISTED: list[Workload | catalog.Job] = [*suites.WORKLOADS.values(), *catalog.JOBS.values()]


def make_parser() -> argparse.ArgumentParser:
    parser = base_parser("models", __doc__)
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--performance", action="store_true", help="measure time and memory (the default)")
    kind.add_argument("--accuracy", action="store_true", help="check outputs and gradients against fp64 eager")
    add = parser.add_argument
    add(
        "--only",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="a listed workload; any timm name; any Hugging Face model type, repository, folder or config file "
        "(timm:NAME or hf:NAME says which); MODULE:FUNCTION, a function from Settings to a Task; or the path of a "
        "training script that takes the flags of those in models/trainers/jobs",
    )
    add("--suite", nargs="+", action="extend", choices=[*suites.SUITES, catalog.SUITE], help="keep to these suites")
    add("-k", "--filter", action="append", type=regex, help="run the listed workloads that match this regex")
    add("-x", "--exclude", action="append", type=regex, default=[], help="skip those that match this regex")
    add("--list", action="store_true", help="list the workloads, marking those that would run, and stop")
    add("--output", type=Path, help="the CSV (results/performance.csv or accuracy.csv); table and plot go beside it")
    add_process_flags(parser)
    rounds = "cold compiles of a workload to time, or warm starts of a job (%(default)s)"
    add("--compile-rounds", type=positive, default=Settings.compile_rounds, help=rounds)
    add_job_flags(parser)
    add_model_flags(parser)
    return parser


def select(flags: argparse.Namespace) -> list[str]:
    if flags.only:
        workloads = {name: catalog.find(name) or suites.find(name) for name in flags.only}
    elif flags.filter:
        workloads = {workload.name: workload for workload in LISTED}
    else:
        groups = suites.ACCURACY_GROUPS if flags.accuracy else suites.PERFORMANCE_GROUPS
        asked_for = [catalog.Job.group] if flags.suite else []  # Training jobs are too long for a plain run.
        workloads = {workload.name: workload for workload in LISTED if workload.group in (*groups, *asked_for)}
    return [
        name
        for name, workload in workloads.items()
        if (not flags.suite or workload.suite in flags.suite)
        and (not flags.filter or any(pattern.search(workload.name) for pattern in flags.filter))
        and not any(pattern.search(workload.name) for pattern in flags.exclude)
    ]


def without_refused_jobs(names: list[str], flags: argparse.Namespace, parser: argparse.ArgumentParser) -> list[str]:
    """A training job that cannot take these flags is an error, unless a pattern merely matched it among others."""
    others = [name for name in names if not catalog.find(name)]
    reason = "training jobs have no --accuracy" if flags.accuracy else commands.refusal(Settings.from_flags(flags))
    if others == names or not reason:
        return names
    if flags.only or flags.suite or not others:
        parser.error(reason)
    print(f"Leaving out the training jobs: {reason}", file=sys.stderr)
    return others


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser()
    flags = parser.parse_args(argv)
    names = without_refused_jobs(select(flags), flags, parser)
    if flags.list:
        table = [["*" * (w.name in names), w.name, w.suite, w.group] for w in LISTED]
        print(markdown(["Runs", "Workload", "Suite", "Group"], table))
        return 0
    if not names:
        parser.error("no workload matches: --list shows them")
    output = flags.output or Path("results", "accuracy.csv" if flags.accuracy else "performance.csv")
    if output.suffix != ".csv":
        parser.error("--output must end in .csv")
    rows: list[Row] = []
    for finished in runner.run(names, Settings.from_flags(flags), flags.accuracy, output.with_suffix("")):
        rows += finished
        write_csv(rows, output)  # at once, so that an interrupted run keeps what it has
    publish(rows, output)
    print(f"Wrote {output}", file=sys.stderr)
    return int(any(row.status != "ok" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
