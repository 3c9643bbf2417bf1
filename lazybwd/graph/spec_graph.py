"""FX graphs without fake tensors: each node carries a spec, so a graph can be stored, and compiled in any ShapeEnv."""

import io
import operator
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from lazybwd._torch.fx.nodes import PORTABLE_META, eager_inputs, mutates, operator_name, operator_named, traced_value
from lazybwd._torch.fx.symbols import Expr
from lazybwd.graph import operators
from lazybwd.graph.specs import spec_of

RECOMPUTED_FROM = "lazybwd_recomputed_from"
"""The entry of a saved value's `meta` that marks it as the user's memory, from which the backward recomputes."""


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
            node.meta = {key: node.meta[key] for key in (*PORTABLE_META, RECOMPUTED_FROM) if key in node.meta}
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
        return not any(
            operators.is_opaque(node) or (node.op == "call_function" and node.is_impure()) for node in self.graph.nodes
        )

    def copy(self) -> "SpecGraph":
        graph = Graph()
        graph.output(graph.graph_copy(self.graph, {}))
        return SpecGraph(graph, self.attributes)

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


def module_calling(
    function: Callable[..., Sequence[object]], inputs: int, outputs: int, *constants: Any
) -> GraphModule:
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
        args, kwargs = torch.fx.node.map_aggregate(
            (args, kwargs), lambda arg: nodes[arg.name] if isinstance(arg, _Name) else arg
        )
        nodes[name] = graph.create_node(op, target, args, kwargs, name)
        nodes[name].meta = meta
    return SpecGraph(graph, attributes)
