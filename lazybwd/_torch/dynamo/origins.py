"""Where a region came from, in the user's words: its module, its source line, and its inputs' and outputs' names.

Private APIs:
- `OutputGraph.root_tx`, `.compiler_fn`, `eval_frame.innermost_backend`: the frame, and the compile that it belongs to.
- `DDPOptimizer.backend_compile_fn`: the backend behind the splitter.
- `TracingContext.traced_code`: the functions that it has inlined.
- `OptimizedModule._orig_mod`, `Module._compiled_call_impl`: the compiles behind an object.
- a placeholder's `_dynamo_source`, `GraphModule.compile_subgraph_reason`.
"""

import contextlib
import inspect
import os
import re
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import Any

import torch
from torch._dynamo import eval_frame
from torch.fx import GraphModule

from lazybwd._torch.dynamo import logs
from lazybwd._torch.dynamo.frame import current_output, outputs_of
from lazybwd._torch.dynamo.output_names import output_names
from lazybwd.core.records import RegionRecord, summary

_FRAME = re.compile(r'File "(.+)", line (\d+), in (\S+)')
_TORCH = str(Path(torch.__file__).parent) + os.sep
_OURS = str(Path(__file__).parents[2]) + os.sep
_STANDARD = contextlib.__file__
_RESUMED = re.compile(r"^torch_dynamo_resume_in_(.+)_at_\d+$")
_WRAPPING_LIBRARIES = (
    "accelerate",
    "deepspeed",
    "lightning",
    "lightning_fabric",
    "peft",
    "pytorch_lightning",
    "transformers.utils",
)


def _input_names(module: GraphModule) -> list[str]:
    def readable(node: torch.fx.Node) -> str:
        name = getattr(getattr(node, "_dynamo_source", None), "name", node.name)
        name = re.sub(r"\.__dict__\['(\w+)'\]", r".\1", name)
        name = re.sub(r"\._(?:modules|parameters|buffers)\['([^']+)'\]", r".\1", name)
        return re.sub(r"^(?:self|fn|args\[0\])\.", "", re.sub(r"^[LG]\['([^']+)'\]", r"\1", name))

    return [readable(node) for node in module.graph.find_nodes(op="placeholder")]


@dataclass(frozen=True)
class Origin:
    """Which compiled object a region came from. Dynamo shares a region between objects that run the same code."""

    backend: Callable[[], Any]
    entry: Callable[[], Any]
    """The module's class, or else the frame's code. Both fields are weak references."""

    @staticmethod
    def of(backend: Any, code: CodeType, local_values: Mapping[str, Any]) -> "Origin":
        owner = _owner(local_values)
        return Origin(weakref.ref(backend), weakref.ref(code if owner is None else type(owner)))

    def belongs_to(self, compiled: Any) -> bool:
        """Another backend's compile of the same code has no part in it."""
        mine = self.backend()
        return any(
            backend is mine
            or (entry is not None and entry is self.entry() and (mine is None or _kind(backend) is _kind(mine)))
            for backend, entry in _compiles_behind(compiled)
        )


def backend_in(compiler: Any) -> Any:
    """What `torch.compile` was given. Inside DDP's forward, Dynamo puts its graph splitter in front of that."""
    found = eval_frame.innermost_backend(compiler)
    behind = getattr(getattr(found, "__self__", None), "backend_compile_fn", None)
    return found if behind is None else backend_in(behind)


def _kind(backend: Any) -> type:
    return type(getattr(backend, "compiler_fn", backend))


def backends_behind(compiled: Any) -> list[Any]:
    return [backend for backend, _ in _compiles_behind(compiled)]


def _compiles_behind(compiled: Any) -> Iterator[tuple[Any, Any]]:
    for candidate in compiled.modules() if isinstance(compiled, torch.nn.Module) else [compiled]:
        if isinstance(candidate, eval_frame.OptimizedModule):
            function, entry = candidate.forward, _entry_of(candidate._orig_mod)
        else:
            function, entry = getattr(candidate, "_compiled_call_impl", None) or candidate, _entry_of(candidate)
            if isinstance(function, torch.nn.Module):
                function = function.forward
        if (backend := _backend_of(function)) is not None:
            yield backend, entry


def _entry_of(model: Any) -> Any:
    model = getattr(inspect.unwrap(model), "__self__", model)
    return type(model) if isinstance(model, torch.nn.Module) else getattr(inspect.unwrap(model), "__code__", None)


def _backend_of(function: Any) -> Any:
    while inspect.isroutine(function):
        if callback := inspect.getclosurevars(function).nonlocals.get("callback"):
            return eval_frame.innermost_backend(callback)
        function = getattr(function, "__wrapped__", None)
    return None


