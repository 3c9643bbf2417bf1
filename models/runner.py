"""Run workloads one after another, each in its own process, so that a crash costs one row."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tqdm import tqdm

from models import isolate, suites
from models.rows import Row
from models.settings import Settings

LOG_LINES = 30


def run_here(name: str, settings: Settings, accuracy: bool, blank: Row) -> list[Row]:
    # Imported late: only the child processes need the compiler.
    from models.accuracy import check
    from models.performance import measure

    task = suites.find(name).prepare(settings)
    return (check if accuracy else measure)(task, settings, replace(blank, batch_size=task.batch_size))


def run(names: Sequence[str], settings: Settings, accuracy: bool = False) -> Iterator[list[Row]]:
    """The rows of each workload, as it ends."""
    with tqdm(names, unit="model") as progress:
        for name in progress:
            progress.set_description(name)
            workload = suites.find(name)
            blank = Row(settings.device, name, suite=workload.suite, group=workload.group, flags=settings.flags)
            blank.contender, blank.backend = "tested", settings.backend
            try:
                yield isolate.call("models.runner:run_here", name, settings, accuracy, blank, timeout=settings.timeout)
            except isolate.ProcessFailed as failure:
                tail = failure.log.splitlines()[-LOG_LINES:]
                progress.write("\n".join([*tail, f"{name}: {failure.reason}"]), file=sys.stderr)
                verdict = failure.status if accuracy else ""
                yield [replace(blank, status=failure.status, reason=failure.reason, accuracy=verdict)]
