"""Which compile and which frame a graph came from, and under which names that frame has its inputs and outputs.

Private APIs:
- `OutputGraph.root_tx`, `.compiler_fn`, `eval_frame.innermost_backend`: the frame, and the compile that it belongs to.
- `DDPOptimizer.backend_compile_fn`, `_TorchCompileWrapper.compiler_fn`: the backend behind a splitter or a wrapper.
- `TracingContext.traced_code`: the functions that Dynamo has inlined.
- `OptimizedModule._orig_mod`, `Module._compiled_call_impl`, a closure's `callback`: the compiles behind an object.
- a placeholder's `_dynamo_source`, and the names of the functions that resume after a graph break.
- `InstructionTranslator.stack`, `.symbolic_locals`, `SideEffects.store_attr_mutations`: the values where a graph ends.
- `OutputGraph.root_tx`, `.compile_subgraph_reason`: the frame, and whether it returns there.
- the attributes in which a `VariableTracker` keeps its node or its parts. They are read through `vars`, because asking
  a lazy tracker anything would install guards.
"""

import inspect
import re
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch._dynamo import eval_frame
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.variables import VariableTracker
from torch.fx import GraphModule, Node

from lazybwd._torch.dynamo import frame

_RESUMED = re.compile(r"^torch_dynamo_resume_in_(.+)_at_\d+$")
OutputPath = tuple[str | int, ...]
_DEEPEST = 5
_CONTAINERS = ("_base_vt", "_dict_vt", "_tuple_vt", "_list_vt")
"""The attributes in which the versions of Dynamo keep the items of a subclass of dict, tuple or list."""


def input_names(module: GraphModule) -> list[str]:
    def readable(node: torch.fx.Node) -> str:
        name = getattr(getattr(node, "_dynamo_source", None), "name", node.name)
        name = re.sub(r"\.__dict__\['(\w+)'\]", r".\1", name)
        name = re.sub(r"\._(?:modules|parameters|buffers)\['([^']+)'\]", r".\1", name)
        return re.sub(r"^(?:self|fn|args\[0\])\.", "", re.sub(r"^[LG]\['([^']+)'\]", r"\1", name))

    return [readable(node) for node in module.graph.find_nodes(op="placeholder")]


@dataclass(frozen=True)
class Origin:
    """Which compiled object a region came from. Dynamo shares a region between objects that run the same code."""

    backend: Callable[[], object]
    entry: Callable[[], object]
    """The module's class, or else the frame's code. Both fields are weak references."""

    @staticmethod
    def of(backend: object, code: CodeType, local_values: Mapping[str, Any]) -> "Origin":
        owner = _owner(local_values)
        return Origin(weakref.ref(backend), weakref.ref(code if owner is None else type(owner)))

    def belongs_to(self, compiled: object) -> bool:
        """Whether the region is one of `compiled`'s. Another backend's compile of the same code does not count."""
        mine = self.backend()
        for backend, entry in _compiles_behind(compiled):
            is_same_kind = mine is None or type(compiler_of(backend)) is type(compiler_of(mine))
            if backend is mine or (entry is not None and entry is self.entry() and is_same_kind):
                return True
        return False


UNKNOWN = Origin(lambda: None, lambda: None)


class TracedFrame(NamedTuple):
    codes: list[CodeType]
    """The frame's own code, and then that of each function which Dynamo has inlined."""
    owner: type | None
    """The class of the module that the frame runs, or wraps."""
    origin: Origin


def traced_frame() -> TracedFrame | None:
    """None unless it is Dynamo that calls."""
    if (output := frame.current_output()) is None:
        return None
    code, variables = output.root_tx.f_code, output.root_tx.f_locals
    owner, origin = _owner(variables), Origin.of(backend_in(output.compiler_fn), code, variables)
    return TracedFrame([code, *output.tracing_context.traced_code], None if owner is None else type(owner), origin)


def backend_in(compiler: Any) -> object:
    """What `torch.compile` was given. Inside DDP's forward, Dynamo puts its graph splitter in front of that."""
    found = eval_frame.innermost_backend(compiler)
    behind = getattr(getattr(found, "__self__", None), "backend_compile_fn", None)
    return found if behind is None else backend_in(behind)


