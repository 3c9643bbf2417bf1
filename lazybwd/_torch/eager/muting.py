"""Mutes the hooks and skips the custom Functions behind an input to which our node gives no gradient.

The engine visits those nodes, and eager would not. Each is muted for the rest of one backward, and only if no gradient
arrives there by another path after all.

Private APIs:
- `Tensor._backward_hooks`, `Tensor._post_accumulate_grad_hooks`: a tensor's hooks.
- a custom Function's node, its `_forward_cls`, and its `apply` and `apply_boxed`, which the engine looks up on it.
"""

import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from lazybwd._torch.eager import engine, hooks
from lazybwd._torch.eager.hooks import Hook, Hooks
from lazybwd.core.values import AutogradNode, Gradients

_ENTRIES = ("apply", "apply_boxed")
"""The methods by which the engine enters a custom Function's node."""


def note_added(leaves: Iterable[torch.Tensor]) -> None:
    """These leaves have got a gradient in this backward, although their nodes will be given None."""
    if hooked := [leaf for leaf in leaves if leaf._post_accumulate_grad_hooks]:
        engine.backward_memo().setdefault("added", set()).update(map(id, hooked))


def mute_tensor(its_hooks: Hooks) -> None:
    """For the hooks of a computed tensor."""
    _Muting.of_this_backward().wrap(its_hooks, lambda gradient: gradient is not None)


def mute_node(node: AutogradNode) -> None:
    if hooks.has_node_hook(node):
        muting, (before, after) = _Muting.of_this_backward(), hooks.of_node(node)
        muting.wrap(before, _any_is_defined)
        muting.wrap(after, lambda _, tangents: _any_is_defined(tangents))
    if type(node) is engine.Accumulator:
        if hooks.has_gradient_hook(node.variable):
            _Muting.of_this_backward().mute_leaf(node)
    elif isinstance(node, BackwardCFunction):
        if not node._forward_cls.__module__.startswith("lazybwd."):  # type: ignore[attr-defined]
            _Muting.of_this_backward().skip_function(node)
    elif node.name().startswith("torch::autograd::CppNode"):
        _Muting.of_this_backward().drop_results(node)


def _any_is_defined(tangents: Gradients) -> bool:
    return any(tangent is not None for tangent in tangents)


class _Muting:
    """Only the backward holds this object, and no hook may, so all is put back when the backward ends or raises."""

    def __init__(self) -> None:
        backward, self._undo = engine.current_backward(), contextlib.ExitStack()
        self._is_running = lambda: engine.current_backward() == backward
        weakref.finalize(self, self._undo.close)

    @staticmethod
    def of_this_backward() -> "_Muting":
        memo = engine.backward_memo()
        return memo.get(_Muting) or memo.setdefault(_Muting, _Muting())

    def wrap(self, found: Hooks | None, is_reached: Callable[..., bool]) -> None:
        is_running = self._is_running

        def muted(hook: Hook) -> Hook:
            return lambda *arguments: None if is_running() and not is_reached(*arguments) else hook(*arguments)

        if found is None or isinstance(found, hooks.OutputHooks):  # `OutputHooks` skip themselves.
            return
        for key, hook in list(found.items()):
            if key not in hooks.OWN and not hooks.counts_its_calls(hook):
                found[key] = muted(hook)
                self._undo.callback(_put_back, found, key, found[key], hook)

    def _on_tangents(self, node: AutogradNode, listen: Callable[[Gradients], None]) -> None:
        is_running = self._is_running
        self._undo.enter_context(node.register_prehook(lambda tangents: listen(tangents) if is_running() else None))

    def mute_leaf(self, accumulator: AutogradNode) -> None:
        leaf, arrived = accumulator.variable, list[bool]()

        def has_gradient(leaf: torch.Tensor) -> bool:
            return any(arrived) or id(leaf) in engine.backward_memo().get("added", ())

        self.wrap(leaf._backward_hooks, lambda gradient: gradient is not None)
        self.wrap(leaf._post_accumulate_grad_hooks, has_gradient)
        self._on_tangents(accumulator, lambda tangents: arrived.append(_any_is_defined(tangents)))

    def skip_function(self, node: Any) -> None:
        """The engine would give the Function zeros, and the Function would pass them on."""
        nothing = (None,) * len(node.needs_input_grad)

        def skip(tangents: Gradients) -> None:
            if not _any_is_defined(tangents):
                vars(node).update(dict.fromkeys(_ENTRIES, lambda *_: nothing))

        self._on_tangents(node, skip)
        self._undo.callback(lambda: [vars(node).pop(name, None) for name in _ENTRIES])

    def drop_results(self, node: AutogradNode) -> None:
        """A Function in C++ cannot be skipped."""
        is_running = self._is_running

        def drop(gradients: Gradients, tangents: Gradients) -> tuple[None, ...] | None:
            return (None,) * len(gradients) if is_running() and not _any_is_defined(tangents) else None

        self._undo.enter_context(node.register_hook(drop))


def _put_back(found: Hooks, key: Hashable, wrapper: Hook, hook: Hook) -> None:
    if found.get(key) is wrapper:
        found[key] = hook
