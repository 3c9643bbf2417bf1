"""What a call allocates and which operators it runs, from PyTorch's profiler."""

import gc
import itertools
from typing import NamedTuple

from torch.profiler import ProfilerActivity, profile


class Memory(NamedTuple):
    allocated: int
    peak: int
    held: int


def memory(fn):
    """CPU bytes during `fn()`: all that it allocated, the most at once, and what its result still holds."""
    gc.collect()  # What an earlier profile allocated would count as freed by this one.
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        result = fn()
    del result
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = [event.nbytes() for event in events if event.name() == "[memory]"]
    return Memory(sum(max(change, 0) for change in changes), max(itertools.accumulate([0, *changes])), sum(changes))


def operators_run(fn):
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        fn()
    return [event.name for event in profiler.events()]
