"""Counts a head's rows without emptying a GPU's queue.

The count is sent to the CPU before the model's body is launched, and is read after that. So the CPU waits only for the
work that was queued before this forward, while the GPU still has the body to run.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from lazybwd._torch.eager import cudagraphs
from lazybwd._torch.fx import hoisting, operators

_WITH_A_QUEUE = ("cuda",)
_sent: "weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[Tensor, Any]]" = weakref.WeakKeyDictionary()
"""For the memory of each count, its copy on the CPU and the event after which that is valid."""


def is_queued(tensor: Tensor) -> bool:
    """Whether reading its values would wait for all the work before it."""
    return tensor.device.type in _WITH_A_QUEUE


def _count(flags: Tensor) -> Tensor:
    count = flags.sum()
    if is_queued(count) and not cudagraphs.is_capturing():
        copy = count.to("cpu", non_blocking=True, copy=True)
        _sent[count.untyped_storage()] = copy, torch.cuda.current_stream(count.device).record_event()
    return count


_COUNT = operators.define(
    "count_rows", "(Tensor flags) -> Tensor", _count, lambda flags: flags.new_empty((), dtype=torch.int64)
)


def start(flags: Tensor) -> Tensor:
    """How many are true, on their device."""
    count = _COUNT(flags)
    hoisting.compute_early(count)
    return count


def read(count: Tensor) -> int:
    if sent := _sent.get(count.untyped_storage()):
        count, event = sent
        event.synchronize()
    return int(count)
