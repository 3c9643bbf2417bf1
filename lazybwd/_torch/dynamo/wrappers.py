"""Gives the wrapper of a module compiled for lazybwd its model's name, and keeps it from running global hooks again.

A backend never sees the wrapper, so each is mended as it is constructed, which covers copies and pickles too.
Another backend's wrapper is left as it is.

Private APIs:
- `OptimizedModule._initialize`, `.dynamo_ctx.callback`, `._orig_mod`, `innermost_backend`, `skip_code`: the wrapper.
- `Module._get_name`: Hugging Face's `Trainer` shifts smoothed labels only if this names a causal model.
- `Module._call_impl`, `._get_backward_hooks`, `._get_backward_pre_hooks`, and the global dicts of hooks that they read.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import nn
from torch._dynamo import eval_frame

from lazybwd._torch.dynamo.origins import compiler_of


def mend_those_of(is_ours: Callable[[object], bool]) -> None:
    """`is_ours` is asked about the function that a backend's name stands for."""
    stocks = eval_frame.OptimizedModule._initialize

    @functools.wraps(stocks)
    def initialize(wrapper: Any) -> None:
        stocks(wrapper)
        callback = getattr(wrapper.dynamo_ctx, "callback", None)
        if callback and is_ours(compiler_of(eval_frame.innermost_backend(callback))):
            _mend(wrapper)

    # torch.compile may be called at a graph break, and so may a compiled module.
    for function in (initialize, is_ours, compiler_of, _mend, _call, _name):
        eval_frame.skip_code(function.__code__)  # type: ignore[union-attr]
    eval_frame.OptimizedModule._initialize = initialize  # type: ignore[method-assign,assignment]


def _mend(wrapper: nn.Module) -> None:
    """The overrides do not hold the wrapper: a cycle would keep the weights alive after `del`."""
    reference = weakref.ref(wrapper)
    vars(wrapper).update(
        {name: functools.partial(_call, method, reference) for name, method in _WITHOUT_GLOBAL_HOOKS.items()},
        _get_name=functools.partial(_name, wrapper._modules),
    )


def _call(method: Callable[..., Any], wrapper: Callable[[], nn.Module | None], /, *args: Any, **kwargs: Any) -> Any:
    return method(wrapper(), *args, **kwargs)


def _name(children: dict[str, Any]) -> str:
    """`Trainer` asks a PEFT model for the name of the model inside, but cannot see a PEFT model in a wrapper."""
    model, peft = children["_orig_mod"], sys.modules.get("peft")
    if peft and isinstance(model, peft.PeftModel | peft.PeftMixedModel):
        model = getattr(model.base_model, "model", model)
    return model._get_name()


def _without_global_hooks(method: FunctionType) -> Callable[..., Any]:
    """The model runs the global hooks itself, so its wrapper must not run them a second time."""
    scope = method.__globals__
    hooks = [name for name, value in scope.items() if name.startswith("_global_") and isinstance(value, dict)]
    empty: dict[str, object] = {name: {} for name in hooks}
    return FunctionType(method.__code__, scope | empty, method.__name__, method.__defaults__, method.__closure__)


_WITHOUT_GLOBAL_HOOKS = {
    name: _without_global_hooks(getattr(nn.Module, name))
    for name in ("_call_impl", "_get_backward_hooks", "_get_backward_pre_hooks")
}
