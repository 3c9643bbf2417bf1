"""The two kinds of work, the tests and a workload: how each is started, and what it adds to the results."""

import importlib.util
import json
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from models import isolate, runner
from models.gpu_check.parts import ACCURACY, TESTS, Job
from models.gpu_check.results import FAILED, NOT_RUN, PASSED, Result, Results
from models.gpu_check.schedule import Needs
from models.rows import Row
from models.settings import Settings

ROOT = Path(__file__).parents[2]
WHOLE_RUN = "pytest itself"
"""The name of a failure that no single test accounts for."""
HUNG_TEST_SECONDS = 300
_NO_TESTS_RAN = 5


def _variables(folder: Path, compile_threads: int) -> dict[str, str]:
    return {
        # Each process would otherwise start a compile worker and a thread for every core.
        "TORCHINDUCTOR_COMPILE_THREADS": str(compile_threads),
        "OMP_NUM_THREADS": "1",
        # A compiler that is killed leaves half a library or header, which Inductor would load in any later run.
        "TORCHINDUCTOR_CACHE_DIR": str(folder.parent / "inductor"),
        "TMPDIR": str(folder.parent),
        # These spare the C++ compiler a trial of the CPU's vector instructions, and tables that nothing reads.
        "TORCHINDUCTOR_VEC_ISA_OK": "1",
        "AOT_INDUCTOR_ENABLE_LINE_TABLES": "0",
    }


def _first_line(text: str) -> str:
    return text.strip().partition("\n")[0][:300]


class Tests:
    """Each test has its own result, so a later call runs only those that have not passed."""

    title, is_main, is_ready = TESTS, True, False

    def __init__(
        self,
        results: Results,
        device: str,
        machine: str,
        cores: int,
        chosen: str | None,
        folder: Path = ROOT / "tests/gpu",
    ) -> None:
        self._results, self._device, self._machine = results, device, machine
        known = results.of_part(device, TESTS)
        self._done = [each.name for each in known if results.is_done(device, TESTS, each.name)]
        # With enough cores, the main workloads compile beside the tests.
        workers = cores if cores <= 4 else min(cores - 4, 10)
        workers = min(workers, max(1, len(known) - len(self._done))) if self._done[1:] else workers
        workers = workers if importlib.util.find_spec("xdist") else 1
        self.needs = Needs(workers, gigabytes=workers)
        self._arguments = [str(folder), "-m", "gpu", "-v", "--tb=short", "-p", "no:cacheprovider"]
        self._arguments += ["-p", "models.gpu_check.pytest_plugin", "-o", f"faulthandler_timeout={HUNG_TEST_SECONDS}"]
        self._arguments += ["-o", "faulthandler_exit_on_timeout=true", *(["-k", chosen] if chosen else [])]
        self._arguments += ["-n", str(workers), "--dist", "worksteal"] if workers > 1 else []
        self._news: Path | None = None
        self._heard = 0
        self._failed: list[str] = []
        self._chosen: list[str] | None = None

    def asked_for(self) -> list[Result]:
        found = [self._results.get(self._device, TESTS, name) for name in (*(self._chosen or ()), *self._failed)]
        # Until they are collected, nobody knows whether there are new ones.
        return found or [self._result(WHOLE_RUN, NOT_RUN)]

    def start(self, folder: Path) -> isolate.Child:
        (folder / "done").write_text(json.dumps(self._done))
        self._news = folder / "news"
        self._news.touch()
        variables = {**_variables(folder, 1), "GPU_CHECK_FOLDER": str(folder), "LAZYBWD_TEST_DEVICE": self._device}
        return isolate.Child("pytest:main", self._arguments, variables=variables)

    def poll(self) -> bool:
        assert self._news is not None
        with self._news.open("rb") as file:
            file.seek(self._heard)
            lines = [line for line in file if line.endswith(b"\n")]
        self._heard += sum(map(len, lines))
        for news in map(json.loads, lines):
            if "chosen" in news:
                self._chosen = news["chosen"]
                self._results.keep_only(self._device, TESTS, {*news["every"], *self._failed})
                for name in news["every"]:
                    self._results.add(self._result(name, NOT_RUN))
                continue
            self._results.add(self._result(news["test"], news["outcome"], _first_line(news.get("reason", ""))))
            if news["outcome"] == FAILED:
                self._failed.append(news["test"])
                self._results.log(f"{news['test']} on {self._machine}", news["details"])
                print(f"{news['test']}: {FAILED}", flush=True)
        return bool(lines)

    def take_turn(self) -> None:
        raise AssertionError("the tests are not timed")

    def finish(self, outcome: object, output: str) -> bool:
        self._results.log(f"{TESTS} on {self._machine}", output)
        if outcome is None:
            return False
        if isinstance(outcome, isolate.ProcessFailed):
            reason = outcome.reason
        elif self._chosen == [] and not self._failed:
            reason = "no test matches"
        elif outcome in (0, _NO_TESTS_RAN) or (outcome == 1 and self._failed):
            return False
        else:
            reason = f"it ended with status {outcome:d}, and the log says why"
        self._results.add(self._result(WHOLE_RUN, FAILED, reason))
        self._failed.append(WHOLE_RUN)
        return False

    def _result(self, name: str, outcome: str, reason: str = "") -> Result:
        return Result(self._device, TESTS, name, outcome, reason, self._machine)


