"""Two ways into lazybwd from Python: `compile` for one model, `enable` for every torch.compile in the process.

PyTorch is imported on first use: importing Dynamo patches it, and `python -m lazybwd` needs neither.
"""

from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, overload

from typing_extensions import Self, Unpack

from lazybwd.core.options import BACKENDS, NAMES, OptionKeywords, Options, closest_to

if TYPE_CHECKING:
    from torch import nn

    from lazybwd._torch.patches.reroute import EnableRule

P = ParamSpec("P")
R = TypeVar("R")


class CompileKeywords(OptionKeywords, total=False):
    """Our options and torch.compile's arguments. The last four need a PyTorch that has them."""

    fullgraph: bool
    dynamic: bool | None
    backend: str | None
    mode: str | None
    options: Mapping[str, object] | None
    disable: bool
    name: str | None
    recompile_limit: int | None
    isolate_recompiles: bool
    dynamic_shapes: object


@overload
def compile(model: "nn.Module", **keywords: Unpack[CompileKeywords]) -> "nn.Module": ...
@overload
def compile(model: Callable[P, R], **keywords: Unpack[CompileKeywords]) -> Callable[P, R]: ...
@overload
def compile(model: None = None, **keywords: Unpack[CompileKeywords]) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def compile(model: Callable[..., Any] | None = None, **keywords: Unpack[CompileKeywords]) -> Callable[..., Any]:
    """`torch.compile` with lazybwd as its backend and our options as keywords. It also works as a decorator.

    A compiled module's `state_dict()` has the keys of the plain model, so checkpoints load in both directions.
    `backend="lazybwd_eager"` chooses the debug backend, which generates no code.
    """
    import torch

    if model is not None and torch.compiler.is_dynamo_compiling():
        return model  # As with torch.compile, the outer compile covers it.

    from lazybwd._torch import plain_keys
    from lazybwd._torch.patches import reroute

    arguments: dict[str, Any] = dict(keywords)
    _check_keywords("compile", arguments, [*NAMES, *reroute.keyword_names()])
    backend = arguments.pop("backend", None)
    backend = "lazybwd" if backend in (None, "inductor") else _checked_backend(backend)
    ours = {name: arguments.pop(name) for name in NAMES if name in arguments}
    options = reroute.checked_options(
        arguments.pop("mode", None), {**(arguments.pop("options", None) or {}), **ours}, arguments.get("dynamic")
    )

    def decorate(model: Callable[..., Any]) -> Callable[..., Any]:
        # Through the public torch.compile, because Lightning wraps it to record the arguments that Fabric.setup
        # compiles with again. torch.compile pops from `options`, hence the copy.
        compiled = torch.compile(model, backend=backend, options=dict(options), **arguments)
        if compiled is not model:
            plain_keys.install(compiled)
        return compiled

    return decorate if model is None else decorate(model)


class Enabled:
    """One call of `enable()`. Leaving its `with` block undoes it, and so does `disable()`."""

    def __init__(self, rule: "EnableRule") -> None:
        self._rule = rule

    def disable(self) -> None:
        """Undo this call, and no other. What was compiled meanwhile stays with lazybwd."""
        from lazybwd._torch.patches import reroute

        reroute.remove(self._rule)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.disable()


def enable(*, backend: str | None = None, default_only: bool = False, **options: Unpack[OptionKeywords]) -> Enabled:
    """From now on, send to lazybwd every `torch.compile` that asks for the default backend or names "inductor".

    Args:
        backend: "lazybwd", or the debug backend "lazybwd_eager".
        default_only: Leave alone the calls that name "inductor".
        options: Defaults for every compile that reaches lazybwd. A call's own options win.

    Calls nest: the latest decides, and takes the backend and options that it does not give from those before it.
    """
    _check_keywords("enable", options, [*NAMES, "backend", "default_only"])
    Options(**options)  # Raises on a bad value now, and not at the first compile.
    if backend is not None:
        _checked_backend(backend)
    if not isinstance(default_only, bool):
        raise TypeError(f"'default_only' must be a bool, not {default_only!r}.")

    from lazybwd._torch.patches import reroute

    rule = reroute.EnableRule(backend, default_only, options)
    reroute.add(rule)
    return Enabled(rule)


def disable() -> None:
    """Undo every `enable()` in this process. What was compiled meanwhile stays with lazybwd."""
    from lazybwd._torch.patches import reroute

    reroute.remove()


def _check_keywords(function: str, given: Collection[str], known: list[str]) -> None:
    for name in given:
        if name not in known:
            closest = closest_to(name, known)
            raise TypeError(f"lazybwd.{function}() has no keyword {name!r}. The closest valid one is {closest!r}.")


def _checked_backend(backend: object) -> str:
    if not isinstance(backend, str) or backend not in BACKENDS:
        raise ValueError(f"'backend' must be one of {BACKENDS}, not {backend!r}.")
    return backend
