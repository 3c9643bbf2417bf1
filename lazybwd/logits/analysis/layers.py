"""The wide linear layers of Dynamo's graph, and whether such a layer is large enough to be a head."""

import math
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Node

from lazybwd._torch.dynamo.probe import example, plain_spec
from lazybwd._torch.fx.nodes import pytorch_name
from lazybwd._torch.fx.symbols import expression, hint, is_same_size
from lazybwd.core.costs import Amount, HeadCost
from lazybwd.graph.work import bytes_of
from lazybwd.logits.analysis.examples import elements, is_exposed, is_tensor
from lazybwd.logits.recording.terms import Unsupported

LEAST_CLASSES, CLASSES_PER_FEATURE = 512, 2
"""A linear layer is wide if it has at least this many outputs in all, and this many per input feature."""

CLASSES_PER_FEATURE_WITHOUT_A_LOSS, CLASSES_PER_FEATURE_AT_A_BREAK = 4, 8
"""A layer that widens by no more than this is taken for part of an MLP, unless a loss shows that it is a head. The bar
is higher at a graph break, which may come in the middle of a gated MLP, which widens more."""

LEAST_LOGITS, DEVICE_LOGITS_FACTOR = 2 * 1024 * 1024, 32
"""Chunks and lazy logits need logits of this many bytes in float32. The factor for a GPU is an untimed estimate."""

IN_EAGER_FACTOR = 4
"""A reduction after the body takes a millisecond or two of Python, so it needs logits of this many times that size."""

ROWS_PER_FEATURE = 0.5
"""With fewer rows per input feature, a trained weight's gradient would be more than twice the size of the logits."""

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
        """None unless the node is a wide linear layer."""
        name = pytorch_name(node)
        if name not in ("linear", "matmul", "mm") or "out" in node.kwargs:
            return None
        given: dict[str, Any] = dict(zip(("input", "weight", "bias"), node.args)) | dict(node.kwargs)
        hidden, weight = given.get("input"), given.get("weight", given.get("other"))
        if not (is_tensor(node) and is_tensor(hidden) and is_tensor(weight) and example(weight).dim() == 2):
            return None
        classes, width = hint(example(node).shape[-1]), hint(example(hidden).shape[-1])
        if not (classes and width) or classes < max(LEAST_CLASSES, CLASSES_PER_FEATURE * width):
            return None
        return Linear(node, hidden, weight, name != "linear", given.get("bias"), width, classes)

    @property
    def fixed_classes(self) -> int | None:
        return self.classes if isinstance(expression(example(self.node).shape[-1]), int) else None

    def check(self, *, in_eager: bool = False) -> None:
        """Raises Unsupported unless the layer can be a head, and is large enough for that to pay."""
        if any(plain_spec(node) is None for node in (self.node, self.hidden, self.weight, self.bias or self.node)):
            raise Unsupported("it works on a tensor subclass, or under a torch.func transform")
        if not example(self.node).is_floating_point():
            raise Unsupported("its logits are complex or integers")
        if self.bias and not has_one_row(self.bias, self.node):
            raise Unsupported("its bias is not one number for each class")
        count = math.prod(example(self.node).shape[:-1])
        if (rows := hint(count)) is None:
            raise Unsupported("its number of rows depends on data")
        if not isinstance(count, int):
            rows = max(rows, DYNAMIC_ROWS, self.width)
        if example(self.node).is_meta or are_too_small(rows * self.classes, example(self.node), in_eager=in_eager):
            raise Unsupported(TOO_SMALL)
        if example(self.weight).requires_grad and rows < ROWS_PER_FEATURE * self.width:
            raise Unsupported("its weight's gradient would take more memory than its logits")

    def exposed(self, everything: bool = False) -> Exposed:
        """With `everything`, any tensor counts as exposed. Under autocast the matmul reads a copy, which is not."""
        factors, dtype = (self.hidden, self.weight), example(self.node).dtype
        return Exposed(*(example(factor).dtype == dtype and (everything or is_exposed(factor)) for factor in factors))

    def cost(self, is_differentiable: bool, *, has_loss: bool, is_returned: bool) -> HeadCost:
        gradients = sum(example(factor).requires_grad for factor in (self.hidden, self.weight)) * is_differentiable
        sizes = *example(self.node).shape, example(self.hidden).shape[-1]
        flops = Amount.of([(2, *map(expression, sizes))])
        return HeadCost(flops, bytes_of([self.node]), gradients, has_loss, is_returned)


def are_too_small(count: int, like: Tensor, *, in_eager: bool = False) -> bool:
    """For so many logits on the device of `like`. With `in_eager`, they would be reduced after the body."""
    return 4 * count < LEAST_LOGITS * (1 if like.is_cpu else DEVICE_LOGITS_FACTOR) * (
        IN_EAGER_FACTOR if in_eager else 1
    )


def has_one_row(bias: Node, logits: Node) -> bool:
    classes, shape = example(logits).shape[-1], example(bias).shape
    return bool(shape) and is_same_size(shape[-1], classes) and is_same_size(math.prod(shape), classes)


def linear_behind(node: object) -> Linear | None:
    """The wide layer that `node` is computed from. The walk follows every largest input."""
    for _ in range(_LONGEST_PATH):
        if not is_tensor(node) or (linear := Linear.of(node)):
            return linear if is_tensor(node) else None
        source = max(filter(is_tensor, node.all_input_nodes), key=elements, default=None)
        if source is None or elements(source) < elements(node) or pytorch_name(node) == "linear":
            return None
        node = source
    return None
