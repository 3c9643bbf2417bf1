"""The Python hooks that a backward calls: finds them, and takes charge of those on our own outputs.

Private APIs:
- `Tensor._backward_hooks`, `Tensor._post_accumulate_grad_hooks`, `Node._register_hook_dict`: a tensor's hooks.
- `RemovableHandle.hooks_dict_ref`, `Function._backward_cls`, `Tensor.output_nr`: a node's hooks, and their tangents.
"""

import enum
import functools
import operator
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch.utils.hooks import RemovableHandle

from lazybwd._torch.eager import engine
from lazybwd.core.values import AutogradNode, Gradient, Gradients, Value, Values

Function = TypeVar("Function", bound=type[torch.autograd.Function])
Hook = Callable[..., Any]
Hooks = dict[Any, Hook]

_DEEPSPEEDS_HOOK = "deepspeed.runtime.utils", "backward_hook"
_tensor_hooks = operator.attrgetter("_backward_hooks")
_post_accumulate_hooks = operator.attrgetter("_post_accumulate_grad_hooks")


class Own(enum.Enum):
    """The keys of our own pre-hooks on a node. They change no gradient and show none, so they do not count."""

    WAITS_FOR_A_THREAD = enum.auto()
    WAITS_FOR_A_STREAM = enum.auto()
    TAKES_BACK_RETAINED = enum.auto()


OWN = frozenset(Own)


