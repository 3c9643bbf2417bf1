"""Tells of a backward or an optimiser's step before it begins, wherever in the process it does.

PyTorch has a hook for the step and none for the backward, so its entry to the engine is wrapped. That lasts from a call
of `listen` until the first backward after which nobody is left listening. The legacy `to_dlpack` is wrapped with it,
because it takes a tensor's address without asking the tensor.

Private APIs:
- `torch.autograd._engine_run_backward`: what `backward` and `autograd.grad` both call.
- `_get_dispatch_mode`, `eval_frame.skip_code`: leave out the backwards that a compiler traces, and stay out of Dynamo.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.utils.dlpack
from torch._dynamo.eval_frame import skip_code
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lazybwd._torch.eager import cudagraphs, lazy_tensor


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

    def listen(self, listener: Listener | None = None) -> None:
        """A listener is told for as long as it lives."""
        if self._wrapped and listener is None:
            return
        with self._lock:
            if not self._wrapped:
                self._wrap(torch.autograd, "_engine_run_backward", _announcing)
                self._wrap(torch.utils.dlpack, "to_dlpack", _reading)
                self._wrap(torch, "to_dlpack", _reading)
            if listener is not None:
                self._listeners.add(listener)
                self._step_hook = self._step_hook or register_optimizer_step_pre_hook(_before_a_step)

    def _wrap(self, module: Any, name: str, wrapper: Any) -> None:
        original = getattr(module, name)
        self._wrapped.append((module, name, original, functools.partial(wrapper, original)))
        setattr(module, name, self._wrapped[-1][-1])

    def announce(self) -> None:
        if cudagraphs.is_capturing():  # A copy would only be recorded.
            return
        with self._lock:
            listeners, memo = list(self._listeners), dict[Any, Any]()
        for listener in listeners:
            listener.before_a_change(memo)

    def on_backward(self) -> None:
        is_traced = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
        if not (is_traced or cudagraphs.is_capturing()):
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
                for module, name, original, wrapper in self._wrapped:
                    if getattr(module, name) is wrapper:
                        setattr(module, name, original)
                self._wrapped = []


ANNOUNCER = _Announcer()
_on_backward, _announce = torch._dynamo.disable(ANNOUNCER.on_backward), torch._dynamo.disable(ANNOUNCER.announce)


def _announcing(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    _on_backward()
    return run(*args, **kwargs)


def _reading(to_dlpack: Callable[..., Any], data: Any, *args: Any, **kwargs: Any) -> Any:
    return to_dlpack(lazy_tensor.plain(data), *args, **kwargs)


def _before_a_step(*_: Any) -> None:
    if not torch.compiler.is_dynamo_compiling():
        _announce()


for _function in (_announcing, _reading, _before_a_step):
    skip_code(_function.__code__)
