"""Run workloads, each in its own process, so that a crash costs one row."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

from models import isolate, suites
from models.rows import Row
from models.settings import Settings
from models.trainers import catalog
from models.turns import Turn


def run_here(name: str, settings: Settings, accuracy: bool, blank: Row) -> list[Row]:
    turn = Turn(settings.sharing)
    # Imported late: only the child processes need the compiler.
    from models import performance
    from models.accuracy import check

    task = suites.find(name).prepare(settings)
    blank = replace(blank, batch_size=task.batch_size)
    if accuracy:
        return check(task, settings, blank)
    warm = performance.warmed_up(task, settings, blank)
    turn.wait_until_alone()
    return performance.measure(task, settings, *warm)


def run_apart(name: str, settings: Settings, accuracy: bool, log: Path | None = None) -> list[Row]:
    workload = suites.find(name)
    blank = Row(settings.device, name, suite=workload.suite, group=workload.group, flags=settings.flags)
    blank.contender, blank.backend = "tested", settings.backend
    try:
        arguments = (name, settings, accuracy, blank)
        return isolate.call("models.runner:run_here", *arguments, timeout=settings.timeout, log=log)
    except isolate.ProcessFailed as failure:
        tqdm.write(failure.tail(name), file=sys.stderr)
        verdict = failure.status if accuracy else ""
        return [replace(blank, status=failure.status, reason=failure.reason, accuracy=verdict)]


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
