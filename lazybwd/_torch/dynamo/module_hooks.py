"""Has a frame notice the hooks of the modules that it calls, whenever they are added.

Dynamo does not guard a module that had no hooks when it was traced, nor the global hooks. It also looks through a
compiled module inside the frame, and past the hooks that were put on that wrapper.

Private APIs:
- `GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT`, `.SEQUENCE_LENGTH`: the guard that Dynamo skips, and its stand-in.
- `GuardBuilder.get`, `.get_guard_manager`, `add_lambda_guard`: a guard of our own.
- `VariableBuilder.wrap_module`, `DelayGraphBreakVariable`: where Dynamo looks through an `OptimizedModule`.
- `UnspecializedNNModuleVariable.call_function`, `import_source`: the call of a module.
- a module's `_forward_hooks` and its other dicts of hooks, and their global counterparts.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

from torch import nn
from torch._dynamo.eval_frame import OptimizedModule
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.misc import DelayGraphBreakVariable
from torch._dynamo.variables.nn_module import UnspecializedNNModuleVariable
from torch._guards import Guard, Source

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_ON_A_WRAPPER = (
    "lazybwd leaves the call of this compiled module out of the graph, because Dynamo would skip its hooks. Put them "
    "on the model that was compiled, or compile only the outer one"
)


@contextlib.contextmanager
def guarded() -> Iterator[None]:
    stocks_wrap, stocks_call = VariableBuilder.wrap_module, UnspecializedNNModuleVariable.call_function

    @functools.wraps(GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT)
    def guard_emptiness(builder: GuardBuilder, guard: Guard) -> None:
        # The dicts that say which hooks take keywords are empty as long as those of the hooks are.
        if not guard.name.endswith("_with_kwargs"):
            builder.SEQUENCE_LENGTH(guard)

    def wrap_module(builder: VariableBuilder, module: nn.Module) -> Any:
        if type(module) is OptimizedModule:
            _guard_counts(builder.source)
            if any(getattr(module, name) for name in _HOOKS):
                return DelayGraphBreakVariable(source=builder.source, msg=_ON_A_WRAPPER)
        return stocks_wrap(builder, module)

    def call_module(module: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        _guard_counts(tx.import_source("torch.nn.modules.module"), prefix="_global")
        if module.source and any(len(getattr(module.value, name, ())) > 1 for name in _HOOKS):
            install_guard(module.source.make_guard(_guard_order))
        return stocks_call(module, tx, args, kwargs)

    with (
        mock.patch.object(UnspecializedNNModuleVariable, "call_function", call_module),
        mock.patch.object(GuardBuilder, "EMPTY_NN_MODULE_HOOKS_DICT", guard_emptiness),
        mock.patch.object(VariableBuilder, "wrap_module", wrap_module),
    ):
        yield


def _order(module: nn.Module) -> list[int]:
    """For each hook in the order that they run, its place in the order that they were added in."""
    every = [getattr(module, name, {}) for name in _HOOKS]
    return [list(dict.keys(hooks)).index(key) for hooks in every for key in hooks]


def _guard_order(builder: GuardBuilder, guard: Guard) -> None:
    """Dynamo guards hooks in the order that they were added in, which `prepend=True` does not change."""
    expected = _order(builder.get(guard))
    builder.get_guard_manager(guard).add_lambda_guard(
        lambda module: _order(module) == expected, [f"the order of the hooks of {guard.name}"], guard.user_stack
    )


def _guard_counts(owner: Source, prefix: str = "") -> None:
    install_guard(*(AttrSource(owner, prefix + name).make_guard(GuardBuilder.SEQUENCE_LENGTH) for name in _HOOKS))