def has_gradient_hook(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def of_tensors(values: Mapping[int, Value] | Values, indices: Iterable[int]) -> dict[int, Hooks]:
    return {index: found for index in indices if (found := values[index]._backward_hooks)}


def any_has_gradient_hook(tensors: Sequence[torch.Tensor]) -> bool:
    return any(map(_post_accumulate_hooks, tensors)) or any(map(_tensor_hooks, tensors))


def _accumulator_of(leaf: torch.Tensor) -> AutogradNode:
    """A view that was taken under `no_grad` counts as a leaf that requires a gradient, and yet has no node."""
    with torch.enable_grad():
        node = leaf.view_as(leaf).grad_fn
    return node and node.next_functions[0][0]


def has_accumulator_hook(leaf: torch.Tensor) -> bool:
    return (accumulator := _accumulator_of(leaf)) is not None and has_node_hook(accumulator)


def has_node_hook(node: AutogradNode) -> bool:
    """Whether the node has a hook or a pre-hook. C++ hooks, like DDP's, don't count."""
    before, after = of_node(node)
    return bool(after) or not OWN.issuperset(before)


def of_node(node: AutogradNode) -> tuple[Hooks, Hooks]:
    """The node's pre-hooks and its hooks."""
    if type(node) is engine.Accumulator:
        metadata = node.metadata  # The node usually outlives the step, so it remembers where its hooks are.
        if "lazybwd_hooks" not in metadata:
            metadata["lazybwd_hooks"] = _hooks_of(node.register_prehook)(), _hooks_of(node.register_hook)()
        return metadata["lazybwd_hooks"]
    after = node.lazybwd_hooks if hasattr(node, "lazybwd_hooks") else _hooks_of(node.register_hook)
    return _hooks_of(node.register_prehook)() or {}, (after and after()) or {}


def sees_the_gradient(accumulator: AutogradNode) -> bool:
    """Whether a hook is given a leaf's gradient before it is added. A post-accumulate hook is only given the leaf."""
    return bool(accumulator.variable._backward_hooks) or has_node_hook(accumulator)


def _hooks_of(register: Callable[[Hook], Any]) -> "weakref.ref[Hooks]":
    """A node shows its hooks only to the handle of a new one. All that stays behind is their empty dictionary."""
    handle = register(lambda *_: None)
    del handle.hooks_dict_ref()[handle.id]
    return handle.hooks_dict_ref


def noting_hooks(function: Function) -> Function:
    """Makes the Function's nodes note their hooks, so that `has_node_hook` need not register one to find them.

    The engine holds a node's tangents until it returns if it has ever had a hook, so a variant cannot free them.
    """

    def register_hook(node: AutogradNode, hook: Hook) -> RemovableHandle:
        handle = torch.autograd.function.BackwardCFunction.register_hook(node, hook)  # type: ignore[attr-defined]
        node.lazybwd_hooks = handle.hooks_dict_ref
        return handle

    nodes: Any = function._backward_cls  # type: ignore[attr-defined]
    nodes.register_hook, nodes.lazybwd_hooks = register_hook, None
    return function


def on_first_output_hook(function: Any, install: Callable[[torch.Tensor], None]) -> None:
    """`install` must give an output of that Function its `OutputHooks`. So an output without hooks costs nothing."""

    def register_hook_dict(node: AutogradNode, output: torch.Tensor) -> None:
        if not has_output_hooks(output):
            return install(output)
        torch.autograd.function.BackwardCFunction._register_hook_dict(node, output)  # type: ignore[attr-defined]

    nodes = function._backward_cls
    nodes._register_hook_dict, nodes.lazybwd_install = register_hook_dict, staticmethod(install)


class OutputHooks(OrderedDict[int, Hook]):
    """The hooks of a new, computed tensor. They can be seen here even after the tensor has died.

    The tensor's node has other outputs, so the engine may call the hooks where eager would not. They are then skipped.
    """

    def __init__(self, output: Any, is_reached: Callable[[], bool], on_replaced: Callable[[], None]) -> None:
        """`on_replaced` is called when a hook has returned another gradient."""
        super().__init__()
        self._is_reached, self._on_replaced, output._backward_hooks = is_reached, on_replaced, self
        output.grad_fn._register_hook_dict(output)

    @staticmethod
    def of(output: Any) -> "OutputHooks":
        """The output's hooks, or those that its node installs, or else new ones that skip only a missing gradient."""
        if install := getattr(output.grad_fn, "lazybwd_install", None):
            install(output)
        return output._backward_hooks if has_output_hooks(output) else OutputHooks(output, lambda: True, lambda: None)

    def is_reached(self) -> bool:
        """Whether eager's backward would compute this tensor's gradient."""
        return self._is_reached()

    def __setitem__(self, key: int, hook: Hook) -> None:
        is_reached, on_replaced = self._is_reached, self._on_replaced  # Holding `self` would make a cycle.

        @functools.wraps(hook)
        def call(gradient: Gradient) -> Gradient:
            result = hook(gradient) if gradient is not None and is_reached() else None
            if result is not None and result is not gradient:
                on_replaced()
            return result

        super().__setitem__(key, hook if _is_fsdps(hook) or counts_its_calls(hook) else call)

    def read_the_gradient(self) -> bool:
        return not all(_is_fsdps(hook) or _is_idle_in_deepspeed(hook) for hook in self.values())

    def skip_unless(self, is_reached: Callable[[], bool]) -> None:
        """Holds for the hooks that are yet to be registered."""
        self._is_reached = is_reached


def is_reached_for(tensor: torch.Tensor) -> Callable[[], bool]:
    """A test of whether eager would compute this tensor's gradient in a later backward. The test holds no tensor."""
    if hasattr(tensor.grad_fn, "lazybwd_install"):
        return OutputHooks.of(tensor).is_reached
    node = tensor.grad_fn or _accumulator_of(tensor)
    return lambda: node is not None and engine.will_reach(node)


def quiet_unless(is_reached: Callable[[], bool], tensor: Any) -> None:
    """Skips the hooks and `retain_grad` of a new, computed tensor when the engine visits it and eager would not."""
    OutputHooks.of(tensor).skip_unless(is_reached)
    reference, number = weakref.ref(tensor), tensor.output_nr

    def take_back(tangents: Gradients) -> None:
        alive, tangent = reference(), tangents[number]
        if alive is not None and alive.retains_grad and tangent is not None and not is_reached():
            take_back_retained(alive, tangent)

    _hooks_of(tensor.grad_fn.register_prehook)()[Own.TAKES_BACK_RETAINED] = take_back  # type: ignore[index]


def has_output_hooks(tensor: torch.Tensor) -> bool:
    return isinstance(tensor._backward_hooks, OutputHooks)


def take_back_retained(output: torch.Tensor, tangent: torch.Tensor) -> None:
    """`retain_grad` is a hook in C++, which cannot be skipped."""
    if output.grad is not None:
        output.grad = None if output.grad.equal(tangent) else output.grad - tangent


def _is_fsdps(hook: Hook) -> bool:
    """FSDP hooks every output, but only to learn that the backward has begun."""
    return (getattr(getattr(hook, "func", hook), "__module__", None) or "").startswith("torch.distributed.fsdp")


def _is_idle_in_deepspeed(hook: Hook) -> bool:
    """DeepSpeed hooks every output too. Outside `engine.backward` its hook divides by the number of micro-batches.

    Only a call tells that, and the first call announces the backward, so before the backward it counts as idle.
    """
    hook = getattr(hook, "__wrapped__", hook)
    if (getattr(hook, "__module__", None), getattr(hook, "__name__", None)) != _DEEPSPEEDS_HOOK:
        return False
    return engine.current_backward() == -1 or bool(hook(torch.ones((), device="cpu")) == 1)


def counts_its_calls(hook: Hook) -> bool:
    """`register_multi_grad_hook` waits for every tensor whose node the engine visits, and takes None."""
    return ".get_inner_hook." in getattr(hook, "__qualname__", "")


def pass_on_zeros(tensor: Any) -> RemovableHandle:
    """Gives the tensor's node zeros for this tangent. Unlike a tensor's hook, this leaves what `grad` returns alone."""
    number = tensor.output_nr

    def with_zeros(tangents: Gradients) -> tuple[Gradient, ...]:
        return tuple(torch.zeros_like(t) if n == number and t is not None else t for n, t in enumerate(tangents))

    return tensor.grad_fn.register_prehook(with_zeros)
