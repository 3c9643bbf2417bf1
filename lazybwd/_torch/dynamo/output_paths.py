"""Where the frame holds its tensors when its graph ends: under which variables, keys, fields and indices.

Private APIs:
- `InstructionTranslator.stack`, `.symbolic_locals`, `SideEffects.store_attr_mutations`: the values where a graph ends.
- `OutputGraph.root_tx`, `.compile_subgraph_reason`: the frame, and whether it returns there.
- the attributes in which a `VariableTracker` keeps its node or its parts. They are read through `vars`, because asking
  a lazy tracker anything would install guards.
"""

from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from torch._dynamo.side_effects import SideEffects
from torch._dynamo.variables import VariableTracker
from torch.fx import Node

from lazybwd._torch.dynamo import frame

OutputPath = tuple[str | int, ...]
_DEEPEST = 5
_CONTAINERS = ("_base_vt", "_dict_vt", "_tuple_vt", "_list_vt")
"""The attributes in which the versions of Dynamo keep the items of a subclass of dict, tuple or list."""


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
    variables = [
        (value, (name,))
        for name, value in state.symbolic_locals.items()
        if name.isidentifier() and not name.startswith("__")
    ]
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
