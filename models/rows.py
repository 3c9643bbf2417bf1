"""A result, and the CSV file of results. Columns that PyTorch's `benchmarks/dynamo` has keep its names and units."""

import csv
import typing
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any


@dataclass
class Row:
    """One contender on one workload."""

    dev: str
    name: str
    batch_size: int | None = None
    suite: str = ""
    group: str = ""
    flags: str = ""
    contender: str = ""
    backend: str = ""
    status: str = "ok"
    """Or fail_accuracy, fail_to_run or timeout."""
    reason: str = ""

    accuracy: str = ""
    error_ratio: float | None = None
    """The worst tensor's error, as a share of what it is allowed."""

    speedup: float | None = None
    """Over eager."""
    abs_latency: float | None = None
    """Milliseconds a step."""
    backward_latency: float | None = None
    compilation_latency: float | None = None
    """Seconds from cold caches to the end of the first step."""
    warmup_latency: float | None = None
    """Seconds from cold caches to the end of the warm-up, so with any later plan."""
    compression_ratio: float | None = None
    """Eager's peak over this one."""
    eager_peak_mem: float | None = None
    """GB in a steady step, as are the next two."""
    dynamo_peak_mem: float | None = None
    held_mem: float | None = None
    """With a head by chunks, this includes the gradient of its weight or of its logits."""
    python_calls: int | None = None
    """In one step."""
    python_blocks: int | None = None
    """Blocks of Python's allocator that the warm-up left in use."""

    baseline: str = ""
    """The contender that the rest compare with. Higher is better for speedups, and lower for ratios."""
    step_speedup: float | None = None
    step_speedup_low: float | None = None
    step_speedup_high: float | None = None
    backward_speedup: float | None = None
    """This overstates the gain of a head by chunks, which computes its gradients in the forward."""
    backward_speedup_low: float | None = None
    backward_speedup_high: float | None = None
    peak_ratio: float | None = None
    held_ratio: float | None = None
    compile_ratio: float | None = None
    compile_ratio_low: float | None = None
    compile_ratio_high: float | None = None

    unique_graphs: int | None = None
    graph_breaks: int | None = None
    fallbacks: int | None = None
    plans: int | None = None
    variants: int | None = None
    replays: int | None = None
    copies: int | None = None

    # New columns go last, so that the others keep their places.
    settle_latency: float | None = None
    """Seconds from cold caches to the steady state, less what the same steps take once it is reached."""
    settle_ratio: float | None = None
    """Over stock's in the same round."""
    settle_ratio_low: float | None = None
    settle_ratio_high: float | None = None
    chunked_forwards: int | None = None
    """Forwards that ran a loss head by chunks."""

    # Training jobs only. Their steps are optimiser steps, numbered from 1.
    unit: str = ""
    throughput: float | None = None
    """Tokens or samples a second, as `unit` says."""
    speedup_low: float | None = None
    speedup_high: float | None = None
    steady_steps: int | None = None
    """How many were timed."""
    last_compile_step: int | None = None
    settled_step: int | None = None
    """The first that ran the settled plan."""
    break_even: float | None = None
    """The step by which the extra compile time has paid for itself against stock. Infinity means never."""
    break_even_eager: float | None = None
    weight_distance: float | None = None
    """Of the last weights from eager's, as a share of eager's whole update. A job with dropout has a run without."""
    deferred_forwards: int | None = None
    """Forwards that returned lazy logits."""
    kernels: int | None = None
    """The binaries that a C++ compiler or Triton built."""
    warm_latency: float | None = None
    """As `settle_latency`, for later processes on the first one's caches."""
    warm_ratio: float | None = None
    warm_ratio_low: float | None = None
    warm_ratio_high: float | None = None
    warm_kernels: int | None = None
    warm_settled_step: int | None = None
    """Only stored files have it. A warm start settles at `settled_step`."""

    machine: str = ""
    """Where it ran, in the results of `make gpu-check`, which may come from several."""

    run_peak_mem: float | None = None
    """GB at the highest point of the whole run from a cold start, evaluation included."""
    run_peak_ratio: float | None = None

    rows_skipped: int | None = None
    """The dead rows, such as padding, that were left out during the warm-up or the accuracy check."""
    padding: float | None = None
    """The share of a training job's tokens that is padding."""

    @property
    def has_only_steady_peak(self) -> bool:
        return self.run_peak_mem is None and (self.dynamo_peak_mem, self.peak_ratio) != (None, None)

    @property
    def shown_peak_mem(self) -> float | None:
        """That of the whole run, or of a steady step in a row that has no other. The same goes for the ratio."""
        return self.dynamo_peak_mem if self.has_only_steady_peak else self.run_peak_mem

    @property
    def shown_peak_ratio(self) -> float | None:
        return self.peak_ratio if self.has_only_steady_peak else self.run_peak_ratio


def write_csv(rows: Iterable[Row], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, [column.name for column in fields(Row)], lineterminator="\n")
        writer.writeheader()
        for row in rows:
            writer.writerow({name: f"{v:.6g}" if isinstance(v, float) else v for name, v in asdict(row).items()})


def read_csv(path: Path) -> list[Row]:
    kinds = {name: (typing.get_args(hint) or (hint,))[0] for name, hint in typing.get_type_hints(Row).items()}
    with path.open(newline="") as file:
        reader = csv.DictReader(file)
        if not {"dev", "name", "contender"} <= set(reader.fieldnames or ()):
            raise ValueError(f"{path} was not written by python -m models")
        records: list[dict[str, Any]] = [
            {name: kinds[name](text) for name, text in record.items() if text and name in kinds} for record in reader
        ]
    return [Row(**record) for record in records]
