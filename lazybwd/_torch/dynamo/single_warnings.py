"""Has Dynamo log a message that is only ever logged once while it traces, where it would break the graph.

GPT-2 calls transformers' `warning_once` between its logits and its loss, which would put them into two graphs.

Private APIs:
- `LoggingLoggerVariable.call_method`: where Dynamo breaks the graph at a logger.
"""

import contextlib
from typing import Any
from unittest import mock

from torch._dynamo import variables
from torch._dynamo.variables.misc import LoggingLoggerVariable


def logged_while_tracing() -> contextlib.AbstractContextManager[Any]:
    stocks = LoggingLoggerVariable.call_method

    def call_method(logger: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        method = getattr(logger.value, name, None)
        logs_once = name.endswith("_once") and hasattr(method, "cache_info")
        if not (method and logs_once and not kwargs and all(each.is_python_constant() for each in args)):
            return stocks(logger, tx, name, args, kwargs)
        method(*(each.as_python_constant() for each in args))
        return variables.ConstantVariable.create(None)

    return mock.patch.object(LoggingLoggerVariable, "call_method", call_method)
