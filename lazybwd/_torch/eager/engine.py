"""What the autograd engine says about the backward in progress, its saved tensors and its graph.

Private APIs:
- `_will_engine_execute_node`, `_is_checkpoint_valid`, `_get_current_graph_task_keep_graph`, `_current_graph_task_id`:
  which gradients are wanted, whether the graph is retained, and which backward is running.
- `_top_saved_tensors_default_hooks`, `ctx._raw_saved_tensors`, `Tensor._version`: unpack only what a variant reads.
- `ctx.maybe_clear_saved_tensors`: free the saved tensors before the backward has returned.
- `Tensor._backward_hooks`, `Tensor._post_accumulate_grad_hooks`, `Node._input_metadata`: who needs zeros, and which.
- `RemovableHandle.hooks_dict_ref`, `Function._backward_cls`, `_functions.AccumulateGrad`: find a node's Python hooks.
- `_execution_engine.queue_callback`: keep an object for as long as one backward runs.
- `boxed_grads_call`: a backward gets the only references to its tangents, so that each is freed once read.
"""

import functools
import operator
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch

Tensors = Sequence[torch.Tensor]
Function = TypeVar("Function", bound=type[torch.autograd.Function])

graph_is_retained: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph
_current_backward = torch._C._current_graph_task_id  # type: ignore[attr-defined]
all_grads_are_needed: Callable[[], bool] = torch.autograd._is_checkpoint_valid
"""True in a plain `backward()`, which is also the only place where reentrant checkpointing works."""
_will_execute = torch._C._will_engine_execute_node
saved_tensor_hooks = functools.partial(torch._C._autograd._top_saved_tensors_default_hooks, False)
"""The pack and unpack hooks in force, if any."""
free_saved_tensors: Callable[[Any], None] = operator.methodcaller("maybe_clear_saved_tensors")
_version_of = operator.attrgetter("_version")
_Accumulator: Any = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]

CHANGED = "one of the variables needed for gradient computation has been modified by an inplace operation"


def take_tangents(grads: tuple[Any, ...], positions: Sequence[int]) -> list[Any]:
    """From torch 2.14 on they come boxed in one list, which is emptied."""
    if type(grads[0]) is not list:
        return list(map(grads.__getitem__, positions))
    box = grads[0]
    tangents = list(map(box.__getitem__, positions))
    box.clear()
    return tangents


def needed_grads(ctx: Any, edges: Iterable[tuple[int, int]]) -> int:
    """A bit for each input whose gradient the engine will use. `edges` pairs an edge's index with its input's."""
    wanted, nodes = 0, ctx.next_functions
    for edge, index in edges:
        node, bit = nodes[edge][0], 1 << index
        try:
            if node is not None and _will_execute(node):
                wanted |= bit
        except RuntimeError:  # Raised for the leaves that `autograd.grad` asked for, and outside the engine.
            wanted |= bit
    return wanted


def will_reach(node: Any) -> bool:
    """Whether this backward runs the node, or returns the gradient that arrives there."""
    try:
        return _will_execute(node)
    except RuntimeError:
        return True


def is_checkpointing() -> bool:
    """Whether the pack hook is non-reentrant checkpointing's, PyTorch's or a library's copy of it."""
    hooks = saved_tensor_hooks()
    if not hooks:
        return False
    name = f"{getattr(hooks[0], '__module__', '')}.{getattr(hooks[0], '__qualname__', '')}".lower()
    return "checkpoint" in name or "recomput" in name


def is_recomputing() -> bool:
    """Whether this forward may be the repeat of an earlier one, whatever its hooks are called."""
    return bool(saved_tensor_hooks()) and _current_backward() != -1


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def versions(tensors: Tensors) -> list[int]:
    try:
        return list(map(_version_of, tensors))
    except RuntimeError:
        return [version(tensor) for tensor in tensors]


def check_version(tensor: torch.Tensor, expected: int, what: str) -> None:
    if version(tensor) != expected:
        raise RuntimeError(
            f"{CHANGED}: {what} of shape {list(tensor.shape)} is at version {version(tensor)}; "
            f"expected version {expected} instead. Change it after the backward, or change a copy."
        )


def unpack_unchecked(ctx: Any) -> list[torch.Tensor]:
    """Tensors saved without hooks, without `ctx.saved_tensors`' check of every version."""
    return [saved.data for saved in ctx._raw_saved_tensors]


def raise_second_time(ctx: Any) -> None:
    """Makes the engine raise its own error about a second backward, by asking for the tensors that it has freed."""
    _ = ctx.saved_tensors


