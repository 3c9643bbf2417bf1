"""Each time that Dynamo set out to compile a frame for lazybwd, and what came of it.

A backend never hears of a frame that Dynamo gives up on. Dynamo's metrics do, but they name no backend, keep only the
last 64 and outlive a reset. So a hook, which Dynamo offers for labelling those metrics, notes which compiles are ours.
Another backend's compile gets only an empty label. The same hook patches Dynamo for the length of our compiles, since
no backend is asked before a trace.

Private APIs:
- `register_hook_for_recompile_user_context`, and the locals of `convert_frame._compile`, which calls that hook.
- `MetricsContext._metrics`, `graph_break_reasons`, `counters`: what Dynamo records while it compiles a frame.
- `callback_handler`, `real_stack`: the start and end of one of our compiles, and the source of its error. Also the
  handler's count of compiles in progress.
- `eval_frame.cached_backends`, `._stance`, `config.disable`: why Dynamo may never have looked at a frame.
- `_TorchCompileWrapper.kwargs`, `LoggingLoggerVariable.call_method`: a compile's options, and the break at a logger.
"""

import atexit
import contextlib
import functools
import os
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch._dynamo import eval_frame, utils, variables
from torch._dynamo.callback import callback_handler
from torch._dynamo.metrics_context import MetricsContext
from torch._dynamo.variables.misc import LoggingLoggerVariable

from lazybwd._torch.dynamo import checkpoints, function_rules, hooked_heads, module_hooks, origins
from lazybwd._torch.eager import engine
from lazybwd.core import failures
from lazybwd.core.failures import Failure
from lazybwd.core.options import ours_among
from lazybwd.core.waits import WAITS


class Stop(NamedTuple):
    """Something that Dynamo could not trace."""

    message: str
    stack: list[traceback.FrameSummary]
    """The user's stack, from the frame inwards, as far as it is known."""
    ends_frame: bool = False
    """Whether the rest of the frame runs in eager."""
    is_earlier: bool = False
    """Whether `stack` is only the last place that Dynamo could resume from. The frame is compiled up to there."""


class Function(NamedTuple):
    """Identifies a frame's code. Holding the code itself would keep what Dynamo has compiled for it alive."""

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
    """How many there are in the graph that Dynamo made."""
    reached_limit: bool = False
    stop: Stop | None = None


@dataclass
class _Open:
    """An attempt that Dynamo has begun, with what it takes to tell its outcome."""

    attempt: Attempt
    backend: object
    context: MetricsContext
    metrics: dict[str, Any]
    first_break: int
    """Where its own entries of `graph_break_reasons` begin."""
    unsupported_before: Counter[str]
    unsupported: Sequence[str] = ()
    """What Dynamo could not trace in this frame."""
    error_stack: Sequence[traceback.FrameSummary] = ()

    def is_in_progress(self) -> bool:
        return self.context.in_progress() and self.context._metrics is self.metrics

    def note_end(self, error: BaseException | None) -> None:
        if self.is_in_progress():
            self.error_stack = list(getattr(error, "real_stack", None) or ())
            self.unsupported = list(_unsupported() - self.unsupported_before)

    def outcome(self) -> Attempt:
        # Only the recompile limit ends a compile before it has begun.
        operators, has_begun = self.metrics.get("graph_op_count") or 0, "co_name" in self.metrics
        return self.attempt._replace(operators=operators, reached_limit=not has_begun, stop=self._stop())

    def _stop(self) -> Stop | None:
        if self.metrics.get("fail_reason") is not None:
            return Stop(self.metrics["fail_reason"], list(self.error_stack), ends_frame=True)
        reasons = utils.graph_break_reasons[self.first_break :]
        # DDP's splitter calls its cuts graph breaks, though nothing runs in eager between them.
        breaks = [cause for cause in reasons if "DDPOptimizer" not in cause.reason]
        if not breaks:
            return None
        last = breaks[-1]  # Each restart adds its own.
        is_earlier = last.reason == "step_unsupported"
        message = self.unsupported[0] if is_earlier and self.unsupported else last.reason
        return Stop(message, list(last.user_stack), ends_frame=is_earlier, is_earlier=is_earlier)


