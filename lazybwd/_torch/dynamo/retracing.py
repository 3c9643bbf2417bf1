"""Sends Dynamo back to trace a frame again, with a patch that lasts until that frame's compile ends.

Private APIs:
- `TensorifyScalarRestartAnalysis`, `callback_handler`: the restart that a backend may ask for, and the compile's end.
"""

import contextlib
from typing import Any

from torch._dynamo.callback import callback_handler
from torch._dynamo.exc import TensorifyScalarRestartAnalysis

from lazybwd._torch.dynamo import frame

_in_force: list[contextlib.ExitStack] = []


def trace_again(reason: str, patch: contextlib.AbstractContextManager[Any]) -> None:
    """It returns only if the frame has been traced with its patch already, or if it is not Dynamo that calls."""
    if _in_force or frame.current_output() is None:
        return

    def stop(_: Any) -> None:
        callback_handler.remove_end_callback(stop)
        _in_force.pop().close()

    callback_handler.register_end_callback(stop)
    _in_force.append(stack := contextlib.ExitStack())
    stack.enter_context(patch)
    raise TensorifyScalarRestartAnalysis(restart_reason=reason)
