"""FX graphs without fake tensors: each node carries a spec, so a graph can be stored, and compiled in any ShapeEnv."""

import io
import math
import operator
import pickle
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate

from lazybwd._torch.fx.nodes import PORTABLE_META, eager_inputs, mutates, operator_name, operator_named, traced_value
from lazybwd._torch.fx.symbols import Bindings, as_function, evaluate, expression, symbols_in
from lazybwd.core.values import Expr, Run, Value, Values
from lazybwd.graph import operators

RECOMPUTED_FROM = "lazybwd_recomputed_from"
"""The entry of a saved value's `meta` that marks it as the user's memory, from which the backward recomputes."""
ROW_HINT = "lazybwd_row_hint"
"""The entry in which the joint graph leaves what it has shown of a value's dead rows."""


@dataclass(frozen=True)
class ScalarSpec:
    expr: Expr
    type: type


@dataclass(frozen=True)
class TensorSpec:
    size: tuple[Expr, ...]
    stride: tuple[Expr, ...]
    offset: Expr
    dtype: torch.dtype
    device: torch.device

    @property
    def dynamic(self) -> bool:
        return not all(isinstance(expr, int) for expr in (*self.size, *self.stride))

    @property
    def differentiable(self) -> bool:
        return self.dtype.is_floating_point or self.dtype.is_complex

    @property
    def is_channels_last(self) -> bool:
        return len(self.size) >= 4 and self.size[1] != 1 and self.stride[1] == 1 and self.stride[-1] != 1

    def nbytes(self, bindings: Bindings) -> int:
        """Expanded dimensions take no memory."""
        total = self.dtype.itemsize
        for size, stride in zip(self.size, self.stride):
            if stride != 0:
                total *= evaluate(size, bindings) if symbols_in([size]) <= bindings.keys() else 1
        return total

    def contiguous(self) -> "TensorSpec":
        stride = tuple(math.prod(self.size[dim + 1 :]) for dim in range(len(self.size)))
        return replace(self, stride=stride, offset=0)

    def dense_order(self) -> list[int] | None:
        """The dimensions, outermost first, if they fill one block of memory at every size."""
        left, end = [dim for dim, size in enumerate(self.size) if size != 1], 1
        order: list[int] = []
        while left:
            dim = next((dim for dim in left if _equal(self.stride[dim], end)), None)
            if dim is None:
                return None
            left.remove(dim)
            order.insert(0, dim)
            end *= self.size[dim]
        for dim, size in enumerate(self.size):
            if size == 1:
                order.insert(order.index(dim - 1) + 1 if dim else 0, dim)
        return order


def _equal(stride: Expr, product: Expr) -> bool:
    if stride == product:
        return True
    # A contiguous stride multiplies max(1, size), where the size might be 0.
    return isinstance(stride, sympy.Basic) and product == stride.replace(
        lambda e: type(e).__name__ == "Max" and len(e.args) == 2 and e.args[0] == 1, lambda e: e.args[1]
    )


def spec_of(value: object) -> TensorSpec | ScalarSpec | None:
    if isinstance(value, torch.Tensor) and value.layout is torch.strided:
        size, stride = (tuple(map(expression, values)) for values in (value.shape, value.stride()))
        return TensorSpec(size, stride, expression(value.storage_offset()), value.dtype, value.device)
    for python_type, symbolic_type in ((bool, torch.SymBool), (int, torch.SymInt), (float, torch.SymFloat)):
        if isinstance(value, (python_type, symbolic_type)):
            return ScalarSpec(expression(value), python_type)
    return None


class SymbolTable:
    """Where in a list of values each symbol of their specs can be read."""

    def __init__(self, specs: Sequence[object], *, sizes_only: Container[int] = ()) -> None:
        scalars = [(index, spec) for index, spec in enumerate(specs) if isinstance(spec, ScalarSpec)]
        tensors = [(index, spec) for index, spec in enumerate(specs) if isinstance(spec, TensorSpec)]
        # A symbol is read from its first place, so scalars go before sizes, and sizes before strides.
        places = [(spec.expr, index, "", 0) for index, spec in scalars if spec.type is int]
        places += [(expr, index, "size", dim) for index, spec in tensors for dim, expr in enumerate(spec.size)]
        for index, spec in tensors:
            if index not in sizes_only:
                places += [(expr, index, "stride", dim) for dim, expr in enumerate(spec.stride)]
                places.append((spec.offset, index, "offset", 0))
        self.places: dict[Expr, tuple[int, str, int]] = {}
        for expr, index, attribute, dim in places:
            if isinstance(expr, sympy.Symbol):
                self.places.setdefault(expr, (index, attribute, dim))
        self.symbols = list(self.places)

    def read(self, values: Values) -> tuple[int, ...]:
        return tuple([_read(values[index], attribute, dim) for index, attribute, dim in self.places.values()])

    def knows(self, spec: TensorSpec) -> bool:
        return symbols_in([*spec.size, *spec.stride]) <= self.places.keys()

    def evaluator(self, exprs: Sequence[Expr]) -> Callable[[Sequence[int]], Any]:
        """A fast function from the symbols' values to those of `exprs`, each an expression or a tuple of them."""
        function = as_function(self.symbols, exprs)
        return lambda values: function(*values)

    def bind(self, values: Values) -> dict[Expr, Value]:
        return dict(zip(self.symbols, values))


