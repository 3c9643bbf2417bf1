"""A region in the user's words: its module, its source line, and the names of its outputs."""

import ast
import contextlib
import inspect
import os
import re
import sys
import textwrap
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import CodeType

import torch
from torch.fx import GraphModule, Node

from lazybwd._torch.dynamo import frame, origins
from lazybwd._torch.dynamo.origins import OutputPath
from lazybwd._torch.eager import engine
from lazybwd.core.failures import Failure, attempt
from lazybwd.core.records import RegionRecord
from lazybwd.core.values import Values

_FRAME = re.compile(r'File "(.+)", line (\d+), in (\S+)')

_LAYER = re.compile(r"^(Mm|Addmm|Bmm|Baddbmm|Convolution|ScaledDot.*|.*Rnn.*)Backward")

_TORCH = str(Path(inspect.getfile(torch)).parent) + os.sep

_OURS = str(Path(__file__).parents[1]) + os.sep

_CONTEXTLIB = contextlib.__file__

_STANDARD = os.path.dirname(_CONTEXTLIB) + os.sep

_INSTALLED = re.compile(r"[/\\](?:site|dist)-packages[/\\](\w+)")

_LIGHTNING = ("lightning", "lightning_fabric", "pytorch_lightning")
_WRAPPING_LIBRARIES = ("accelerate", "deepspeed", "peft", "transformers.utils", *_LIGHTNING)


def wrapping_library_of(file: str) -> str | None:
    """The name of the trainer, or other library around a model, that the file belongs to."""
    for name in _WRAPPING_LIBRARIES:
        if any(file.startswith(path + os.sep) for path in getattr(sys.modules.get(name), "__path__", ())):
            return name.partition(".")[0]
    return None


def library_of(file: str) -> str | None:
    """Whose code the file is, unless it is the user's own."""
    if file.startswith(_TORCH):
        return "PyTorch"
    if installed := _INSTALLED.search(file):
        return installed[1]
    return "Python" if file.startswith((_STANDARD, "<frozen")) else wrapping_library_of(file)


def _is_in_a_wrapping_library(file: str) -> bool:
    return file.startswith((_TORCH, _OURS, _CONTEXTLIB)) or bool(wrapping_library_of(file))


def is_wrapper(file: str, function: str) -> bool:
    """Whether that function only stands between a loop and the user's model."""
    return bool(re.search("wrap|inner|decorat", function)) or _is_in_a_wrapping_library(file)


def is_plumbing(file: str) -> bool:
    """Whether Dynamo breaks there by design, as in DDP's own forward, so that the user can do nothing about it."""
    return file.startswith((_CONTEXTLIB, os.path.join(_TORCH, "nn", "parallel"), os.path.join(_TORCH, "distributed")))


def _caller() -> tuple[str, str]:
    """For a model made of PyTorch's own modules, the line that called it."""
    frames = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(inspect.currentframe()))
    own = ((file, str(line)) for file, line in frames if not (file.startswith("<") or _is_in_a_wrapping_library(file)))
    return next(own, ("<unknown>", "0"))


def _location(module: GraphModule) -> tuple[str, str, str]:
    """The file, line and name of the outermost function that is no wrapper. The first nodes may be a wrapper's own."""
    outermost, wrappers = None, set()
    for trace in dict.fromkeys(node.meta.get("stack_trace") or "" for node in module.graph.nodes):
        for file, line, name in _FRAME.findall(trace):
            outermost = outermost or name
            if (file, name) not in wrappers and not is_wrapper(file, name):
                return file, line, name
            wrappers.add((file, name))
    return *_caller(), outermost or "forward"


