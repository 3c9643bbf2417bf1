"""Keeps Inductor's CUDA graphs (`mode="reduce-overhead"`) informed of our backwards, and notices a user's own capture.

All of Inductor's graphs on a device share one pool of memory. The graphs of one training step form a path in a tree,
and the first graph of the next step takes over the pool. A step can only end once a backward has run.

Private APIs:
- `cudagraph_trees.get_manager`, and the manager's `current_node`, `current_gen`, `update_generation`,
  `can_start_new_generation` and `running_forwards_with_pending_backwards`: where a step stands, and when it ends.
- a tree node's `parent`, `path_weakrefs` and `path_live_weakrefs`; `_is_cached_tensor`: which memory is the pool's.
"""

import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from lazybwd.core.values import Value

NOT_WARMED_UP = "it first came while a CUDA graph was being captured. Warm up with the step that you capture"

Position = tuple[int, Any, int | None]
"""A device, the graph that ran last there, and the number of its step."""

_latest_runs: "weakref.WeakKeyDictionary[Any, object]" = weakref.WeakKeyDictionary()
"""For each node of the tree, a token of the forward that last ran it. Every run of a node writes the same memory."""


def is_capturing() -> bool:
    """Whether the user is capturing this stream. Compiling times kernels, and a capture does not survive that."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def outlives_its_memory(tensor: torch.Tensor) -> bool:
    """A CUDA graph keeps its outputs' objects for ever, and gives their memory away once nobody else holds them."""
    return tensor.is_cuda and torch._C._is_cached_tensor(tensor)  # type: ignore[attr-defined]


def _manager(device: int) -> Any:
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    return trees and trees.get_manager(device, create_if_none_exists=False)


def position(device: int | None) -> Position | None:
    """A forward that Inductor has not made a CUDA graph of has no device, and no position."""
    if device is None:
        return None
    manager = _manager(device)
    return (device, manager.current_node, manager.current_gen) if manager else (device, None, None)


def about_to_be_overwritten(device: int | None) -> Callable[[torch.Tensor], bool] | None:
    """If a graphed forward would start a new step now, the test for a tensor in the pool that it takes over."""
    manager = None if device is None else _manager(device)
    if not manager or manager.current_node is None or not manager.can_start_new_generation():
        return None
    return _lies_in_the_pool_of(manager.current_node)


def _lies_in_the_pool_of(node: Any) -> Callable[[torch.Tensor], bool]:
    """The node's own `_is_cuda_graph_recorded_tensor` would search all the outputs of its path for each tensor."""
    # A recorded graph keeps its addresses. One that only warms up gives them back when its outputs die.
    by_graph = node.path_weakrefs if hasattr(node, "path_weakrefs") else [node.path_live_weakrefs()]
    addresses = {storage.data_ptr() for storages in by_graph for storage in storages if storage is not None}
    return lambda tensor: tensor.untyped_storage().data_ptr() in addresses


class Graphed:
    """The place in the tree of the forward that has just run."""

    def __init__(self, before: Position) -> None:
        """`before` is the `position` before that forward. Inductor may have run it without a graph after all."""
        self._device, _, _ = before
        _, node, _ = after = position(self._device) or before
        self._node, self._token = node if after != before else None, object()
        if self._node is not None:
            _latest_runs[self._node] = self._token

    def check_memory(self, values: Iterable[Value]) -> None:
        """Raises if any of `values` lies in the pool, and a later step has taken the pool over."""
        if self._node is None or self._is_in_current_step():
            return
        is_pooled = _lies_in_the_pool_of(self._node)
        if any(isinstance(value, torch.Tensor) and is_pooled(value) for value in values):
            raise RuntimeError(
                "This backward reads activations that CUDA graphs have since overwritten: a graphed forward that "
                "follows a backward starts a new step. If the two belong to one step, call "
                "torch.compiler.cudagraph_mark_step_begin() at the start of every step, and nowhere else."
            )

    def _is_in_current_step(self) -> bool:
        node = getattr(_manager(self._device), "current_node", None)
        while node is not None and node is not self._node:
            node = node.parent
        return node is not None and _latest_runs[node] is self._token

    def begin_backward(self) -> None:
        """Lets the next graphed forward start a new step, whether or not this backward is a CUDA graph itself.

        Any compiled function, such as a loss, may have been called since the forward. The backward must not take that
        for a new step, which would free what it is about to read.
        """
        if manager := _manager(self._device):
            manager.update_generation()
            manager.running_forwards_with_pending_backwards = False


def move_out_of_the_pool(tensor: torch.Tensor) -> None:
    """It stays the same object, with the same version."""
    tensor.data = tensor.detach().clone()
