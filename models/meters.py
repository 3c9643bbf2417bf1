"""The time and the memory of a step."""

import cProfile
import gc
import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from models.contenders import Contender
from models.peaks import CpuPeaks, CudaPeaks, optimiser_state

SHORTEST_SAMPLE = 0.1
"""Seconds. Quicker steps are repeated, since the first after a change of contender finds the CPU's caches cold."""

T = TypeVar("T")


def clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


@dataclass(frozen=True)
class Times:
    step: float
    """Seconds for the forward, the loss and the backward, of every micro-batch."""
    backward: float


def _mark(device: torch.device) -> Any:
    """A training loop does not wait for its GPU, so there a time is an event in the stream."""
    if device.type != "cuda":
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream(device))
    return event


def _seconds(start: Any, end: Any) -> float:
    return end - start if isinstance(start, float) else start.elapsed_time(end) / 1e3


def time_steps(contender: Contender, steps: int) -> Times:
    """The mean of the next steps."""
    marks, device = [], contender.device
    for _ in range(steps):
        for micro_batch in contender.micro_batches:
            start = _mark(device)
            loss = contender.forward(micro_batch)
            middle = _mark(device)
            contender.backward(loss)
            marks.append((start, middle, _mark(device)))
            del loss
        contender.finish()
    clock(device)
    return Times(
        sum(_seconds(start, end) for start, _, end in marks) / steps,
        sum(_seconds(middle, end) for _, middle, end in marks) / steps,
    )


def turn_order(contenders: Sequence[T], index: int) -> list[T]:
    """The order in this round. It rotates, and reverses so that neighbours change too."""
    lap, first = divmod(index, len(contenders))
    order = [*contenders[first:], *contenders[:first]]
    return order[::-1] if lap % 2 else order


def interleave(contenders: Sequence[Contender], rounds: int) -> dict[str, list[Times]]:
    """One sample of each contender a round. A sample is whole cycles, so every one has the same batches."""
    cycle = contenders[0].task.cycle
    slowest = max(time_steps(contender, cycle).step for contender in contenders)
    steps = cycle * math.ceil(SHORTEST_SAMPLE / (slowest * cycle))
    samples: dict[str, list[Times]] = {contender.role: [] for contender in contenders}
    for index in range(rounds):
        for contender in turn_order(contenders, index):
            samples[contender.role].append(time_steps(contender, steps))
    return samples


def paired_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> tuple[float, float, float]:
    """The quartiles of the ratios within each round, in which the machine's drift cancels."""
    ratios = [a / b for a, b in zip(numerators, denominators)]
    low, median, high = statistics.quantiles(ratios, method="inclusive") if len(ratios) > 1 else ratios * 3
    return low, median, high


def python_calls(contender: Contender) -> int:
    """The functions that Python calls in the next step: a measure of overhead that the machine's noise cannot move."""
    with cProfile.Profile() as profiler:
        contender.step()
    return sum(entry.callcount for entry in profiler.getstats())


@dataclass(frozen=True)
class Memory:
    """Bytes of tensors that the step allocated: activations and gradients, but not weights or inputs."""

    peak: int
    held: int
    """The most that one forward leaves alive, once the outputs are let go. Earlier gradients are no part of it."""


def memory(contender: Contender) -> Memory:
    """The most that any step of the task's cycle needs."""
    meter = _cuda_memory if contender.device.type == "cuda" else _cpu_memory
    steps = [meter(contender) for _ in range(contender.task.cycle)]
    return Memory(max(step.peak for step in steps), max(step.held for step in steps))


def with_run_peak(contender: Contender, take_steps: Callable[[], T]) -> tuple[T, int]:
    """What `take_steps` returns, and the peak of those steps and of an evaluation after them, in `Memory`'s terms."""
    device = contender.device
    if device.type == "cuda":
        _settle_cuda(device)
    meter = CudaPeaks(device, torch.cuda.memory_allocated(device)) if device.type == "cuda" else CpuPeaks()
    try:
        result = take_steps()
        contender.evaluate()
        return result, meter.lap(optimiser_state(contender.optimizers))
    finally:
        meter.stop()


def _settle_cuda(device: torch.device) -> None:
    """cuBLAS's workspaces would count against the first contender, and one's garbage in favour of the next."""
    ones = torch.ones(8, 8, device=device, requires_grad=True)
    torch.nn.functional.linear(ones, ones, ones[0]).sum().backward()
    gc.collect()


def _cuda_memory(contender: Contender) -> Memory:
    device = contender.device
    torch.cuda.synchronize(device)
    torch.cuda.reset_peak_memory_stats(device)
    before, held = torch.cuda.memory_allocated(device), []
    for micro_batch in contender.micro_batches:
        before_forward = torch.cuda.memory_allocated(device)
        loss = contender.forward(micro_batch)
        held.append(torch.cuda.memory_allocated(device) - before_forward)
        contender.backward(loss)
        del loss
    torch.cuda.synchronize(device)
    contender.finish()
    return Memory(torch.cuda.max_memory_allocated(device) - before, max(held))


def _memory_events(profiler: profile, *markers: str) -> list[Any]:
    """The allocations and releases, and the events with these names, in order."""
    assert profiler.profiler is not None and profiler.profiler.kineto_results is not None
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() in ("[memory]", *markers)]
    return sorted(events, key=lambda event: event.start_ns())


def _cpu_memory(contender: Contender) -> Memory:
    """The CPU allocator keeps no statistics, but it tells the profiler of every allocation and release."""
    marker = "before or after a forward"
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        for micro_batch in contender.micro_batches:
            with record_function(marker):
                pass
            loss = contender.forward(micro_batch)
            with record_function(marker):
                pass
            contender.backward(loss)
            del loss
        contender.finish()
    events = _memory_events(profiler, marker)
    alive = list(itertools.accumulate(event.nbytes() for event in events))
    marked = [total for total, event in zip(alive, events) if event.name() == marker]
    return Memory(max(alive), max(after - before for before, after in zip(marked[::2], marked[1::2])))
