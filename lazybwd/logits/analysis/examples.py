"""Questions about the nodes of Dynamo's graph, answered from the fake results that they were traced with."""

from typing import TypeGuard

import torch
from torch.fx import Node

from lazybwd._torch.dynamo.probe import example, shares_memory, tensors_in
from lazybwd._torch.fx.nodes import is_higher_order, named_with_its_line
from lazybwd._torch.fx.symbols import hint
from lazybwd.graph.operators import Kind, any_overload_has, kind_of, operator_of


def is_tensor(value: object) -> TypeGuard[Node]:
    return isinstance(value, Node) and isinstance(example(value), torch.Tensor)


def other_tensors(node: Node, source: Node) -> list[Node]:
    """The node's tensor inputs, except `source`."""
    return [operand for operand in node.all_input_nodes if operand is not source and is_tensor(operand)]


def is_size(node: Node) -> bool:
    return kind_of(node) is Kind.SIZE


def elements(node: Node) -> int:
    """The count in the call being traced, or zero if it depends on data."""
    return hint(example(node).numel()) or 0


def has_history(node: Node) -> bool:
    return any(tensor.grad_fn is not None for tensor in tensors_in(example(node)))


def name_of(node: Node) -> str:
    """Only for messages. To tell which operator a node calls, use `operator_of`."""
    return str(getattr(node.target, "__name__", node.target)) if node.op.startswith("call") else ""


def with_its_line(node: Node) -> str:
    return named_with_its_line(node, name_of(node))


def is_an_assignment(node: Node) -> bool:
    return operator_of(node) == "setitem"


def is_simple(node: Node) -> bool:
    """Whether the node calls a PyTorch operator that returns something, and has no subgraph and no randomness."""
    name = operator_of(node)
    if not name or example(node) is None or is_higher_order(node):
        return False
    is_random = any_overload_has(node, torch.Tag.nondeterministic_seeded)
    return not (is_random or "dropout" in name or name == "gumbel_softmax")  # Python functions have no tags.


def is_exposed(node: Node) -> bool:
    """Whether the user can reach that tensor's memory, through an input or an output of the graph."""
    ends = [*node.graph.find_nodes(op="placeholder"), *node.graph.output_node().all_input_nodes]
    return any(shares_memory(example(node), example(end)) for end in ends if is_tensor(end))
