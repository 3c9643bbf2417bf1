"""The wide linear layers of Dynamo's graph, and whether one is large enough to go by chunks."""

import math
from typing import Any, NamedTuple

from torch.fx import Node

from lazybwd._torch.dynamo.probe import example
from lazybwd._torch.fx.callees import pytorch_name
from lazybwd._torch.fx.flops import bytes_of, work_of
from lazybwd._torch.fx.shapes import hint
from lazybwd.core.costs import Amount, HeadCost
from lazybwd.loss_head.steps import OtherForm, is_tensor
from lazybwd.planning import worth

_LONGEST_PATH = 32


class Linear(NamedTuple):
    node: Node
    hidden: Node
    weight: Node
    is_transposed: bool
    """Whether the classes are the weight's columns, as in `hidden @ weight`."""
    bias: Node | None
    width: int
    classes: int

    @staticmethod
    def of(node: Node) -> "Linear | None":
        """None unless it is wide."""
        name = pytorch_name(node)
        if name not in ("linear", "matmul", "mm") or "out" in node.kwargs:
            return None
        given: Any = dict(zip(("input", "weight", "bias"), node.args)) | dict(node.kwargs)
        hidden, weight = given.get("input"), given.get("weight", given.get("other"))
        if not (is_tensor(node) and is_tensor(hidden) and is_tensor(weight) and example(weight).dim() == 2):
            return None
        classes, width = hint(example(node).shape[-1]), hint(example(hidden).shape[-1])
        if not (classes and width) or classes < max(worth.LEAST_CLASSES, worth.CLASSES_PER_FEATURE * width):
            return None
        return Linear(node, hidden, weight, name != "linear", given.get("bias"), width, classes)

    def cost(self, is_differentiable: bool, *, has_loss: bool, is_returned: bool) -> HeadCost:
        gradients = sum(example(each).requires_grad for each in (self.hidden, self.weight)) * is_differentiable
        flops, logits = work_of([self.node], {}, ()).flops, Amount.of(bytes_of([self.node]))
        return HeadCost(flops, logits, gradients, has_loss, is_returned)


def elements(node: Node) -> int:
    return hint(example(node).numel()) or 0


def back_to_a_linear(loss: Node) -> tuple[Linear, list[Node]] | None:
    logits: Any = loss.args[0] if loss.args else loss.kwargs.get("input")
    return from_a_linear(logits) if is_tensor(logits) else None


def from_a_linear(node: Node) -> tuple[Linear, list[Node]] | None:
    """With the nodes after it, up to this one. It follows each node's largest input, whatever the node does."""
    nodes: list[Node] = []
    while not (linear := Linear.of(node)):
        source = max(filter(is_tensor, node.all_input_nodes), key=elements, default=None)
        if (
            source is None
            or elements(source) < elements(node)
            or len(nodes) > _LONGEST_PATH
            or pytorch_name(node) == "linear"
        ):
            return None
        nodes.insert(0, node)
        node = source
    return linear, nodes


def check_worth(linear: Linear) -> None:
    logits, width = example(linear.node), linear.width
    count = math.prod(logits.shape[:-1])
    if (rows := hint(count)) is None:
        raise OtherForm("its number of rows depends on data")
    factor = 1 if logits.is_cpu else worth.DEVICE_LOGITS_FACTOR
    if not isinstance(count, int):
        rows = max(rows, worth.DYNAMIC_ROWS, width)
    if logits.is_meta or 4 * rows * linear.classes < factor * worth.LEAST_LOGITS:
        raise OtherForm("its logits are too small for that to pay")
    if example(linear.weight).requires_grad and rows < worth.ROWS_PER_FEATURE * width:
        raise OtherForm("its weight's gradient would take more memory than its logits")
