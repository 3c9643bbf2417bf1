"""Two passes over the last nodes of each gradient, which spare a temporary or a copy."""

import math
from typing import Any

import torch
from torch.fx import Node

from lazybwd._torch.fx.nodes import aten
from lazybwd.graph import operators
from lazybwd.graph.specs import TensorSpec, spec
from lazybwd.passes.build import Draft, laid_out_as


def scatter_into_addends(draft: Draft) -> None:
    """Scatters a gradient straight into the one that it is added to, as an embedding tied to an output layer needs.

    Left as `matmul + scatter(zeros)`, Inductor makes one `addmm` of it at the very end of the backward. The gradient of
    the logits then lives until then, beside two more tensors of the vocabulary's size.
    """
    graph = draft.backward.graph
    for add in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        operands: Any = add.args
        if add.kwargs or not all(isinstance(operand, Node) and spec(operand) == spec(add) for operand in operands):
            continue
        if spec(add) is None or spec(add).dtype not in (torch.float32, torch.float64):
            continue  # In half precision, small terms would vanish one by one.
        for addend, scatter in operands, operands[::-1]:
            if operators.scatters_into_zeros(scatter) and len(scatter.users) == 1 and _is_own_temporary(addend):
                zeros = scatter.args[0]
                add.prepend(scatter)
                scatter.update_arg(0, addend)
                add.replace_all_uses_with(scatter)
                graph.erase_node(add)
                if not zeros.users:
                    graph.erase_node(zeros)
                break


def _is_own_temporary(node: Node) -> bool:
    """Whether it is a fresh tensor that nothing else reads. A loss head's gradient is a `where`, or its own matmul."""
    is_fresh = operators.is_matmul(node) or node.target in (aten.where.self, *operators.OWN_MATMULS)
    return is_fresh and len(node.users) == 1


def match_leaves(draft: Draft) -> None:
    """Makes gradients leave in the layout of the leaf that keeps them, so that `AccumulateGrad` does not copy them."""
    backward = draft.backward
    outputs, output = backward.outputs, backward.graph.output_node()
    owners: dict[Node, Node] = {}
    with backward.graph.inserting_before(output):
        for position, gradient in enumerate(outputs):
            if not isinstance(gradient, Node) or not isinstance(spec(gradient), TensorSpec):
                continue
            leaf, base = draft.leaves.get(position), operators.base_of(gradient)
            order, traced_order = leaf and leaf.dense_order(), spec(gradient).dense_order()
            # An extern kernel picks its own layout, and the engine's copy is then as good as ours.
            misplaced = order and traced_order and order != traced_order and operators.fuses(base)
            # Two `.grad`s must not share memory, and the engine cannot tell that Inductor's views do.
            shared = _is_all_of(base, gradient) and owners.setdefault(base, gradient) is not gradient
            # Nor may a `.grad` keep a view of a tangent, which is all that is left once Inductor has dropped a `* 1`.
            borrowed = order and base.op == "placeholder" and base is not gradient
            if misplaced or shared or borrowed:
                outputs[position] = laid_out_as(backward.graph, gradient, leaf or spec(gradient))
    output.args = (tuple(outputs),)


def _is_all_of(base: Node, view: Node) -> bool:
    """Slices of one tensor, as the gradients of a concatenation are, do not overlap."""
    whole = spec(base)
    return isinstance(whole, TensorSpec) and math.prod(whole.size) == math.prod(spec(view).size)
