"""Cuts a backward into a graph for each stage, compiles them, and runs them one after another.

A node keeps the stage of its position in the plan's whole backward, unless it is needed sooner. Whatever reads a weight
runs no later than the stage that hands over the weight's gradient, since a hook may then change the weight.
"""

import bisect
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch.fx import Graph, Node, map_arg

from lazybwd._torch.aot.inductor import Boxed, waiting_once_for_kernels
from lazybwd._torch.dynamo.settings import Settings
from lazybwd._torch.fx.nodes import aten
from lazybwd._torch.fx.symbols import as_function
from lazybwd.compiler.backward_args import now
from lazybwd.core.layout import restrided
from lazybwd.core.signature import Staging
from lazybwd.core.values import Expr, Gradient, Gradients, Value
from lazybwd.graph import operators
from lazybwd.graph.specs import ScalarSpec, SpecGraph, TensorSpec, spec
from lazybwd.passes.build import CompileGraph, Draft, laid_out_as


def lower(draft: Draft, compile_graph: CompileGraph, settings: Settings) -> Boxed:
    """Compiles a variant's graph: whole, or one stage at a time if its signature has any."""
    if not draft.signature.staging:
        return compile_graph(draft.backward)
    pieces = into_pieces(draft, draft.signature.staging, pin_strides=settings.inductor)
    with waiting_once_for_kernels():
        return StagedBackward(pieces, compile_graph, draft.backward.symbols, len(draft.backward.outputs))


class Piece(NamedTuple):
    """One stage's graph. Values are numbered: first the whole graph's inputs, then those carried between stages."""

    graph: SpecGraph
    takes: list[int]
    carries: dict[int, TensorSpec]
    """The values for later stages, which the graph returns first."""
    gradients: list[int]
    """The inputs whose gradients the graph returns after those values."""


def is_tuple(node: Node) -> bool:
    return spec(node) is None and any(user.target is operator.getitem for user in node.users)


def is_repeated(node: Node) -> bool:
    """Whether every stage that needs the node remakes it: a view, a size, a constant, or a copy added by a pass."""
    if node.op != "call_function":
        return node.op == "get_attr"
    if operators.shares_memory(node) or isinstance(spec(node), ScalarSpec):
        return True
    if spec(node) is None:
        return bool(node.users) and not is_tuple(node)
    return node.target is aten.full.default


def values_read(graph: Graph) -> dict[Node, set[Node]]:
    """For each node, the inputs and the computed values that it reads, also through repeated nodes."""
    found: dict[Node, set[Node]] = {}
    for node in graph.nodes:
        found[node] = {read for arg in node.all_input_nodes for read in (found[arg] if is_repeated(arg) else [arg])}
    return found


def into_pieces(draft: Draft, staging: Staging, *, pin_strides: bool) -> list[Piece]:
    assignment = _Assignment(draft.backward, staging, draft.inputs_by_arg)
    return [assignment.piece(stage, pin_strides) for stage in range(len(staging.gradients))]


