"""The autograd node of a deferred output.

Computing the output records eager's own graph of that work, so its gradient reads and frees what eager's would. The
node hands its tangent to that graph. The graph leads on to the real inputs, so it can be differentiated to any order.
"""

from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

from lazybwd._torch.dynamo import frame
from lazybwd._torch.eager import engine, thread_state

Ends = tuple[GradientEdge, list[GradientEdge | None]]
"""Where a recorded graph begins, and where it ends for each anchor."""


class Work(NamedTuple):
    run: Callable[..., torch.Tensor]
    arguments: dict[int, torch.Tensor]
    is_unchanged: Callable[[], bool]


class TailGraph:
    """Only the node holds it, so nothing is recorded for an output whose history has died."""

    def __init__(self, anchors: dict[int, torch.Tensor], read: Callable[[], None]) -> None:
        """Each anchor has the history that an argument had in the forward."""
        self._anchors, self._read = anchors, read
        self._work: Work | None = None
        self._ends: Ends | None = None

    def record(self, work: Work) -> torch.Tensor:
        result, self._ends = self._recorded(work)
        self._work = work
        return result

    def _recorded(self, work: Work) -> tuple[torch.Tensor, Ends | None]:
        joined = {number: _Joined.apply(anchor, [work.arguments[number]]) for number, anchor in self._anchors.items()}
        result = work.run(*(work.arguments | joined).values())
        edges = [get_gradient_edge(each) if each.requires_grad else None for each in joined.values()]
        return result, (get_gradient_edge(result), edges) if result.requires_grad else None

    def gradients(self, tangent: torch.Tensor, needed: Sequence[bool]) -> list[Any]:
        self._read()
        ends, create_graph = self._ends, torch.is_grad_enabled()
        if create_graph and self._work and self._work.is_unchanged():
            # A derivative's backward enters its graph directly. Were that the node's too, one would free the other's.
            with thread_state.as_at_the_top():
                ends = self._recorded(self._work)[1]
        wanted = {index: edge for index, edge in enumerate(ends[1] if ends else ()) if edge and needed[index]}
        found = engine.gradients_between(ends[0], list(wanted.values()), tangent) if ends and wanted else ()
        return list(map(dict(zip(wanted, found)).get, range(len(needed))))

    def without_memory(self) -> "TailGraph | None":
        """After a backward that retains nothing. A loss may keep the node alive for the whole run."""
        self._anchors, self._work = {}, None
        return self if self._ends else None


def with_history(
    make: Callable[[], torch.Tensor],
    inputs: dict[int, torch.Tensor],
    private: Container[int],
    new_graph: Callable[[dict[int, torch.Tensor]], TailGraph],
) -> torch.Tensor:
    with torch.enable_grad():  # The graph may have ended with grad mode off.
        return DeferredOutput.apply((make, new_graph(anchors_for(inputs, private))), *inputs.values())


def anchors_for(inputs: dict[int, torch.Tensor], private: Container[int]) -> dict[int, torch.Tensor]:
    """The user may give another history to any of `inputs`, unless it is a leaf or `private`."""
    return {n: each if each.is_leaf or n in private else _Anchor.apply(each) for n, each in inputs.items()}


def through_the_tail(ctx: Any, tangent: torch.Tensor | None, edges: Sequence[Any]) -> list[Any]:
    """A gradient for each of a node's `edges` that has an anchor in `ctx.graph`."""
    gradients = [None] * len(edges)
    if tangent is not None:
        if ctx.graph is None:
            engine.raise_second_time(ctx)
        gradients = ctx.graph.gradients(tangent, [node is not None and engine.will_reach(node) for node, _ in edges])
    if ctx.graph is not None and not engine.graph_is_retained():
        ctx.graph = ctx.graph.without_memory()
    return gradients


class DeferredOutput(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, start: tuple[Callable[[], torch.Tensor], TailGraph], *_: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.graph = start[1]
        return start[0]()

    @staticmethod
    @frame.untraced
    def backward(ctx: Any, tangent: torch.Tensor | None) -> Any:
        return None, *through_the_tail(ctx, tangent, ctx.next_functions)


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
