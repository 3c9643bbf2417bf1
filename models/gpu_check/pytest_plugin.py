"""Leaves out the tests that have passed in an earlier call, and tells of each result as it comes.

It exchanges files with `work.Tests`, in the folder that `GPU_CHECK_FOLDER` names.
"""

import json
import os
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

FOLDER = "GPU_CHECK_FOLDER"


def _tell(**news: Any) -> None:
    with Path(os.environ[FOLDER], "news").open("ab", buffering=0) as file:
        file.write(json.dumps(news).encode() + b"\n")


@pytest.hookimpl(hookwrapper=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> Generator[None, None, None]:
    every = [item.nodeid for item in items]
    yield
    if os.environ.get("PYTEST_XDIST_WORKER", "gw0") == "gw0":
        _tell(every=every, chosen=[item.nodeid for item in items])
    done = set(json.loads(Path(os.environ[FOLDER], "done").read_text()))
    # Those that train whole models take longest, and say most.
    items[:] = sorted(
        (item for item in items if item.nodeid not in done), key=lambda item: "training" not in item.nodeid
    )


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if report.failed and "PYTEST_XDIST_WORKER" not in os.environ:
        _tell(test=report.nodeid, outcome="failed", reason="it could not be collected", details=report.longreprtext)


_unfinished: dict[str, str] = {}


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    """A failure counts at once, and a pass only after its teardown."""
    if "PYTEST_XDIST_WORKER" in os.environ:  # The process that leads the workers hears of it too, and of a crash.
        return
    if report.failed:
        _unfinished[report.nodeid] = report.outcome
        crash = getattr(getattr(report.longrepr, "reprcrash", None), "message", report.longreprtext)
        _tell(test=report.nodeid, outcome=report.outcome, reason=crash, details=report.longreprtext)
    elif report.skipped:
        _unfinished[report.nodeid] = report.outcome
    elif report.when == "teardown" and (outcome := _unfinished.pop(report.nodeid, "passed")) != "failed":
        _tell(test=report.nodeid, outcome=outcome)
