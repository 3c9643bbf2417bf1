"""A job's processes, alive together and taking turns, so that the machine's drift cancels within a step."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from tqdm import trange

from models import meters
from models.contenders import EAGER, TESTED, backend_of
from models.settings import DEBUG_BACKENDS, Settings
from models.trainers import commands, weights
from models.trainers.catalog import Job
from models.trainers.messages import MEMORY_STEPS, Ending, Orders, Step
from models.trainers.process import JobProcess
from models.warm_start import binaries

_NO_DROPOUT = "no-dropout"
_COMPARED_STEPS = 4
"""A second size of batch compiles again, and these steps reach well into that code."""


@dataclass(frozen=True)
class Run:
    """A whole run of the script."""

    steps: list[Step]
    ending: Ending
    trained: int
    weight_distance: float | None
    kernels: int | None
    padding: float | None = None


@dataclass(frozen=True)
class WarmRun:
    steps: list[Step]
    kernels: int | None


@dataclass(frozen=True)
class Contest:
    job: Job
    settings: Settings
    scratch: Path
    """For checkpoints, weights and caches."""
    logs: Path
    own_caches: bool = True

    @property
    def steps(self) -> int:
        return self.job.settling(self.settings) + self.settings.repeat + MEMORY_STEPS

    def run(self) -> dict[str, Run]:
        with self._processes(commands.ROLES, "first") as processes:
            # Without caches of their own, their starts are not timed.
            untimed = 0 if self.own_caches else self.job.settling(self.settings)
            steps = self._take_turns(processes, self.steps, self.job.name, untimed)
            endings = {role: process.finish() for role, process in processes.items()}
        runs = {}
        for role, (ending, said) in endings.items():
            distance = None if ending.has_dropout else self._distance(role)
            runs[role] = Run(
                steps[role], ending, said["trained"], distance, self._kernels(role, {}), said.get("padding")
            )
        return runs

    def distance_without_dropout(self) -> float | None:
        """Of lazybwd's weights from eager's, after a short run of their own."""
        with self._processes((EAGER, TESTED), _NO_DROPOUT) as processes:
            self._take_turns(processes, _COMPARED_STEPS, f"{self.job.name}, without dropout", _COMPARED_STEPS)
        return self._distance(TESTED)

    def run_again(self, roles: Sequence[str], count: int) -> dict[str, WarmRun]:
        """The same commands in new processes, on the caches that `run` left. They are stopped after `count` steps."""
        found = {role: binaries(self._cache(role)) for role in roles}
        with self._processes(roles, "warm") as processes:
            steps = self._take_turns(processes, count, f"{self.job.name}, warm")
        return {role: WarmRun(steps[role], self._kernels(role, found[role])) for role in roles}

    @contextlib.contextmanager
    def _processes(self, roles: Sequence[str], start: str) -> Iterator[dict[str, JobProcess]]:
        """They import and load side by side, since nothing is timed yet."""
        with contextlib.ExitStack() as stack:
            processes = {role: stack.enter_context(contextlib.closing(self._start(role, start))) for role in roles}
            for process in processes.values():
                process.wait_until_loaded()
            yield processes

    def _start(self, role: str, start: str) -> JobProcess:
        settings, device_type = self.settings, torch.device(self.settings.device).type
        steps = _COMPARED_STEPS if start == _NO_DROPOUT else self.steps
        orders = Orders(
            steps,
            device_type,
            commands.compile_overrides(role, settings),
            probe_cpu=device_type == "cpu" and backend_of(role, settings) not in ("", *DEBUG_BACKENDS),
            first_weights=self._weights("first") if role == EAGER else None,
            last_weights=self._weights(role),
            keeps_dropout=start != _NO_DROPOUT,
        )
        name = role if start == "first" else f"{role}-{start}"
        command = commands.command(self.job, role, settings, steps, self.scratch / f"{name}-checkpoints")
        variables = commands.environment(settings, self._cache(role) if self.own_caches else None)
        return JobProcess(name, command, variables, orders, self.logs / f"{name}.log", settings.timeout)

    @staticmethod
    def _take_turns(
        processes: dict[str, JobProcess], count: int, title: str, untimed: int = 0
    ) -> dict[str, list[Step]]:
        """They take the first `untimed` steps side by side."""
        steps: dict[str, list[Step]] = {role: [] for role in processes}
        for index in trange(count, desc=title, unit="step", leave=False):
            for process in processes.values() if index < untimed else ():
                process.start_turn()
            for role in meters.turn_order(list(processes), index):
                if index >= untimed:
                    processes[role].start_turn()
                steps[role].append(processes[role].step())
        return steps

    def _cache(self, role: str) -> Path:
        return self.scratch / f"{role}-cache"

    def _kernels(self, role: str, found: dict[Path, int]) -> int | None:
        return len(binaries(self._cache(role)).items() - found.items()) if self.own_caches else None

    def _weights(self, name: str) -> Path:
        return self.scratch / f"{name}.pt"

    def _distance(self, role: str) -> float | None:
        if role == EAGER:
            return None
        return weights.relative_distance(*(weights.load(self._weights(name)) for name in (role, EAGER, "first")))
