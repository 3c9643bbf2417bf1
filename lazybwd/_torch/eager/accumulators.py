"""What it takes to add into a `.grad` in place of the leaf's own node: no other holder, thread or stream.

Private APIs:
- `Tensor._use_count`, `Tensor._is_view`: whether autograd holds the `.grad` for another purpose.
"""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from lazybwd._torch.eager import engine, hooks
from lazybwd.core.values import AutogradNode

_LOCK = threading.RLock()
"""Held while a backward adds in place. The engine's own lock on each leaf cannot be taken from Python."""
_OWNERS = 2
"""The references that every `.grad` has: its leaf's, and its Python object's."""


def is_held_elsewhere(grad: Any) -> bool:
    """As a pending tangent, a saved tensor, a view's base or another leaf's `.grad`. DDP holds its buckets' views."""
    return grad._use_count() > _OWNERS and not grad._is_view()


def is_engines_thread() -> bool:
    """Such a thread runs every node of its device, one at a time."""
    return threading.current_thread().name.startswith("Dummy")


def has_rival_thread() -> bool:
    """Whether another thread is inside a backward, eager or compiled. The engine's thread works for one of them."""
    others = {thread for thread, _ in engine.backward_calls()} - {threading.get_ident()}
    return len(others) > is_engines_thread()


@contextlib.contextmanager
def closed_to_other_threads(accumulators: Iterable[AutogradNode]) -> Iterator[bool]:
    """A backward that begins during the block waits before these nodes. Yields False if one is under way already."""
    with _LOCK:
        all_prehooks = [hooks.of_node(node)[0] for node in accumulators]
        try:
            for prehooks in all_prehooks:
                prehooks[hooks.Own.WAITS_FOR_A_THREAD] = _wait_for_the_addition
            yield not has_rival_thread()  # The hooks come first, so no backward can slip in between.
        finally:
            for prehooks in all_prehooks:
                prehooks.pop(hooks.Own.WAITS_FOR_A_THREAD, None)


def _wait_for_the_addition(_: object) -> None:
    with _LOCK:
        pass


def follow_earlier_additions() -> None:
    """Call this before adding on a device. Forwards that share a weight may have run on different streams."""
    ours, streams = torch.accelerator.current_stream(), engine.backward_memo().setdefault("adding streams", set())
    for other in streams - {ours}:
        ours.wait_stream(other)
    streams.add(ours)


def follow_this_stream(accumulators: Iterable[AutogradNode]) -> None:
    """Makes these nodes wait for the additions, if they may run on another stream.

    The engine orders streams only for a gradient that it passes on. A node keeps the stream that it was made under,
    which for DDP may be a side stream, and shows it only to a hook.
    """
    ours = torch.accelerator.current_stream()
    for node in accumulators:
        its = node.metadata.get("lazybwd_stream")
        if its is None or its != ours:  # On torch 2.11, a stream is never unequal to None.
            _wait_once(node, ours)


def _wait_once(node: AutogradNode, ours: torch.Stream) -> None:
    """Replaces the node's wait for an earlier addition, since `ours` has followed that addition."""
    metadata, prehooks = node.metadata, hooks.of_node(node)[0]

    def wait(_: object) -> None:
        del prehooks[hooks.Own.WAITS_FOR_A_STREAM]
        its = metadata["lazybwd_stream"] = torch.accelerator.current_stream()
        if its != ours:
            its.wait_stream(ours)

    prehooks[hooks.Own.WAITS_FOR_A_STREAM] = wait
