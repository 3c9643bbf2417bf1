"""What torch.compile accepts, checked when it is called and not at the first forward.

Private APIs:
- `torch._TorchCompileInductorWrapper`: its constructor is how stock checks a mode and Inductor's options, and its
  `config` is the two merged. Its name also marks out the real `torch.compile` among functions that wrap it.
"""

import functools
import gc
import inspect
import itertools
from collections.abc import Iterator, Mapping
from types import FunctionType
from typing import Any

import torch

from lazybwd.core.options import NAMES, split_options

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
    ours = {name: value for spelled, value in options.items() if (name := spelled.replace("-", "_")) in NAMES}
    return {**torch._TorchCompileInductorWrapper(mode, theirs, dynamic).config, **taken, **ours}
