"""Chooses the rows that a head may not skip, and counts them without emptying a GPU's queue.

The count is sent to the CPU before the model's body is launched, and is read after that. So the CPU waits only for the
work that was queued before this forward, while the GPU still has the body to run.
"""

import math
import weakref

import torch
from torch import Tensor
from torch.fx import Node

from lazybwd._torch.eager import cudagraphs
from lazybwd._torch.fx.nodes import decides_a_size, home_of, traced_node
from lazybwd.graph import operators
from lazybwd.graph.specs import TensorSpec
from lazybwd.graph.walks import ancestors

_WITH_A_QUEUE = ("cuda",)
_SPARE_ROWS = 8
"""Asking a GPU which ignored rows may overflow would wait for the body. So a head takes this many, largest first."""
_sent: "weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[Tensor, torch.Event]]" = weakref.WeakKeyDictionary()
"""For the memory of each count, its copy on the CPU and the event after which the copy is valid."""


def is_queued(tensor: Tensor | TensorSpec) -> bool:
    """Whether reading the tensor's values would wait for all the work before it."""
    return tensor.device.type in _WITH_A_QUEUE


def _count(flags: Tensor) -> Tensor:
    count = flags.sum()
    if is_queued(count) and not cudagraphs.is_capturing():
        copy = count.to("cpu", non_blocking=True, copy=True)
        _sent[count.untyped_storage()] = copy, torch.cuda.current_stream(count.device).record_event()
    return count


def _read(count: Tensor) -> int:
    if sent := _sent.get(count.untyped_storage()):
        count, event = sent
        event.synchronize()
    return int(count)


def _choose(hidden: Tensor, rows: Tensor, is_needed: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
    """An ignored row is taken if it may overflow. One row is always taken, so that a NaN in the weight shows."""
    harmless = math.sqrt(torch.finfo(hidden.dtype).max)
    sizes = torch.linalg.vector_norm(hidden, dim=1)[rows].nan_to_num(torch.finfo(hidden.dtype).max)
    sizes = sizes.masked_fill(is_needed, math.inf)
    if not is_queued(hidden):
        taken = int((sizes >= harmless).sum())
    else:
        taken = len(rows) if cudagraphs.is_capturing() else _read(count) + _SPARE_ROWS
    return sizes.argsort(descending=True, stable=True), torch.tensor(min(max(taken, 1), len(rows)), device="cpu")


_COUNT = operators.define(
    "count_rows", "(Tensor flags) -> Tensor", _count, lambda flags: flags.new_empty((), dtype=torch.int64)
)
CHOOSE = operators.define(
    "choose_rows",
    "(Tensor hidden, Tensor rows, Tensor is_needed, Tensor count) -> (Tensor, Tensor)",
    _choose,
    lambda hidden, rows, *_: (rows.new_empty(rows.shape), rows.new_empty((), device="cpu")),
)


def choose_rows(hidden: Tensor, rows: Tensor, is_needed: Tensor, *, early: bool) -> tuple[Tensor, Tensor]:
    """The places of `rows` in the order in which to take them, and on the CPU how many to take."""
    count = _COUNT(is_needed)
    if early:
        _compute_early(count)
    return CHOOSE(hidden, rows, is_needed, count)


def _compute_early(tensor: Tensor) -> None:
    """Moves the tensor to the start of the graph that AOTAutograd is tracing, with the light work that leads to it.

    That graph has no writes in place. The tensor passes no effect and no wait for a stream, which it might need.
    """
    if (last := traced_node(tensor)) is None:
        return
    barriers = [node for node in last.graph.nodes if _is_a_barrier(node)]
    moving = {last, *filter(_is_light, ancestors(last.all_input_nodes, through=_is_light))}
    for node in sorted(moving):
        max([*node.all_input_nodes, *(barrier for barrier in barriers if barrier < node)]).append(node)


def _is_a_barrier(node: Node) -> bool:
    return node.op == "placeholder" or operators.must_run(node, {}) or home_of(node.target) == "torch.ops.streams"


def _is_light(node: Node) -> bool:
    """Random numbers must be drawn in their order, and a matmul is the body's own work."""
    is_fixed = operators.is_opaque(node) or operators.follows_autocast(node) or operators.rng_ops(node, {})
    return not (is_fixed or _is_a_barrier(node) or decides_a_size(node))
