"""Records what Dynamo knows of a custom `autograd.Function` and leaves out of its graph.

Dynamo traces a Function's backward once, with grad mode off, and keeps neither the Function nor its `ctx`. A backend is
called too late to see them, so Dynamo is sent back to trace the frame again, and records them as it does.

Private APIs:
- `AutogradFunctionApplyVariable.trace_backward_graph`, `.handle_saved_tensors_wiring`, `.call_function`, and the
  `VariableTracker`s that they take: the arguments, the outputs and `ctx`.
- `autograd_function_apply`, `SideEffects.store_attr_mutations`: a Function in the graph, and the attributes of `ctx`.
- `GradModeVariable._guards_singleton`, `AutogradFunctionVariable.call_apply`, `traced_code`: what a backward looks at.
- `TensorifyScalarRestartAnalysis`, `callback_handler`: the restart that a backend may ask for, and the compile's end.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Any
from unittest import mock

import torch
from torch._dynamo import variables
from torch._dynamo.callback import callback_handler
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.variables.higher_order_ops import AutogradFunctionApplyVariable
from torch.fx import Graph, GraphModule, Node

from lazybwd._torch.dynamo import frame
from lazybwd._torch.fx.symbols import evaluate, expression, symbols_in
from lazybwd.core.values import Expr, Value

APPLY = torch.ops.higher_order.autograd_function_apply
_READS_HISTORY = {"requires_grad", "requires_grad_", "grad_fn", "is_leaf", "inference_mode"}
_stocks_call = AutogradFunctionApplyVariable.call_function

Rebuild = Callable[[Mapping[str, Value]], Any]
"""Makes a Python value again, from the values of the forward graph's nodes by name."""
_in_force: list[contextlib.ExitStack] = []
"""Holds the patch that records Functions, while Dynamo traces a frame again."""


@dataclass(frozen=True)
class TracedFunction:
    name: str
    arguments: list[str | None]
    """For each argument of `apply`, its node in the forward graph if it is a tensor."""
    outputs: list[str | None]
    """The same for each output. The graph also returns intermediates, which autograd must not see."""
    backward: Graph
    num_tangents: int
    """How many of that graph's inputs are tangents. They come first."""
    own_backward: Callable[..., Any] | None
    """The user's `backward`, if it may do something else with grad mode on than Dynamo's graph of it does."""
    context: Rebuild | None
    """The saved tensors and the attributes of `ctx` for `own_backward`, or None if they cannot be made again."""
    forgot_dirty: bool
    """Whether Dynamo has dropped a `mark_dirty`, as torch 2.11 does."""


def recorded(backward: GraphModule) -> TracedFunction | None:
    return getattr(backward.graph, "lazybwd_function", None)


def calls_in(module: GraphModule, *around: object) -> Iterator[tuple[TracedFunction | None, tuple[Any, ...]]]:
    """Each Function that is applied, and the higher-order operators that it is inside."""
    for node in module.graph.nodes:
        attributes = (attrgetter(arg.target)(module) for arg in node.all_input_nodes if arg.op == "get_attr")
        subgraphs = [value for value in attributes if isinstance(value, GraphModule)]
        if node.target is APPLY:
            yield recorded(subgraphs[1]), around
        for subgraph in subgraphs:
            yield from calls_in(subgraph, *around, node.target)


def trace_again_if_unrecorded(module: GraphModule) -> None:
    """Sends Dynamo back to trace the frame, and records each Function until the frame's compile ends.

    Returns only if nothing is missing, if the frame has been traced again already, or if the caller is not Dynamo.
    """
    if all(function for function, _ in calls_in(module)) or _in_force or frame.current_output() is None:
        return

    def stop(_: object) -> None:
        callback_handler.remove_end_callback(stop)
        _in_force.pop().close()

    callback_handler.register_end_callback(stop)
    _in_force.append(stack := contextlib.ExitStack())
    stack.enter_context(mock.patch.object(AutogradFunctionApplyVariable, "call_function", _recording_call))
    raise TensorifyScalarRestartAnalysis(restart_reason="lazybwd records each autograd.Function for create_graph=True")


