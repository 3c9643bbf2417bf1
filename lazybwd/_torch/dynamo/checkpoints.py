"""Has Dynamo trace a checkpointed function that changes a variable for a while, and puts it back before it returns.

Eager runs the function's Python again in the backward, and a graph cannot, so Dynamo refuses nearly every write to an
outer variable. It then leaves all that the checkpoint runs in eager. transformers sets one around attention.

A write that is undone matters only to the code in between, and the trace has already given that code its value. Any
other write is refused as before, so that it still happens twice. So is one that code which is not traced might read.

Private APIs:
- `CheckpointHigherOrderVariable._call_function`, `OutputGraph.current_tracer`, `.nn_modules`: a checkpoint's trace.
- `SideEffects.store_attr`, `.mutation`, `.store_attr_mutations`, `is_side_effect_safe`: the writes, and their check.
- The `VariableTracker`s of cells, globals and containers: what they held before.
- `TracingContext.extract_stack`, `unimplemented`, `Unsupported.real_stack`: the break, at the line of the write.
"""

import contextlib
import functools
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch._dynamo import exc, side_effects, variables
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.variables import VariableTracker
from torch._dynamo.variables.base import is_side_effect_safe
from torch._dynamo.variables.higher_order_ops import CheckpointHigherOrderVariable
from torch._guards import TracingContext
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.fx import Node
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from lazybwd._torch.dynamo import frame
from lazybwd._torch.dynamo.as_eager import WRAPPERS

_REFUSED = "A checkpointed function changes a variable outside it"
_ONLY_FOR_TRACES = ("CompileableContextVar",)
"""Hugging Face's variables of this class have one value for Dynamo, and another for all other code."""
_PYTORCHS = ("torch", "_operator", "operator", "math", "builtins")
_ABSENT = object()


