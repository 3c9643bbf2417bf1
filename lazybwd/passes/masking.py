"""Makes one backward graph right for every subset of its tangents, if the undefined ones are given as zeros.

Zeros alone are not enough. The work of an unused output would turn them into NaN wherever its slope is infinite, and a
custom Function into anything. So where that work meets work that may be needed, `where` replaces its value with zero,
unless a flag says that a tangent reaches it. The result is what `prune.py` gives for that subset.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from lazybwd._torch.fx.nodes import ASSERT_TENSOR, aten
from lazybwd.core.values import Expr, TangentMask
from lazybwd.graph import operators
from lazybwd.graph.specs import SpecGraph, TensorSpec, spec
from lazybwd.passes import build
from lazybwd.passes.prune import Flow, GradientOutputs, Slots, value_sources


class Flag(NamedTuple):
    """An input of the masked graph: a boolean without dimensions, true if any of these tangents is defined."""

    tangents: TangentMask
    device: torch.device


def masked(
    backward: SpecGraph, symbols: Sequence[Expr], slots: Slots, gradients: GradientOutputs
) -> tuple[SpecGraph, list[Flag]]:
    """A copy of `backward`, and the flags that it takes after its other inputs. It still has its gates."""
    masker = _Masker(Flow(backward.copy(), symbols, slots, defined=0))
    outputs = masker.backward.outputs
    # A gradient that no tangent reaches is dropped as a whole, but one part of a subclass cannot be.
    masker.run({outputs[position] for parts in gradients.values() if len(parts) > 1 for position in parts})
    return masker.backward, list(masker.flags)


class _Masker:
    def __init__(self, flow: Flow) -> None:
        self.backward, self._sizes, self._masks = flow.backward, flow.sizes, flow.masks
        self._vanishing = flow.zero
        """The nodes that pruning takes for zero whenever no defined tangent reaches them."""
        self.flags: dict[Flag, Node] = {}

    def run(self, exposed: set[Node]) -> None:
        """`exposed` gains each node whose value may be used although no defined tangent reaches it."""
        nodes, to_mask = list(self.backward.graph.nodes), []
        for node in reversed(nodes):
            if node.op != "call_function" or node in self._sizes:
                continue
            is_discarded = node in self._vanishing and not operators.must_run(node, self.backward.attributes)
            if node in self._vanishing and node in exposed:
                if self._is_zero_by_itself(node):
                    is_discarded = False
                else:
                    to_mask.append(node)
            for source in value_sources(node):
                if not is_discarded or self._masks[node] & ~self._masks[source]:
                    exposed.add(source)
        for node in nodes:
            self._skip_effect_unless_reached(node)
        for node in reversed(to_mask):
            users = list(node.users)
            with self.backward.graph.inserting_before(node.next):
                value = self._where_reached(node, 0)
            for user in users:
                user.replace_input_with(node, value)

    def _is_zero_by_itself(self, node: Node) -> bool:
        """Whether masking its inputs is enough. That way a view keeps its strides, and a long sum needs no flags."""
        if not isinstance(spec(node), TensorSpec) or operators.shares_memory(node):
            return True
        return node.target is aten.add.Tensor and all(addend in self._vanishing for addend in node.args)

    def _skip_effect_unless_reached(self, node: Node) -> None:
        arguments: Any = node.args
        with self.backward.graph.inserting_before(node):
            if node.target is aten.copy_.default and self._masks[arguments[1]]:
                node.update_arg(1, self._where_reached(arguments[1], arguments[0]))
            elif node.target is ASSERT_TENSOR and self._masks[node]:
                node.update_arg(0, self._where_reached(arguments[0], 1))

    def _where_reached(self, value: Node, otherwise: Node | int) -> Node:
        graph, flag = self.backward.graph, Flag(self._masks[value], spec(value).device)
        if isinstance(otherwise, int):
            otherwise = build.constant(graph, otherwise, spec(value).dtype, flag.device)
        if flag not in self.flags:
            with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
                self.flags[flag] = graph.placeholder(f"flag_{len(self.flags)}")
            self.flags[flag].meta["spec"] = TensorSpec((), (), 0, torch.bool, flag.device)
        node = graph.call_function(aten.where.self, (self.flags[flag], value, otherwise))
        node.meta["spec"] = spec(value)
        return node
