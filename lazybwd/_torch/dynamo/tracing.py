"""All that Dynamo does differently while it compiles a frame for lazybwd.

Private APIs:
- `_TorchCompileWrapper.kwargs`: the options of a compile.
- `LoggingLoggerVariable.call_method`: where Dynamo breaks the graph at a logger.
"""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

from torch._dynamo import variables
from torch._dynamo.variables.misc import LoggingLoggerVariable

from lazybwd._torch.dynamo import function_rules, module_hooks


@contextlib.contextmanager
def patched(backend: Any) -> Iterator[None]:
    """`backend` is the object that `torch.compile` made of our name and its options."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(module_hooks.guarded())
        stack.enter_context(function_rules.kept())
        if (getattr(backend, "kwargs", {}).get("options") or {}).get("chunk_loss", True):
            stack.enter_context(_logging_once_while_tracing())
        yield


def _logging_once_while_tracing() -> contextlib.AbstractContextManager[Any]:
    """A constant message that is only ever logged once is logged during the trace, and does not break the graph.

    GPT-2 calls transformers' `warning_once` between its logits and its loss, which would put them into two graphs.
    """
    stocks = LoggingLoggerVariable.call_method

    def call_method(logger: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        method = getattr(logger.value, name, None)
        logs_once = name.endswith("_once") and hasattr(method, "cache_info")
        if not (method and logs_once and not kwargs and all(each.is_python_constant() for each in args)):
            return stocks(logger, tx, name, args, kwargs)
        method(*(each.as_python_constant() for each in args))
        return variables.ConstantVariable.create(None)

    return mock.patch.object(LoggingLoggerVariable, "call_method", call_method)
