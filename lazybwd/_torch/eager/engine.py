"""What the autograd engine says about the backward in progress, its saved tensors and its graph.

Private APIs:
- `_will_engine_execute_node`, `is_checkpoint_valid`, `_get_current_graph_task_keep_graph`, `_current_graph_task_id`:
  which gradients are wanted, whether the graph is retained, and which backward is running.
- `Tensor._base`, `Tensor.output_nr`: where a tensor stands in the graph.
- `_current_autograd_node`: the node whose tangents a hook is being given.
- `_top_saved_tensors_default_hooks`, `ctx._raw_saved_tensors`, `Tensor._version`: unpack only what a variant reads.
- `ctx.maybe_clear_saved_tensors`: free the saved tensors before the backward has returned.
- `Node._input_metadata`, `_functions.AccumulateGrad`: the zeros that a node needs, and the nodes of leaves.
- the frames of `_engine_run_backward`: which threads run a backward, and which gradients each was asked for.
- `_engine_run_backward` itself: a nested `autograd.grad` without its checks.
- `_execution_engine.queue_callback`: keep an object for as long as one backward runs.
- the list that `boxed_grads_call` passes: the only references to the tangents, so that each is freed once read.
"""

import contextlib
import functools
import graphlib
import operator
import sys
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch

from lazybwd._torch.fx.nodes import UNSAFE_VIEW
from lazybwd.core.values import AutogradNode, Gradient, Gradients, InputMask, Values

Tensors = Sequence[torch.Tensor]
Edge = tuple[AutogradNode, int]
"""A node and the number of one of its tangents, as in `next_functions`."""

graph_is_retained: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph
current_backward = torch._C._current_graph_task_id  # type: ignore[attr-defined]
all_grads_are_needed: Callable[[], bool] = torch.autograd.Variable._execution_engine.is_checkpoint_valid
"""True in a plain `backward()`, which is also the only place where reentrant checkpointing works."""
current_node: Callable[[], AutogradNode] = torch._C._current_autograd_node
_will_execute = torch._C._will_engine_execute_node
saved_tensor_hooks = functools.partial(torch._C._autograd._top_saved_tensors_default_hooks, False)
"""The pack and unpack hooks in force, if any."""
free_saved_tensors: Callable[[AutogradNode], None] = operator.methodcaller("maybe_clear_saved_tensors")
_version_of = operator.attrgetter("_version")
Accumulator: Any = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]

_RUN_BACKWARD = torch.autograd.graph._engine_run_backward.__code__

CHANGED = "one of the variables needed for gradient computation has been modified by an inplace operation"


def take_tangents(grads: tuple[Any, ...], positions: Sequence[int]) -> list[Gradient]:
    """From torch 2.14 on the tangents come boxed in one list, which is emptied."""
    if type(grads[0]) is not list:
        return list(map(grads.__getitem__, positions))
    box = grads[0]
    tangents = list(map(box.__getitem__, positions))
    box.clear()
    return tangents


def needed_grads(next_functions: Sequence[Edge], edges: Iterable[tuple[int, int]]) -> InputMask:
    """A bit for each input whose gradient the engine will use. `edges` pairs an edge's index with its input's."""
    wanted = 0
    for edge, index in edges:
        node, bit = next_functions[edge][0], 1 << index
        try:  # This is `will_reach`, without a Python call for each input.
            if node is not None and _will_execute(node):
                wanted |= bit
        except RuntimeError:  # Raised for the leaves that `autograd.grad` asked for, and outside the engine.
            wanted |= bit
    return wanted


def will_reach(node: AutogradNode, *, if_returned: bool = True) -> bool:
    """Whether this backward runs the node, or returns the gradient that arrives there, as `autograd.grad` does."""
    try:
        return _will_execute(node)
    except RuntimeError:
        return if_returned


accumulates_into = functools.partial(will_reach, if_returned=False)
"""Whether this backward adds to the `.grad` of that leaf's node. `autograd.grad` never does."""


def runs_current_node() -> bool:
    """In a tensor's hook: whether the backward goes on through that tensor's node, or ends at its tangents."""
    return any(node is not None and will_reach(node) for node, _ in current_node().next_functions)


def backward_calls() -> Iterator[tuple[int, FrameType]]:
    """Each call of `backward` or `autograd.grad` that is under way, with its thread."""
    for thread, top in sys._current_frames().items():
        frame: FrameType | None = top
        while frame:
            if frame.f_code is _RUN_BACKWARD:
                yield thread, frame
            frame = frame.f_back


def requested_edges(*, only_returned: bool = False) -> set[tuple[int, int]] | None:
    """The `edge_of` each computed tensor whose gradient is asked for. None if unknown.

    The engine does not tell a node whose tangent it returns from one that it merely runs, so this reads the call's
    arguments. That call may wait in another thread, and the calls of further threads only add to the answer.
    """
    # The fourth of the engine's arguments is `inputs`.
    calls = [(call.f_locals["args"][3], call.f_locals["kwargs"].get("accumulate_grad")) for _, call in backward_calls()]
    requested = [edge for inputs, accumulates in calls if not (only_returned and accumulates) for edge in inputs]
    return set(map(edge_of, requested)) if calls else None


def edge_of(tensor_or_edge: Any) -> tuple[int, int]:
    """A key that holds no node. It uses the node's `metadata`, because torch 2.11 remakes a node's Python object."""
    node = getattr(tensor_or_edge, "node", None) or tensor_or_edge.grad_fn
    return id(node and node.metadata), tensor_or_edge.output_nr


def gradient_edge(tensor: torch.Tensor) -> Edge:
    """The edge as it stands in the `next_functions` of a node that takes the tensor."""
    return tensor.grad_fn, tensor.output_nr


