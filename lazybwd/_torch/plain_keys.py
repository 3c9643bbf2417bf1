"""Give a compiled module's checkpoints the keys of the plain model, without stock's `_orig_mod.`.

Private APIs:
- `OptimizedModule`, with its `_modules["_orig_mod"]` and `dynamo_ctx`: Lightning and accelerate accept nothing else as
  a compiled model. Dynamo traces through only that exact type, so methods are overridden on the instance.
- `Module._load_from_state_dict`: the only call that a module gets while a parent loads.
- a state dict's `_metadata`, which that method's caller holds as `metadata`: the modules' versions, by path.
"""

import copy
import functools
import inspect
import sys
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch._dynamo.eval_frame import OptimizedModule
from torch.nn.modules.utils import consume_prefix_in_state_dict_if_present

_PREFIX = "_orig_mod."

_PREFIX_STRIPPERS = frozenset({"torch.distributed.checkpoint.state_dict", "peft.utils.hotswap"})
"""Modules that take the prefix off a compiled model's keys themselves, and fail if it is not there."""

_HOOK_REGISTRATIONS = (
    "register_state_dict_pre_hook",
    "register_state_dict_post_hook",
    "register_load_state_dict_pre_hook",
    "register_load_state_dict_post_hook",
)


def install(compiled: object) -> None:
    """Give plain keys to what torch.compile returned, if that is a module."""
    if not isinstance(compiled, OptimizedModule):
        return
    overrides = _Overrides(compiled)
    compiled.register_load_state_dict_post_hook(overrides.after_parent_loads)
    vars(compiled).update(
        # The model saves and loads itself, so it is the one that has to run these hooks.
        {name: functools.partial(overrides.call_model, name) for name in _HOOK_REGISTRATIONS},
        state_dict=overrides.state_dict,
        load_state_dict=overrides.load_state_dict,
        _load_from_state_dict=overrides.before_parent_loads,
        __reduce_ex__=overrides.reduce,
    )


def _rebuild(model: nn.Module, context: Any) -> OptimizedModule:
    """Saved modules name this function, so it must keep its name and its module."""
    compiled = OptimizedModule(model, context)
    install(compiled)
    return compiled


class _Overrides:
    """Holds the compiled module's parts and not the module: a cycle would keep the weights alive after `del`."""

    def __init__(self, compiled: OptimizedModule) -> None:
        self.children = compiled._modules
        self.context = compiled.dynamo_ctx
        self.loading_at = ""

    @property
    def model(self) -> Any:
        return self.children["_orig_mod"]

    def call_model(self, method: str, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.model, method)(*args, **kwargs)

    def reduce(self, protocol: int) -> tuple[object, ...]:
        """Stock's copies and pickles are rebuilt from the model and the context, and would lose the overrides."""
        return _rebuild, (self.model, self.context)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        if _called_by_a_prefix_stripper():
            kwargs["prefix"] = kwargs.get("prefix", "") + _PREFIX
        return self.model.state_dict(*args, **kwargs)

    def load_state_dict(self, state_dict: Mapping[str, object], *args: Any, **kwargs: Any) -> Any:
        """Load a checkpoint of the plain model, or one that stock torch.compile saved."""
        if isinstance(state_dict, Mapping) and any(key.startswith(_PREFIX) for key in state_dict):
            plain: Any = OrderedDict(state_dict)
            if hasattr(state_dict, "_metadata"):
                plain._metadata = copy.copy(state_dict._metadata)
            consume_prefix_in_state_dict_if_present(plain, _PREFIX)
            state_dict = plain
        return self.model.load_state_dict(state_dict, *args, **kwargs)

    def before_parent_loads(self, state_dict: dict[str, object], prefix: str, *args: object, **kwargs: object) -> None:
        """Move the model's entries to the prefixed path, where the parent will look for them next."""
        inner = prefix + _PREFIX
        for key in [key for key in state_dict if key.startswith(prefix) and not key.startswith(inner)]:
            state_dict[inner + key.removeprefix(prefix)] = state_dict.pop(key)
        # A module that finds no version takes its entries for old ones, and may convert them.
        versions = sys._getframe(1).f_locals.get("metadata") or {}
        for path, version in list(versions.items()):
            if (dotted := f"{path}.".lstrip(".")).startswith(prefix) and not dotted.startswith(inner):
                versions.setdefault((inner + dotted.removeprefix(prefix)).rstrip("."), version)
        self.loading_at = prefix

    def after_parent_loads(self, compiled: nn.Module, missing_and_unexpected: tuple[list[str], list[str]]) -> None:
        inner = self.loading_at + _PREFIX
        for keys in missing_and_unexpected:
            keys[:] = [self.loading_at + key.removeprefix(inner) if key.startswith(inner) else key for key in keys]


def _called_by_a_prefix_stripper() -> bool:
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") not in _PREFIX_STRIPPERS:
        frame = frame.f_back
    return frame is not None
