"""The autograd node of a loss that the trunk computes by chunks, without the deferred logits.

In eager its gradient passes through the logits, where a hook may see it or change it. So the node has two ways back.
While nobody watches the logits, it hands its tangent to the trunk. Otherwise it does as a deferred output's node does.
"""

import weakref
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch

from lazybwd._torch.dynamo import frame
from lazybwd._torch.eager import engine, hooks
from lazybwd.core.signature import ALL
from lazybwd.deferral.tail_node import TailGraph, anchors_for, through_the_tail
from lazybwd.runtime.feeding_outputs import Feeder


class Watchers:
    """Of one output, and of the `earlier` ones that it is computed from. It holds no tensor and no node."""

    def __init__(self, output: torch.Tensor, earlier: Sequence["Watchers"]) -> None:
        its_hooks = hooks.OutputHooks(output, lambda: True, lambda: None)
        self._output = Feeder(0, weakref.ref(output), weakref.ref(its_hooks), engine.edge_of(output))
        self._earlier = earlier

    def exist(self) -> bool:
        """Whether a hook, `retain_grad` or the backward in progress wants any of their gradients."""
        edges = () if engine.all_grads_are_needed() else engine.requested_edges()
        is_asked_for = edges is None or self._output.edge in edges
        return is_asked_for or self._output.has_watcher(ALL) or any(each.exist() for each in self._earlier)


def with_shortcut(
    loss: torch.Tensor,
    passed: Sequence[Watchers],
    inputs: dict[int, torch.Tensor],
    private: Container[int],
    new_graph: Callable[[dict[int, torch.Tensor]], TailGraph],
) -> torch.Tensor:
    """`loss` is the trunk's. `passed` are for the outputs among `inputs` that its own history leaves out."""
    with torch.enable_grad():
        return ChunkedLoss.apply((passed, new_graph(anchors_for(inputs, private))), loss, *inputs.values())


class ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, start: tuple[Sequence[Watchers], TailGraph], loss: torch.Tensor, *_: torch.Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.passed, ctx.graph = start
        return loss.detach()

    @staticmethod
    @frame.untraced
    def backward(ctx: Any, tangent: torch.Tensor | None) -> Any:
        is_watched = tangent is not None and any(each.exist() for each in ctx.passed)
        short, long = (None, tangent) if is_watched else (tangent, None)
        return None, short, *through_the_tail(ctx, long, ctx.next_functions[1:])