def compiler_of(backend: object) -> object:
    """What the backend's name stands for, without the wrapper in which `torch.compile` keeps the options."""
    return getattr(backend, "compiler_fn", backend)


def backends_behind(compiled: object) -> list[object]:
    return [backend for backend, _ in _compiles_behind(compiled)]


def _compiles_behind(compiled: Any) -> Iterator[tuple[object, object]]:
    for candidate in compiled.modules() if isinstance(compiled, torch.nn.Module) else [compiled]:
        if isinstance(candidate, eval_frame.OptimizedModule):
            function, entry = candidate.forward, _entry_of(candidate._orig_mod)
        else:
            function, entry = getattr(candidate, "_compiled_call_impl", None) or candidate, _entry_of(candidate)
            if isinstance(function, torch.nn.Module):
                function = function.forward
        if (backend := _backend_of(function)) is not None:
            yield backend, entry


def _entry_of(model: Any) -> object:
    model = getattr(inspect.unwrap(model), "__self__", model)
    return type(model) if isinstance(model, torch.nn.Module) else getattr(inspect.unwrap(model), "__code__", None)


def _backend_of(function: object) -> object:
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


def function_name(code: CodeType) -> str:
    """The name with its class, if Python knows it. What follows a graph break has the name of its function."""
    name = code.co_name if _RESUMED.match(code.co_name) else getattr(code, "co_qualname", code.co_name)
    return before_resuming(name.rpartition("<locals>.")[2])


def before_resuming(name: str) -> str:
    return _RESUMED.sub(r"\1", name)


class Paths(NamedTuple):
    """Each path is under the name of its tensor's node, because DDP's splitter copies the nodes."""

    returned: dict[str, OutputPath]
    """From the value that the frame returns, if it does."""
    num_parts: int
    """How many parts that value has."""
    others: dict[str, OutputPath]
    """From a variable, or from an argument of the call that breaks the graph."""
    code: CodeType
    line: int


def at_the_end() -> Paths:
    output = frame.current_output()
    state, effects, returns = output.root_tx, output.side_effects, not output.compile_subgraph_reason.graph_break
    returned, others, count = dict[str, OutputPath](), dict[str, OutputPath](), 0
    for value in state.stack[-1:] if returns else ():
        count = len(_parts(value, effects))
        for node, path in _tensors(value, (), effects):
            returned.setdefault(node.name, path)
    names = [name for name in state.symbolic_locals if name.isidentifier() and not name.startswith("__")]
    variables = [(state.symbolic_locals[name], (name,)) for name in names]
    for value, start in [*variables, *((value, ()) for value in ([] if returns else state.stack))]:
        for node, path in _tensors(value, start, effects):
            if path and isinstance(path[0], str):
                others.setdefault(node.name, path)
    return Paths(returned, count, others, state.f_code, state.lineno)


def _tensors(value: Any, path: OutputPath, side_effects: SideEffects) -> Iterator[tuple[Node, OutputPath]]:
    if not issubclass(type(value), VariableTracker) or len(path) > _DEEPEST:
        return
    value = value.unwrap()
    if isinstance(node := getattr(vars(value).get("proxy"), "node", None), Node):
        yield node, path
    else:
        for key, part in _parts(value, side_effects):
            yield from _tensors(part, (*path, key), side_effects)


def _parts(value: Any, side_effects: SideEffects) -> list[tuple[str | int, Any]]:
    value = value.unwrap()
    state = vars(value)
    inner = next((state[name] for name in _CONTAINERS if state.get(name) is not None), value)
    items, found = vars(inner.unwrap()).get("items"), list[tuple[str | int, Any]]()
    if isinstance(items, dict):
        keys = [vars(key.vt.unwrap()).get("value") if hasattr(key, "vt") else key for key in items]
        found += [(key, part) for key, part in zip(keys, items.values()) if isinstance(key, (str, int))]
    elif isinstance(items, (list, tuple)):
        kind = state.get("tuple_cls") or state.get("value_type")
        fields = getattr(kind, "_fields", None) or getattr(kind, "__match_args__", ())
        found += zip(fields if len(fields) == len(items) else range(len(items)), items)
    if isinstance(state.get("fields"), dict):
        found += state["fields"].items()
    return [*found, *side_effects.store_attr_mutations.get(value, {}).items()]