def has_gradient_hook(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def has_python_hook(node: Any) -> bool:
    """A hook or pre-hook on the node, or on the leaf that it accumulates into. C++ hooks, like DDP's, don't count."""
    if type(node) is _Accumulator:  # It usually outlives the step, so it remembers where its hooks are.
        metadata = node.metadata
        if "lazybwd_hooks" not in metadata:
            metadata["lazybwd_hooks"] = _hooks_of(node.register_prehook), _hooks_of(node.register_hook)
        before, after = metadata["lazybwd_hooks"]
        return bool(before() or after()) or has_gradient_hook(node.variable)
    after = node.lazybwd_hooks if hasattr(node, "lazybwd_hooks") else _hooks_of(node.register_hook)
    return bool((after and after()) or _hooks_of(node.register_prehook)())


def _hooks_of(register: Callable[[Any], Any]) -> "weakref.ref[dict[int, Any]]":
    """A node shows its hooks only to the handle of a new one. All that stays behind is their empty dictionary."""
    handle = register(_do_nothing)
    del handle.hooks_dict_ref()[handle.id]
    return handle.hooks_dict_ref


def _do_nothing(*_: Any) -> None:
    pass


def noting_hooks(function: Function) -> Function:
    """Makes the Function's nodes note their hooks, so that `has_python_hook` need not register one to find them.

    The engine holds a node's tangents until it returns if it has ever had a hook, so a variant cannot free them.
    """

    def register_hook(node: Any, hook: Any) -> Any:
        handle = torch.autograd.function.BackwardCFunction.register_hook(node, hook)  # type: ignore[attr-defined]
        node.lazybwd_hooks = handle.hooks_dict_ref
        return handle

    nodes: Any = function._backward_cls  # type: ignore[attr-defined]
    nodes.register_hook, nodes.lazybwd_hooks = register_hook, None
    return function


class _Memo(dict[Any, Any]):
    """Unlike a plain dictionary, it can be referred to weakly."""


_memos: "weakref.WeakValueDictionary[int, _Memo]" = weakref.WeakValueDictionary()


def backward_memo() -> dict[Any, Any]:
    """One dictionary for the backward in progress. Only the engine holds it, so it goes even if the backward raises."""
    backward = _current_backward()
    memo = _memos.get(backward)
    if memo is None:
        memo = _Memo()
        if backward != -1:
            _memos[backward] = memo
            torch.autograd.Variable._execution_engine.queue_callback(memo.clear)
    return memo


def leaves_behind(start: Any) -> list[torch.Tensor]:
    """The leaves that the node's gradients end in."""
    stack, seen = [start], {start, None}
    for node in stack if start else ():
        upstream = [each for each, _ in node.next_functions if each not in seen]
        seen.update(upstream)
        stack += upstream
    return [node.variable for node in stack if type(node) is _Accumulator]


def zeros_for_edge(node: Any, index: int) -> torch.Tensor:
    expected = node._input_metadata[index]
    return torch.zeros(expected.shape, dtype=expected.dtype, device=expected.device)


def topological_order(roots: Sequence[Any]) -> Iterator[Any]:
    """The autograd nodes behind `roots`, each before the nodes that it feeds."""
    waiting: Counter[Any] = Counter()
    stack, seen = list(roots), set(roots)
    while stack:
        for child, _ in stack.pop().next_functions:
            if child is not None:
                waiting[child] += 1
                if child not in seen:
                    seen.add(child)
                    stack.append(child)
    stack = [root for root in roots if not waiting[root]]
    while stack:
        node = stack.pop()
        yield node
        for child, _ in node.next_functions:
            if child is not None:
                waiting[child] -= 1
                if not waiting[child]:
                    stack.append(child)


def vjp(
    outputs: Tensors, inputs: Tensors, tangents: Tensors, *, batched: bool = False, create_graph: bool = False
) -> Sequence[torch.Tensor | None]:
    """`autograd.grad`, with None for what is not reached. `batched` tangents have a leading dimension to map over."""

    def grad(*row: torch.Tensor) -> Sequence[torch.Tensor | None]:
        return torch.autograd.grad(outputs, inputs, row, allow_unused=True, create_graph=create_graph)

    if not batched:
        return grad(*tangents)
    found = torch.vmap(lambda *row: {i: g for i, g in enumerate(grad(*row)) if g is not None})(*tangents)
    return [found.get(index) for index in range(len(inputs))]
