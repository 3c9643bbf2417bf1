"""Sends Dynamo back to trace a frame again, with a patch that lasts until that frame's compile ends.

Private APIs:
- `TensorifyScalarRestartAnalysis`, `callback_handler`: the restart that a backend may ask for, and the compile's end.
- `LoggingLoggerVariable.call_method`, `counters`, `speculation_log`: a graph break at a logger, and the memory of it.
"""

import contextlib
from typing import Any
from unittest import mock

from torch._dynamo import variables
from torch._dynamo.callback import callback_handler
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.utils import counters
from torch._dynamo.variables.misc import LoggingLoggerVariable
from torch.fx import GraphModule

from lazybwd._torch.dynamo import frame

_stocks_logging = LoggingLoggerVariable.call_method
_in_force: dict[str, contextlib.ExitStack] = {}


def trace_again(reason: str, patch: contextlib.AbstractContextManager[Any], *, past_breaks: bool = False) -> None:
    """It returns only if the frame has been traced with this patch already, or if it is not Dynamo that calls."""
    if reason in _in_force or (output := frame.current_output()) is None:
        return

    def stop(_: Any) -> None:
        callback_handler.remove_end_callback(stop)
        while _in_force:
            _in_force.popitem()[1].close()

    if not _in_force:
        callback_handler.register_end_callback(stop)
    _in_force[reason] = contextlib.ExitStack()
    _in_force[reason].enter_context(patch)
    if past_breaks:
        output.root_tx.speculation_log.clear()
    raise TensorifyScalarRestartAnalysis(restart_reason=reason)


def may_end_at_a_logger(module: GraphModule) -> bool:
    """Dynamo does not always keep the reason for a graph break, so this is whether any has been at a logger."""
    ending = getattr(module, "compile_subgraph_reason", None)
    causes = [*counters["unimplemented"], *counters["graph_break"]]
    return bool(ending and ending.graph_break) and any("_once" in each and "Logger" in each for each in causes)


def trace_again_past_single_warnings() -> None:
    """GPT-2 calls transformers' `warning_once` between its logits and its loss, which puts them into two graphs."""
    patch = mock.patch.object(LoggingLoggerVariable, "call_method", _logging_while_tracing)
    trace_again("lazybwd looks for the loss of these logits", patch, past_breaks=True)


def _logging_while_tracing(logger: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    """A constant message that is only ever logged once may as well be logged now."""
    method = getattr(logger.value, name, None)
    logs_once = name.endswith("_once") and hasattr(method, "cache_info")
    if not (method and logs_once and not kwargs and all(each.is_python_constant() for each in args)):
        return _stocks_logging(logger, tx, name, args, kwargs)
    method(*(each.as_python_constant() for each in args))
    return variables.ConstantVariable.create(None)
