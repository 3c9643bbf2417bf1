"""Each time that Dynamo set out to compile a frame for lazybwd, and what came of it.

A backend never hears of a frame that Dynamo gives up on. Dynamo's metrics do, but they name no backend, keep only the
last 64 and outlive a reset. So a hook, which Dynamo offers for labelling those metrics, notes which are ours. Another
backend's compile gets only an empty label. Ours run with the patches of `tracing`, since no backend is asked before a
trace.

Private APIs:
- `register_hook_for_recompile_user_context`, and the locals of `convert_frame._compile`, which calls that hook.
- `MetricsContext._metrics`, `graph_break_reasons`, `counters`: what Dynamo records while it compiles a frame.
- `callback_handler`, `real_stack`: the start and end of one of our compiles, and the source of its error. Also the
  handler's count of compiles in progress.
- `eval_frame.cached_backends`, `._stance`, `config.disable`: why it may never have looked at one.
"""

import atexit
import contextlib
import functools
import os
import sys
import threading
import traceback
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch._dynamo import eval_frame, utils
from torch._dynamo.callback import callback_handler

from lazybwd._torch.dynamo import origins, tracing
from lazybwd.core import failures
from lazybwd.core.failures import Failure


class Stop(NamedTuple):
    """Something that Dynamo could not trace."""

    message: str
    stack: list[traceback.FrameSummary]
    """The user's, from the frame inwards, as far as it is known."""
    ends_frame: bool = False
    """Whether the rest of the frame runs in eager."""
    is_earlier: bool = False
    """Whether `stack` is only the last place that Dynamo could resume from. It compiled the frame as far as that."""


class Function(NamedTuple):
    """Holding the code itself would keep what Dynamo has compiled for it alive."""

    identity: int
    name: str
    file: str
    line: int
    code_name: str

    @staticmethod
    def of(code: CodeType) -> "Function":
        return Function(id(code), origins.function_name(code), code.co_filename, code.co_firstlineno, code.co_name)


class Attempt(NamedTuple):
    function: Function
    origin: origins.Origin
    recompile_reason: str | None
    operators: int = 0
    """In the graph that it made."""
    reached_limit: bool = False
    stop: Stop | None = None


class _Open(NamedTuple):
    attempt: Attempt
    metrics: dict[str, Any]
    first_break: int
    unsupported: dict[str, int]
    context: Any
    backend: Any
    error_stack: list[traceback.FrameSummary]
    met: list[str]
    """What Dynamo could not trace in this frame."""

    def is_in_progress(self) -> bool:
        return self.context.in_progress() and self.context._metrics is self.metrics


