"""The state that a region was first compiled under, put back for everything that is compiled for it later.

Also what lazybwd adds to the keys of PyTorch's disk caches.

Private APIs:
- `torch._inductor.config`, `torch._functorch.config`, their `_config`: read every entry, and patch those that changed.
- `unsafe_marked_cacheable_functions`: lets AOTAutograd cache a graph that calls a function of ours.
- `_TorchCompileInductorWrapper`: gives `mode` and Inductor's options their meaning and their checks.
- `compile_lock`, `CompileContext`, `TracingContext`, `get_metrics_context`, `dynamo_timed`,
  `compiled_autograd._disable`, `_disable_current_modes`: what Dynamo sets up around a compile.
"""

import atexit
import contextlib
import copy
import functools
import hashlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch._dynamo import compiled_autograd
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.utils import dynamo_timed, get_metrics_context
from torch._functorch import config as functorch_config
from torch._guards import CompileContext, TracingContext, compile_context, tracing
from torch._inductor import config as inductor_config
from torch.utils._python_dispatch import _disable_current_modes

from lazybwd._torch.dynamo import origins
from lazybwd._torch.dynamo.fresh_shapes import FreshShapes
from lazybwd._torch.eager import accumulators, engine, thread_state
from lazybwd.core.waits import WAITS

COMPILE_LOCK = compile_lock
"""Dynamo's own lock, so that no other compile sees our patches, and there is no second lock to deadlock with."""

Function = TypeVar("Function", bound=Callable[..., Any])
_STATELESS: list[Callable[..., Any]] = []
_IN_USERS_WORDS = {"variant": "backward", "plan": "forward", "form": "forward"}
_EXIT_SECONDS = 0.1
_SDP_BACKENDS = ("flash", "mem_efficient", "math", "cudnn")
_SWITCHES: list[tuple[Callable[[], object], Callable[[Any], object]]] = [
    (torch.get_default_dtype, torch.set_default_dtype),
    (
        lambda: (torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()),
        lambda state: torch.use_deterministic_algorithms(state[0], warn_only=state[1]),
    ),
    *(
        (getattr(torch.backends.cuda, f"{name}_sdp_enabled"), getattr(torch.backends.cuda, f"enable_{name}_sdp"))
        for name in _SDP_BACKENDS
    ),
]
"""The getter and the setter of each global switch that decides which operators a region runs."""


def cached_apart(tag: str) -> contextlib.AbstractContextManager[object]:
    """What is compiled in the block shares no cache entry with stock, or with another tag."""
    config: Any = torch.compiler.config
    return config.patch(cache_key_tag=f"{config.cache_key_tag}/lazybwd {tag}")


def stateless(function: Function) -> Function:
    """Marks a function that we put into graphs, and whose trace depends on nothing but its arguments."""
    _STATELESS.append(function)
    return function


def cacheable(module: torch.fx.GraphModule) -> contextlib.AbstractContextManager[object]:
    """AOTAutograd caches no graph that calls an unknown function. This makes the `stateless` ones known."""
    ours = [function for function in _STATELESS if any(node.target is function for node in module.graph.nodes)]
    if not ours:
        return contextlib.nullcontext()
    known = {f"{function.__module__}.{function.__name__}": code_version() for function in ours}
    known = inductor_config.unsafe_marked_cacheable_functions | known
    return inductor_config.patch(unsafe_marked_cacheable_functions=known)


@functools.cache
def code_version() -> str:
    """Changes with any of our code, since cache entries hold our classes and what our passes made."""
    sources = sorted(Path(__file__).parents[2].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]


@functools.cache
def _wait_for_the_engine_at_exit() -> None:
    """The engine's thread frees a backward's Python objects after that backward has returned, and nothing can join it.

    If the interpreter is shutting down by then, the process aborts. A thread that has just compiled is often that late.
    """
    atexit.register(time.sleep, _EXIT_SECONDS)


