"""Run the CUDA tests, accuracy, and benchmarks beside eager and stock. A later call goes on from the last.

The exit status is 0 if all that was asked for has passed, 1 if any of it has failed, and 3 if none has failed but
some has not run yet.
"""

import argparse
import hashlib
import importlib.util
import math
import os
import platform
import re
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from lazybwd.core.options import BACKENDS
from models.gpu_check import STARTED, parts
from models.gpu_check.results import FAILED, JOURNAL, NOT_RUN, PASSED, Results
from models.gpu_check.schedule import Needs, Schedule, Work
from models.gpu_check.summary import summary, verdict
from models.gpu_check.work import ROOT, Tests, Workload
from models.settings import Settings, positive, regex

NEEDED = ("pytest", "transformers", "peft", "timm", "tqdm")
STATUS = {PASSED: 0, FAILED: 1, NOT_RUN: 3}
SECONDS_TO_END = 8
"""The end of `--minutes` is kept for writing the results, and for the processes to go."""
USABLE_MEMORY = 0.85
ENTRY_POINTS = """[torch_dynamo_backends]
lazybwd = lazybwd.backend:inductor_backend
lazybwd_eager = lazybwd.backend:eager_backend
"""


def _minutes(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return float(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m models.gpu_check", description=__doc__)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    add = parser.add_argument
    add("-d", "--device", choices=("cuda", "cpu"), default="cuda", help="cpu runs the same code at small sizes")
    add("--minutes", type=_minutes, default=math.inf, help="end by then, with every child and the results so far")
    add("--output", type=Path, help="the folder of results (results/gpu-check-DEVICE); delete it to start again")
    add("--resume", type=Path, action="append", default=[], metavar="DIR", help="also go on from this folder's results")
    add("--part", nargs="+", action="extend", choices=parts.PARTS, help="run only these")
    add("-k", "--filter", type=regex, help="run only the workloads that match this regex")
    add("--tests", metavar="EXPRESSION", help="run only the tests that match, as in pytest -k")
    add("--jobs", type=positive, default=cores, help="cores to keep busy (%(default)s)")
    add("--backend", choices=BACKENDS, help="for the workloads (lazybwd; on a CPU, for the part `models` only)")
    return parser


def describe_machine(device: str) -> str:
    """The digest tells results from before and after a change to lazybwd apart."""
    if device == "cuda":
        name = torch.cuda.get_device_name()
    else:
        about = Path("/proc/cpuinfo")
        name = " ".join(["CPU", *re.findall(r"model name\s*: (.*)", about.read_text() if about.exists() else "")[:1]])
    source = hashlib.sha256(b"".join(path.read_bytes() for path in sorted((ROOT / "lazybwd").rglob("*.py"))))
    return f"{name}, torch {torch.__version__}, Python {platform.python_version()}, source {source.hexdigest()[:7]}"


def use_this_checkout(site: Path) -> None:
    """`torch.compile` finds a backend by its entry point, so child processes get those that installing would give."""
    metadata = site / "lazybwd-0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: lazybwd\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(ENTRY_POINTS)
    sys.path[:0] = [str(ROOT), str(site)]


def settings_for(job: parts.Job, flags: argparse.Namespace) -> Settings:
    """A CPU only shows that the command works, and would spend most of its time in the C++ compiler."""
    on_gpu = flags.device == "cuda"
    backend = flags.backend or ("lazybwd" if on_gpu or job.part == parts.MODELS else "lazybwd_eager")
    return Settings(backend, device=flags.device, compile_rounds=0, repeat=20 if on_gpu else 2)


def capacity(flags: argparse.Namespace) -> Needs:
    memory = torch.cuda.get_device_properties(0).total_memory / 1e9 if flags.device == "cuda" else math.inf
    return Needs(flags.jobs, USABLE_MEMORY * memory)


def checked_flags(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> argparse.Namespace:
    flags = parser.parse_args(argv)
    if missing := [name for name in NEEDED if not importlib.util.find_spec(name)]:
        parser.error(f"{sys.executable} lacks {', '.join(missing)}")
    if flags.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device. DEVICE=cpu (--device cpu) runs the same code at small sizes")
    flags.part = flags.part or parts.PARTS
    jobs = [job for job in parts.jobs(flags.device == "cpu") if job.part in flags.part]
    if flags.filter and not any(flags.filter.search(job.workload) for job in jobs):
        parser.error(f"no workload matches {flags.filter.pattern!r}")
    for folder in flags.resume:
        if not (folder / JOURNAL).is_file():
            parser.error(f"{folder} has no {JOURNAL} to go on from")
    flags.output = (flags.output or Path("results", f"gpu-check-{flags.device}")).absolute()
    return flags


def run(works: Sequence[Work], flags: argparse.Namespace, write: Callable[[], None]) -> None:
    """A signal ends it as the time limit does."""
    deadline, signals = STARTED + 60 * flags.minutes - min(SECONDS_TO_END, 15 * flags.minutes), []
    numbers = (signal.SIGINT, signal.SIGTERM)
    handlers = [signal.signal(number, lambda number, _: signals.append(number)) for number in numbers]
    try:
        with tempfile.TemporaryDirectory() as scratch:
            use_this_checkout(Path(scratch, "site"))
            Schedule(works, capacity(flags), Path(scratch), write).run(
                lambda: bool(signals) or time.monotonic() > deadline
            )
    finally:
        for number, handler in zip(numbers, handlers):
            signal.signal(number, handler)


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser()
    flags = checked_flags(parser, argv)
    machine = describe_machine(flags.device)

    def report() -> str:
        main = [each.result for each in workloads if each.is_main]
        return summary(results.of_part(flags.device, parts.TESTS), [each.result for each in workloads], main)

    try:
        results = Results(flags.output, flags.resume)
        jobs = parts.jobs(small=flags.device == "cpu")
        workloads = [Workload(results, job, settings_for(job, flags), machine, flags.jobs) for job in jobs]
        results.write(report())
    except OSError as error:
        parser.error(
            f"{error}. To go on from a folder that cannot be written, give it to --resume and name an --output"
        )
    tests = [Tests(results, flags.device, machine, flags.jobs, flags.tests)] if parts.TESTS in flags.part else []
    chosen = [each for each in workloads if each.job.part in flags.part]
    chosen = [each for each in chosen if not flags.filter or flags.filter.search(each.job.workload)]
    # One that has failed may do so again, and must not keep those that have not run from their turn.
    left = [each for each in chosen if each.result.outcome != PASSED]
    left.sort(key=lambda each: not each.is_main and each.result.outcome == FAILED)
    run([*tests, *left], flags, lambda: results.write(report()))

    outcome = verdict([*(result for each in tests for result in each.asked_for()), *(each.result for each in chosen)])
    words = {PASSED: "all has passed", FAILED: "some has FAILED", NOT_RUN: "none has failed, and some has not run yet"}
    print(f"\n{report()}\nResults and logs are in {flags.output}")
    print(f"Of what this call asked for, {words[outcome]} (status {STATUS[outcome]}).")
    return STATUS[outcome]


if __name__ == "__main__":
    sys.exit(main())