def _recording_call(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    trace_backward, wire, found = self.trace_backward_graph, self.handle_saved_tensors_wiring, dict[str, Any]()
    codes = tx.output.tracing_context.traced_code
    start = len(codes)

    def noting_backward(tx: Any, ctx: Any, *rest: Any) -> Any:
        attributes = dict(tx.output.side_effects.store_attr_mutations.get(ctx, {}))
        attributes.pop("needs_input_grad", None)
        with _noting_uses_of_autograd(tx) as uses:
            result = trace_backward(tx, ctx, *rest)
        found.update(ctx=ctx, attributes=attributes, uses=uses)
        return result

    def record(out: Any, forward: Any, lifted: Any, *rest: Any) -> Any:
        def node_of(variable: Any) -> str | None:
            node = lifted.get(variable.as_proxy(), variable.as_proxy()).node if variable.is_tensor() else None
            return node.name if node is not None and node.graph is forward else None

        own, context = self.bwd_fn if found["uses"] else None, None
        if own:
            with contextlib.suppress(NotImplementedError):
                state = found["ctx"].saved_tensors.tensors, found["attributes"]
                context = _rebuild(state, node_of, _symbols(forward))
        marks_dirty = any("mark_dirty" in code.co_names for code in codes[start:])
        graphs = wire(out, forward, lifted, *rest)
        graphs[1].lazybwd_function = TracedFunction(
            name=self.bwd_fn.__qualname__.removesuffix(".backward").rpartition("<locals>.")[2],
            arguments=list(map(node_of, args)),
            outputs=list(map(node_of, [out] if out.is_tensor() else out.items)),
            backward=graphs[1],
            num_tangents=len(forward.output_node().args[0][0]),
            own_backward=own,
            context=context,
            forgot_dirty=marks_dirty and not hasattr(found["ctx"], "dirty_tensors"),
        )
        return graphs

    with mock.patch.multiple(self, trace_backward_graph=noting_backward, handle_saved_tensors_wiring=record):
        return _stocks_call(self, tx, args, kwargs)


@contextlib.contextmanager
def _noting_uses_of_autograd(tx: Any) -> Iterator[list[object]]:
    """Yields a list that ends up empty unless the code traced in the block uses grad mode, history or a Function."""
    uses, codes = list[object](), tx.output.tracing_context.traced_code
    start, guard = len(codes), inspect.getattr_static(variables.GradModeVariable, "_guards_singleton")
    call_apply = variables.AutogradFunctionVariable.call_apply

    class NotesReads:
        def __get__(self, *_: object) -> Any:
            if tx.output.current_tx is not tx:  # Dynamo itself turns grad mode off, from the caller's frame.
                uses.append(guard)
            return guard.__get__() if hasattr(guard, "__get__") else guard

    def noting_apply(function: Any, *args: Any) -> Any:
        uses.append(function)
        return call_apply(function, *args)

    with (
        mock.patch.object(variables.GradModeVariable, "_guards_singleton", NotesReads()),
        mock.patch.object(variables.AutogradFunctionVariable, "call_apply", noting_apply),
    ):
        yield uses
    uses += [code for code in codes[start:] if _READS_HISTORY.intersection(code.co_names)]


def _symbols(graph: Graph) -> dict[Expr, str]:
    """For each symbol, the first node that has its value. Dynamo erases later such nodes if they are unused."""
    numbers: list[tuple[Value, Node]] = [(node.meta.get("example_value"), node) for node in reversed(graph.nodes)]
    return {expression(n): node.name for n, node in numbers if isinstance(n, torch.SymInt | torch.SymFloat)}


def _rebuild(value: Any, node_of: Callable[[Any], str | None], symbols: dict[Expr, str]) -> Rebuild:
    """Raises NotImplementedError for an object, whose state a later call of the region need not share."""
    if isinstance(value, dict):
        pairs = _rebuild(list(value.values()), node_of, symbols)
        keys = list(value)
        return lambda values: dict(zip(keys, pairs(values)))
    if isinstance(value, list | tuple):
        parts = [_rebuild(item, node_of, symbols) for item in value]
        return lambda values: [part(values) for part in parts]
    value = value.realize()
    kind = value.python_type()
    if name := node_of(value):
        return lambda values: values[name]
    if isinstance(value, variables.SymNodeVariable):
        expr = expression(value.sym_num)
        if symbols_in([expr]) <= symbols.keys():
            return lambda values: evaluate(expr, {symbol: values[symbols[symbol]] for symbol in symbols_in([expr])})
    elif kind in (tuple, list, torch.Size):
        items = _rebuild(value.items, node_of, symbols)
        return lambda values: kind(items(values))
    elif kind is dict:
        return _rebuild({key.vt.as_python_constant(): item for key, item in value.items.items()}, node_of, symbols)
    elif not value.is_tensor():
        constant = value.as_python_constant()
        if not isinstance(constant, torch.nn.Module) and not getattr(constant, "__closure__", None):
            return lambda _: constant
    raise NotImplementedError