def describe_region(module: GraphModule, examples: Values, given_name: str | None) -> RegionRecord:
    """A new record for the graph that Dynamo is handing over."""
    file, line, function = _location(module)
    name, origin = origins.before_resuming(function), origins.UNKNOWN
    found: dict[int, str] | Failure = {}
    if traced := origins.traced_frame():
        codes = [code for code in traced.codes if (code.co_filename, code.co_name) == (file, function)]
        code = next((code for code in codes if any(at == int(line) for *_, at in code.co_lines())), None)
        owner = traced.owner
        if owner is not None and not (code and owner.__module__.partition(".")[0] in _WRAPPING_LIBRARIES):
            name = f"{owner.__name__}.{name}"
        elif code and code is not traced.codes[0]:
            name = origins.function_name(code)
        origin, found = traced.origin, attempt(lambda: _output_names(module, code))  # A name must not fail a compile.
    names = {} if isinstance(found, Failure) else found
    outputs = [names.get(index, f"output {index}") for index in range(len(frame.outputs_of(module)))]
    source = f"{file}:{line}"
    record = RegionRecord(given_name or name, source, frame.graph_break_of(module), outputs=outputs, origin=origin)
    record.count("eager_layers_before", _eager_layers_behind(examples))
    if isinstance(found, Failure):
        record.fall_back(f"its outputs have no names in the report, because of {found}")
    return record


def _eager_layers_behind(inputs: Values) -> int:
    """Reads their autograd history, which also tells of code that the user never gave to Dynamo."""
    roots = {value.grad_fn for value in inputs if type(value) is torch.Tensor and value.grad_fn}
    return sum(bool(_LAYER.search(node.name())) for node in engine.topological_order(list(roots)))


def _output_names(module: GraphModule, function: CodeType | None) -> dict[int, str]:
    """By the outputs' indices. `function` is the user's outermost function, which a wrapper may have called."""
    found = origins.at_the_end()
    returned = found.returned
    if function and any(not path or isinstance(path[0], int) for path in returned.values()):
        variables = _returned_variables(function, found.line if function is found.code else None, found.num_parts)
        returned = {node: _from_variable(path, variables) for node, path in returned.items()}
    paths = found.others | returned
    nodes = {index: node.name for index, node in enumerate(frame.outputs_of(module)) if isinstance(node, Node)}
    names = {index: _spelled(paths[node]) for index, node in nodes.items() if node in paths}
    taken = set(names.values())
    return names | {i: f"graph output {i}" for i in nodes if i not in names and f"output {i}" in taken}


def _spelled(path: OutputPath) -> str:
    first, *rest = path or (0,)
    steps = (f".{key}" if isinstance(key, str) and key.isidentifier() else f"[{key!r}]" for key in rest)
    return (f"output {first}" if isinstance(first, int) else first) + "".join(steps)


def _from_variable(path: OutputPath, variables: dict[int | None, str]) -> OutputPath:
    """The path into the returned value, starting instead at the variable that was returned."""
    if path and isinstance(path[0], str):
        return path
    if None in variables:
        return (variables[None], *path)
    return (variables[path[0]], *path[1:]) if path and path[0] in variables else path  # type: ignore[index]


def _returned_variables(function: CodeType, line: int | None, count: int) -> dict[int | None, str]:
    """The variables that `function` returns, by position among `count` values, or under None for the whole value.

    Dynamo has dropped the locals by now, so this reads the source. If the `line` that returned is unknown, the result
    has only the names on which all the possible `return` statements agree.
    """
    found: list[dict[int | None, str]] = []
    with contextlib.suppress(OSError, SyntaxError, TypeError):  # There may be no source, or only a lambda's line.
        lines, first = inspect.getsourcelines(function)
        definition = ast.parse(textwrap.dedent("".join(lines))).body[0]
        for statement in _returns(definition) if isinstance(definition, ast.FunctionDef) else ():
            value, last = statement.value, statement.end_lineno or statement.lineno
            if line is not None and not statement.lineno <= line - first + 1 <= last:
                continue
            if not isinstance(value, (ast.Tuple, ast.List)) or any(isinstance(e, ast.Starred) for e in value.elts):
                found.append({None: value.id} if isinstance(value, ast.Name) else {})
            elif len(value.elts) == count:
                found.append({index: part.id for index, part in enumerate(value.elts) if isinstance(part, ast.Name)})
    candidates = found[0] if found else {}
    return {key: name for key, name in candidates.items() if all(other.get(key) == name for other in found)}


def _returns(node: ast.AST) -> Iterator[ast.Return]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Return):
            yield child
        elif not isinstance(child, (ast.FunctionDef, ast.AsyncFunctionDef, ast.expr)):
            yield from _returns(child)
