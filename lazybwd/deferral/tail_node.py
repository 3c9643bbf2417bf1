"""The autograd node of a deferred output.

Computing the output records eager's own graph of that work, so its gradient reads and frees what eager's would. The
node hands its tangent to that graph. The graph leads on to the real inputs, so it can be differentiated to any order.
"""

from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

from lazybwd._torch.dynamo import frame
from lazybwd._torch.eager import engine


class TailGraph:
    """Only the node holds it, so nothing is recorded for an output whose history has died."""

    def __init__(self, anchors: dict[int, torch.Tensor], read: Callable[[], None]) -> None:
        """Each anchor has the history that an argument had in the forward."""
        self._anchors, self._read = anchors, read
        self._ends: tuple[GradientEdge, list[GradientEdge | None]] | None = None

    def record(self, run: Callable[..., torch.Tensor], arguments: dict[int, torch.Tensor]) -> torch.Tensor:
        joined = {number: _Joined.apply(anchor, [arguments[number]]) for number, anchor in self._anchors.items()}
        result = run(*(arguments | joined).values())
        if result.requires_grad:
            edges = [get_gradient_edge(each) if each.requires_grad else None for each in joined.values()]
            self._ends = get_gradient_edge(result), edges
        return result

    def gradients(self, tangent: torch.Tensor, needed: Sequence[bool]) -> list[Any]:
        self._read()
        if self._ends is None:
            return [None] * len(needed)
        result, edges = self._ends
        wanted = {index: edge for index, edge in enumerate(edges) if edge is not None and needed[index]}
        modes = {"retain_graph": engine.graph_is_retained(), "create_graph": torch.is_grad_enabled()}
        found = engine.gradients_between(result, list(wanted.values()), tangent, **modes) if wanted else ()
        return list(map(dict(zip(wanted, found)).get, range(len(needed))))

    def without_memory(self) -> "TailGraph | None":
        """After a backward that retains nothing. A loss may keep the node alive for the whole run."""
        self._anchors = {}
        return self if self._ends else None


def with_history(
    make: Callable[[], torch.Tensor],
    inputs: dict[int, torch.Tensor],
    private: Container[int],
    new_graph: Callable[[dict[int, torch.Tensor]], TailGraph],
) -> torch.Tensor:
    """The user may give another history to any of `inputs`, unless it is a leaf or `private`."""
    with torch.enable_grad():  # The graph may have ended with grad mode off.
        anchors = {n: each if each.is_leaf or n in private else _Anchor.apply(each) for n, each in inputs.items()}
        return DeferredOutput.apply((make, new_graph(anchors)), *inputs.values())


class DeferredOutput(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, start: tuple[Callable[[], torch.Tensor], TailGraph], *_: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.graph = start[1]
        return start[0]()

    @staticmethod
    @frame.untraced
    def backward(ctx: Any, tangent: torch.Tensor | None) -> Any:
        gradients = [None] * len(ctx.next_functions)
        if tangent is not None:
            if ctx.graph is None:
                engine.raise_second_time(ctx)
            needed = [node is not None and engine.will_reach(node) for node, _ in ctx.next_functions]
            gradients = ctx.graph.gradients(tangent, needed)
        if ctx.graph is not None and not engine.graph_is_retained():
            ctx.graph = ctx.graph.without_memory()
        return None, *gradients


class _Anchor(torch.autograd.Function):
    """A tensor with the shape and the history of another, and without its memory."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return torch.empty((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)

    @staticmethod
    def backward(ctx: Any, tangent: Any) -> Any:
        return tangent


class _Joined(torch.autograd.Function):
    """The values in `box`, with the anchor's history. It shares their version, so autograd notices a change."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, box: list[torch.Tensor]) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return box[0].detach()

    @staticmethod
    def backward(ctx: Any, tangent: Any) -> Any:
        return tangent, None