def _values(config: Any) -> dict[str, Any]:
    """Every entry but the aliases and the deprecated ones."""
    current = {name: entry for name, entry in config._config.items() if not getattr(entry, "deprecated", False)}
    return {name: getattr(config, name) for name, entry in current.items() if entry.alias is None}


class Private(NamedTuple):
    """The inputs and outputs of a graph of our own that need no copies: eager saves them, or no user has them."""

    inputs: range = range(0)
    outputs: Sequence[int] = ()


class Settings:
    def __init__(self, inductor: bool, mode: str | None, options: Mapping[str, Any], announces: bool = False) -> None:
        self.inductor, self.private, self._announces = inductor, Private(), announces
        self._origin = traced.origin if (traced := origins.traced_frame()) else origins.UNKNOWN
        self.inductor_options = torch._TorchCompileInductorWrapper(mode, dict(options), None).config
        self.autocast, self.grad_enabled = thread_state.autocast_state(), torch.is_grad_enabled()
        self._configs: dict[Any, dict[str, Any]] = {functorch_config: _values(functorch_config)}
        if inductor:
            self._configs[inductor_config] = _values(inductor_config) | self.inductor_options
        flags = self._configs.get(inductor_config, {})
        self.cudagraphs, self.autotunes = bool(flags.get("triton.cudagraphs")), bool(flags.get("max_autotune"))
        self._switches = [get() for get, _ in _SWITCHES]
        self._compile_context = CompileContext.try_get()

    def _with(self, **changes: object) -> "Settings":
        other = copy.copy(self)
        vars(other).update(changes)
        return other

    def for_derivative(self) -> "Settings":
        """A derivative sets the forward's state by itself, around the part that needs it."""
        return self.without_cudagraphs()._with(autocast=(), grad_enabled=True, private=Private())

    def with_private(self, private: Private) -> "Settings":
        return self._with(private=private)

    def for_a_kernel(self) -> "Settings":
        """For a kernel that an operator of ours calls, and which is thus a part of its region's CUDA graph."""
        return self.without_cudagraphs()._with(autocast=(), grad_enabled=False)

    def without_cudagraphs(self) -> "Settings":
        if not self.cudagraphs:
            return self
        off = {"triton.cudagraphs": False}
        configs = self._configs | {inductor_config: self._configs[inductor_config] | off}
        return self._with(inductor_options=self.inductor_options | off, _configs=configs, cudagraphs=False)

    @contextlib.contextmanager
    def as_in_the_forward(self) -> Iterator[None]:
        """The thread's state that decides which operators a region's code runs."""
        with self._switched(), thread_state.autocast_set_to(self.autocast), torch.set_grad_enabled(self.grad_enabled):
            yield

    @contextlib.contextmanager
    def _switched(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for (get, set_), value in zip(_SWITCHES, self._switches):
                if get() != value:
                    stack.callback(set_, get())
                    set_(value)
            yield

    @contextlib.contextmanager
    def compiling(self, shapes: FreshShapes, what: str) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(COMPILE_LOCK)
            stack.enter_context(WAITS.timed(self._origin))
            if self._announces:
                WAITS.announce(f"a new {_IN_USERS_WORDS.get(what, what)}", engine.current_backward() != -1)
            if accumulators.is_engines_thread():
                stack.enter_context(thread_state.callers_context())
                _wait_for_the_engine_at_exit()
            stack.enter_context(self._switched())
            for config, values in self._configs.items():
                changed = {k: v for k, v in values.items() if getattr(config, k) is not v and getattr(config, k) != v}
                stack.enter_context(config.patch(changed))
            stack.enter_context(_disable_current_modes())
            stack.enter_context(compiled_autograd._disable())
            stack.enter_context(compile_context(self._compile_context))
            stack.enter_context(get_metrics_context())
            stack.enter_context(dynamo_timed(f"lazybwd.{what}", log_pt2_compile_event=True))
            stack.enter_context(tracing(TracingContext(shapes.fake_mode)))
            yield
