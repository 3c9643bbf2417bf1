"""Joins Dynamo's logs, and obeys its stance on recompiles.

Private APIs:
- `eval_frame._stance`: what `torch.compiler.set_stance` set.
- `torch._logging`, `trace_log`: the `recompiles` and `aot_graphs` artifacts of TORCH_LOGS, and TORCH_TRACE.
"""

import logging
from collections.abc import Callable

from torch._dynamo import eval_frame
from torch._logging import getArtifactLogger, trace_structured
from torch._logging._internal import trace_log

from lazybwd._torch.eager import cudagraphs

_log = logging.getLogger("lazybwd")
_recompiles = getArtifactLogger("torch._dynamo.lazybwd", "recompiles")
_graphs = getArtifactLogger("torch._functorch.aot_autograd", "aot_graphs")


def optional_compiles_allowed() -> bool:
    forbidden = eval_frame._stance.stance in ("fail_on_recompile", "eager_on_recompile")
    return not forbidden and not cudagraphs.is_capturing()


def report_recompile(message: str) -> None:
    """Logs the recompile where Dynamo logs its own, or raises if the stance forbids recompiles."""
    if eval_frame._stance.stance == "fail_on_recompile":
        raise RuntimeError(f"Detected recompile when torch.compile stance is 'fail_on_recompile'. {message}")
    (_recompiles.debug if _recompiles.isEnabledFor(logging.DEBUG) else _log.info)("%s", message)


def shows_cache_keys() -> bool:
    return bool(trace_log.handlers) or logging.getLogger("torch._inductor.codecache").isEnabledFor(logging.DEBUG)


def log_artifact(name: str, text: Callable[[], str]) -> None:
    trace_structured("artifact", lambda: {"name": f"lazybwd_{name}", "encoding": "string"}, payload_fn=text)
    if _graphs.isEnabledFor(logging.INFO):
        _graphs.info("lazybwd %s\n%s", name, text())