def _read(value: Value, attribute: str, dim: int) -> int:
    if not attribute:
        return value
    return value.storage_offset() if attribute == "offset" else getattr(value, attribute)(dim)


def spec(node: Node) -> Any:
    """The TensorSpec or ScalarSpec that the node was traced with. Tuples and opaque objects have none."""
    return node.meta.get("spec")


@dataclass
class SpecGraph:
    graph: Graph
    attributes: dict[str, Any]
    """The constants and subgraphs that `get_attr` nodes name."""

    @staticmethod
    def of(module: GraphModule) -> "SpecGraph":
        names = [node.target for node in module.graph.find_nodes(op="get_attr")]
        result = SpecGraph(module.graph, {name: operator.attrgetter(name)(module) for name in names}).copy()
        for position, node in enumerate(result.graph.nodes):
            value, eager = traced_value(node), eager_inputs(node, spec_of)
            node.meta = {key: node.meta[key] for key in (*PORTABLE_META, RECOMPUTED_FROM, ROW_HINT) if key in node.meta}
            node.meta.update(spec=spec_of(value), position=position)
            if node.op == "placeholder" and spec(node) is None:
                node.meta["opaque"] = value
            if eager is not None:
                node.meta["traced_inputs"] = eager
        return result

    @property
    def inputs(self) -> list[Node]:
        return self.graph.find_nodes(op="placeholder")

    @property
    def symbols(self) -> list[Expr]:
        """The symbols that a pruned backward takes as its first inputs."""
        return [spec(node).expr for node in self.inputs if node.meta["arg"] is None]

    @property
    def outputs(self) -> list[Any]:
        return list(self.graph.output_node().args[0])  # type: ignore[arg-type]

    @property
    def computes(self) -> bool:
        return any(node.op == "call_function" for node in self.graph.nodes)

    @property
    def mutated_inputs(self) -> set[int]:
        written = {source for node in self.graph.nodes if mutates(node) for source in node.all_input_nodes[:1]}
        return {position for position, node in enumerate(self.inputs) if node in written}

    @property
    def stride_sensitive(self) -> list[Node]:
        return [node for node in self.graph.nodes if operators.is_stride_sensitive(node, self.attributes)]

    @property
    def has_effects(self) -> bool:
        return any(operators.has_effect(node, self.attributes) for node in self.graph.nodes)

    @property
    def is_pure(self) -> bool:
        """Whether running it once more, on other values, can do no harm."""
        calls = (node for node in self.graph.nodes if node.op == "call_function")
        return not any(operators.is_opaque(node) or node.is_impure() for node in calls)

    def copy(self) -> "SpecGraph":
        graph = Graph()
        graph.output(graph.graph_copy(self.graph, {}))
        return SpecGraph(graph, self.attributes)

    def become(self, other: "SpecGraph") -> None:
        self.graph = other.copy().graph

    def module(self) -> GraphModule:
        return GraphModule(self.attributes, self.graph)

    @property
    def portable(self) -> bool:
        """Whether another process can use the graph. Subgraphs, opaque objects and Triton kernels are local."""
        return all(isinstance(value, torch.Tensor) for value in self.attributes.values()) and not any(
            "opaque" in node.meta or "kernel_idx" in node.kwargs for node in self.graph.nodes
        )

    def __reduce__(self) -> tuple[object, ...]:
        names = {node: _Name(node.name) for node in self.graph.nodes}
        rows = [
            (node.op, node.target, *torch.fx.map_arg((node.args, node.kwargs), names.get), node.name, node.meta)  # type: ignore[arg-type]
            for node in self.graph.nodes
        ]
        buffer = io.BytesIO()
        _Pickler(buffer).dump(rows)
        return _unpickle, (buffer.getvalue(), self.attributes)


def module_calling(function: Run, inputs: int, outputs: int, *constants: Any) -> GraphModule:
    """A graph that AOTAutograd traces by running `function`, on `constants` and then on its inputs."""
    graph = Graph()
    placeholders = [graph.placeholder(f"input_{index}") for index in range(inputs)]
    results = graph.call_function(function, (*constants, *placeholders))
    graph.output(tuple(graph.call_function(operator.getitem, (results, index)) for index in range(outputs)))
    return GraphModule({}, graph)


@dataclass(frozen=True)
class _Name:
    """Stands for a node among the arguments of a pickled graph."""

    name: str


class _Pickler(pickle.Pickler):
    def reducer_override(self, obj: object) -> Any:
        return (operator_named, (name,)) if (name := operator_name(obj)) else NotImplemented


def _unpickle(data: bytes, attributes: dict[str, Any]) -> SpecGraph:
    graph = Graph()
    nodes: dict[str, Node] = {}
    for op, target, args, kwargs, name, meta in pickle.loads(data):
        args, kwargs = map_aggregate((args, kwargs), lambda arg: nodes[arg.name] if isinstance(arg, _Name) else arg)
        nodes[name] = graph.create_node(op, target, args, kwargs, name)
        nodes[name].meta = meta
    return SpecGraph(graph, attributes)
