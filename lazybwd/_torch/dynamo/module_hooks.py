"""Has a frame notice the hooks of the modules that it calls, whenever they are added.

Dynamo does not guard a module that had no hooks when it was traced, nor the global hooks. It also looks through a
compiled module inside the frame, and past the hooks that were put on that wrapper.

One kind of hook is traced once however many copies of it there are, so that another copy causes no compile.

Private APIs:
- `GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT`, `.SEQUENCE_LENGTH`: the guard that Dynamo skips, and its stand-in.
- `GuardBuilder.get`, `.get_guard_manager`, `add_lambda_guard`: a guard of our own.
- `VariableBuilder.wrap_module`, `DelayGraphBreakVariable`: where Dynamo looks through an `OptimizedModule`.
- `UnspecializedNNModuleVariable.call_function`, `import_source`, `UserFunctionVariable`: the call of a module.
- a module's `_forward_hooks` and its other dicts of hooks, and their global counterparts.
"""

import contextlib
import functools
import inspect
import operator
from collections.abc import Iterable, Iterator
from typing import Any
from unittest import mock

from torch import nn
from torch._dynamo.eval_frame import OptimizedModule
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import ConstantVariable, TupleVariable, UserFunctionVariable, VariableTracker
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.misc import DelayGraphBreakVariable
from torch._dynamo.variables.nn_module import UnspecializedNNModuleVariable
from torch._guards import Guard, Source
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.modules.module import _has_any_global_hook

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_HOOKS_OF_OTHER_KINDS = tuple(name for name in _HOOKS if name != "_forward_hooks")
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
        if module.source and (hook := _only_hook_if_repeatable(module.value)):
            # The guards go on the dicts, since torch 2.11 skips a module's own while its guarded dicts are unchanged.
            _guard_counts(module.source, names=_HOOKS_OF_OTHER_KINDS)
            install_guard(AttrSource(module.source, "_forward_hooks").make_guard(_guard_repeatable))
            forward = VariableTracker.build(tx, getattr).call_function(
                tx, [module, ConstantVariable.create("forward")], {}
            )
            output = forward.call_function(tx, args, kwargs)
            UserFunctionVariable(hook).call_function(tx, [module, TupleVariable(list(args)), output], {})
            return output
        if module.source and any(len(getattr(module.value, name, ())) > 1 for name in _HOOKS):
            install_guard(module.source.make_guard(_guard_order))
        return stocks_call(module, tx, args, kwargs)

    with (
        mock.patch.object(UnspecializedNNModuleVariable, "call_function", call_module),
        mock.patch.object(GuardBuilder, "EMPTY_NN_MODULE_HOOKS_DICT", guard_emptiness),
        mock.patch.object(VariableBuilder, "wrap_module", wrap_module),
    ):
        yield


def _make_output_require_grad(module: nn.Module, input: Any, output: Any) -> None:
    output.requires_grad_(True)


def _are_repeatable(hooks: dict[int, Any]) -> bool:
    """Whether there are some, and all have the code above. Running that twice is the same as running it once.

    transformers adds one whenever checkpointing is turned on, and TRL's DPO trainer turns it on again in each step.
    """
    parts = operator.attrgetter("co_code", "co_consts", "co_names", "co_argcount")
    usual = parts(_make_output_require_grad.__code__)
    return bool(hooks) and all(inspect.isfunction(hook) and parts(hook.__code__) == usual for hook in hooks.values())


def _only_hook_if_repeatable(module: nn.Module) -> Any:
    state = vars(module)
    if not _are_repeatable(state.get("_forward_hooks", {})) or any(map(state.get, _HOOKS_OF_OTHER_KINDS)):
        return None
    is_plain = type(module).__call__ is nn.Module.__call__ and type(module)._call_impl is nn.Module._call_impl
    is_plain &= not (_has_any_global_hook() or isinstance(module, LazyModuleMixin))
    return next(iter(state["_forward_hooks"].values())) if is_plain else None


def _guard_repeatable(builder: GuardBuilder, guard: Guard) -> None:
    builder.get_guard_manager(guard).add_lambda_guard(_are_repeatable, [f"the hooks in {guard.name}"], guard.user_stack)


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


def _guard_counts(owner: Source, prefix: str = "", names: Iterable[str] = _HOOKS) -> None:
    install_guard(*(AttrSource(owner, prefix + name).make_guard(GuardBuilder.SEQUENCE_LENGTH) for name in names))
