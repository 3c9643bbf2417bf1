"""What Dynamo knows about the graph that it is handing over, and its switches and logs.

Private APIs:
- `InstructionTranslator.current_tx()`: the frame being compiled, its backend, and the strides that will be guarded.
- a placeholder's `_dynamo_source` and `example_value`, `GraphModule.compile_subgraph_reason`.
- `torch._dynamo.disable`, `eval_frame._stance`, `compiled_autograd`, `BackwardState`, `torch._dynamo.exc`.
- `torch._logging`: the `recompiles` and `aot_graphs` artifacts of TORCH_LOGS, and TORCH_TRACE.
"""

import contextlib
import copy
import inspect
import logging
import os
import re
import traceback
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch._dynamo import compiled_autograd, eval_frame
from torch._dynamo.exc import TorchDynamoException, exceptions_allowed_to_be_fallback
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._functorch import config as functorch_config
from torch._logging import getArtifactLogger, trace_structured
from torch._subclasses.fake_tensor import is_fake
from torch.fx import GraphModule
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental._backward_state import BackwardState

from lazybwd.records import RegionRecord

untraced = torch._dynamo.disable

_log = logging.getLogger("lazybwd")
_recompiles = getArtifactLogger("torch._dynamo.lazybwd", "recompiles")
_graphs = getArtifactLogger("torch._functorch.aot_autograd", "aot_graphs")
_FRAME = re.compile(r'File "(.+)", line (\d+), in (\S+)')
_TORCH = str(Path(torch.__file__).parent) + os.sep
_OURS = str(Path(__file__).parents[1]) + os.sep
_STANDARD = contextlib.__file__


def optional_compiles_allowed() -> bool:
    return eval_frame._stance.stance not in ("fail_on_recompile", "eager_on_recompile")


def report_recompile(message: str) -> None:
    """Logs it where Dynamo logs its own, or raises if the stance forbids it."""
    if eval_frame._stance.stance == "fail_on_recompile":
        raise RuntimeError(f"Detected recompile when torch.compile stance is 'fail_on_recompile'. {message}")
    (_recompiles.debug if _recompiles.isEnabledFor(logging.DEBUG) else _log.info)("%s", message)


def is_for_dynamo(error: Exception) -> bool:
    """Dynamo restarts or breaks the graph on some errors, and reports Inductor's own as it does for stock."""
    return isinstance(error, (TorchDynamoException, *exceptions_allowed_to_be_fallback))


def log_failure(error: Exception) -> None:
    _log.info("a compile failed", exc_info=error)


def log_artifact(name: str, text: Callable[[], str]) -> None:
    trace_structured("artifact", lambda: {"name": f"lazybwd_{name}", "encoding": "string"}, payload_fn=text)
    if _graphs.isEnabledFor(logging.INFO):
        _graphs.info("lazybwd %s\n%s", name, text())


def unwrap_disabled(compiled: Any) -> Any:
    """Dynamo disables itself around whatever a backend returns, so a second layer only costs time."""
    return compiled.__wrapped__ if getattr(compiled, "_torchdynamo_disable", False) else compiled


def why_stock_only(inputs: Sequence[Any]) -> str | None:
    if any(isinstance(value, BackwardState) for value in inputs):
        return "its hooks need compiled autograd"
    if functorch_config.functionalize_rng_ops:
        return "functionalize_rng_ops is on"
    return None


def compiled_autograd_takes_over() -> bool:
    """Compiled autograd traces the whole backward when it runs, from stock's graphs."""
    return bool(
        torch._dynamo.config.compiled_autograd
        or compiled_autograd.compiled_autograd_enabled
        or compiled_autograd.in_compiled_autograd_region
    )


class BoxesTangents:
    """A Function's `boxed_grads_call`: on, unless compiled autograd is asking, which refuses it."""

    def __get__(self, *_: Any) -> bool:
        return not compiled_autograd.compiled_autograd_enabled and not compiled_autograd.in_compiled_autograd_region


def _output() -> Any:
    try:
        return InstructionTranslator.current_tx().output
    except AttributeError:
        return None


def traced_inputs(module: GraphModule, inputs: Sequence[Any]) -> list[Any]:
    """The inputs with their symbolic sizes. DDP's graph splitter passes those; Dynamo passes the real tensors."""
    return [
        node.meta.get("example_value", value) if isinstance(value, torch.Tensor) and not is_fake(value) else value
        for node, value in zip(module.graph.find_nodes(op="placeholder"), inputs)
    ]


def copy_for_later(module: GraphModule) -> GraphModule:
    """A copy that holds no real input and no symbol of Dynamo's ShapeEnv. Compiling a graph consumes it."""
    graph = torch.fx.Graph()
    copies: dict[torch.fx.Node, torch.fx.Node] = {}
    graph.output(graph.graph_copy(module.graph, copies))
    for node, twin in copies.items():
        twin.meta = {key: value for key, value in node.meta.items() if key not in ("grapharg", "unbacked_bindings")}
        if hasattr(node, "_dynamo_source"):
            twin._dynamo_source = node._dynamo_source  # type: ignore[attr-defined]
    result = _LazyGraphModule(module, graph)
    result.meta = copy.copy(module.meta)
    for name, child in module.named_children():
        setattr(result, name, child)
    if hasattr(module, "_param_name_to_source"):
        result._param_name_to_source = module._param_name_to_source
    return result


