"""Whether a compiler is at work in this thread, and whose it is.

Private APIs:
- `_get_dispatch_mode`: a compiler runs code on fake tensors.
- `compile_wrapper`'s `callback`, `_callback_from_stance`, `innermost_backend`: the backend that a call of a compiled
  function gives its graphs to.
"""

import traceback
from types import FrameType
from typing import Any

import torch
from torch._dynamo import eval_frame


def is_on_fake_tensors() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def is_dynamo_for_us(caller: FrameType) -> bool:
    """Whether any graph that this frame traces, or checks the guards of, goes to lazybwd."""
    if caller.f_globals.get("__name__", "").startswith("lazybwd."):
        return False
    for frame, _ in traceback.walk_stack(caller):
        if frame.f_code.co_name == "compile_wrapper" and frame.f_globals is vars(eval_frame):
            callback: Any = eval_frame._callback_from_stance(frame.f_locals.get("callback"))
            backend = eval_frame.innermost_backend(callback) if callback else None
            return type(getattr(backend, "compiler_fn", backend)).__module__ == "lazybwd.backend"
    return False
