"""The writes in place in Dynamo's graph that an operator would miss if it ran later than it is written.

The version of a node's fake result counts how often the whole graph writes to it, through any view.
"""

from collections.abc import Iterator, Sequence

from torch import Tensor
from torch.fx import Node

from lazybwd._torch.dynamo.probe import example, shares_memory, tensors_in
from lazybwd._torch.eager import engine
from lazybwd.graph.operators import SAME_VALUES, is_in_place, kind_of
from lazybwd.logits.analysis.examples import is_an_assignment, is_simple


def is_written_between(first: Node, last: Node, operand: Node, without: Sequence[Node]) -> bool:
    """Whether any node between the two, but those `without`, may write to the operand's memory."""
    return _may_be_written(operand, [node for node in _between(first, last) if node not in without])


def is_written_from(first: Node, operand: Node) -> bool:
    """Whether `first` or a later node may write to the operand's memory."""
    nodes = (first, *_between(first, first.graph.output_node()))
    users = [node for node in nodes if _aliases_among(node.all_input_nodes, operand)]
    return _may_be_written(operand, [node for node in users if not _only_reads(node, operand)])


def _only_reads(node: Node, operand: Node) -> bool:
    """An operator that writes also returns the memory that it wrote to, as `relu(inplace=True)` does."""
    if is_an_assignment(node) or (is_simple(node) and is_in_place(node)):
        return not _aliases_among(node.all_input_nodes[:1], operand)
    if not is_simple(node):
        return False
    return kind_of(node) in SAME_VALUES or not _aliases_among([node], operand)


def _between(first: Node, last: Node) -> Iterator[Node]:
    while first is not last and (first := first.next) is not last:
        yield first


def _may_be_written(operand: Node, nodes: Sequence[Node]) -> bool:
    """Neither a Triton kernel, which returns nothing, nor the operator for `x.data = y` need move a version."""
    for node in nodes:
        aliases = _aliases_among(node.all_input_nodes, operand)
        is_unseen = example(node) is None or (is_in_place(node) and node.args[:1] == (operand,))
        if aliases and (is_unseen or any(map(engine.version, aliases))):
            return True
    return False


def _aliases_among(nodes: Sequence[Node], operand: Node) -> list[Tensor]:
    """The results of `nodes` that share the operand's memory."""
    results = (tensor for node in nodes for tensor in tensors_in(example(node)))
    return [tensor for tensor in results if shares_memory(tensor, example(operand))]