def base_of(value: object) -> torch.Tensor | None:
    """None unless the value is a view with a history."""
    try:
        return value._base if isinstance(value, torch.Tensor) and value.grad_fn is not None else None
    except RuntimeError:  # Its base has changed in a way that autograd cannot follow.
        return None


def is_checkpointing() -> bool:
    """Whether the pack hook is non-reentrant checkpointing's, PyTorch's or a library's copy of it."""
    hooks = saved_tensor_hooks()
    if not hooks:
        return False
    name = f"{getattr(hooks[0], '__module__', '')}.{getattr(hooks[0], '__qualname__', '')}".lower()
    return "checkpoint" in name or "recomput" in name


def is_recomputing() -> bool:
    """Whether this forward may be the repeat of an earlier one, whatever its hooks are called."""
    return bool(saved_tensor_hooks()) and current_backward() != -1


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def versions(tensors: Tensors) -> list[int]:
    try:
        return list(map(_version_of, tensors))
    except RuntimeError:
        return [version(tensor) for tensor in tensors]


def with_todays_history(tensor: torch.Tensor) -> torch.Tensor:
    """An alias that is no view for autograd, so it keeps today's history when the tensor is changed in place.

    After `h += region(h)`, `h` itself leads to the region's node, and holding it there would be a cycle.
    """
    return UNSAFE_VIEW(tensor, tensor.shape) if tensor.requires_grad else tensor.detach()


def check_version(tensor: torch.Tensor, expected: int, what: str) -> None:
    if version(tensor) != expected:
        raise RuntimeError(
            f"{CHANGED}: {what} of shape {list(tensor.shape)} is at version {version(tensor)}; "
            f"expected version {expected} instead. Change it after the backward, or change a copy."
        )


def unpack_unchecked(ctx: AutogradNode) -> list[torch.Tensor]:
    """Tensors saved without hooks, without `ctx.saved_tensors`' check of every version."""
    return [saved.data for saved in ctx._raw_saved_tensors]


def packed(ctx: AutogradNode) -> list[tuple[Callable[[Any], torch.Tensor], Any]]:
    """Each tensor saved under hooks, as its unpack hook and that hook's argument. These outlive what the node saved."""
    return [(saved.unpack_hook, saved.data) for saved in ctx._raw_saved_tensors]


def raise_second_time(ctx: AutogradNode) -> None:
    """Makes the engine raise its own error about a second backward, by asking for the tensors that it has freed."""
    _ = ctx.saved_tensors


class _Memo(dict[Any, Any]):
    """Unlike a plain dictionary, it can be referred to weakly."""


_memos: "weakref.WeakValueDictionary[int, _Memo]" = weakref.WeakValueDictionary()


def backward_memo() -> dict[Any, Any]:
    """One dictionary for the backward in progress. Only the engine holds it, so it goes even if the backward raises."""
    backward = current_backward()
    memo = _memos.get(backward)
    if memo is None:
        memo = _Memo()
        if backward != -1:
            _memos[backward] = memo
            torch.autograd.Variable._execution_engine.queue_callback(memo.clear)
    return memo


def leaves_behind(start: AutogradNode) -> list[torch.Tensor]:
    """The leaves that the node's gradients end in."""
    return [node.variable for node in topological_order([start] if start else []) if type(node) is Accumulator]


def edges_behind(tensors: Iterable[torch.Tensor | None]) -> set[tuple[int, int]]:
    """The `edge_of` each tensor that these were computed from."""
    roots = list({tensor.grad_fn for tensor in tensors if tensor is not None and tensor.grad_fn})
    return {(id(child.metadata), nr) for node in topological_order(roots) for child, nr in node.next_functions if child}


def zeros_for_edge(node: AutogradNode, index: int) -> torch.Tensor:
    expected = node._input_metadata[index]
    return torch.zeros(expected.shape, dtype=expected.dtype, device=expected.device)


def topological_order(roots: Sequence[AutogradNode]) -> Iterator[AutogradNode]:
    """The autograd nodes behind `roots`, each before the nodes that it feeds."""
    order, stack, seen = graphlib.TopologicalSorter(dict.fromkeys(roots, ())), list(roots), set(roots)
    for node in stack:
        for child, _ in node.next_functions:
            if child is not None:
                order.add(child, node)
                stack += [] if child in seen else [child]
                seen.add(child)
    return iter(order.static_order())


def gradients_between(result: Any, edges: Sequence[Any], tangent: torch.Tensor) -> Values:
    """`autograd.grad` between edges, as a part of the backward in progress. The engine has checked the tangent."""
    modes = graph_is_retained(), torch.is_grad_enabled()
    run = torch.autograd.graph._engine_run_backward
    return run((result,), (tangent,), *modes, tuple(edges), True, accumulate_grad=False)


def vjp(
    outputs: Tensors,
    inputs: Tensors,
    tangents: Tensors,
    *,
    batched: bool = False,
    create_graph: bool = False,
    whole: Container[int] = (),
) -> Gradients:
    """`autograd.grad`, with None for what is not reached. `batched` tangents have a leading dimension to map over.

    The outputs at the positions in `whole` get their own tangent and nothing from the other outputs.
    """

    def grad(*row: torch.Tensor) -> Gradients:
        with contextlib.ExitStack() as stack:
            for position in filter(whole.__contains__, range(len(outputs))):
                stack.enter_context(outputs[position].register_hook(lambda _, own=row[position]: own))
            return torch.autograd.grad(outputs, inputs, row, allow_unused=True, create_graph=create_graph)

    if not batched:
        return grad(*tangents)
    found = torch.vmap(lambda *row: {i: g for i, g in enumerate(grad(*row)) if g is not None})(*tangents)
    return [found.get(index) for index in range(len(inputs))]
