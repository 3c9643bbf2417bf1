"""Sends Dynamo back to trace a frame again, with a patch that lasts until that frame's compile ends.

Private APIs:
- `TensorifyScalarRestartAnalysis`, `callback_handler`: the restart that a backend may ask for, and the compile's end.
"""

import contextlib
from typing import Any

from torch._dynamo.callback import callback_handler
from torch._dynamo.exc import TensorifyScalarRestartAnalysis

from lazybwd._torch.dynamo import frame

_in_force: dict[str, contextlib.ExitStack] = {}


def trace_again(reason: str, patch: contextlib.AbstractContextManager[Any]) -> None:
    """It returns only if the frame has been traced with this patch already, or if it is not Dynamo that calls."""
    if reason in _in_force or frame.current_output() is None:
        return

    def stop(_: Any) -> None:
        callback_handler.remove_end_callback(stop)
        while _in_force:
            _in_force.popitem()[1].close()

    if not _in_force:
        callback_handler.register_end_callback(stop)
    _in_force[reason] = contextlib.ExitStack()
    _in_force[reason].enter_context(patch)
    raise TensorifyScalarRestartAnalysis(restart_reason=reason)
