"""`python -m models.trainers.probe SCRIPT ARGS`: run a script unedited, and tell the harness of each step."""

import functools
import os
import runpy
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch._dynamo.utils import counters
from torch._inductor.cpu_vec_isa import pick_vec_isa
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

import lazybwd
from models import compiler, isolate, meters
from models.trainers import dropout
from models.trainers.memory import JobPeaks, parameters
from models.trainers.messages import MEMORY_STEPS, PIPE_VARIABLE, Crash, Ending, Orders, Step

IDLE_SECONDS = 0.02
IDLE_TRIES = 50


def counts() -> dict[str, int]:
    stats = lazybwd.stats()
    # Stock compiles a backward at its first run, which only Inductor counts.
    graphs = sum(counters["inductor"][f"fxgraph_cache_{outcome}"] for outcome in ("hit", "miss", "bypass"))
    return compiler.counts() | {name: stats[name] for name in ("regions", "deferred_forwards")} | {"inductor": graphs}


def wait_until_idle() -> None:
    """OpenMP's threads spin for a while after their work. Telling them not to would change the speed of the job."""
    for _ in range(IDLE_TRIES):
        used = time.process_time()
        time.sleep(IDLE_SECONDS)
        if time.process_time() - used < IDLE_SECONDS / 10:
            return


class Probe:
    """Follows the first optimiser that steps. One that it wraps, or that steps beside it, is part of the same step."""

    def __init__(self, pipe: Connection, orders: Orders) -> None:
        self._pipe, self._orders = pipe, orders
        self._device = torch.device("cpu")
        self._optimiser: Optimizer | None = None
        self._depth = self._steps = self._steady_peak = 0
        self._began: float | None = None
        self._compiling_before, self._has_dropout = 0.0, False
        self._counts = counts()
        self._peaks: JobPeaks | None = None

    def optimiser_built(self) -> None:
        """Imports and loading are over, so the clock and the memory meter start."""
        if self._began is None:
            if counts()["unique_graphs"]:
                raise RuntimeError("the job compiled before it built its optimiser, where nothing is timed")
            if not self._orders.keeps_dropout:
                dropout.switch_off()
            self._has_dropout = bool(dropout.rates())
            self._peaks = JobPeaks(self._orders.device_type)
            self._end_turn(None)

    def timed_before_the_start(self, compile: Callable[[], Any]) -> Any:
        """Stock imports Inductor in `torch.compile`, and lazybwd at the first forward. Step 1 pays for either."""
        if self._began is not None:
            return compile()
        began = time.thread_time()  # The other processes are still loading, on the same cores.
        compiled = compile()
        self._compiling_before += time.thread_time() - began
        return compiled

    def before_step(self, optimiser: Optimizer, *_: Any) -> None:
        if self._optimiser is None:
            self._follow(optimiser)
        self._depth += optimiser is self._optimiser

    def after_step(self, optimiser: Optimizer, *_: Any) -> None:
        if optimiser is not self._optimiser:
            return
        self._depth -= 1
        if self._depth:  # A subclass's step has called its parent's, and each runs the hooks.
            return
        assert self._began is not None and self._peaks
        seconds = meters.clock(self._device) - self._began + (0 if self._steps else self._compiling_before)
        before, self._counts = self._counts, counts()
        self._steps += 1
        peak = self._peaks.lap()
        if self._steps > self._orders.steps - MEMORY_STEPS:
            self._steady_peak = max(self._steady_peak, peak)
        if self._steps == self._orders.steps:
            _save_weights(optimiser, self._orders.last_weights)
        self._end_turn(Step(seconds, {name: total - before[name] for name, total in self._counts.items()}))

    def ending(self) -> Ending:
        run_peak = self._peaks.stop() if self._peaks else 0
        return Ending(self._steady_peak, run_peak, counts(), lazybwd.explain().details(), self._has_dropout)

    def _follow(self, optimiser: Optimizer) -> None:
        self._optimiser, self._device = optimiser, parameters(optimiser)[0].device
        if self._device.type != self._orders.device_type:
            raise RuntimeError(f"the job trains on {self._device.type}, not on {self._orders.device_type}")
        assert self._began is not None and self._peaks
        paused = meters.clock(self._device)
        self._peaks.follow(optimiser)
        _save_weights(optimiser, self._orders.first_weights)
        self._began += time.perf_counter() - paused

    def _end_turn(self, answer: Step | None) -> None:
        wait_until_idle()
        try:
            self._pipe.send(answer)
            self._pipe.recv()
        except (EOFError, OSError):  # The harness has gone. A trainer might catch an exception and carry on.
            os._exit(1)
        self._began = time.perf_counter()


def _save_weights(optimiser: Optimizer, path: Path | None) -> None:
    if path:
        torch.save([parameter.detach() for parameter in parameters(optimiser)], path)


def _watch_optimisers(probe: Probe) -> None:
    build = Optimizer.__init__

    @functools.wraps(build)
    def build_and_tell(*args: Any, **keywords: Any) -> None:
        build(*args, **keywords)
        probe.optimiser_built()

    Optimizer.__init__ = build_and_tell  # type: ignore[method-assign]
    register_optimizer_step_pre_hook(probe.before_step)
    register_optimizer_step_post_hook(probe.after_step)


def _watch_compile(probe: Probe, overrides: dict[str, Any]) -> None:
    original = torch.compile

    @functools.wraps(original)
    def overridden(*args: Any, **keywords: Any) -> Any:
        if keywords.get("backend") in (None, "inductor"):
            keywords |= overrides
        return probe.timed_before_the_start(lambda: original(*args, **keywords))

    torch.compile = overridden  # type: ignore[assignment]


def _probe_cpu() -> None:
    """Inductor tries the compiler on each kind of vector instruction once for a cache, so this uses the usual one."""
    with mock.patch.dict(os.environ):
        os.environ.pop("TORCHINDUCTOR_CACHE_DIR", None)
        pick_vec_isa()


def _run_script(script: str, arguments: list[str]) -> None:
    sys.argv[:] = [script, *arguments]
    sys.path[0] = os.path.dirname(script)
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as leaving:
        if leaving.code:
            raise


def main(script: str, *arguments: str) -> None:
    pipe = Connection(int(os.environ.pop(PIPE_VARIABLE)))
    os.set_inheritable(pipe.fileno(), False)
    orders: Orders = pipe.recv()
    try:
        if orders.probe_cpu:
            _probe_cpu()
        probe = Probe(pipe, orders)
        _watch_compile(probe, orders.compile_overrides)
        _watch_optimisers(probe)
        _run_script(script, list(arguments))
    except Exception as error:
        pipe.send(Crash(isolate.summary(error)))
        raise
    sys.stdout.flush()
    pipe.send(probe.ending())


if __name__ == "__main__":
    main(*sys.argv[1:])
