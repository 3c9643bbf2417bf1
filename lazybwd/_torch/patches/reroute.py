"""Checks torch.compile's arguments when it is called, and sends its calls to lazybwd, reversibly.

`torch.compile` itself is never replaced. A replacement would miss a `compile` imported earlier, and could not be taken
out again from under Lightning's wrapper. The patches go on what the original function reads at each call, and none of
them imports Dynamo, which reads the environment when it is imported.

Private APIs:
- `torch._TorchCompileInductorWrapper`: its constructor is how stock checks a mode and Inductor's options, and its
  `config` is the two merged. Its name also marks out the real `torch.compile` among functions that wrap it.
- `torch._TorchCompileInductorWrapper.__init__`: torch.compile builds one for the backend "inductor". While a rule
  applies, the new object becomes a `torch._TorchCompileWrapper` around lazybwd.
- `torch._TorchCompileWrapper.__init__` and `.kwargs`: built for any other backend. For ours, it gains the rules'
  options.
- torch.compile's default for `backend`, and its local of that name: they tell "the default" from "inductor" by name.
- `torch._C._dynamo.eval_frame.set_code_exec_strategy`: keeps Dynamo from tracing the patches when torch.compile is
  called at a graph break.
"""

import contextlib
import functools
import gc
import inspect
import itertools
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from torch._C._dynamo import eval_frame

from lazybwd.core.options import BACKENDS, ours_among, split_options

_TAKEN_BY_TORCH_COMPILE = ("guard_filter_fn",)


@functools.cache
def stock_compile() -> FunctionType:
    """PyTorch's own `torch.compile`, whatever stands in its place now."""

    def is_stock(function: object) -> bool:
        return (
            type(function) is FunctionType
            and function.__globals__ is vars(torch)
            and function.__name__ == "compile"
            and "_TorchCompileInductorWrapper" in function.__code__.co_names
        )

    unwrapped = inspect.unwrap(torch.compile)
    if is_stock(unwrapped):
        return unwrapped
    # A wrapper without functools.wraps leaves no trail, but the original still refers to its module's globals.
    # `gc.freeze()` hides the original from that search, so the last resort is all that the wrapper can reach.
    for candidate in itertools.chain(gc.get_referrers(vars(torch)), _reachable_from(torch.compile)):
        if is_stock(candidate):
            return candidate
    raise RuntimeError(f"lazybwd cannot find PyTorch's torch.compile behind {torch.compile!r}.")


def _reachable_from(start: object) -> Iterator[Any]:
    """Every object that `start` refers to, directly or not, the nearest first."""
    found, seen = [start], {id(start)}
    for referrer in found:
        yield referrer
        for referent in gc.get_referents(referrer):
            if id(referent) not in seen:
                seen.add(id(referent))
                found.append(referent)


def keyword_names() -> list[str]:
    return list(inspect.signature(stock_compile()).parameters)


def checked_options(mode: str | None, options: Mapping[str, Any], dynamic: bool | None) -> dict[str, Any]:
    """One `options` dict that also says what `mode` says, since torch.compile refuses to take both."""
    from lazybwd._torch.dynamo import stock  # This imports Dynamo, which `enable()` must not.

    _, theirs = split_options(options, [*stock.inductor_option_names(), *_TAKEN_BY_TORCH_COMPILE])
    taken = {name: theirs.pop(name) for name in _TAKEN_BY_TORCH_COMPILE if name in theirs}
    # Only the options that were given: the rest may yet come from `enable()`.
    ours = ours_among(options)
    return {**torch._TorchCompileInductorWrapper(mode, theirs, dynamic).config, **taken, **ours}


@dataclass(frozen=True, eq=False)
class EnableRule:
    """What one call of `lazybwd.enable()` asked for."""

    backend: str | None
    """None keeps the backend of the rules before this one."""
    default_only: bool
    options: Mapping[str, object]


class _Default(str):
    """Equal to "inductor", so it means what stock means wherever it outlives the patches."""


_DEFAULT = _Default("inductor")
_Options = dict[str, object] | None

_lock = threading.RLock()
_rules: list[EnableRule] = []
_patches = contextlib.ExitStack()


def add(rule: EnableRule) -> None:
    with _lock:
        _install([*_rules, rule])


def remove(rule: EnableRule | None = None) -> None:
    """Removes that rule, or else every rule."""
    with _lock:
        _install([other for other in _rules if rule and other is not rule])


def _install(rules: list[EnableRule]) -> None:
    """Replace the patches with those for `rules`, the last of which decides."""
    _patches.close()
    _rules[:] = rules
    if not rules:
        return
    backend = next((rule.backend for rule in reversed(rules) if rule.backend), "lazybwd")
    options = {name: value for rule in rules for name, value in rule.options.items()}
    default_only = rules[-1].default_only
    _patches.enter_context(_marking_an_omitted_backend())
    # `backend=None` asks for the default too, but needs a mark only where "inductor" is not rerouted anyway.
    if default_only and hasattr(torch.compiler, "set_default_backend"):
        _patches.enter_context(_marking_the_default_backend())
    _patches.enter_context(_replacing_inductor(backend, default_only))
    _patches.enter_context(_adding_options(options))


@contextlib.contextmanager
def _marking_an_omitted_backend() -> Iterator[None]:
    defaults = stock_compile().__kwdefaults__
    assert defaults is not None
    original = defaults["backend"]
    stock_compile().__kwdefaults__ = {**defaults, "backend": _DEFAULT}
    yield
    stock_compile().__kwdefaults__ = {**defaults, "backend": original}


@contextlib.contextmanager
def _marking_the_default_backend() -> Iterator[None]:
    original = torch.compiler.get_default_backend()
    torch.compiler.set_default_backend(_DEFAULT)
    yield
    if torch.compiler.get_default_backend() is _DEFAULT:
        torch.compiler.set_default_backend(original)


def _replacing_inductor(backend: str, default_only: bool) -> contextlib.AbstractContextManager[None]:
    original = torch._TorchCompileInductorWrapper.__init__
    compile_code = stock_compile().__code__

    def init(self: Any, mode: str | None, options: _Options, dynamic: bool | None, *rest: Any, **kwargs: Any) -> None:
        # Anyone but torch.compile wants Inductor itself: AOTInductor's subclass, or lazybwd checking options.
        caller = sys._getframe(1)
        if caller.f_code is not compile_code or (default_only and caller.f_locals["backend"] is not _DEFAULT):
            original(self, mode, options, dynamic, *rest, **kwargs)
            return
        checked_options(mode, options or {}, dynamic)
        self.__class__ = torch._TorchCompileWrapper
        self.__init__(backend, mode, options, dynamic)
        if name := caller.f_locals.get("name"):
            self.kwargs["name"] = name

    return _replacing_init(torch._TorchCompileInductorWrapper, init)


def _adding_options(defaults: Mapping[str, object]) -> contextlib.AbstractContextManager[None]:
    original = torch._TorchCompileWrapper.__init__

    def init(self: Any, backend: Any, mode: str | None, options: _Options, *rest: Any, **kwargs: Any) -> None:
        if defaults and backend in BACKENDS:
            options = {**defaults, **(options or {})}
        original(self, backend, mode, options, *rest, **kwargs)

    return _replacing_init(torch._TorchCompileWrapper, init)


@contextlib.contextmanager
def _replacing_init(cls: Any, init: Callable[..., None]) -> Iterator[None]:
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(init.__code__, eval_frame._FrameExecStrategy(skip, skip))
    original = cls.__init__
    cls.__init__ = init
    yield
    cls.__init__ = original
