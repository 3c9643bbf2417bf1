"""What it takes to add into a `.grad` in place of the leaf's own node: no other holder, thread or stream.

Private APIs:
- `Tensor._use_count`, `Tensor._is_view`: whether autograd holds the `.grad` for another purpose.
"""

import threading
import weakref
from collections.abc import Iterable
from typing import Any

import torch

LOCK = threading.RLock()
"""Held while a backward on the CPU adds in place. The engine's own lock on each leaf cannot be taken from Python."""

_threads: "weakref.WeakSet[threading.Thread]" = weakref.WeakSet()
_OWNERS = 2
"""The leaf, and the Python object."""


class _ThisThread(threading.local):
    is_noted = False


this_thread = _ThisThread()


def is_held_elsewhere(grad: Any) -> bool:
    """As a pending tangent, a saved tensor, a view's base or another leaf's `.grad`. DDP holds its buckets' views."""
    return grad._use_count() > _OWNERS and not grad._is_view()


def note_thread() -> None:
    """Call this in a thread's first backward. It waits for an addition that is under way, and stops any more."""
    with LOCK:
        this_thread.is_noted = True
        if not is_engines_thread():
            _threads.add(threading.current_thread())


def is_engines_thread() -> bool:
    """Such a thread runs every node of its device, one at a time."""
    return threading.current_thread().name.startswith("Dummy")


def has_rival_thread() -> bool:
    """Call this with `LOCK`."""
    this = threading.current_thread()
    return this in _threads and any(thread is not this and thread.is_alive() for thread in _threads)


def follow_this_stream(accumulators: Iterable[Any]) -> None:
    """Makes these nodes wait for the additions, if they may run on another stream.

    The engine orders streams only for a gradient that it passes on. A node keeps the stream that it was made under,
    which for DDP may be a side stream, and shows it only to a hook.
    """
    ours = torch.accelerator.current_stream()
    for node in accumulators:
        if node.metadata.get("lazybwd_stream") != ours:
            _wait_once(node, ours)


def _wait_once(node: Any, ours: torch.Stream) -> None:
    def wait(_: Any) -> None:
        handle.remove()
        its = metadata["lazybwd_stream"] = torch.accelerator.current_stream()
        if its != ours:
            its.wait_stream(ours)

    metadata, handle = node.metadata, node.register_prehook(wait)
