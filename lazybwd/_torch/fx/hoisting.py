"""Moves a value to the start of the graph that AOTAutograd is tracing, where nothing is written in place any more.

Private APIs:
- `get_proxy_mode`, `get_proxy_slot`, `mb_unwrap_functional_tensor`: the node that a traced tensor stands for.
- the `unbacked_bindings` entry of `Node.meta`: whether a node decides a size.
"""

import torch
from torch._subclasses.functional_tensor import mb_unwrap_functional_tensor
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

from lazybwd._torch.fx import operators
from lazybwd._torch.fx.callees import home_of


def compute_early(tensor: torch.Tensor) -> None:
    """The light work that leads to it moves too. It passes no effect and no wait for a stream, which it might need."""
    mode = get_proxy_mode()
    slot = mode and get_proxy_slot(mb_unwrap_functional_tensor(tensor), mode.tracer, None)
    if not slot:
        return
    last: Node = slot.proxy.node  # type: ignore[union-attr]
    barriers = [node for node in last.graph.nodes if _is_a_barrier(node)]
    moving, stack = {last}, list(last.all_input_nodes)
    while stack:
        if (node := stack.pop()) not in moving and _is_light(node):
            moving.add(node)
            stack += node.all_input_nodes
    for node in sorted(moving):
        max([*node.all_input_nodes, *(each for each in barriers if each < node)]).append(node)


def _is_a_barrier(node: Node) -> bool:
    return node.op == "placeholder" or operators.must_run(node, {}) or home_of(node.target) == "torch.ops.streams"


def _is_light(node: Node) -> bool:
    """Random numbers must be drawn in their order, and a matmul is the body's own work."""
    is_fixed = operators.is_opaque(node) or operators.follows_autocast(node) or operators.rng_ops(node, {})
    return not (is_fixed or _is_a_barrier(node) or node.meta.get("unbacked_bindings"))
