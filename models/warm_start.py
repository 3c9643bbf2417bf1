"""Time a second process, which finds the first one's compiles on disk, to its steady plan: stock against lazybwd."""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from models import compiler, isolate, meters, suites
from models.contenders import STOCK, TESTED, Contender
from models.performance import warmup_steps
from models.settings import Settings, add_model_flags, add_process_flags, base_parser
from models.table import markdown

DEFAULT_WORKLOADS = ("small_llama_hidden_states", "small_resnet_features")


@dataclass(frozen=True)
class Start:
    first_step: float
    steady: float
    """Seconds from `torch.compile` to the end of the warm-up. Building the model comes before, and is not counted."""
    cpp_compiles: int
    triton_compiles: int
    plans: int


def binaries(cache: Path) -> dict[Path, int]:
    """What a compiler really produced is a surer count than anyone's cache statistics."""
    return {path: path.stat().st_mtime_ns for pattern in ("*.so", "*.cubin") for path in cache.rglob(pattern)}


def start_here(name: str, role: str, settings: Settings, cache: Path) -> Start:
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=str(cache), TRITON_CACHE_DIR=str(cache / "triton"))
    task = suites.find(name).prepare(settings)
    found, before = binaries(cache), compiler.counts()
    began = time.perf_counter()
    runner = Contender(role, task, settings)
    runner.step()
    first = meters.clock(runner.device) - began
    for _ in range(warmup_steps(task, settings) - 1):
        runner.step()
    steady = meters.clock(runner.device) - began
    built = [path.suffix for path, _ in binaries(cache).items() - found.items()]
    return Start(first, steady, built.count(".so"), built.count(".cubin"), compiler.counts_since(before)["plans"])


def measure(name: str, settings: Settings) -> dict[str, list[Start]]:
    """For each contender, with a cache of its own, the cold start and then the warm ones."""
    starts: dict[str, list[Start]] = {STOCK: [], TESTED: []}
    turns = [role for lap in range(1 + settings.repeat) for role in ((STOCK, TESTED), (TESTED, STOCK))[lap % 2]]
    with tempfile.TemporaryDirectory() as caches:
        for role in tqdm(turns, desc=name, unit="process"):
            job = (name, role, settings, Path(caches, role))
            starts[role].append(isolate.call("models.warm_start:start_here", *job, timeout=settings.timeout))
    return starts


def lines(name: str, starts: dict[str, list[Start]], settings: Settings) -> list[list[str]]:
    table = []
    for role, (cold, *warm) in starts.items():
        low, median, high = meters.paired_ratio([s.steady for s in warm], [s.steady for s in starts[STOCK][1:]])
        table.append(
            [
                name,
                f"stock {settings.stock}" if role == STOCK else settings.backend,
                f"{cold.steady:.1f} s",
                f"{statistics.median(s.first_step for s in warm):.2f} s",
                f"{statistics.median(s.steady for s in warm):.2f} s",
                "" if role == STOCK else f"{median:.2f} ({low:.2f}-{high:.2f})",
                f"{cold.cpp_compiles} / {max(s.cpp_compiles for s in warm)}",
                f"{cold.triton_compiles} / {max(s.triton_compiles for s in warm)}",
                "" if role == STOCK else f"{cold.plans} / {warm[-1].plans}",
            ]
        )
    return table


def main(argv: Sequence[str] | None = None) -> int:
    parser = base_parser("models.warm_start", __doc__)
    parser.add_argument("--only", nargs="+", default=DEFAULT_WORKLOADS, metavar="NAME", help="as for python -m models")
    add_process_flags(parser, repeat=3)
    add_model_flags(parser)
    flags = parser.parse_args(argv)
    settings, table, status = Settings.from_flags(flags), [], 0
    for name in flags.only:
        try:
            table += lines(name, measure(name, settings), settings)
        except isolate.ProcessFailed as failure:
            print(f"{failure.log}{name}: {failure.reason}", file=sys.stderr)
            status = 1
    header = ["Workload", "", "Cold, to steady", "Warm, first step", "Warm, to steady", "Share of stock's (quartiles)"]
    print(markdown([*header, "C++ compiles, cold / warm", "Triton, cold / warm", "Plans, cold / warm"], table))
    return status


if __name__ == "__main__":
    sys.exit(main())
