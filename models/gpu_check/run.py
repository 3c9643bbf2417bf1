"""Runs one part, and keeps its results in a folder from which a later call goes on."""

import importlib.util
import os
import re
import time
from collections.abc import Sequence
from dataclasses import replace
from multiprocessing.pool import ThreadPool
from pathlib import Path

from models import isolate, runner
from models.gpu_check.parts import Job, Part
from models.report import merge
from models.rows import Row, read_csv, write_csv
from models.settings import Settings, Sharing
from models.table import label

ROOT = Path(__file__).parents[2]
PASSED = "passed"
TIMING_SHARE = 0.2
"""The end of a part's time is kept for timing the workloads that have compiled."""


def share_cores(processes: int) -> None:
    """Each process would otherwise start a compile worker for every core."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(max(1, (os.cpu_count() or 1) // processes))


def verdict_of_tests(folder: Path) -> str | None:
    path = folder / "tests.txt"
    return path.read_text().strip() if path.exists() else None


def run_tests(folder: Path, device: str, processes: int, seconds: float, chosen: str | None) -> None:
    """All or nothing: unless they have all passed, they all run again."""
    if (verdict_of_tests(folder) or "").startswith(f"{PASSED}:"):
        return
    os.environ["LAZYBWD_TEST_DEVICE"] = device
    arguments = [str(ROOT / "tests" / "gpu"), "-m", "gpu", "-v", "--tb=short", "-p", "no:cacheprovider"]
    arguments += ["-k", chosen] if chosen else []
    if processes > 1 and importlib.util.find_spec("xdist"):
        arguments += ["-n", str(processes), "--dist", "worksteal"]
        share_cores(processes)
    log = folder / "logs" / "tests.log"
    try:
        status = isolate.call("pytest:main", arguments, timeout=seconds, log=log)
    except isolate.ProcessFailed as failure:
        verdict = f"{failure.status}: {failure.reason}"
    else:
        counts = re.findall(r"^=+ (.*\d.* in [\d.]+s.*?) =+$", log.read_text(errors="replace"), re.MULTILINE)
        outcome = "failed" if status else f"{PASSED} in part" if chosen else PASSED
        verdict = f"{outcome}: {', '.join(counts[-1:])}"
    (folder / "tests.txt").write_text(verdict + "\n")


def rows_of(part: Part, folder: Path) -> list[Row]:
    path = folder / f"{part.name}.csv"
    return read_csv(path) if path.exists() else []


def unfinished(part: Part, base: Settings, folder: Path) -> list[Job]:
    done = {(row.name, row.flags) for row in rows_of(part, folder) if row.status == "ok"}
    return [job for job in part.jobs if (job.workload, replace(base, **job.settings).flags) not in done]


def run_jobs(part: Part, jobs: Sequence[Job], base: Settings, folder: Path, processes: int, seconds: float) -> None:
    deadline, rows = time.monotonic() + seconds, rows_of(part, folder)
    sharing = Sharing(str(folder / "logs" / "lock"), deadline - (0 if part.accuracy else TIMING_SHARE * seconds))

    def run(job: Job) -> list[Row]:
        left = deadline - time.monotonic()
        settings = replace(base, **job.settings, timeout=left, sharing=sharing)
        log = folder / "logs" / f"{part.name}-{job.workload}.log"
        return runner.run_apart(job.workload, settings, part.accuracy, log) if left > 0 else []

    share_cores(min(processes, len(jobs)))
    with ThreadPool(processes) as pool:
        for finished in filter(None, pool.imap_unordered(run, jobs)):
            rows = merge([rows, finished])
            write_csv(rows, folder / f"{part.name}.csv")
            print(f"  {label(finished[0])}: {finished[0].status}", flush=True)
