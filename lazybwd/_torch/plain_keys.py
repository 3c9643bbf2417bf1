"""A compiled module whose checkpoints have the keys of the plain model, without stock's `_orig_mod.`.

Private APIs:
- `OptimizedModule` and its `_orig_mod`: Lightning and accelerate accept nothing else as a compiled model. It is
  subclassed, not hooked, because a copy or a pickle of it keeps its class and loses its hooks.
- `Module._load_from_state_dict`: the only call that a module gets while a parent loads.
- `metadata`, a variable of that method's caller: the modules' versions, which are looked up by path.
"""

import copy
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


def adopt(compiled: object) -> None:
    """Give plain keys to what torch.compile returned, if that is a module."""
    if type(compiled) is OptimizedModule:
        compiled.__class__ = CompiledModule
        _rename_incompatible_keys_after_loading(compiled)


def _of_the_model(name: str) -> Any:
    return property(lambda self: getattr(self._orig_mod, name))


class CompiledModule(OptimizedModule):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _rename_incompatible_keys_after_loading(self)

    # The model saves and loads itself, so it is the one that has to run these hooks.
    register_state_dict_pre_hook = _of_the_model("register_state_dict_pre_hook")
    register_state_dict_post_hook = _of_the_model("register_state_dict_post_hook")
    register_load_state_dict_pre_hook = _of_the_model("register_load_state_dict_pre_hook")
    register_load_state_dict_post_hook = _of_the_model("register_load_state_dict_post_hook")

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        if _called_by_a_prefix_stripper():
            return super().state_dict(*args, **kwargs)
        return self._orig_mod.state_dict(*args, **kwargs)

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Load a checkpoint of the plain model, or one that stock torch.compile saved."""
        if isinstance(state_dict, Mapping) and any(key.startswith(_PREFIX) for key in state_dict):
            plain: Any = OrderedDict(state_dict)
            if hasattr(state_dict, "_metadata"):
                plain._metadata = copy.copy(state_dict._metadata)
            consume_prefix_in_state_dict_if_present(plain, _PREFIX)
            state_dict = plain
        return self._orig_mod.load_state_dict(state_dict, *args, **kwargs)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """A parent is loading, and will next look for the model's entries under the prefixed path."""
        inner = prefix + _PREFIX
        for key in [key for key in state_dict if key.startswith(prefix) and not key.startswith(inner)]:
            state_dict[inner + key.removeprefix(prefix)] = state_dict.pop(key)
        # A module that finds no version takes its entries for old ones, and may convert them.
        versions = sys._getframe(1).f_locals.get("metadata") or {}
        for path, _ in self._orig_mod.named_modules(remove_duplicate=False):
            if (version := versions.get((prefix + path).rstrip("."))) is not None:
                versions.setdefault((inner + path).rstrip("."), version)
        vars(self)["_loading_at"] = prefix


def _rename_incompatible_keys_after_loading(compiled: nn.Module) -> None:
    nn.Module.register_load_state_dict_post_hook(compiled, _rename_incompatible_keys)


def _rename_incompatible_keys(compiled: nn.Module, missing_and_unexpected: tuple[list[str], list[str]]) -> None:
    prefix = vars(compiled).pop("_loading_at")
    inner = prefix + _PREFIX
    for keys in missing_and_unexpected:
        keys[:] = [prefix + key.removeprefix(inner) if key.startswith(inner) else key for key in keys]


def _called_by_a_prefix_stripper() -> bool:
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") not in _PREFIX_STRIPPERS:
        frame = frame.f_back
    return frame is not None
