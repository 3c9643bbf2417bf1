"""Moves a `.grad` out of the CUDA graphs' pool before the next step takes that over, so that a loop can accumulate.

A leaf without a `.grad` keeps the very tensor that the graphed backward returned, which stock then overwrites.
"""

import weakref
from collections.abc import Callable, Sequence

import torch

from lazybwd._torch.eager import cudagraphs, engine, subclasses
from lazybwd.forward.parts import NextFunctions

_waiting: "weakref.WeakSet[PooledGrads]" = weakref.WeakSet()
"""For the regions that have run a backward in this step. Any region's forward may start the next step."""


class PooledGrads:
    """There is one for each region that runs as a CUDA graph."""

    def __init__(self, edges: Sequence[tuple[int, int]]) -> None:
        self._edges = edges
        self._leaves: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        self._moved: list[tuple[weakref.ref[torch.Tensor], weakref.ref[torch.Tensor]]] = []
        self._accumulates: bool | None = None
        """Known after the first move. A loop that clears `.grad` only after its forward must not pay for copies."""

    def on_backward(self, next_functions: NextFunctions) -> None:
        if self._moved and self._accumulates is None:
            moved = ((leaf(), grad()) for leaf, grad in self._moved)
            self._accumulates = any(leaf is not None and leaf.grad is grad is not None for leaf, grad in moved)
        if self._accumulates is not False:
            nodes = (next_functions[edge][0] for edge, _ in self._edges)
            leaves = (node.variable for node in nodes if type(node) is engine.Accumulator)
            self._leaves.update({id(leaf): leaf for leaf in leaves if leaf.grad is None})
            _waiting.add(self)

    def move(self, is_pooled: Callable[[torch.Tensor], bool]) -> None:
        self._moved = []
        for leaf in list(self._leaves.values()):
            if (grad := leaf.grad) is not None and subclasses.is_plain(grad) and is_pooled(grad):
                cudagraphs.move_out_of_the_pool(grad)
                self._moved.append((weakref.ref(leaf), weakref.ref(grad)))
        self._leaves.clear()


def before_graphed_forward(device: int | None) -> None:
    if _waiting and (is_pooled := cudagraphs.about_to_be_overwritten(device)):
        for grads in list(_waiting):
            grads.move(is_pooled)
        _waiting.clear()