class Attempts:
    def __init__(self, is_ours: Callable[[object], bool]) -> None:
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

    def is_our_backend(self, backend: object) -> bool:
        return self._is_ours(origins.compiler_of(backend))

    def _on_compile(self) -> str:
        caller: Any = sys._getframe(1)
        with self._lock:
            self._guarded(lambda: self._begin(caller))
        return ""

    def _guarded(self, action: Callable[[], object]) -> None:
        """A fault here must not stop a compile, least of all another backend's. The report tells of it."""
        if isinstance(failure := failures.attempt(action), Failure):
            self._open, self.failure = None, str(failure)

    def _begin(self, caller: Any) -> None:
        context = utils.get_metrics_context()
        if self._open and self._open.metrics is context._metrics:  # This compile is nested in the open one.
            return
        self._close()
        while caller.f_code.co_name != "_compile":
            caller = caller.f_back
        known = caller.f_locals
        backend = origins.backend_in(known["compiler_fn"])
        if self.is_our_backend(backend):
            origin = origins.Origin.of(backend, known["code"], known["locals"])
            # Each earlier graph has a reason. That of one for the other grad mode says nothing of what has changed.
            reasons = (reason for reason in known.get("reasons") or () if "grad_mode" not in reason)
            attempt = Attempt(Function.of(known["code"]), origin, next(reasons, known["recompile_reason"]))
            first_break = len(utils.graph_break_reasons)
            self._open = _Open(attempt, backend, context, context._metrics, first_break, _unsupported())
            callback_handler.register_end_callback(self._on_end)
            # Dynamo announces a start only if nothing else is compiling, such as a backward on another thread.
            if callback_handler._CompilationCallbackHandler__pending_callbacks_counter:  # type: ignore[attr-defined]
                self._patches.enter_context(_compiling(attempt, backend))
            else:
                callback_handler.register_start_callback(self._on_start)

    def _on_start(self, _: object) -> None:
        """A compile that starts will also end, while one that the recompile limit forbids does neither."""
        callback_handler.start_callbacks = [call for call in callback_handler.start_callbacks if call != self._on_start]
        if (current := self._open) and current.is_in_progress():
            self._guarded(lambda: self._patches.enter_context(_compiling(current.attempt, current.backend)))

    def _on_end(self, _: object) -> None:
        """Unregisters itself in a new list. Dynamo is iterating the old one, and would skip the next callback."""
        callback_handler.end_callbacks = [call for call in callback_handler.end_callbacks if call != self._on_end]
        self._patches.close()
        if current := self._open:
            self._guarded(functools.partial(current.note_end, sys.exc_info()[1]))

    def _close(self) -> None:
        self._patches.close()
        if self._on_start in callback_handler.start_callbacks:
            callback_handler.remove_start_callback(self._on_start)
        if self._on_end in callback_handler.end_callbacks:
            callback_handler.remove_end_callback(self._on_end)
        if current := self._open:
            self._open = None
            self._closed.append(current.outcome())


@contextlib.contextmanager
def _compiling(attempt: Attempt, backend: object) -> Iterator[None]:
    """All that Dynamo does differently for lazybwd. `backend` is what `torch.compile` made of our name and options."""
    options = ours_among(getattr(backend, "kwargs", {}).get("options") or {})
    if options.get("announce_compiles", True):
        again = " again" if attempt.recompile_reason else ""
        WAITS.announce(f"{attempt.function.name}{again}", engine.current_backward() != -1)
    with contextlib.ExitStack() as stack:
        stack.enter_context(WAITS.timed(attempt.origin))
        stack.enter_context(module_hooks.guarded())
        stack.enter_context(function_rules.kept())
        stack.enter_context(checkpoints.tracing_undone_writes())
        if options.get("chunk_loss", True):
            stack.enter_context(_logging_once_while_tracing())
            stack.enter_context(hooked_heads.compiled_after_a_break())
        yield


def _logging_once_while_tracing() -> contextlib.AbstractContextManager[object]:
    """A constant message that is only ever logged once is logged during the trace, and does not break the graph.

    GPT-2 calls transformers' `warning_once` between its logits and its loss, which would put them into two graphs.
    """
    stocks = LoggingLoggerVariable.call_method

    def call_method(logger: LoggingLoggerVariable, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        method = getattr(logger.value, name, None)
        logs_once = name.endswith("_once") and hasattr(method, "cache_info")
        if not (method and logs_once and not kwargs and all(arg.is_python_constant() for arg in args)):
            return stocks(logger, tx, name, args, kwargs)
        method(*(arg.as_python_constant() for arg in args))
        return variables.ConstantVariable.create(None)

    return mock.patch.object(LoggingLoggerVariable, "call_method", call_method)


def _unsupported() -> Counter[str]:
    """How often Dynamo has met each thing that it cannot trace. Dynamo moves entries between the two counters."""
    return Counter(utils.counters.get("unimplemented")) + Counter(utils.counters.get("graph_break"))


def why_dynamo_is_off() -> str | None:
    if os.environ.get("TORCHDYNAMO_DISABLE") == "1":
        return "TORCHDYNAMO_DISABLE=1 is set"
    if torch._dynamo.config.disable:
        return "TORCH_COMPILE_DISABLE=1 or torch._dynamo.config.disable is set"
    stance = eval_frame._stance
    if stance.backend is not None:
        return "torch.compiler.set_stance forces another backend"
    return None if stance.stance in ("default", "fail_on_recompile") else f"the compiler's stance is {stance.stance!r}"
