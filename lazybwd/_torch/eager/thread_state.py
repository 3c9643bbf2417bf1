"""The state that decides what an operator does: autocast, generators, streams, modes and context variables.

A region's generated code looks its streams and events up by index, in a table that every forward rewrites.

Private APIs:
- `_is_any_autocast_enabled`, `_autocast_supported_devices`, `_DisableAutocast`, `_get_deterministic_algorithms`.
- `_get_dispatch_mode`: whether a compiler is running code on fake tensors.
- `_are_functorch_transforms_active`, `forward_ad._current_level`: whether a transform is.
- `_is_key_in_tls`, `_get_obj_in_tls`: the caller's context on a device's thread.
- `_saved_tensors_hooks_set_tracing`, `DisableTorchFunction`, `_disable_current_modes`,
  `temporarily_clear_interpreter_stack`, `compiled_autograd._disable`: put the user's state aside.
- `_ForceDispatchKeyGuard`: bring autograd back inside `__torch_dispatch__`.
- `index_to_external_object_weakref`: that table. It is a dict, and from torch 2.16 a list.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo import compiled_autograd
from torch._dynamo.graph_bytecode_inputs import index_to_external_object_weakref
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.utils._python_dispatch import _disable_current_modes

from lazybwd._torch.eager import cudagraphs
from lazybwd.core.signature import Autocast
from lazybwd.core.values import Value

autocast_is_on: Callable[[], bool] = torch._C._is_any_autocast_enabled
autocast_off = torch._C._DisableAutocast
is_deterministic: Callable[[], bool] = torch._C._get_deterministic_algorithms

_SWITCH_LOCK = threading.Lock()
_KEYS = torch._C.DispatchKey
_INCLUDED = torch._C.DispatchKeySet(_KEYS.BackendSelect).add(_KEYS.ADInplaceOrView)
_AUTOCAST = [getattr(_KEYS, name) for name in dir(_KEYS) if name.startswith("Autocast")]
_EXCLUDED = functools.reduce(torch._C.DispatchKeySet.add, _AUTOCAST, torch._C.DispatchKeySet(_KEYS.AutocastCPU))
Streams = list[tuple[int, object]]

STREAMS: Any = index_to_external_object_weakref
_GONE = weakref.ref(set[None]())
"""A dead reference, for the indices that hold nothing."""


def is_on_fake_tensors() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def is_transforming() -> bool:
    """Under `torch.func` or forward-mode AD."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def autocast_state() -> Autocast:
    devices = torch._C._autocast_supported_devices()
    return tuple((d, torch.get_autocast_dtype(d)) for d in devices if torch.is_autocast_enabled(d))


@contextlib.contextmanager
def autocast_set_to(state: Autocast, *, cached: bool | None = None) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for device, _ in autocast_state():
            stack.enter_context(torch.autocast(device, enabled=False))
        for device, dtype in state:
            stack.enter_context(torch.autocast(device, dtype, cache_enabled=cached))
        yield


@contextlib.contextmanager
def summing_in_float32() -> Iterator[None]:
    """PyTorch refuses a float32 result under `allow_fp16_accumulation`, and a float16 result might overflow.

    The switch is the process's. Another thread's matmul that starts meanwhile is only more precise.
    """
    matmul = torch.backends.cuda.matmul
    with _SWITCH_LOCK:
        allowed, matmul.allow_fp16_accumulation = matmul.allow_fp16_accumulation, False
        try:
            yield
        finally:
            matmul.allow_fp16_accumulation = allowed


def generator_state(device: torch.device) -> torch.Tensor | None:
    """None while a CUDA graph is being captured, when the state cannot be read."""
    if device.type == "cpu":
        return torch.default_generator.get_state()
    if device.type == "cuda" and cudagraphs.is_capturing():
        return None
    return torch.get_device_module(device).get_rng_state(device)


def set_generator_state(device: torch.device, state: Value) -> None:
    if device.type == "cpu":
        torch.default_generator.set_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)


@contextlib.contextmanager
def callers_context() -> Iterator[None]:
    """A device's backward runs on its own thread. The caller's context variables, configs among them, wait in TLS."""
    context = torch._C._get_obj_in_tls("context") if torch._C._is_key_in_tls("context") else None
    with contextlib.ExitStack() as stack:
        for variable, value in context.items() if context else ():
            stack.callback(variable.reset, variable.set(value))
        yield


@contextlib.contextmanager
def put_aside() -> Iterator[None]:
    """No mode, transform, hook or autocast of the user's, and grad mode on."""
    hooks_were_off = torch._C._autograd._saved_tensors_hooks_set_tracing(True)
    try:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            autocast_off(),
            torch._C.DisableTorchFunction(),
            _disable_current_modes(),
            temporarily_clear_interpreter_stack(),
            compiled_autograd._disable(),
        ):
            yield
    finally:
        torch._C._autograd._saved_tensors_hooks_set_tracing(hooks_were_off)


@contextlib.contextmanager
def as_at_the_top() -> Iterator[None]:
    """As `put_aside`, from anywhere: inside an operator's dispatch, autograd and more are switched off."""
    with torch._C._ForceDispatchKeyGuard(_INCLUDED, _EXCLUDED), put_aside():
        yield


def streams_in_use() -> Streams:
    references = STREAMS.items() if isinstance(STREAMS, dict) else enumerate(STREAMS)
    return [(index, value) for index, reference in references if (value := reference()) is not None]


def restore_streams(streams: Streams) -> None:
    for index, value in streams:
        if isinstance(STREAMS, list):
            STREAMS.extend([_GONE] * (index + 1 - len(STREAMS)))
        STREAMS[index] = weakref.ref(value)
