"""One job from start to end: its rows, with its logs and lazybwd's report in a folder."""

import functools
import json
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path

import torch
from tqdm import tqdm

from models import isolate
from models.contenders import STOCK, TESTED
from models.rows import Row
from models.settings import Settings
from models.trainers import results
from models.trainers.catalog import Job
from models.trainers.contest import Contest, Run, WarmRun
from models.trainers.steps import last_moved, steady_window

EXPLANATION = "explain.txt"


def build_headers_here() -> None:
    for shape in ((64,), ()):  # Kernels without vector code have a header of their own.
        torch.compile(lambda x: x.sin(), dynamic=False)(torch.randn(shape))


@functools.cache
def _build_headers(timeout: float) -> None:
    """All of Inductor's caches share its precompiled headers, so whoever compiled first would pay for everybody's."""
    isolate.call("models.trainers.measure:build_headers_here", timeout=timeout)


def _write_steps(runs: Mapping[str, Run | WarmRun], path: Path) -> None:
    path.write_text(json.dumps({role: [asdict(step) for step in run.steps] for role, run in runs.items()}, indent=1))


def _warm_starts(contest: Contest, steps: int) -> list[dict[str, WarmRun]]:
    """`steps` reach the last that compiled in the cold start, which is also the last that loads in a warm one."""
    rounds = []
    for index in range(max(1, contest.settings.compile_rounds)):
        rounds.append(warm := contest.run_again((TESTED, STOCK) if index % 2 else (STOCK, TESTED), steps))
        _write_steps(warm, contest.logs / f"steps-warm-{index + 1}.json")
    return rounds


def measure(job: Job, settings: Settings, logs: Path, own_caches: bool = True) -> list[Row]:
    """Without `own_caches` the job uses the usual ones, so its start may be cold or warm, and it runs only once."""
    blank = Row(settings.device, job.name, suite=job.suite, group=job.group, flags=settings.flags, unit=job.unit)
    made = {TESTED: replace(blank, contender=TESTED, backend=settings.backend)}
    logs.mkdir(parents=True, exist_ok=True)
    try:
        if own_caches and settings.stock == "inductor" and settings.device == "cpu":
            _build_headers(settings.timeout)
        with tempfile.TemporaryDirectory() as scratch:
            contest = Contest(job, settings, Path(scratch), logs, own_caches)
            runs = contest.run()
            (logs / EXPLANATION).write_text(runs[TESTED].ending.explanation + "\n")
            _write_steps(runs, logs / "steps.json")
            window = steady_window((run.steps for run in runs.values()), job.settling(settings))
            if reason := results.objection(runs, window, settings):
                raise isolate.ProcessFailed("fail_to_run", reason, "")
            made = results.rows(runs, window, blank, settings)
            if own_caches:
                needed = max(last_moved(runs[STOCK].steps), last_moved(runs[TESTED].steps))
                results.add_warm_start(made, _warm_starts(contest, needed), runs, window)
                if runs[TESTED].ending.has_dropout:
                    made[TESTED].weight_distance = contest.distance_without_dropout()
    except isolate.ProcessFailed as failure:
        tqdm.write(failure.tail(job.name), file=sys.stderr)
        made[TESTED] = replace(made[TESTED], status=failure.status, reason=failure.reason)
    return list(made.values())
