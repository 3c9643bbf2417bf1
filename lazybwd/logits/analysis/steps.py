"""The path from a linear layer to its loss in Dynamo's graph, and the writes in place that would spoil it.

The version of a node's fake result counts how often the whole graph writes to it, through any view.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeGuard

import torch
from torch import Tensor
from torch.fx import Node

from lazybwd._torch.dynamo.probe import example, plain_spec, shares_memory, tensors_in
from lazybwd._torch.eager import engine
from lazybwd._torch.fx.nodes import pytorch_name
from lazybwd._torch.fx.symbols import is_same_size
from lazybwd.graph.operators import COPIES, SAME_VALUES, VIEWS, Kind, is_in_place, kind_of, operator_of
from lazybwd.logits.analysis.examples import Unsupported, is_simple, is_size, is_tensor, name_of, other_tensors
from lazybwd.logits.analysis.layers import Linear, has_one_row
from lazybwd.logits.chunked.kernel import CAPS

Scales = list[tuple[object, bool]]
"""Numbers or scalar tensors, each with whether it divides."""


class Step(NamedTuple):
    node: Node
    source: Node
    classes_before: int
    classes_after: int
    """The dimension that has the classes, in `source` and in `node`."""


@dataclass
class Path:
    """What has been done to the logits so far."""

    linear: Node
    biases: list[Node]
    steps: list[Step] = field(default_factory=list)
    scales: tuple[Scales, Scales] = field(default_factory=lambda: ([], []))
    """Before the cap, and after it."""
    cap: str | None = None
    is_normalised: bool = False
    slices_late: bool = False
    """Whether rows may be dropped after the cap or the softmax, whose backward then still reads them."""

    @property
    def nodes(self) -> list[Node]:
        return [self.linear, *(step.node for step in self.steps)]

    @property
    def classes_dim(self) -> int:
        return self.steps[-1].classes_after if self.steps else example(self.linear).dim() - 1

    def follow(self, node: Node) -> None:
        """`node` is the next on the way to the loss. May raise Unsupported."""
        source, kind, dim = self.nodes[-1], kind_of(node), self.classes_dim
        before, after = example(source), example(node)
        if plain_spec(node) is None or after.device != before.device:
            raise Unsupported(f"its logits go through {name_of(node)}, which changes their type or device")
        if not after.is_floating_point() or torch.promote_types(before.dtype, after.dtype) != after.dtype:
            raise Unsupported(f"its logits are rounded to {after.dtype}")
        if (before.grad_fn is None) != (after.grad_fn is None):
            raise Unsupported(f"a gradient begins or ends at {name_of(node)}")
        found: int | None = dim
        if kind is Kind.RESHAPE or kind in VIEWS:
            found = _moved_to(node, source, dim)
            self.slices_late |= kind is Kind.SLICE and bool(self.cap or self.is_normalised)
        elif not (node.args[:1] == (source,) if kind in COPIES else self._changes_values(node, source)):
            found = None
        if found is None:
            raise Unsupported(f"its logits go through {name_of(node)}")
        self.steps.append(Step(node, source, dim, found))

    def _changes_values(self, node: Node, source: Node) -> bool:
        """Whether the node changes the values in a way that the kernel knows. The change is then noted."""
        name, kind, value = operator_of(node), kind_of(node), example(node)
        if pytorch_name(node) == "log_softmax":
            dim = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim")
            self.is_normalised = isinstance(dim, int) and dim % value.dim() == self.classes_dim
            return self.is_normalised
        if self.is_normalised or node.kwargs or value.dim() != example(source).dim():
            return False
        if name in CAPS and not self.cap:
            self.cap = name
            return True
        if len(node.args) != 2 or node.args.count(source) != 1:
            return False
        other = node.args[1 - node.args.index(source)]
        if kind is Kind.SUM and self._is_a_bias(other, source):
            self.biases.append(other)
            return True
        if kind is Kind.PRODUCT or (kind is Kind.QUOTIENT and node.args[0] is source):
            self.scales[bool(self.cap)].append((other, kind is Kind.QUOTIENT))
            return not is_tensor(other) or not (example(other).dim() or example(other).requires_grad)
        return False

    def _is_a_bias(self, other: object, source: Node) -> TypeGuard[Node]:
        if not is_tensor(other) or self.cap or self.scales[0] or self.classes_dim != example(source).dim() - 1:
            return False
        return has_one_row(other, source)


def _moved_to(node: Node, source: Node, dim: int) -> int | None:
    """Where a view or a reshape puts the classes. None unless it keeps each row whole, and repeats none."""
    before, after, name = example(source), example(node), operator_of(node)
    if node.args[:1] != (source,) or other_tensors(node, source) or before.dtype != after.dtype:
        return None
    if kind_of(node) is Kind.RESHAPE:
        if node.kwargs and name != "flatten":
            return None
        inner = math.prod(before.shape[dim + 1 :])
        dims = [new for new in range(after.dim()) if is_same_size(math.prod(after.shape[new + 1 :]), inner)]
    elif shares_memory(before, after):
        dims = [new for new in range(after.dim()) if is_same_size(after.stride(new), before.stride(dim))]
    else:
        return None
    return next((new for new in dims if is_same_size(after.shape[new], before.shape[dim])), None)


def check_unchanged(linear: Linear, path: Path, target: Node, loss: Node, result: Node) -> None:
    """The chunks run only at `result`, and from a formula in place of the path, so they would miss a write before."""
    writers = [node for node in path.nodes if is_in_place(node)]
    for node in path.nodes:
        own = [writer for writer in writers if shares_memory(example(writer), example(node))]
        is_read_before = own and node < own[-1] and sum(not is_size(user) for user in node.users) > 1
        if is_read_before or engine.version(example(node)) > len(own):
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
        if aliases and (is_unseen or any(map(engine.version, aliases))):
            return True
    return False


def _aliases_among(nodes: Sequence[Node], operand: Node) -> list[Tensor]:
    """The results of `nodes` that share the operand's memory."""
    results = (tensor for node in nodes for tensor in tensors_in(example(node)))
    return [tensor for tensor in results if shares_memory(tensor, example(operand))]
