"""Makes gradients leave in the layout of the leaf that keeps them, so that `AccumulateGrad` does not copy them."""

import math
from collections.abc import Mapping

from torch.fx import Node

from lazybwd._torch.fx import operators
from lazybwd._torch.fx.graphs import SpecGraph, spec
from lazybwd._torch.fx.shapes import TensorSpec
from lazybwd.passes import build


def match_leaves(backward: SpecGraph, leaves: Mapping[int, TensorSpec]) -> None:
    """`leaves` gives, by output position, the spec of each leaf input."""
    outputs, output = backward.outputs, backward.graph.output_node()
    owners: dict[Node, Node] = {}
    with backward.graph.inserting_before(output):
        for position, gradient in enumerate(outputs):
            if not isinstance(gradient, Node) or not isinstance(spec(gradient), TensorSpec):
                continue
            leaf, base = leaves.get(position), operators.base_of(gradient)
            order, traced_order = leaf and leaf.dense_order(), spec(gradient).dense_order()
            # An extern kernel picks its own layout, and the engine's copy is then as good as ours.
            misplaced = order and traced_order and order != traced_order and operators.fuses(base)
            # Two `.grad`s must not share memory, and the engine cannot tell that Inductor's views do.
            shared = _is_all_of(base, gradient) and owners.setdefault(base, gradient) is not gradient
            # Nor may one keep a view of a tangent, which is all that is left once Inductor has dropped a `* 1`.
            borrowed = order and base.op == "placeholder" and base is not gradient
            if misplaced or shared or borrowed:
                outputs[position] = build.laid_out_as(backward.graph, gradient, leaf or spec(gradient))
    output.args = (tuple(outputs),)


def _is_all_of(base: Node, view: Node) -> bool:
    """Slices of one tensor, as the gradients of a concatenation are, do not overlap."""
    whole = spec(base)
    return isinstance(whole, TensorSpec) and math.prod(whole.size) == math.prod(spec(view).size)