def _owner(local_values: Mapping[str, Any]) -> torch.nn.Module | None:
    """The module that a frame runs, or wraps."""
    arguments = local_values.get("args")
    candidates = [local_values.get("self"), local_values.get("fn")]
    if type(forward := local_values.get("model_forward")).__module__.startswith("accelerate."):
        candidates.append(getattr(inspect.unwrap(forward), "__self__", None))  # type: ignore[arg-type]
    candidates += arguments[:1] if type(arguments) is tuple else []
    return next((value for value in candidates if issubclass(type(value), torch.nn.Module)), None)


def is_torchs_or_ours(file: str) -> bool:
    return file.startswith((_TORCH, _OURS))


def wrapping_library_of(file: str) -> str | None:
    """The name of the trainer, or other library around a model, that the file belongs to."""
    for name in _WRAPPING_LIBRARIES:
        if any(file.startswith(path + os.sep) for path in getattr(sys.modules.get(name), "__path__", ())):
            return name.partition(".")[0]
    return None


def _is_in_a_wrapping_library(file: str) -> bool:
    return is_torchs_or_ours(file) or file.startswith(_STANDARD) or bool(wrapping_library_of(file))


def is_wrapper(file: str, function: str) -> bool:
    """Whether that function only stands between a loop and the user's model."""
    return bool(re.search("wrap|inner|decorat", function)) or _is_in_a_wrapping_library(file)


def is_plumbing(file: str) -> bool:
    """Whether Dynamo breaks there by design, as in DDP's own forward, so that the user can do nothing about it."""
    return file.startswith((_STANDARD, os.path.join(_TORCH, "nn", "parallel"), os.path.join(_TORCH, "distributed")))


def function_name(code: CodeType) -> str:
    """With its class, where Python knows that. What follows a graph break has the name of its function."""
    name = code.co_name if _RESUMED.match(code.co_name) else getattr(code, "co_qualname", code.co_name)
    return _RESUMED.sub(r"\1", name.rpartition("<locals>.")[2])


def _caller() -> tuple[str, str]:
    """For a model made of PyTorch's own modules, the line that called it."""
    frames = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(inspect.currentframe()))
    own = ((file, str(line)) for file, line in frames if not (file.startswith("<") or _is_in_a_wrapping_library(file)))
    return next(own, ("<unknown>", "0"))


def _location(module: GraphModule) -> tuple[str, str, str]:
    """The file, line and name of the outermost function that is no wrapper. The first nodes may be a wrapper's own."""
    stacks = filter(
        None, map(_FRAME.findall, dict.fromkeys(n.meta.get("stack_trace") or "" for n in module.graph.nodes))
    )
    outermost, wrappers = None, set()
    for stack in stacks:
        outermost = outermost or stack[0][2]
        for file, line, name in stack:
            if (file, name) not in wrappers and not is_wrapper(file, name):
                return file, line, name
            wrappers.add((file, name))
    return *_caller(), outermost or "forward"


def describe_region(module: GraphModule, given_name: str | None) -> RegionRecord:
    output, (file, line, function) = current_output(), _location(module)
    name, origin, names = _RESUMED.sub(r"\1", function), Origin(lambda: None, lambda: None), dict[int, str]()
    failure = None
    if output is not None:
        frame = output.root_tx
        traced = [frame.f_code, *output.tracing_context.traced_code]
        codes = [each for each in traced if (each.co_filename, each.co_name) == (file, function)]
        code = next((each for each in codes if any(at == int(line) for *_, at in each.co_lines())), None)
        owner = _owner(frame.f_locals)
        if owner is not None and not (code and type(owner).__module__.partition(".")[0] in _WRAPPING_LIBRARIES):
            name = f"{type(owner).__name__}.{name}"
        elif code and code is not frame.f_code:
            name = function_name(code)
        origin = Origin.of(backend_in(output.compiler_fn), frame.f_code, frame.f_locals)
        try:
            names = output_names(module, output, code)
        except Exception as error:  # A name is not worth a failed compile.
            logs.log_failure(error)
            failure = f"its outputs have no names in the report, because of {summary(error)}"
    reason = getattr(module, "compile_subgraph_reason", None)
    graph_break = reason.reason.strip().splitlines()[0] if reason and reason.graph_break else None
    if graph_break == "step_unsupported":
        graph_break = "Dynamo could not trace what follows, nor resume after it"
    outputs = [names.get(index, f"output {index}") for index in range(len(outputs_of(module)))]
    record = RegionRecord(
        given_name or name, f"{file}:{line}", graph_break, inputs=_input_names(module), outputs=outputs, origin=origin
    )
    if failure:
        record.fall_back(failure)
    return record