class _Assignment:
    """The stage of each node, and the values that pass from one stage to a later one."""

    def __init__(self, backward: SpecGraph, staging: Staging, weights: Mapping[int, int]) -> None:
        self._backward, self._outputs, self._reads = backward, backward.outputs, values_read(backward.graph)
        self._due = {index: stage for stage, indices in enumerate(staging.gradients) for index in indices}
        self._gradients = [[i for i in indices if isinstance(self._outputs[i], Node)] for indices in staging.gradients]
        self._stage = self._assign(staging, weights)
        self._last_read: dict[Node, int] = {}
        readers = [(self._reads[node], stage) for node, stage in self._stage.items()]
        readers += [(self._behind(i), stage) for stage, indices in enumerate(self._gradients) for i in indices]
        for read, stage in readers:
            self._last_read |= {node: max(stage, self._last_read.get(node, 0)) for node in read}
        carried = [node for node, stage in self._stage.items() if self._last_read.get(node, 0) > stage]
        self._numbers = {node: number for number, node in enumerate([*backward.inputs, *sorted(carried)])}
        convolutions = backward.graph.find_nodes(op="call_function", target=aten.convolution_backward.default)
        self._channels_last = not backward.stride_sensitive and any(
            isinstance(saved := spec(node.args[1]), TensorSpec) and saved.is_channels_last for node in convolutions
        )

    def _behind(self, gradient: int) -> set[Node]:
        node = self._outputs[gradient]
        return self._reads[node] if is_repeated(node) else {node}

    def _assign(self, staging: Staging, weights: Mapping[int, int]) -> dict[Node, int]:
        last, deadlines = len(staging.starts), dict[Node, int]()
        for node in self._backward.inputs:
            index: Any = node.meta.get("grad_of", weights.get(node.meta["arg"]))
            deadlines[node] = self._due.get(index, last)
        needed_in: dict[Node, int] = {}
        for stage, indices in reversed(list(enumerate(self._gradients))):
            needed_in |= {node: stage for index in indices for node in self._behind(index)}
        stages: dict[Node, int] = {}
        for node in reversed(self._backward.graph.nodes):
            if node.op == "call_function" and not is_repeated(node):
                own = bisect.bisect_right(staging.starts, node.meta["position"]) if "position" in node.meta else last
                limits = [deadlines.get(read, last) for read in self._reads[node]]
                stage = stages[node] = min(own, needed_in.get(node, last), *limits)
                needed_in |= {read: min(stage, needed_in.get(read, last)) for read in self._reads[node]}
        for node in sorted(stages):  # Only tensors pass between stages, so a tuple is taken apart at once.
            if node.target is operator.getitem:
                stages[node] = stages.get(node.all_input_nodes[0], stages[node])
        return stages

    def _carried_as(self, node: Node) -> TensorSpec:
        """Inductor runs convolutions in channels_last, whatever they were traced with."""
        traced = spec(node)
        if self._channels_last and len(traced.size) == 4:
            _, channels, height, width = traced.size
            return replace(traced, stride=(height * width * channels, 1, width * channels, channels), offset=0)
        return replace(traced, offset=0) if traced.dense_order() is not None else traced.contiguous()

    def piece(self, stage: int, pin_strides: bool) -> Piece:
        """The nodes are named afresh, so that the stages of equal layers are equal graphs, and compile once."""
        graph, copies = Graph(), dict[Node, Node]()
        own = sorted(node for node in self._stage if self._stage[node] == stage)
        read = set[Node]().union(*map(self._reads.__getitem__, own), *map(self._behind, self._gradients[stage]))
        symbols = [node for node in self._backward.inputs if node.meta["arg"] is None]
        taken = [*symbols, *sorted(read.difference(own, symbols))]
        for node in taken:
            is_input = node.op == "placeholder"
            copies[node] = graph.placeholder(f"{_stem(node) if is_input else 'carried'}_{len(copies)}")
            copies[node].meta = dict(node.meta) if is_input else {"spec": self._carried_as(node), "arg": -1}
            copies[node].meta["is_read_later"] = self._last_read.get(node, 0) > stage

        def copy(node: Node) -> Node:
            if node not in copies:
                args, kwargs = map_arg(node.args, copy), map_arg(node.kwargs, copy)
                copies[node] = graph.create_node(node.op, node.target, args, kwargs, _stem(node))
                copies[node].meta = dict(node.meta)
            return copies[node]

        for node in own:
            copy(node)
        left = {node: self._carried_as(node) for node in own if node in self._numbers}
        results = [
            laid_out_as(graph, copies[node], layout) if pin_strides else copies[node] for node, layout in left.items()
        ]
        for gradient in map(self._outputs.__getitem__, self._gradients[stage]):
            # A hook may change a gradient once that is handed over.
            is_read_later = self._last_read.get(operators.base_of(gradient), 0) > stage
            result = copy(gradient)
            results.append(graph.call_function(aten.clone.default, (result,)) if is_read_later else result)
        graph.output(tuple(results))
        carries = {self._numbers[node]: layout for node, layout in left.items()}
        takes = [self._numbers[node] for node in taken]
        return Piece(SpecGraph(graph, self._backward.attributes), takes, carries, self._gradients[stage])


def _stem(node: Node) -> str:
    return re.sub(r"(_\d+)+$", "", node.name)


class _Stage(NamedTuple):
    run: Boxed
    takes: list[int]
    frees: list[int]
    carries: list[int]
    strides: Callable[..., Sequence[Sequence[int]]]
    """From the symbols' values, the strides that later stages expect of what this stage carries."""
    gradients: list[int]


class StagedBackward:
    def __init__(self, pieces: list[Piece], compile_graph: CompileGraph, symbols: list[Expr], outputs: int) -> None:
        self.num_symbols, self.num_outputs, self.stages = len(symbols), outputs, list[_Stage]()
        last_read = {number: stage for stage, piece in enumerate(pieces) for number in piece.takes}
        for stage, piece in enumerate(pieces):
            frees = [number for number in piece.takes if last_read[number] == stage]
            strides = as_function(symbols, [layout.stride for layout in piece.carries.values()])
            run = compile_graph(piece.graph)
            self.stages.append(_Stage(run, piece.takes, frees, list(piece.carries), strides, piece.gradients))
        self.reads = frozenset(last_read)

    def __call__(self, values: list[Value]) -> Gradients:
        """Every stage at once."""
        progress, gradients = Progress(self, values), dict[int, Gradient]()
        for _ in self.stages:
            gradients |= progress.run_next()
        return list(map(gradients.get, range(self.num_outputs)))


class Progress:
    """One run of a `StagedBackward`."""

    def __init__(self, backward: StagedBackward, values: list[Value]) -> None:
        """`values` is emptied, so that each is freed after its last use."""
        self._stages, self._symbols = iter(backward.stages), values[: backward.num_symbols]
        self._values = {number: value for number, value in enumerate(values) if number in backward.reads}
        values.clear()

    def run_next(self) -> dict[int, Gradient]:
        """The stage's gradients, by their inputs."""
        stage, values = next(self._stages), self._values
        arguments = [now(values[number]) for number in stage.takes]
        for number in stage.frees:
            del values[number]
        results = stage.run(arguments)
        values.update(zip(stage.carries, map(restrided, results, stage.strides(*self._symbols))))
        return dict(zip(stage.gradients, results[len(stage.carries) :]))