def tracing_undone_writes() -> contextlib.AbstractContextManager[object]:
    stocks, traced = CheckpointHigherOrderVariable._call_function, list[_Writes]()

    @functools.wraps(stocks)
    def call_function(checkpoint: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint:
            return stocks(checkpoint, tx, args, kwargs)
        traced.append(writes := _Writes(tx.output))
        try:
            with writes.noted():
                result = stocks(checkpoint, tx, args, kwargs)
        except AssertionError as error:
            # Dynamo has faults of its own in checkpoints, as with a symbolic float that two of them read. Stock would
            # have given up at the first write, and a program that it runs must not fail here.
            if not any(earlier.variables for earlier in traced):
                raise
            exc.unimplemented(gb_type="Dynamo failed in a checkpoint", context="", explanation=str(error), hints=[])
        writes.check()
        return result

    return mock.patch.object(CheckpointHigherOrderVariable, "_call_function", call_function)


@dataclass
class _Variable:
    """An outer variable that the function has written to: an attribute, a global, a cell, or a container's items."""

    name: str
    owner: Any
    read: Callable[[], list[Any]]
    before: list[Any]
    stack: traceback.StackSummary
    """Of the first write."""
    moments: list[int] = field(default_factory=list)
    """How many nodes the function's graph had at each write."""

    def objection(self, nodes: list[Node]) -> str | None:
        after = self.read()
        if len(self.moments) < 2 or len(after) != len(self.before) or not all(map(_is_same, self.before, after)):
            return f"it leaves {self.name} changed, which eager does again in the backward"
        if type(getattr(self.owner, "value", None)).__name__ in _ONLY_FOR_TRACES:
            return None
        reader = next(filter(None, map(_untraced_in, nodes[self.moments[0] : self.moments[-1]])), None)
        return reader and f"{reader} runs while {self.name} is changed, and would not see that in a graph"


class _Writes:
    """Those of one checkpoint's function. An operator inside it that has a graph of its own keeps Dynamo's rules."""

    def __init__(self, output: Any) -> None:
        self._output, self._outer = output, output.current_tracer
        self.variables: dict[tuple[object, str | None], _Variable] = {}
        self._graph = torch.fx.Graph()

    @contextlib.contextmanager
    def noted(self) -> Iterator[None]:
        store_attr, mutation = SideEffects.store_attr, SideEffects.mutation

        def on_store(effects: Any, owner: Any, name: str, *rest: Any, **kwargs: Any) -> None:
            with self._allowing(effects, owner, name):
                store_attr(effects, owner, name, *rest, **kwargs)

        def on_mutation(effects: Any, owner: Any) -> None:
            with self._allowing(effects, owner, None):
                mutation(effects, owner)

        with mock.patch.multiple(SideEffects, store_attr=on_store, mutation=on_mutation):
            yield

    def check(self) -> None:
        nodes = list(self._graph.nodes)
        for variable in self.variables.values():
            if reason := variable.objection(nodes):
                try:
                    exc.unimplemented(gb_type=_REFUSED, context=variable.name, explanation=reason, hints=[])
                except exc.Unsupported as error:
                    error.real_stack = variable.stack
                    raise

    def _allowing(self, effects: Any, owner: Any, name: str | None) -> contextlib.AbstractContextManager[object]:
        tracer, kind = self._output.current_tracer, owner.mutation_type
        is_ours = effects is self._output.side_effects and tracer.parent is self._outer
        is_allowed = tracer.allow_side_effects_in_hop or tracer.unsafe_allow_externally_visible_side_effects
        is_known = name is not None or type(getattr(owner, "items", None)) in (list, dict)
        if not (is_ours and is_known and kind) or is_allowed or is_side_effect_safe(kind):
            return contextlib.nullcontext()
        if (key := (_identity(owner), name)) not in self.variables:
            read = functools.partial(self._contents, owner, name)
            stack = TracingContext.extract_stack()
            self.variables[key] = _Variable(_name_of(owner, name), owner, read, read(), stack)
        self._graph = tracer.graph
        self.variables[key].moments.append(len(tracer.graph.nodes))
        return mock.patch.object(side_effects, "is_side_effect_safe", lambda _: True)

    def _contents(self, owner: Any, name: str | None) -> list[Any]:
        """What the variable holds at this point of the trace."""
        if name is None:
            items = owner.items
            return list(items) if type(items) is list else [part for key in items for part in (key.vt, items[key])]
        tx, stored = self._output.current_tx, self._output.side_effects.store_attr_mutations
        pending: Any = next((stored[other] for other in reversed(stored) if _identity(other) == _identity(owner)), {})
        if name in pending:
            return [_ABSENT if isinstance(pending[name], variables.DeletedVariable) else pending[name]]
        if isinstance(owner, variables.CellVariable):
            return [owner.pre_existing_contents or _ABSENT]
        if isinstance(owner, variables.NewGlobalVariable):
            scope = self._output.global_scope
            return [VariableTracker.build(tx, scope[name], owner.source) if name in scope else _ABSENT]
        arguments = [owner, variables.ConstantVariable.create(name)]
        if not VariableTracker.build(tx, hasattr).call_function(tx, arguments, {}).as_python_constant():
            return [_ABSENT]
        return [VariableTracker.build(tx, getattr).call_function(tx, arguments, {})]


def _identity(owner: Any) -> object:
    """Dynamo makes a new tracker for each write to a global."""
    return owner.source if type(owner) is variables.NewGlobalVariable else id(owner)


def _name_of(owner: Any, name: str | None) -> str:
    if name is None:
        return f"a {owner.python_type_name()}"
    return "a variable of its closure" if isinstance(owner, variables.CellVariable) else repr(name)


def _is_same(before: Any, after: Any) -> bool:
    """Looking at a value makes Dynamo guard it, so the answer holds whenever the graph runs."""
    if before is after or before is _ABSENT or after is _ABSENT:
        return before is after
    before, after = before.realize(), after.realize()
    if isinstance(before, variables.ConstantVariable) and isinstance(after, variables.ConstantVariable):
        return repr(before.value) == repr(after.value)
    return before is after or (before.source is not None and before.source == after.source)


def _untraced_in(node: Node) -> str | None:
    """Names the Python that the node will run later, or that Dynamo has traced out of its time."""
    target: Any = node.target
    if is_traceable_wrapper_subclass(value := node.meta.get("example_value")):
        return f"the dispatch of a {type(value).__name__}"
    if node.op != "call_function":
        return f"the module {target}" if node.op == "call_module" else None
    if target in WRAPPERS:
        inner = frame.current_output().nn_modules[node.all_input_nodes[0].target]
        return next(filter(None, map(_untraced_in, inner.graph.nodes)), None)
    if isinstance(target, HigherOrderOperator):
        return "an autograd.Function" if "autograd_function" in target.name() else f"the operator {target.name()}"
    if isinstance(target, OpOverload | OpOverloadPacket):
        return None if str(target).startswith(("aten.", "prims.")) else f"the operator {target}"
    module = getattr(target, "__module__", None) or "torch"
    is_pytorchs = module.partition(".")[0] in _PYTORCHS and "trampoline" not in getattr(target, "__name__", "")
    return None if is_pytorchs else f"the function {getattr(target, '__name__', target)}"
