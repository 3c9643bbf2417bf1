"""Scatters a gradient straight into the one that it is added to, as an embedding tied to an output layer needs.

Left as `matmul + scatter(zeros)`, Inductor makes one `addmm` of it at the very end of the backward. The gradient of the
logits then lives until then, beside two more tensors of the vocabulary's size.
"""

from typing import Any

import torch
from torch.fx import Node

from lazybwd._torch.fx import operators
from lazybwd._torch.fx.graphs import SpecGraph, spec
from lazybwd.passes import partial_matmul

aten = torch.ops.aten


def scatter_into_addends(backward: SpecGraph) -> None:
    graph = backward.graph
    for add in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        if add.kwargs or not all(isinstance(each, Node) and spec(each) == spec(add) for each in add.args):
            continue
        if spec(add) is None or spec(add).dtype not in (torch.float32, torch.float64):
            continue  # In half precision, small terms would vanish one by one.
        operands: Any = add.args
        left, right = operands
        for addend, scatter in ((left, right), (right, left)):
            if operators.scatters_into_zeros(scatter) and len(scatter.users) == 1 and _is_own_temporary(addend):
                zeros = scatter.args[0]
                add.prepend(scatter)
                scatter.update_arg(0, addend)
                add.replace_all_uses_with(scatter)
                graph.erase_node(add)
                if not zeros.users:
                    graph.erase_node(zeros)
                break


def _is_own_temporary(node: Any) -> bool:
    """A head that goes by chunks ends in a `where`, or in a partial matmul."""
    is_fresh = operators.is_matmul(node) or node.target in (aten.where.self, partial_matmul.MULTIPLY)
    return is_fresh and len(node.users) == 1
