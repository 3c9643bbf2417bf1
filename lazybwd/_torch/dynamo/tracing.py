"""All that Dynamo does differently while it compiles a frame for lazybwd.

Private APIs:
- `_TorchCompileWrapper.kwargs`: the options of a compile.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from lazybwd._torch.dynamo import function_rules, module_hooks, single_warnings


@contextlib.contextmanager
def patched(backend: Any) -> Iterator[None]:
    """`backend` is the object that `torch.compile` made of our name and its options."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(module_hooks.guarded())
        stack.enter_context(function_rules.kept())
        if (getattr(backend, "kwargs", {}).get("options") or {}).get("chunk_loss", True):
            stack.enter_context(single_warnings.logged_while_tracing())
        yield
