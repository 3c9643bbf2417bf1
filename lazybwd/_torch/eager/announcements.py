"""Tells of a backward or an optimiser's step before it begins, wherever in the process it does.

PyTorch has a hook for the step and none for the backward, so its entry to the engine is wrapped. That lasts from a call
of `listen` until the first backward at which nobody is left listening. Two functions that mishandle a `LazyTensor` are
wrapped for as long, and do for any other tensor what they did.

Private APIs:
- `torch.autograd._engine_run_backward`: what `backward` and `autograd.grad` both call.
- `MetaTensorDescriber.describe_tensor`: the first step in making a fake tensor of a real one.
- `eval_frame.skip_code`: stay out of Dynamo.
"""

import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol
from unittest import mock

import torch
import torch.utils.dlpack
from torch._dynamo.eval_frame import skip_code
from torch._subclasses.meta_utils import MetaTensorDescriber
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lazybwd._torch.eager import compiling, cudagraphs, lazy_tensor


class Listener(Protocol):
    def before_a_change(self, memo: dict[Any, Any]) -> None:
        """Weights may change from now on. All the listeners of one announcement share `memo`."""


class _Announcer:
    def __init__(self) -> None:
        self.backwards = 0
        """Moves at the first backward after each call of `listen`."""
        self._listeners: weakref.WeakSet[Listener] = weakref.WeakSet()
        self._wrapped: list[tuple[Any, str, Any, Any]] = []
        self._step_hook: Any = None
        self._lock = threading.RLock()

    def listen(self, listener: Listener | None = None, *, for_steps: bool = False) -> None:
        """A listener is told for as long as it lives."""
        if self._wrapped and listener is None:
            return
        with self._lock:
            if not self._wrapped:
                self._wrap(torch.autograd, "_engine_run_backward", _announcing)
                self._wrap(torch.utils.dlpack, "to_dlpack", _reading)
                self._wrap(torch, "to_dlpack", _reading)
                self._wrap(MetaTensorDescriber, "describe_tensor", _describing)
            if listener is not None:
                self._listeners.add(listener)
            if for_steps:
                self._step_hook = self._step_hook or register_optimizer_step_pre_hook(_before_a_step)

    def _wrap(self, owner: Any, name: str, wrapper: Any) -> None:
        original = getattr(owner, name)
        wrapped = wrapper(original)
        self._wrapped.append((owner, name, original, wrapped))
        setattr(owner, name, wrapped)

    def announce(self) -> None:
        if cudagraphs.is_capturing():  # A copy would only be recorded.
            return
        with self._lock:
            listeners, memo = list(self._listeners), dict[Any, Any]()
        for listener in listeners:
            listener.before_a_change(memo)

    def on_backward(self) -> None:
        if not (compiling.is_on_fake_tensors() or cudagraphs.is_capturing()):
            self.backwards += 1
            with self._lock:
                self.announce()
                self._unhook()
                self.stop_if_idle()

    def _unhook(self) -> None:
        """Not from the hook itself, while the optimiser is going through its hooks."""
        if self._step_hook:
            self._step_hook = self._step_hook.remove()

    def stop_if_idle(self) -> None:
        with self._lock:
            if not self._listeners:
                self._unhook()
                for owner, name, original, wrapper in self._wrapped:
                    if getattr(owner, name) is wrapper:
                        setattr(owner, name, original)
                self._wrapped = []


ANNOUNCER = _Announcer()
_on_backward, _announce = torch._dynamo.disable(ANNOUNCER.on_backward), torch._dynamo.disable(ANNOUNCER.announce)


def _announcing(run: Callable[..., Any]) -> Callable[..., Any]:
    def announce_and_run(*args: Any, **kwargs: Any) -> Any:
        _on_backward()
        return run(*args, **kwargs)

    return announce_and_run


def _reading(to_dlpack: Callable[..., Any]) -> Callable[..., Any]:
    """The legacy export takes a tensor's address without asking the tensor."""
    return lambda data, *args, **kwargs: to_dlpack(lazy_tensor.plain(data), *args, **kwargs)


def _describing(describe: Callable[..., Any]) -> Callable[..., Any]:
    """Compilers are shown a plain tensor for a `LazyTensor`, and no base for a view of one.

    They would fail on a subclass that is changed in place, and under dynamic shapes on a plain view of it.
    """

    def describe_as_plain(describer: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if lazy_tensor.LazyTensor not in (type(tensor), type(tensor._base)):
            return describe(describer, tensor, *args, **kwargs)
        storage = functools.partial(torch.Tensor.untyped_storage, tensor)  # Its own method would read it.
        with mock.patch.multiple(tensor, _is_view=lambda: False, untyped_storage=storage):
            described = describe(describer, tensor, *args, **kwargs)
        return dataclasses.replace(described, is_traceable_wrapper_subclass=False, attrs=None, type=None)

    return describe_as_plain


def _before_a_step(*_: Any) -> None:
    if not torch.compiler.is_dynamo_compiling():
        _announce()


for _function in (_announcing(print), _reading(print), _before_a_step):
    skip_code(_function.__code__)
