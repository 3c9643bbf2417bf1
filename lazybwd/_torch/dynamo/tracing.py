"""All that Dynamo does differently while it compiles a frame for lazybwd.

Private APIs:
- `OutputGraph.add_backward_state_hook`, `unimplemented`: how a hook becomes a part of stock's backward graph.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn
from unittest import mock

from torch._dynamo import exc
from torch._dynamo.output_graph import OutputGraph

from lazybwd._torch.dynamo import function_rules, module_hooks, single_warnings


@contextlib.contextmanager
def patched(backend: Any) -> Iterator[None]:
    """`backend` is the object that `torch.compile` made of our name and its options."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(module_hooks.guarded())
        stack.enter_context(function_rules.kept())
        stack.enter_context(mock.patch.object(OutputGraph, "add_backward_state_hook", _break_the_graph))
        if (getattr(backend, "kwargs", {}).get("options") or {}).get("chunk_loss", True):
            stack.enter_context(single_warnings.logged_while_tracing())
        yield


def _break_the_graph(*_: Any, **__: Any) -> NoReturn:
    """As Dynamo does at such a hook without compiled autograd."""
    exc.unimplemented(
        gb_type="Backward hook under compiled autograd",
        context="",
        explanation="lazybwd leaves this hook out of the graph. Only stock's backward could run it there, and that "
        "takes zeros for the gradients of unused outputs.",
        hints=["Register the hook outside the compiled function."],
    )
