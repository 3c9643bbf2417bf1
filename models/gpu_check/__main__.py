"""Run the CUDA tests, then accuracy, then benchmarks beside eager and stock. A later call goes on from the last."""

import argparse
import importlib.util
import os
import platform
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from lazybwd.core.options import BACKENDS
from models.gpu_check import run
from models.gpu_check.parts import Part, parts
from models.settings import Settings, positive, regex
from models.table import accuracy_table, label, performance_table

NEEDED = ("pytest", "transformers", "peft", "timm", "tqdm")
SLOWEST = 0.98
"""Of stock's speed. A slower row is pointed out, and is no failure: a time is too noisy for that."""
ENTRY_POINTS = """[torch_dynamo_backends]
lazybwd = lazybwd.backend:inductor_backend
lazybwd_eager = lazybwd.backend:eager_backend
"""


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m models.gpu_check", description=__doc__)
    add = parser.add_argument
    add("-d", "--device", choices=("cuda", "cpu"), default="cuda", help="cpu runs the same code at small sizes")
    add("--output", type=Path, help="the folder of results (results/gpu-check-DEVICE); delete it to start again")
    add("--part", nargs="+", action="extend", choices=[part.name for part in parts(False)], help="run only these")
    add("-k", "--filter", type=regex, help="run only the workloads that match this regex")
    add("--tests", metavar="EXPRESSION", help="run only the tests that match, as in pytest -k")
    add("--jobs", type=positive, default=os.cpu_count(), help="processes that compile side by side (%(default)s)")
    add("--backend", choices=BACKENDS, default=Settings.backend, help="for the workloads (%(default)s)")
    return parser


def describe_machine(flags: argparse.Namespace) -> str:
    device = torch.cuda.get_device_name() if flags.device == "cuda" else "CPU"
    return f"{device}, torch {torch.__version__}, Python {platform.python_version()}, backend {flags.backend}"


def use_this_checkout(site: Path) -> None:
    """`torch.compile` finds a backend by its entry point, so child processes get those that installing would give."""
    metadata = site / "lazybwd-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: lazybwd\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(ENTRY_POINTS)
    sys.path[:0] = [str(run.ROOT), str(site)]


def summary(every: Sequence[Part], base: Settings, folder: Path) -> str:
    rows = [row for part in every for row in run.rows_of(part, folder)]
    measured, checked = [row for row in rows if not row.accuracy], [row for row in rows if row.accuracy]
    sections = [(folder / "machine.txt").read_text(), f"Tests {run.verdict_of_tests(folder) or 'have not run'}"]
    sections += [make(some) for make, some in ((accuracy_table, checked), (performance_table, measured)) if some]
    slow = [label(row) for row in measured if row.contender == "tested" and (row.step_speedup or 1) < SLOWEST]
    left = [f"{part.name}: {job.workload}" for part in every for job in run.unfinished(part, base, folder)]
    sections += [f"Below {SLOWEST}x stock: {', '.join(slow)}."] if slow else []
    sections += [f"Left for a later call: {', '.join(left)}."] if left else []
    return "\n\n".join(sections) + "\n"


def run_part(part: Part, flags: argparse.Namespace, base: Settings, folder: Path) -> bool:
    """Whether all that was asked of it has now passed."""
    seconds = 60 * part.minutes if flags.device == "cuda" else base.timeout  # The limits are set for an H100's host.
    if not part.jobs:
        run.run_tests(folder, flags.device, flags.jobs, seconds, flags.tests)
        print(f"  {run.verdict_of_tests(folder)}")
        return (run.verdict_of_tests(folder) or "").startswith(run.PASSED)
    part = replace(part, jobs=tuple(job for job in part.jobs if not flags.filter or flags.filter.search(job.workload)))
    if jobs := run.unfinished(part, base, folder):
        run.run_jobs(part, jobs, base, folder, flags.jobs, seconds)
    return not run.unfinished(part, base, folder)


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser()
    flags = parser.parse_args(argv)
    if missing := [name for name in NEEDED if not importlib.util.find_spec(name)]:
        parser.error(f"{sys.executable} lacks {', '.join(missing)}")
    if flags.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device. DEVICE=cpu (--device cpu) runs the same code at small sizes")
    every = parts(small=flags.device == "cpu")
    if flags.filter and not any(flags.filter.search(job.workload) for part in every for job in part.jobs):
        parser.error(f"no workload matches {flags.filter.pattern!r}")
    folder = (flags.output or Path("results", f"gpu-check-{flags.device}")).absolute()
    (folder / "logs").mkdir(parents=True, exist_ok=True)
    machine = folder / "machine.txt"
    if machine.exists() and machine.read_text() != describe_machine(flags):
        parser.error(f"{folder} has results from {machine.read_text()}. Delete it, or name another with --output")
    machine.write_text(describe_machine(flags))

    base = Settings(flags.backend, device=flags.device, compile_rounds=0, repeat=20 if flags.device == "cuda" else 2)
    passed = True
    with tempfile.TemporaryDirectory() as site:
        use_this_checkout(Path(site))
        for part in every:
            if not flags.part or part.name in flags.part:
                start = time.monotonic()
                print(f"{part.name}:", flush=True)
                passed &= run_part(part, flags, base, folder)
                print(f"  {time.monotonic() - start:.0f} s", flush=True)
                (folder / "summary.md").write_text(summary(every, base, folder))
    print(f"\n{summary(every, base, folder)}\nResults and logs are in {folder}")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