class Attempts:
    def __init__(self, is_ours: Callable[[Any], bool]) -> None:
        """`is_ours` is asked about the function that a backend's name stands for."""
        self._is_ours, self._lock = is_ours, threading.RLock()
        self._closed: list[Attempt] = []
        self._open: _Open | None = None
        self._patches = contextlib.ExitStack()
        self.failure: str | None = None
        """Why some attempts may be missing."""

    def start(self) -> None:
        utils.register_hook_for_recompile_user_context(self._on_compile)
        # An open attempt holds parts of Dynamo, whose own cleanup would then run too late, and print errors.
        atexit.register(self.all)

    def clear(self) -> None:
        with self._lock:
            self._closed, self._open, self.failure = [], None, None

    def all(self) -> list[Attempt]:
        with self._lock:
            if self._open and not self._open.is_in_progress():
                self._guarded(self._close)
            return list(self._closed)

    def was_named(self) -> bool:
        """Whether any `torch.compile` since the last reset has asked for lazybwd."""
        return any(map(self.is_our_backend, list(eval_frame.cached_backends.values())))

    def is_our_backend(self, backend: Any) -> bool:
        return self._is_ours(getattr(backend, "compiler_fn", backend))

    def _on_compile(self) -> str:
        caller: Any = sys._getframe(1)
        with self._lock:
            self._guarded(lambda: self._begin(caller))
        return ""

    def _guarded(self, action: Callable[[], Any]) -> None:
        """A fault here must not stop a compile, least of all another backend's. The report tells of it."""
        if isinstance(failure := failures.attempt(action), Failure):
            self._open, self.failure = None, str(failure)

    def _begin(self, caller: Any) -> None:
        context = utils.get_metrics_context()
        if self._open and self._open.metrics is context._metrics:  # This compile is a part of that one.
            return
        self._close()
        while caller.f_code.co_name != "_compile":
            caller = caller.f_back
        known = caller.f_locals
        backend = origins.backend_in(known["compiler_fn"])
        if self.is_our_backend(backend):
            origin = origins.Origin.of(backend, known["code"], known["locals"])
            attempt = Attempt(Function.of(known["code"]), origin, known["recompile_reason"])
            self._open = _Open(
                attempt, context._metrics, len(utils.graph_break_reasons), _unsupported(), context, backend, [], []
            )
            callback_handler.register_end_callback(self._on_end)
            # Dynamo announces a start only if nothing else is compiling, such as a backward on another thread.
            if callback_handler._CompilationCallbackHandler__pending_callbacks_counter:  # type: ignore[attr-defined]
                self._patches.enter_context(tracing.patched(backend))
            else:
                callback_handler.register_start_callback(self._on_start)

    def _on_start(self, _: Any) -> None:
        """A compile that starts will also end, while one that the recompile limit forbids does neither."""
        callback_handler.start_callbacks = [each for each in callback_handler.start_callbacks if each != self._on_start]
        if (current := self._open) and current.is_in_progress():
            self._guarded(lambda: self._patches.enter_context(tracing.patched(current.backend)))

    def _on_end(self, _: Any) -> None:
        """It leaves by a new list. Dynamo is going through the old one, and would pass over the next callback."""
        callback_handler.end_callbacks = [each for each in callback_handler.end_callbacks if each != self._on_end]
        self._patches.close()
        self._guarded(functools.partial(self._note_end, sys.exc_info()[1]))

    def _note_end(self, error: BaseException | None) -> None:
        if (current := self._open) and current.is_in_progress():
            current.error_stack[:] = getattr(error, "real_stack", None) or ()
            before = current.unsupported
            current.met[:] = [message for message, count in _unsupported().items() if count > before.get(message, 0)]

    def _close(self) -> None:
        self._patches.close()
        if self._on_start in callback_handler.start_callbacks:
            callback_handler.remove_start_callback(self._on_start)
        if self._on_end in callback_handler.end_callbacks:
            callback_handler.remove_end_callback(self._on_end)
        if self._open is None:
            return
        (attempt, metrics, first_break, _, _, _, stack, met), self._open = self._open, None
        # DDP's splitter calls its cuts graph breaks, though nothing runs in eager between them.
        stop, breaks = None, [e for e in utils.graph_break_reasons[first_break:] if "DDPOptimizer" not in e.reason]
        if metrics.get("fail_reason") is not None:
            stop = Stop(metrics["fail_reason"], stack, ends_frame=True)
        elif breaks:
            reason = breaks[-1]  # Each restart adds its own.
            is_earlier = reason.reason == "step_unsupported"
            stop = Stop(
                met[0] if is_earlier and met else reason.reason, list(reason.user_stack), is_earlier, is_earlier
            )
        # Only the recompile limit ends a compile before it has begun.
        operators, has_begun = metrics.get("graph_op_count") or 0, "co_name" in metrics
        self._closed.append(attempt._replace(operators=operators, reached_limit=not has_begun, stop=stop))


def _unsupported() -> dict[str, int]:
    """How often Dynamo has met each thing that it cannot trace. It moves some from one counter to the other."""
    found = dict(utils.counters.get("unimplemented", {}))
    for message, count in utils.counters.get("graph_break", {}).items():
        found[message] = found.get(message, 0) + count
    return found


def why_dynamo_is_off() -> str | None:
    if os.environ.get("TORCHDYNAMO_DISABLE") == "1":
        return "TORCHDYNAMO_DISABLE=1 is set"
    if torch._dynamo.config.disable:
        return "TORCH_COMPILE_DISABLE=1 or torch._dynamo.config.disable is set"
    stance = eval_frame._stance
    if stance.backend is not None:
        return "torch.compiler.set_stance forces another backend"
    return None if stance.stance in ("default", "fail_on_recompile") else f"the compiler's stance is {stance.stance!r}"
