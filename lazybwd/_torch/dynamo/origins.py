"""Where a region came from, in the user's words: its module, its source line, and its inputs' names.

Private APIs:
- `OutputGraph.root_tx`, `.compiler_fn`, `eval_frame.innermost_backend`: the frame, and the compile that it belongs to.
- `OptimizedModule._orig_mod`, `Module._compiled_call_impl`: the compiles behind an object.
- a placeholder's `_dynamo_source`, `GraphModule.compile_subgraph_reason`.
"""

import contextlib
import inspect
import os
import re
import traceback
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch._dynamo import eval_frame
from torch.fx import GraphModule

from lazybwd._torch.dynamo.frame import current_output
from lazybwd.core.records import RegionRecord

_FRAME = re.compile(r'File "(.+)", line (\d+), in (\S+)')
_TORCH = str(Path(torch.__file__).parent) + os.sep
_OURS = str(Path(__file__).parents[2]) + os.sep
_STANDARD = contextlib.__file__


def _input_names(module: GraphModule) -> list[str]:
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
    output = current_output()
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
    return RegionRecord(given_name or name, f"{file}:{line}", graph_break, inputs=_input_names(module), origin=origin)
