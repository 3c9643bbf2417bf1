"""Cuts a function where eager's autograd does: at the tensors that its nodes save, the residuals.

The backward half is traced to ATen operators, and such a graph may only be differentiated if the trace lost nothing
that autograd knows. So every doubt is a refusal: a `detach` that is not the engine's own, work outside grad mode,
a mutation that an alias might see, or a value that reached the backward without being saved.

Private APIs:
- `Node._raw_saved_*`, `Node._saved_*`, `Tensor._base`: find the residuals, and put others in their place.
- `make_fx`, `get_proxy_mode`, `TorchDispatchMode`, `enable_python_dispatcher`: trace as AOTAutograd would.
- `partitioners._size_of`: what the min-cut takes a saved tensor to cost.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._functorch import partitioners
from torch.fx import Graph, GraphModule, Node, Proxy
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.fx.proxy import GraphAppendingTracer
from torch.utils._python_dispatch import TorchDispatchMode

from lazybwd._torch.eager import engine
from lazybwd._torch.fx import operators
from lazybwd._torch.fx.shapes import FreshShapes, evaluate, expression, symbols_in

_DETACH = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)  # Newer tracers record it as `alias`.


class CannotCut(Exception):
    pass


class Cut:
    """One run of the function. `values` are its outputs, then the residuals that are not among them."""

    def __init__(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        self.values = list(outputs)
        self.shape: list[Any] = []
        """Two runs that agree on this have the same residuals in the same order."""
        self._sites: list[tuple[Any, int]] = []
        given = {id(value) for value in inputs}
        known = {_identity(value): index for index, value in enumerate(outputs) if _has_history(value)}
        roots = list(dict.fromkeys(value.grad_fn for value in outputs if _has_history(value)))
        upstream = {value.grad_fn for value in inputs if _has_history(value)}
        for node in engine.topological_order(roots):
            if node in upstream:
                continue
            if hasattr(node, "saved_tensors") or "CppNode" in node.name() or node.name().endswith("CopySlices"):
                raise CannotCut(f"{node.name()} may keep tensors that cannot be found")
            for name, site, tensor in _saved_by(node):
                views_an_input = id(tensor._base) in given and tensor.requires_grad == _has_history(tensor)
                if id(tensor) in given or views_an_input or _is_number(tensor):
                    continue
                index = known.setdefault(_identity(tensor) if _has_history(tensor) else site, len(self.values))
                if index == len(self.values):
                    self.values.append(tensor)
                self._sites.append((site, index))
                self.shape.append((node.name(), name, index, tensor.dtype, tensor.dim()))
        self.residuals = sorted({index for _, index in self._sites})

    def substitute(self, residuals: Sequence[torch.Tensor]) -> None:
        by_index = dict(zip(self.residuals, residuals))
        for site, index in self._sites:
            site.register_hooks(lambda _, index=index: index, by_index.__getitem__)


def _has_history(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.grad_fn is not None


def _identity(tensor: torch.Tensor) -> Any:
    return tensor.grad_fn, tensor.output_nr


def _is_number(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and not tensor.dim()  # A Python scalar; all else is fake here.


def _saved_by(node: Any) -> Iterator[tuple[str, Any, torch.Tensor]]:
    for name in dir(node):
        if name.startswith("_raw_saved_"):
            sites, tensors = getattr(node, name), getattr(node, name.removeprefix("_raw"))
            pairs = zip(sites, tensors) if isinstance(tensors, tuple) else [(sites, tensors)]
            yield from ((name, site, tensor) for site, tensor in pairs if isinstance(tensor, torch.Tensor))


def cut_with_fakes(function: Callable[..., Any], examples: Sequence[Any], shapes: FreshShapes) -> Cut:
    with shapes.fake_mode, enable_python_dispatcher():
        cut = Cut(examples, function(*examples))
    if has_free_unbacked_symbols([value for value in cut.values if isinstance(value, torch.Tensor)]):
        raise CannotCut("a size depends on data")
    return cut


def trace_backward(
    forward: Callable[..., Cut],
    differentiate: Callable[[Cut, Sequence[Any], Sequence[Any]], Sequence[Any]],
    examples: tuple[Sequence[Any], Sequence[Any], Sequence[Any]],
    shapes: FreshShapes,
) -> GraphModule:
    """A graph from inputs, residuals and tangents, as in `examples`, to `differentiate(cut, inputs, tangents)`."""
    first, second = len(examples[0]), len(examples[0]) + len(examples[1])
    in_forward: set[Node] = set()

    def both_halves(*values: Any) -> Any:
        cut = forward(*values[:first])
        cut.substitute(values[first:second])
        in_forward.update(get_proxy_mode().tracer.graph.nodes)  # type: ignore[union-attr]
        with _Audit():
            return tuple(differentiate(cut, values[:first], values[second:]))

    with shapes.fake_mode, enable_python_dispatcher(), torch.autograd.set_multithreading_enabled(False):
        traced = make_fx(both_halves)(*(value for group in examples for value in group))
    for residual, example in zip(traced.graph.find_nodes(op="placeholder")[first:second], examples[1]):
        for unpacked in [user for user in residual.users if not isinstance(user.meta.get("val"), torch.SymInt)]:
            if unpacked.target in _DETACH:
                unpacked.replace_all_uses_with(residual)
            elif example.requires_grad:
                raise CannotCut("the engine no longer detaches what it unpacks")
    _read_sizes_from_inputs(traced.graph)
    return GraphModule(traced, _backward_half(traced.graph, in_forward))


def _read_sizes_from_inputs(graph: Graph) -> None:
    """The size of a tensor in the forward would otherwise keep it alive."""
    tracer = GraphAppendingTracer(graph)
    sizes = {node: expression(node.meta["val"]) for node in graph.nodes if type(node.meta.get("val")) is torch.SymInt}
    symbols = {size: Proxy(node, tracer) for node, size in sizes.items() if node.op == "placeholder"}
    for node, size in sizes.items():
        if node.target is torch.ops.aten.sym_size.int and symbols_in([size]) <= symbols.keys():
            with graph.inserting_before(node):
                value = evaluate(size, symbols)
            node.replace_all_uses_with(getattr(value, "node", value))


def _backward_half(traced: Graph, in_forward: set[Node]) -> Graph:
    live = {traced.output_node()}
    for node in reversed(traced.nodes):
        if node in live:
            live.update(node.all_input_nodes)
    graph = Graph()
    copies: dict[Node, Node] = {}
    for node in traced.nodes:
        if node not in in_forward and operators.mutates(node) and not _overwrites_a_temporary(node, in_forward):
            raise CannotCut(f"its backward calls {node.target} in place")
        if node not in live and node.op != "placeholder":
            continue
        computes = node.op == "call_function" and isinstance(node.meta.get("val"), (torch.Tensor, tuple, list))
        if node.target in _DETACH or (computes and node in in_forward and not operators.is_view(node)):
            raise CannotCut(f"its backward reads {node.target} without having saved it")
        copies[node] = graph.node_copy(node, copies.__getitem__)
        copies[node].meta = {}
    return graph


def _overwrites_a_temporary(node: Node, in_forward: set[Node]) -> bool:
    """Then the graph's edges still say all that depends on what."""
    target: Any = node.args[0]
    fresh = isinstance(target, Node) and target not in in_forward and not operators.may_alias(target)
    return fresh and len(target.users) == 1 and "out" not in node.kwargs


def free_to_save() -> contextlib.AbstractContextManager[Any]:
    """Tells the min-cut that a half's inputs and outputs are alive anyway, so that it saves nothing in their place."""
    size_of = partitioners._size_of

    def is_returned(node: Node) -> bool:
        copies = (user for user in node.users if user.target is torch.ops.aten.clone.default)
        return any(user.op == "output" for user in node.users) or any(map(is_returned, copies))

    def size_unless_alive(node: Node) -> int:
        return min(size_of(node), 1) if node.op == "placeholder" or is_returned(node) else size_of(node)

    return mock.patch.object(partitioners, "_size_of", size_unless_alive)


class _Audit(TorchDispatchMode):
    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        if not torch.is_grad_enabled() and operator not in _DETACH and isinstance(result, (torch.Tensor, tuple, list)):
            raise CannotCut(f"its backward calls {operator} outside grad mode")
        return result