def relax_size_one_strides(module: GraphModule, inputs: Sequence[Any]) -> list[tuple[int, tuple[int, ...]]]:
    """Stops Dynamo guarding the size-1 strides of parameters. Returns each one's position and traced strides."""
    guarded = getattr(_output(), "input_source_to_sizes_strides", {})
    relaxed = []
    for index, (node, value) in enumerate(zip(module.graph.find_nodes(op="placeholder"), inputs)):
        entry = guarded.get(getattr(node, "_dynamo_source", None))
        if not entry or type(value) is not torch.nn.Parameter or 1 not in value.shape:
            continue
        changed_in_place = any(
            str(getattr(user.target, "__name__", user.target)).endswith("set_") for user in node.users
        )
        if not changed_in_place and all(isinstance(n, int) for n in (*entry["size"], *entry["stride"])):
            relaxed.append((index, value.stride()))
            entry["stride"] = [None if n == 1 else step for n, step in zip(entry["size"], entry["stride"])]
    return relaxed


def input_names(module: GraphModule) -> list[str]:
    def readable(node: torch.fx.Node) -> str:
        name = getattr(getattr(node, "_dynamo_source", None), "name", node.name)
        name = re.sub(r"\._(?:modules|parameters|buffers)\['([^']+)'\]", r".\1", name)
        return re.sub(r"^(?:self|fn|args\[0\])\.", "", re.sub(r"^[LG]\['([^']+)'\]", r"\1", name))

    return [readable(node) for node in module.graph.find_nodes(op="placeholder")]


@dataclass(frozen=True)
class Origin:
    """Which compiled object a region came from. Dynamo shares a region between objects that run the same code."""

    backend: Callable[[], Any]
    entry: Any

    def belongs_to(self, compiled: Any) -> bool:
        modules = compiled.modules() if isinstance(compiled, torch.nn.Module) else [compiled]
        for candidate in modules:
            if isinstance(candidate, eval_frame.OptimizedModule):
                function, entry = candidate.forward, _entry_of(candidate._orig_mod)
            else:
                function, entry = getattr(candidate, "_compiled_call_impl", None) or candidate, _entry_of(candidate)
                if isinstance(function, torch.nn.Module):
                    function = function.forward
            backend = _backend_of(function)
            if backend is not None and (backend is self.backend() or entry is self.entry):
                return True
        return False


def _entry_of(model: Any) -> Any:
    model = getattr(inspect.unwrap(model), "__self__", model)
    return type(model) if isinstance(model, torch.nn.Module) else getattr(inspect.unwrap(model), "__code__", None)


def _backend_of(function: Any) -> Any:
    while inspect.isroutine(function):
        if callback := inspect.getclosurevars(function).nonlocals.get("callback"):
            return eval_frame.innermost_backend(callback)
        function = getattr(function, "__wrapped__", None)
    return None


def _caller() -> tuple[str, str]:
    """For a model made of PyTorch's own modules, the line that called it."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    own = (frame for frame in frames if not frame.f_code.co_filename.startswith((_TORCH, _OURS, _STANDARD, "<")))
    frame = next(own, None)
    return (frame.f_code.co_filename, str(frame.f_lineno)) if frame else ("<unknown>", "0")


def describe_region(module: GraphModule, given_name: str | None) -> RegionRecord:
    output = _output()
    frames = next(
        (found for node in module.graph.nodes if (found := _FRAME.findall(node.meta.get("stack_trace") or ""))), []
    )
    own = [f for f in frames if not f[0].startswith(_TORCH) and not re.search("wrap|inner|decorat", f[2])]
    file, line, name = own[0] if own else (*_caller(), frames[0][2] if frames else "forward")
    name = re.sub(r"^torch_dynamo_resume_in_(.+)_at_\d+$", r"\1", name)
    origin = Origin(lambda: None, None)
    if output is not None:
        frame = output.root_tx
        arguments = frame.f_locals.get("args")
        candidates = [frame.f_locals.get("self"), frame.f_locals.get("fn")]
        candidates += arguments[:1] if type(arguments) is tuple else []
        owner = next((value for value in candidates if isinstance(value, torch.nn.Module)), None)
        name = name if owner is None else f"{type(owner).__name__}.{name}"
        entry = frame.f_code if owner is None else type(owner)
        origin = Origin(weakref.ref(eval_frame.innermost_backend(output.compiler_fn)), entry)
    reason = getattr(module, "compile_subgraph_reason", None)
    graph_break = reason.reason.strip().splitlines()[0] if reason and reason.graph_break else None
    return RegionRecord(given_name or name, f"{file}:{line}", graph_break, inputs=input_names(module), origin=origin)
