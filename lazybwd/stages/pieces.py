"""Cuts a backward into graphs that run one after another.

A node keeps the stage of its position in the plan's whole backward, unless it is needed sooner. Whatever reads a weight
runs no later than the stage that hands over the weight's gradient, since a hook may then change the weight.
"""

import bisect
import operator
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from lazybwd.core.signature import Staging
from lazybwd.graph import operators
from lazybwd.graph.spec_graph import SpecGraph, spec
from lazybwd.graph.specs import ScalarSpec, TensorSpec
from lazybwd.passes import build
from lazybwd.passes.draft import Draft

aten = torch.ops.aten


@dataclass(frozen=True)
class Piece:
    """Values have numbers: first the whole graph's inputs, and then those that one stage leaves for a later one."""

    graph: SpecGraph
    takes: list[int]
    leaves: dict[int, TensorSpec]
    """The values that it returns first."""
    gradients: list[int]
    """The positions, among the whole graph's outputs, of what it returns after those."""


def is_tuple(node: Node) -> bool:
    return spec(node) is None and any(user.target is operator.getitem for user in node.users)


def is_repeated(node: Node) -> bool:
    """Whether each stage that needs it makes it again: a view, a size, a constant, or a copy that a pass has added."""
    if node.op != "call_function":
        return node.op == "get_attr"
    if operators.shares_memory(node) or isinstance(spec(node), ScalarSpec):
        return True
    if spec(node) is None:
        return bool(node.users) and not is_tuple(node)
    return node.target is aten.full.default


def sources(graph: Graph) -> dict[Node, set[Node]]:
    """For each node, the inputs and the computed values that it reads, also through repeated nodes."""
    found: dict[Node, set[Node]] = {}
    for node in graph.nodes:
        found[node] = {read for each in node.all_input_nodes for read in (found[each] if is_repeated(each) else [each])}
    return found


def into_pieces(draft: Draft, staging: Staging, *, pin_strides: bool) -> list[Piece]:
    assignment = _Assignment(draft.backward, staging, draft.inputs_by_arg)
    return [assignment.piece(stage, pin_strides) for stage in range(len(staging.gradients))]


class _Assignment:
    """The stage of each node, and the values that pass from one stage to a later one."""

    def __init__(self, backward: SpecGraph, staging: Staging, weights: Mapping[int, int]) -> None:
        self._backward, self._outputs, self._sources = backward, backward.outputs, sources(backward.graph)
        self._due = {index: stage for stage, indices in enumerate(staging.gradients) for index in indices}
        self._gradients = [[i for i in indices if isinstance(self._outputs[i], Node)] for indices in staging.gradients]
        self._stage = self._assign(staging, weights)
        self._last_read: dict[Node, int] = {}
        readers = [(self._sources[node], stage) for node, stage in self._stage.items()]
        readers += [(self._behind(i), stage) for stage, indices in enumerate(self._gradients) for i in indices]
        for read, stage in readers:
            self._last_read |= {each: max(stage, self._last_read.get(each, 0)) for each in read}
        carried = [node for node, stage in self._stage.items() if self._last_read.get(node, 0) > stage]
        self._numbers = {node: number for number, node in enumerate([*backward.inputs, *sorted(carried)])}
        convolutions = backward.graph.find_nodes(op="call_function", target=aten.convolution_backward.default)
        self._channels_last = not backward.stride_sensitive and any(
            isinstance(saved := spec(node.args[1]), TensorSpec) and saved.is_channels_last for node in convolutions
        )

    def _behind(self, gradient: int) -> set[Node]:
        node = self._outputs[gradient]
        return self._sources[node] if is_repeated(node) else {node}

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
                limits = [deadlines.get(each, last) for each in self._sources[node]]
                stage = stages[node] = min(own, needed_in.get(node, last), *limits)
                needed_in |= {each: min(stage, needed_in.get(each, last)) for each in self._sources[node]}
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
        """Its nodes are numbered afresh, so that the stages of equal layers are equal graphs, and compile once."""
        graph, copies = Graph(), dict[Node, Node]()
        own = sorted(node for node, its in self._stage.items() if its == stage)
        read = set[Node]().union(*map(self._sources.__getitem__, own), *map(self._behind, self._gradients[stage]))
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
            build.laid_out_as(graph, copies[node], layout) if pin_strides else copies[node]
            for node, layout in left.items()
        ]
        for gradient in map(self._outputs.__getitem__, self._gradients[stage]):
            # Once it is handed over, a hook may change it.
            is_read_later = self._last_read.get(operators.base_of(gradient), 0) > stage
            results.append(
                graph.call_function(aten.clone.default, (copy(gradient),)) if is_read_later else copy(gradient)
            )
        graph.output(tuple(results))
        leaves = {self._numbers[node]: layout for node, layout in left.items()}
        takes = [self._numbers[node] for node in taken]
        return Piece(SpecGraph(graph, self._backward.attributes), takes, leaves, self._gradients[stage])


def _stem(node: Node) -> str:
    return re.sub(r"(_\d+)+$", "", node.name)
