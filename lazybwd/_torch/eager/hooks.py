"""The Python hooks that watch a backward: finds them, and keeps them from being called where eager would not.

Private APIs:
- `Tensor._backward_hooks`, `Tensor._post_accumulate_grad_hooks`, `Node._register_hook_dict`: a tensor's hooks.
- `RemovableHandle.hooks_dict_ref`, `Function._backward_cls`: a node's hooks.
"""

import enum
import functools
import operator
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch.utils.hooks import RemovableHandle

from lazybwd._torch.eager import engine

Function = TypeVar("Function", bound=type[torch.autograd.Function])
Hooks = dict[Any, Callable[..., Any]]

_tensor_hooks = operator.attrgetter("_backward_hooks")
_post_accumulate_hooks = operator.attrgetter("_post_accumulate_grad_hooks")


class Own(enum.Enum):
    """The keys of our own pre-hooks on a leaf's node. They never look at the gradient, so they do not count."""

    WAITS_FOR_A_THREAD = enum.auto()
    WAITS_FOR_A_STREAM = enum.auto()


_OWN = frozenset(Own)


def has_gradient_hook(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def any_has_gradient_hook(tensors: Sequence[torch.Tensor]) -> bool:
    return any(map(_post_accumulate_hooks, tensors)) or any(map(_tensor_hooks, tensors))


def has_accumulator_hook(leaf: torch.Tensor) -> bool:
    """A view that was taken under `no_grad` counts as a leaf that requires a gradient, and yet has no node."""
    with torch.enable_grad():
        node = leaf.view_as(leaf).grad_fn
    accumulator = node and node.next_functions[0][0]
    return accumulator is not None and has_node_hook(accumulator)


def has_node_hook(node: Any) -> bool:
    """A hook or a pre-hook. C++ hooks, like DDP's, don't count."""
    if type(node) is engine.Accumulator:
        before, after = _hooks_of_accumulator(node)
        return bool(after) or not _OWN.issuperset(before)
    after = node.lazybwd_hooks if hasattr(node, "lazybwd_hooks") else _hooks_of(node.register_hook)
    return bool((after and after()) or _hooks_of(node.register_prehook)())


def sees_the_gradient(accumulator: Any) -> bool:
    """Whether a hook is given a leaf's gradient before it is added. A post-accumulate hook is only given the leaf."""
    return bool(accumulator.variable._backward_hooks) or has_node_hook(accumulator)


def prehooks_of_accumulator(node: Any) -> Hooks:
    return _hooks_of_accumulator(node)[0]


def _hooks_of_accumulator(node: Any) -> tuple[Hooks, Hooks]:
    metadata = node.metadata  # The node usually outlives the step, so it remembers where its hooks are.
    if "lazybwd_hooks" not in metadata:
        metadata["lazybwd_hooks"] = _hooks_of(node.register_prehook)(), _hooks_of(node.register_hook)()
    return metadata["lazybwd_hooks"]


def _hooks_of(register: Callable[[Any], Any]) -> "weakref.ref[Hooks]":
    """A node shows its hooks only to the handle of a new one. All that stays behind is their empty dictionary."""
    handle = register(_do_nothing)
    del handle.hooks_dict_ref()[handle.id]
    return handle.hooks_dict_ref


def _do_nothing(*_: Any) -> None:
    pass


def noting_hooks(function: Function) -> Function:
    """Makes the Function's nodes note their hooks, so that `has_node_hook` need not register one to find them.

    The engine holds a node's tangents until it returns if it has ever had a hook, so a variant cannot free them.
    """

    def register_hook(node: Any, hook: Any) -> Any:
        handle = torch.autograd.function.BackwardCFunction.register_hook(node, hook)  # type: ignore[attr-defined]
        node.lazybwd_hooks = handle.hooks_dict_ref
        return handle

    nodes: Any = function._backward_cls  # type: ignore[attr-defined]
    nodes.register_hook, nodes.lazybwd_hooks = register_hook, None
    return function


class OutputHooks(OrderedDict[int, Any]):
    """The hooks of a new, computed tensor. They can be seen here even after the tensor has died.

    Its node has other outputs, so the engine may call them where eager would not. They are then skipped.
    """

    def __init__(self, output: Any, is_reached: Callable[[], bool], on_replaced: Callable[[], None]) -> None:
        """`on_replaced` is called when a hook has returned another gradient."""
        super().__init__()
        self._callbacks, output._backward_hooks = (is_reached, on_replaced), self
        output.grad_fn._register_hook_dict(output)

    def __setitem__(self, key: int, hook: Any) -> None:
        is_reached, on_replaced = self._callbacks

        @functools.wraps(hook)
        def call(gradient: torch.Tensor | None) -> Any:
            result = hook(gradient) if gradient is not None and is_reached() else None
            if result is not None and result is not gradient:
                on_replaced()
            return result

        super().__setitem__(key, hook if _is_fsdps(hook) or _counts_its_calls(hook) else call)

    def read_the_gradient(self) -> bool:
        return not all(map(_is_fsdps, self.values()))


def has_output_hooks(tensor: torch.Tensor) -> bool:
    return isinstance(tensor._backward_hooks, OutputHooks)


def _is_fsdps(hook: Any) -> bool:
    """FSDP hooks every output, but only to learn that the backward has begun."""
    return (getattr(getattr(hook, "func", hook), "__module__", None) or "").startswith("torch.distributed.fsdp")


def _counts_its_calls(hook: Any) -> bool:
    """`register_multi_grad_hook` waits for every tensor whose node the engine visits, and takes None."""
    return ".get_inner_hook." in getattr(hook, "__qualname__", "")


def pass_on_zeros(tensor: Any) -> RemovableHandle:
    """Its node gets zeros for its gradient. Unlike a hook on the tensor, this does not change what `grad` returns."""
    number = tensor.output_nr

    def with_zeros(tangents: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(torch.zeros_like(t) if n == number and t is not None else t for n, t in enumerate(tangents))

    return tensor.grad_fn.register_prehook(with_zeros)


def note_added(leaves: Iterable[torch.Tensor]) -> None:
    """These leaves have got a gradient in this backward, although their nodes will be given None."""
    if hooked := list(filter(_post_accumulate_hooks, leaves)):
        engine.backward_memo().setdefault("added", set()).update(map(id, hooked))


def mute_unless_reached(accumulator: Any) -> None:
    """For the rest of this backward, the leaf's hooks are called only if it gets a gradient after all."""
    if has_gradient_hook(accumulator.variable) or has_node_hook(accumulator):
        memo = engine.backward_memo()
        if ("muted", accumulator) not in memo:
            memo["muted", accumulator] = token = _Token()
            weakref.finalize(token, _Muted(accumulator).restore)


class _Token:
    """It dies when its backward ends, even if that raises."""


class _Muted:
    def __init__(self, accumulator: Any) -> None:
        leaf, (before, after) = accumulator.variable, _hooks_of_accumulator(accumulator)
        self._backward, self._arrived = engine.current_backward(), False
        self._replaced: list[tuple[Hooks, int, Any, Any]] = []
        self._wrap(leaf._backward_hooks, lambda gradient: gradient is not None)
        self._wrap(before, lambda gradients: gradients[0] is not None)
        self._wrap(leaf._post_accumulate_grad_hooks, self._has_changed)
        self._wrap(after, lambda _, gradients: gradients[0] is not None)
        self._listening = accumulator.register_prehook(self._listen)

    def _listen(self, gradients: Sequence[Any]) -> None:
        if engine.current_backward() == self._backward:
            self._arrived = gradients[0] is not None

    def _has_changed(self, leaf: torch.Tensor) -> bool:
        return self._arrived or id(leaf) in engine.backward_memo().get("added", ())

    def _wrap(self, hooks: Hooks | None, is_reached: Callable[..., bool]) -> None:
        def muted(hook: Any) -> Any:
            def call(*arguments: Any) -> Any:
                is_skipped = engine.current_backward() == self._backward and not is_reached(*arguments)
                return None if is_skipped else hook(*arguments)

            return call

        for key, hook in list(hooks.items()) if hooks else ():
            if hooks and key not in _OWN and not _counts_its_calls(hook):
                hooks[key] = muted(hook)
                self._replaced.append((hooks, key, hooks[key], hook))

    def restore(self) -> None:
        self._listening.remove()
        for hooks, key, wrapper, hook in self._replaced:
            if hooks.get(key) is wrapper:
                hooks[key] = hook
        self._replaced.clear()
