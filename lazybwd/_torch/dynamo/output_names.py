"""The user's names for a graph's outputs: the keys, fields and variables that the frame returns them under.

Private APIs:
- `InstructionTranslator.stack`, `.symbolic_locals`, `SideEffects.store_attr_mutations`: the values where a graph ends.
- the attributes in which a `VariableTracker` keeps its node or its parts. They are read through `vars`, because asking
  a lazy one anything would install guards.
"""

import ast
import contextlib
import inspect
import textwrap
from collections.abc import Iterator
from types import CodeType
from typing import Any

from torch._dynamo.variables import VariableTracker
from torch.fx import GraphModule, Node

from lazybwd._torch.dynamo.frame import outputs_of

_Path = tuple[str | int, ...]
_DEEPEST = 5
_CONTAINERS = ("_base_vt", "_dict_vt", "_tuple_vt", "_list_vt")
"""Where one version or another keeps the items of a subclass of dict, tuple or list."""


def output_names(module: GraphModule, output: Any, function: CodeType | None) -> dict[int, str]:
    """By their indices. `function` is the outermost of the user's, which a wrapper may have called."""
    frame, paths = output.root_tx, dict[str, _Path]()
    returns = not output.compile_subgraph_reason.graph_break

    def add(value: Any, path: _Path) -> None:
        for node, found in _tensors(value, path, output.side_effects):
            paths.setdefault(node.name, found)  # By name, because DDP's splitter copies the nodes.

    if returns and frame.stack:
        add(frame.stack[-1], ())
        if any(not path or isinstance(path[0], int) for path in paths.values()) and function:
            line = frame.lineno if function is frame.f_code else None
            variables = _returned_variables(function, line, len(_parts(frame.stack[-1], output.side_effects)))
            paths = {node: _from_variable(path, variables) for node, path in paths.items()}
    for name, value in frame.symbolic_locals.items():
        if name.isidentifier() and not name.startswith("__"):
            add(value, (name,))
    for value in [] if returns else frame.stack:  # The arguments of the call that breaks the graph.
        for node, path in _tensors(value, (), output.side_effects):
            if path and isinstance(path[0], str):
                paths.setdefault(node.name, path)
    nodes = {index: node.name for index, node in enumerate(outputs_of(module)) if isinstance(node, Node)}
    names = {index: _spelled(paths[node]) for index, node in nodes.items() if node in paths}
    taken = set(names.values())
    return names | {i: f"graph output {i}" for i in nodes if i not in names and f"output {i}" in taken}


def _spelled(path: _Path) -> str:
    first, *rest = path or (0,)
    steps = (f".{each}" if isinstance(each, str) and each.isidentifier() else f"[{each!r}]" for each in rest)
    return (f"output {first}" if isinstance(first, int) else first) + "".join(steps)


def _tensors(value: Any, path: _Path, side_effects: Any) -> Iterator[tuple[Node, _Path]]:
    if not issubclass(type(value), VariableTracker) or len(path) > _DEEPEST:
        return
    value = value.unwrap()
    if isinstance(node := getattr(vars(value).get("proxy"), "node", None), Node):
        yield node, path
    else:
        for key, part in _parts(value, side_effects):
            yield from _tensors(part, (*path, key), side_effects)


def _parts(value: Any, side_effects: Any) -> list[tuple[str | int, Any]]:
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


def _from_variable(path: _Path, variables: dict[int | None, str]) -> _Path:
    if path and isinstance(path[0], str):
        return path
    if None in variables:
        return (variables[None], *path)
    return (variables[path[0]], *path[1:]) if path and path[0] in variables else path  # type: ignore[index]


def _returned_variables(function: CodeType, line: int | None, count: int) -> dict[int | None, str]:
    """By position, or under None for the whole value. Dynamo has dropped the locals by now, so this reads the source.

    Without the `line` that returned, it gives the names on which all the statements that might have agree.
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
                found.append({index: each.id for index, each in enumerate(value.elts) if isinstance(each, ast.Name)})
    return {key: name for each in found[:1] for key, name in each.items() if all(o.get(key) == name for o in found)}


def _returns(node: ast.AST) -> Iterator[ast.Return]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Return):
            yield child
        elif not isinstance(child, (ast.FunctionDef, ast.AsyncFunctionDef, ast.expr)):
            yield from _returns(child)
