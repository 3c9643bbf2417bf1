"""The wide linear layers of Dynamo's graph, and whether one is large enough to go by chunks."""

import math
from typing import Any, NamedTuple

from torch.fx import Node

from lazybwd._torch.dynamo.probe import example
from lazybwd._torch.fx.callees import pytorch_name
from lazybwd._torch.fx.symbols import expression, hint, is_same_size
from lazybwd.core.costs import Amount, HeadCost
from lazybwd.graph.work import bytes_of
from lazybwd.logits.analysis.examples import Unsupported, elements, is_exposed, is_tensor

LEAST_CLASSES, CLASSES_PER_FEATURE = 512, 2
"""A linear layer is wide if it has so many outputs, and so many for each of its inputs."""

CLASSES_PER_FEATURE_WITHOUT_A_LOSS, CLASSES_PER_FEATURE_AT_A_BREAK = 4, 8
"""One that widens by no more than this is taken for a part of an MLP, unless a loss shows that it is a head. A graph
break may come in the middle of a gated MLP, which is wider."""

LEAST_LOGITS, DEVICE_LOGITS_FACTOR = 2 * 1024 * 1024, 32
"""A head goes by chunks, and its logits are lazy, if they take this much in float32. On a GPU, so many times more,
which is an estimate that has not been timed."""

ROWS_PER_FEATURE = 0.5
"""With fewer rows for each of its inputs, a trained head's gradient would be more than twice the size of its logits."""

DYNAMIC_ROWS = 1024
"""A dynamic number of rows is taken to reach this."""


TOO_SMALL = "its logits are too small for that to pay"
_LONGEST_PATH = 32


class Exposed(NamedTuple):
    """Which factors of the matmul somebody else may write to."""

    hidden: bool
    weight: bool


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
        if not (classes and width) or classes < max(LEAST_CLASSES, CLASSES_PER_FEATURE * width):
            return None
        return Linear(node, hidden, weight, name != "linear", given.get("bias"), width, classes)

    def is_too_small(self, rows: int, classes: int) -> bool:
        return 4 * rows * classes < LEAST_LOGITS * (1 if example(self.node).is_cpu else DEVICE_LOGITS_FACTOR)

    def check(self) -> None:
        """Raises Unsupported unless the layer can be a head, and is large enough for that to pay."""
        if self.bias and not has_one_row(self.bias, self.node):
            raise Unsupported("its bias is not one number for each class")
        count = math.prod(example(self.node).shape[:-1])
        if (rows := hint(count)) is None:
            raise Unsupported("its number of rows depends on data")
        if not isinstance(count, int):
            rows = max(rows, DYNAMIC_ROWS, self.width)
        if example(self.node).is_meta or self.is_too_small(rows, self.classes):
            raise Unsupported(TOO_SMALL)
        if example(self.weight).requires_grad and rows < ROWS_PER_FEATURE * self.width:
            raise Unsupported("its weight's gradient would take more memory than its logits")

    def exposed(self, everything: bool = False) -> Exposed:
        """With `everything`, any tensor counts as exposed. Under autocast the matmul reads a copy, which is not."""
        factors, dtype = (self.hidden, self.weight), example(self.node).dtype
        return Exposed(*(example(factor).dtype == dtype and (everything or is_exposed(factor)) for factor in factors))

    def cost(self, is_differentiable: bool, *, has_loss: bool, is_returned: bool) -> HeadCost:
        gradients = sum(example(each).requires_grad for each in (self.hidden, self.weight)) * is_differentiable
        sizes = *example(self.node).shape, example(self.hidden).shape[-1]
        return HeadCost(
            Amount.of([(2, *map(expression, sizes))]), bytes_of([self.node]), gradients, has_loss, is_returned
        )


def has_one_row(bias: Node, logits: Node) -> bool:
    classes, shape = example(logits).shape[-1], example(bias).shape
    return bool(shape) and is_same_size(shape[-1], classes) and is_same_size(math.prod(shape), classes)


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
