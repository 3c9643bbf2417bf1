"""Keeps Dynamo from dropping a custom Function's own rules: its `backward`, `jvp` and `vmap`.

Dynamo traces only the forward of a Function if it believes that no argument needs a gradient. That belief is out of
date after a write through a view. Under `torch.func` and forward-mode AD, `requires_grad` does not say whether the
rules are needed, and a traced Function holds for one reverse-mode derivative only. So there it is applied untraced.

Private APIs:
- `AutogradFunctionVariable.call_apply`, `.fn_cls`, `TensorVariable.requires_grad`: that decision.
- `produce_trampoline_autograd_apply`, `wrap_fx_proxy`, `proxy_args_kwargs`: what `allow_in_graph` does to a Function.
- `_are_functorch_transforms_active`, `forward_ad._current_level`, `unimplemented`.
"""

import contextlib
import dis
import inspect
from collections.abc import Iterator
from types import CodeType, ModuleType
from typing import Any
from unittest import mock

import torch
from torch._dynamo import exc, variables
from torch._dynamo.utils import proxy_args_kwargs
from torch._dynamo.variables import VariableTracker
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch._dynamo.variables.misc import produce_trampoline_autograd_apply
from torch.autograd import forward_ad

_RULES = ("forward", "setup_context", "backward", "vjp", "jvp", "vmap")
_STATELESS_PACKAGES = ("torch", "math")
_PURE_BUILTINS = frozenset(
    {"abs", "all", "any", "bool", "enumerate", "float", "int", "isinstance", "len", "list", "max", "min", "range"}
    | {"reversed", "sum", "tuple", "zip"}
)


def kept() -> contextlib.AbstractContextManager[object]:
    stocks = variables.AutogradFunctionVariable.call_apply

    def call_apply(function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
            return _apply_untraced(function.fn_cls, tx, args, kwargs)
        VariableTracker.visit(_refresh_requires_grad, (args, kwargs))
        return stocks(function, tx, args, kwargs)

    return mock.patch.object(variables.AutogradFunctionVariable, "call_apply", call_apply)


def _refresh_requires_grad(variable: Any) -> None:
    if variable.is_tensor() and getattr(variable.as_proxy().node.meta.get("example_value"), "requires_grad", False):
        variable.requires_grad = True


def _apply_untraced(function: type[torch.autograd.Function], tx: Any, args: Any, kwargs: Any) -> Any:
    """Nothing guards what an untraced Function reads, so it joins the graph only if it reads only its arguments."""
    outside = [name for rule in _RULES for name in _read_from_outside(getattr(function, rule))]
    are_plain = all(arg.is_tensor() or _is_immutable(arg) for arg in (*args, *kwargs.values()))
    if outside or not are_plain:
        cause = f"it reads {outside[0]!r} from outside" if outside else "an argument is neither a tensor nor a constant"
        exc.unimplemented(
            gb_type="autograd.Function under torch.func or forward-mode AD",
            context=function.__qualname__,
            explanation=f"lazybwd leaves {function.__name__} out of the graph. Dynamo would ignore its backward, jvp "
            f"or vmap under this transform, and it cannot go into the graph untraced, because {cause}.",
            hints=["If what it reads never changes, call it through torch.compiler.allow_in_graph."],
        )
    apply = produce_trampoline_autograd_apply(function)
    return wrap_fx_proxy(tx, tx.output.create_proxy("call_function", apply, *proxy_args_kwargs(args, kwargs)))


def _is_immutable(variable: VariableTracker) -> bool:
    """Whether it is a number, symbolic or not, or another constant that cannot change."""
    kinds = (bool, int, float, str, type(None), torch.dtype, torch.Size)
    return isinstance(variable, variables.SymNodeVariable) or (
        variable.is_python_constant() and isinstance(variable.as_python_constant(), kinds)
    )


def _read_from_outside(rule: object) -> list[str]:
    """The names that a rule takes from its closure or its globals, except those of PyTorch and of pure builtins."""
    if getattr(rule, "__module__", None) == torch.autograd.Function.__module__ and not hasattr(rule, "__wrapped__"):
        return []
    if not inspect.isfunction(rule):
        return [repr(rule)]

    def is_stateless(name: str, scope: dict[str, Any]) -> bool:
        if name not in scope:
            return name in _PURE_BUILTINS
        return isinstance(scope[name], ModuleType) and scope[name].__name__.partition(".")[0] in _STATELESS_PACKAGES

    closure = inspect.getclosurevars(rule).nonlocals
    return [
        *(name for name in closure if not is_stateless(name, dict(closure))),
        *(name for name in _globals_in(rule.__code__) if not is_stateless(name, rule.__globals__)),
    ]


def _globals_in(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname.endswith("_GLOBAL") or instruction.opname == "IMPORT_NAME":
            yield instruction.argval
        elif isinstance(instruction.argval, CodeType):
            yield from _globals_in(instruction.argval)
