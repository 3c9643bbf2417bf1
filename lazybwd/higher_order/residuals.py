"""Cuts a function where eager's autograd does: at the tensors that its nodes save, the residuals.

The backward half is traced to ATen operators, and such a graph may only be differentiated if the trace lost nothing
that autograd knows. So every doubt is a refusal: a `detach` that is not the engine's own, work outside grad mode,
a mutation that an alias might see, or a value that reached the backward without being saved.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer

from lazybwd._torch.aot import tracing
from lazybwd._torch.dynamo.fresh_shapes import FreshShapes
from lazybwd._torch.eager import engine
from lazybwd._torch.fx.nodes import mutates, traced_value
from lazybwd._torch.fx.symbols import evaluate, expression, symbols_in
from lazybwd.compiler.region_graph import CannotTrace
from lazybwd.core.values import Value
from lazybwd.forward.region_state import RunRegion
from lazybwd.graph import operators
from lazybwd.graph.walks import ancestors

_DETACH = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)  # Newer tracers record it as `alias`.


class CannotCut(CannotTrace):
    """The region has no residual form."""


class Cut:
    """One run of the function. `values` are its outputs, then the residuals that are not among them."""

    def __init__(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
        self.values = list(outputs)
        self.structure: list[tuple[object, ...]] = []
        """Two runs that agree on this have the same residuals in the same order."""
        self._sites: list[tuple[Any, int]] = []
        given = {id(value) for value in inputs}
        known = {engine.gradient_edge(value): index for index, value in enumerate(outputs) if _has_history(value)}
        roots = list(dict.fromkeys(value.grad_fn for value in outputs if _has_history(value)))
        upstream = {value.grad_fn for value in inputs if _has_history(value)}
        for node in engine.topological_order(roots):
            if node in upstream:
                continue
            if hasattr(node, "saved_tensors") or "CppNode" in node.name() or node.name().endswith("CopySlices"):
                raise CannotCut(f"{node.name()} may keep tensors that cannot be found")
            for name, site, tensor in tracing.saved_by(node):
                views_an_input = id(tracing.base_of(tensor)) in given and tensor.requires_grad == _has_history(tensor)
                if id(tensor) in given or views_an_input or _is_number(tensor):
                    continue
                key = engine.gradient_edge(tensor) if _has_history(tensor) else site
                index = known.setdefault(key, len(self.values))
                if index == len(self.values):
                    self.values.append(tensor)
                self._sites.append((site, index))
                self.structure.append((node.name(), name, index, tensor.dtype, tensor.dim()))
        self.residuals = sorted({index for _, index in self._sites})

    def substitute(self, residuals: Sequence[torch.Tensor]) -> None:
        by_index = dict(zip(self.residuals, residuals))
        for site, index in self._sites:
            site.register_hooks(lambda _, index=index: index, by_index.__getitem__)


def _has_history(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.grad_fn is not None


def _is_number(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and not tensor.dim()  # A Python scalar; all else is fake here.


def cut_with_fakes(function: RunRegion, examples: Sequence[Value], shapes: FreshShapes) -> Cut:
    with tracing.on_fakes(shapes):
        cut = Cut(examples, function(*examples))
    if tracing.has_data_dependent_sizes(cut.values):
        raise CannotCut("a size depends on data")
    return cut


def trace_backward(
    forward: Callable[..., Cut],
    differentiate: Callable[[Cut, Sequence[Value], Sequence[Value]], Sequence[Value]],
    examples: tuple[Sequence[Value], Sequence[Value], Sequence[Value]],
    shapes: FreshShapes,
) -> GraphModule:
    """A graph from inputs, residuals and tangents, as in `examples`, to `differentiate(cut, inputs, tangents)`."""
    inputs, residuals, tangents = examples
    first, second = len(inputs), len(inputs) + len(residuals)
    in_forward: set[Node] = set()

    def both_halves(*values: Value) -> tuple[Value, ...]:
        cut = forward(*values[:first])
        cut.substitute(values[first:second])
        in_forward.update(tracing.nodes_so_far())
        with tracing.Audit(_refuse_outside_grad_mode):
            return tuple(differentiate(cut, values[:first], values[second:]))

    traced = tracing.trace(both_halves, [*inputs, *residuals, *tangents], shapes)
    for residual, example in zip(traced.graph.find_nodes(op="placeholder")[first:second], residuals):
        for unpacked in [user for user in residual.users if not isinstance(traced_value(user), torch.SymInt)]:
            if unpacked.target in _DETACH:
                unpacked.replace_all_uses_with(residual)
            elif example.requires_grad:
                raise CannotCut("the engine no longer detaches what it unpacks")
    _read_sizes_from_inputs(traced.graph)
    return GraphModule(traced, _backward_half(traced.graph, in_forward))


def _refuse_outside_grad_mode(operator: object, result: object) -> None:
    if not torch.is_grad_enabled() and operator not in _DETACH and isinstance(result, (torch.Tensor, tuple, list)):
        raise CannotCut(f"its backward calls {operator} outside grad mode")


def _read_sizes_from_inputs(graph: Graph) -> None:
    """The size of a tensor in the forward would otherwise keep it alive."""
    tracer = GraphAppendingTracer(graph)
    sizes = {node: expression(traced_value(node)) for node in graph.nodes if type(traced_value(node)) is torch.SymInt}
    symbols = {size: Proxy(node, tracer) for node, size in sizes.items() if node.op == "placeholder"}
    for node, size in sizes.items():
        if node.target is torch.ops.aten.sym_size.int and symbols_in([size]) <= symbols.keys():
            with graph.inserting_before(node):
                value = evaluate(size, symbols)
            node.replace_all_uses_with(getattr(value, "node", value))


def _backward_half(traced: Graph, in_forward: set[Node]) -> Graph:
    live = ancestors([traced.output_node()])
    graph = Graph()
    copies: dict[Node, Node] = {}
    for node in traced.nodes:
        if node not in in_forward and mutates(node) and not _overwrites_a_temporary(node, in_forward):
            raise CannotCut(f"its backward calls {node.target} in place")
        if node not in live and node.op != "placeholder":
            continue
        computes = node.op == "call_function" and isinstance(traced_value(node), (torch.Tensor, tuple, list))
        if node.target in _DETACH or (computes and node in in_forward and not operators.is_view(node)):
            raise CannotCut(f"its backward reads {node.target} without having saved it")
        copies[node] = graph.node_copy(node, copies.__getitem__)
        copies[node].meta = {}
    return graph


def _overwrites_a_temporary(node: Node, in_forward: set[Node]) -> bool:
    """Such a mutation is harmless: the graph's edges still show every dependency."""
    target = node.args[0]
    if not isinstance(target, Node) or target in in_forward or operators.may_alias(target):
        return False
    return len(target.users) == 1 and "out" not in node.kwargs
