"""Makes sure that nothing which a head reads is changed in place before the head has read it."""

from collections.abc import Iterator, Sequence

from torch import Tensor
from torch.fx import Node

from lazybwd._torch.dynamo import probe
from lazybwd._torch.dynamo.probe import example
from lazybwd.graph.kinds import SAME_VALUES, is_in_place, kind_of
from lazybwd.logits.analysis.examples import Unsupported, is_simple, is_size, is_tensor
from lazybwd.logits.analysis.layers import Linear
from lazybwd.logits.analysis.steps import Path


def check_unchanged(linear: Linear, path: Path, target: Node, loss: Node, result: Node) -> None:
    """The chunks run only at `result`, and from a formula in place of the path, so they would miss a write before."""
    writers = [node for node in path.nodes if is_in_place(node)]
    for node in path.nodes:
        own = [writer for writer in writers if probe.shares_memory(example(writer), example(node))]
        is_read_before = own and node < own[-1] and sum(not is_size(user) for user in node.users) > 1
        if is_read_before or probe.times_written(example(node)) > len(own):
            raise Unsupported("its logits are changed in place")
    factors = [factor for scales in path.scales for factor, _ in scales if is_tensor(factor)]
    operands = [(operand, linear.node) for operand in (linear.hidden, linear.weight, *path.biases, *factors)]
    for operand, start in [*operands, (target, loss)]:
        between = [node for node in _between(max(start, operand), result) if node not in path.nodes]
        if _may_be_written(operand, between):
            raise Unsupported("one of its inputs may be changed in place before the loss")


def is_written_from(first: Node, operand: Node) -> bool:
    """Whether `first` or a later node may write to the operand's memory."""
    nodes = (first, *_between(first, first.graph.output_node()))
    users = [node for node in nodes if _aliases_among(node.all_input_nodes, operand)]
    return _may_be_written(operand, [node for node in users if not _only_reads(node, operand)])


def _only_reads(node: Node, operand: Node) -> bool:
    """An operator that writes also returns the memory that it wrote to, as `relu(inplace=True)` does."""
    if not is_simple(node) or is_in_place(node):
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
        if aliases and (is_unseen or any(map(probe.times_written, aliases))):
            return True
    return False


def _aliases_among(nodes: Sequence[Node], operand: Node) -> list[Tensor]:
    """The results of `nodes` that share the operand's memory."""
    results = (tensor for node in nodes for tensor in probe.tensors_in(example(node)))
    return [tensor for tensor in results if probe.shares_memory(tensor, example(operand))]