def _wait_for_turn(folder: Path) -> None:
    torch.cuda.empty_cache()
    (folder / "ready").touch()
    while not (folder / "turn").exists():
        time.sleep(0.05)


class Workload:
    """All its contenders run in one process, so a ratio never has its parts from two machines."""

    def __init__(self, results: Results, job: Job, base: Settings, machine: str, cores: int) -> None:
        self._results, self._machine, self.job = results, machine, job
        self._settings = settings = replace(base, **job.settings)
        words = " ".join(filter(None, [settings.flags, settings.backend if settings.backend != "lazybwd" else ""]))
        self._name = f"{job.workload} ({words})" if words else job.workload
        self.title, self.is_main = f"{job.part}: {self._name}", job.is_main
        self._blank = runner.blank_row(job.workload, settings)
        # Tracing takes one core, and kernels are built in short bursts.
        self._compile_threads = 1 if cores <= 4 else 4 if job.gigabytes >= 10 else 2
        self.needs = Needs(max(1, self._compile_threads // 2), job.gigabytes)
        self._folder: Path | None = None

    @property
    def result(self) -> Result:
        return self._results.get(self._settings.device, self.job.part, self._name)

    def start(self, folder: Path) -> isolate.Child:
        self._folder = folder
        arguments = (self.job.workload, self._settings, self.job.part == ACCURACY, self._blank)
        wait, variables = partial(_wait_for_turn, folder), _variables(folder, self._compile_threads)
        return isolate.Child("models.runner:run_here", *arguments, wait, variables=variables)

    def poll(self) -> bool:
        return False

    @property
    def is_ready(self) -> bool:
        return self._folder is not None and (self._folder / "ready").exists()

    def take_turn(self) -> None:
        assert self._folder is not None
        (self._folder / "turn").touch()

    def finish(self, outcome: list[Row] | isolate.ProcessFailed | None, output: str) -> bool:
        if outcome is None:
            self._results.log(f"{self.title}, stopped on {self._machine}", output[-2000:])
            return False
        if isinstance(outcome, isolate.ProcessFailed):
            outcome = [runner.failed_row(self._blank, self.job.part == ACCURACY, outcome)]
        reason = next((f"{row.status}: {row.reason}" for row in outcome if row.status != "ok"), "")
        rows = [replace(row, machine=self._machine) for row in outcome]
        verdict = FAILED if reason else PASSED
        self._results.add(
            Result(self._settings.device, self.job.part, self._name, verdict, reason, self._machine, rows)
        )
        self._results.log(f"{self.title} on {self._machine}", output[-50_000:])
        return "out of memory" in reason.lower() or "ALLOC_FAILED" in reason
