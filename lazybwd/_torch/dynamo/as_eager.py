"""Runs Dynamo's graph so that autograd sees what it would see in eager, to any order.

Two of Dynamo's operators are only right inside a first-order compile. A checkpoint leaves it to the partitioner to draw
the same random numbers again, and a custom Function's backward runs with grad mode off, on values with no history.

Private APIs:
- `tag_activation_checkpoint`, `invoke_subgraph`, `autograd_function_apply` and the like: their arguments.
- `torch._C._set_grad_enabled`: how a graph switches grad mode.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch._higher_order_ops import invoke_subgraph, wrap
from torch.fx import GraphModule, Interpreter

from lazybwd._torch.dynamo import functions
from lazybwd.core.values import AutogradNode, Gradient, Value, Values

WRAPPERS = (wrap.tag_activation_checkpoint, wrap.wrap_activation_checkpoint, wrap.wrap)
_SUBSTITUTES: dict[object, Callable[..., Any]] = {}


def substitute(function: Callable[..., Any], differentiable: Callable[..., Any]) -> None:
    """Has `run` call `differentiable` for a function that we put into graphs, and that has only a first derivative."""
    _SUBSTITUTES[function] = differentiable


def run(module: GraphModule, *inputs: Value) -> Any:
    return AsEager(module).run(*inputs)


def why_only_first_order(module: GraphModule) -> str | None:
    """Why `run` would lose a term of a second derivative."""
    for function, operators in functions.calls_in(module):
        if function is None:
            return "Dynamo's trace of an autograd.Function was not recorded"
        if function.own_backward and not function.context:
            return f"the backward of {function.name} uses autograd itself, and its ctx holds a Python object"
        if function.forgot_dirty:
            return f"this version of Dynamo ignores the mark_dirty of {function.name}"
        for operator in set(operators) - {*WRAPPERS, invoke_subgraph, functions.APPLY}:
            return f"the autograd.Function {function.name} is called inside {operator.__name__}"
    return None


class AsEager(Interpreter):
    def __init__(self, module: GraphModule, *, keep_values: bool = False) -> None:
        super().__init__(module, garbage_collect_values=not keep_values)
        self.extra_traceback = False

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target in WRAPPERS:
            return run(*args)
        if target is invoke_subgraph:
            return run(args[0], *args[2:])
        if target is functions.APPLY and (function := functions.recorded(args[1])):
            return _apply(function, args[0], args[1], args[2:], kwargs)
        return _SUBSTITUTES.get(target, target)(*args, **kwargs)


class _InCallersGradMode(AsEager):
    """For a backward that does not use grad mode itself, so that each switch in its graph is Dynamo's own."""

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return None if target is torch._C._set_grad_enabled else super().call_function(target, args, kwargs)


def _apply(
    function: functions.TracedFunction, forward: GraphModule, backward: GraphModule, inputs: Values, options: Any
) -> list[Value]:
    """Applies a Function that has the user's arguments and outputs, and returns the outputs of Dynamo's operator."""
    names = [node.name for node in forward.graph.find_nodes(op="placeholder")]
    graph_outputs: Any = forward.graph.output_node().args[0]
    returned, read = ([node.name for node in nodes] for nodes in graph_outputs)
    checked = options["saved_for_backward_idx"]
    values: dict[Any, Value] = dict(zip(names, inputs))

    class Replica(torch.autograd.Function):
        @staticmethod
        def forward(ctx: AutogradNode, *_: Value) -> Any:
            interpreter = AsEager(forward, keep_values=True)
            interpreter.run(*map(values.get, names))
            values.update((node.name, value) for node, value in interpreter.env.items())
            outputs = tuple(map(values.get, function.outputs))
            ctx.mark_dirty(*[outputs[index] for index in options.get("dirty_idx", ())])
            ctx.mark_non_differentiable(*[outputs[index] for index in options["non_differentiable_idx"]])
            if dtypes := options.get("output_grad_dtypes"):
                ctx.set_output_grad_dtype(*map(dict(zip(returned, dtypes)).get, function.outputs))
            own, ctx.attributes = function.context(values) if function.context else ([], {})
            # As in eager, what `save_for_backward` took has its version checked, and an attribute is simply held.
            ctx.held = [None if index in checked else values[name] for index, name in enumerate(read)]
            ctx.save_for_backward(*[values[read[index]] for index in checked], *own)
            return outputs

        @staticmethod
        def backward(ctx: AutogradNode, *tangents: Gradient) -> Any:
            saved, held = ctx.saved_tensors, list(ctx.held)
            if function.own_backward and torch.is_grad_enabled():
                state = {"saved_tensors": saved[len(checked) :], "needs_input_grad": ctx.needs_input_grad}
                return function.own_backward(SimpleNamespace(**ctx.attributes | state), *tangents)
            for index, tensor in zip(checked, saved):
                held[index] = tensor
            interpreter = (_InCallersGradMode if torch.is_grad_enabled() else AsEager)(backward)
            gradients = interpreter.run(*map(dict(zip(function.outputs, tangents)).get, returned), *held)
            return tuple(map(dict(zip(names, gradients)).get, function.arguments))

    values.update(zip(function.outputs, Replica.apply(*map(values.get, function.arguments))))
    results = [values[name] for name in returned]
    values.clear()  # The node keeps `Replica` alive, whose methods hold this dict.
    return results
