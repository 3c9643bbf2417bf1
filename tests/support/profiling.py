"""What a call allocates and which operators it runs, from PyTorch's profiler."""

import gc
import itertools
import math
from typing import NamedTuple

from torch.profiler import ProfilerActivity, profile


class Memory(NamedTuple):
    allocated: int
    peak: int
    held: int


def _allocator_events(events):
    for event in events:
        if event.name == "[memory]":
            yield event
        yield from _allocator_events(event.children)


def _changes(events):
    """The profiler also reports the release of any address that an earlier profile saw, with the size it had then."""
    own = set()
    for event in sorted(_allocator_events(events), key=lambda event: event.start_time_ns):
        address, change = event.extra_fields.ptr, event.extra_fields.alloc_size
        if change > 0:
            own.add(address)
            yield change
        elif address in own:
            own.remove(address)
            yield change


def memory(fn):
    """CPU bytes during `fn()`: all that it allocated, the most at once, and what its result still holds."""
    gc.collect()  # So that no collection falls inside the call by chance.
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        result = fn()
    del result
    changes = list(_changes(profiler.profiler.kineto_results.experimental_event_tree()))
    return Memory(sum(max(change, 0) for change in changes), max(itertools.accumulate([0, *changes])), sum(changes))


def operators_run(fn):
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        fn()
    return [event.name for event in profiler.events()]


def products(fn, batched=False):
    """The multiplications of the two-dimensional matmuls that `fn()` runs, and with `batched` of the others too."""
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiler:
        fn()
    first = {"aten::mm": 0, "aten::addmm": 1, "aten::addmm_": 1} | ({"aten::bmm": 0} if batched else {})
    factors = (event.input_shapes[first[event.name] :][:2] for event in profiler.events() if event.name in first)
    return sum(math.prod(left) * right[-1] for left, right in factors)
