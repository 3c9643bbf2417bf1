"""Run workloads, each in its own process, so that a crash costs one row."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

from models import isolate, suites
from models.rows import Row
from models.settings import Settings
from models.trainers import catalog


def run_here(
    name: str, settings: Settings, accuracy: bool, blank: Row, before_timing: Callable[[], None] | None = None
) -> list[Row]:
    # Imported late: only the child processes need the compiler.
    from models import performance
    from models.accuracy import check

    task = suites.find(name).prepare(settings)
    blank = replace(blank, batch_size=task.batch_size)
    if accuracy:
        return check(task, settings, blank)
    warm = performance.warmed_up(task, settings, blank)
    if before_timing:
        before_timing()
    return performance.measure(task, settings, *warm)


def blank_row(name: str, settings: Settings) -> Row:
    workload = suites.find(name)
    row = Row(settings.device, name, suite=workload.suite, group=workload.group, flags=settings.flags)
    return replace(row, contender="tested", backend=settings.backend)


def failed_row(blank: Row, accuracy: bool, failure: isolate.ProcessFailed) -> Row:
    return replace(blank, status=failure.status, reason=failure.reason, accuracy=failure.status if accuracy else "")


def run_apart(name: str, settings: Settings, accuracy: bool) -> list[Row]:
    blank = blank_row(name, settings)
    try:
        return isolate.call("models.runner:run_here", name, settings, accuracy, blank, timeout=settings.timeout)
    except isolate.ProcessFailed as failure:
        tqdm.write(failure.tail(name), file=sys.stderr)
        return [failed_row(blank, accuracy, failure)]


def run(names: Sequence[str], settings: Settings, accuracy: bool, logs: Path) -> Iterator[list[Row]]:
    """The rows of each workload, one after another. Each training job gets a folder in `logs`."""
    with tqdm(names, unit="model") as progress:
        for name in progress:
            progress.set_description(name)
            if job := catalog.find(name):
                from models.trainers.measure import measure  # It imports the compiler.

                yield measure(job, settings, logs / job.name)
            else:
                yield run_apart(name, settings, accuracy)
