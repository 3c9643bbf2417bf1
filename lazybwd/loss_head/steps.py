"""Reads the nodes of Dynamo's graph that lead from a linear layer to its loss, one at a time."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from lazybwd._torch.dynamo import probe
from lazybwd._torch.dynamo.probe import example, name_of
from lazybwd._torch.fx.callees import pytorch_name
from lazybwd._torch.fx.shapes import is_same_size
from lazybwd.loss_head.kernel import CAPS

RESHAPES = {"view": "reshape", "reshape": "reshape", "flatten": "flatten"}
VIEWS = {"transpose", "swapaxes", "swapdims", "permute", "movedim", "moveaxis", "t", "T", "mT", "getattr"}
_SLICES = {"getitem", "narrow", "select"}
VIEWS |= {*_SLICES, "squeeze", "unsqueeze"}
COPIES = {"contiguous", "clone", "float", "double", "to", "type", "type_as"}
PRODUCTS = {"mul", "imul", "mul_", "multiply"}
QUOTIENTS = {"truediv", "itruediv", "div", "div_", "divide", "true_divide"}
_SIZES = ("size", "sym_size", "numel", "sym_numel", "dim")
SUMS = {"add", "iadd", "add_"}


class OtherForm(Exception):
    """The message says why the head is not computed by chunks."""


class Step(NamedTuple):
    node: Node
    source: Node
    classes_before: int
    classes_after: int
    """The dimension that has the classes."""


def is_in_place(node: Node) -> bool:
    return pytorch_name(node) in ("imul", "itruediv", "iadd") or pytorch_name(node).endswith("_")


def is_size(node: Node) -> bool:
    """Whether it asks only for its input's shape."""
    return pytorch_name(node) in _SIZES or (pytorch_name(node), node.args[1:]) == ("getattr", ("shape",))


def is_tensor(value: Any) -> bool:
    return isinstance(value, Node) and isinstance(example(value), torch.Tensor)


@dataclass
class Path:
    """What has been done to the logits so far."""

    linear: Node
    biases: list[Node]
    steps: list[Step] = field(default_factory=list)
    scales: tuple[list[tuple[Any, bool]], list[tuple[Any, bool]]] = field(default_factory=lambda: ([], []))
    """The factors before the cap and after it, each with whether it divides."""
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
        """`node` is the next on the way to the loss. May raise OtherForm."""
        source, name, dim = self.nodes[-1], pytorch_name(node), self.classes_dim
        before, after = example(source), example(node)
        if probe.plain_spec(node) is None or after.device != before.device:
            raise OtherForm(f"its logits go through {name_of(node)}, which changes their type or device")
        if not after.is_floating_point() or torch.promote_types(before.dtype, after.dtype) != after.dtype:
            raise OtherForm(f"its logits are rounded to {after.dtype}")
        if (before.grad_fn is None) != (after.grad_fn is None):
            raise OtherForm(f"a gradient begins or ends at {name_of(node)}")
        found: int | None = dim
        if name in RESHAPES or name in VIEWS:
            found = _moved_to(node, source, dim)
            self.slices_late |= name in _SLICES and bool(self.cap or self.is_normalised)
        elif not (node.args[:1] == (source,) if name in COPIES else self._changes_values(node, source)):
            found = None
        if found is None:
            raise OtherForm(f"its logits go through {name_of(node)}")
        self.steps.append(Step(node, source, dim, found))

    def _changes_values(self, node: Node, source: Node) -> bool:
        """Whether it does so in a way that the kernel knows."""
        name, value = pytorch_name(node), example(node)
        if name == "log_softmax":
            dim = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim")
            self.is_normalised = isinstance(dim, int) and dim % value.dim() == self.classes_dim
            return self.is_normalised
        if self.is_normalised or node.kwargs or value.dim() != example(source).dim():
            return False
        if name.rstrip("_") in CAPS and not self.cap:
            self.cap = name.rstrip("_")
            return True
        if len(node.args) != 2 or node.args.count(source) != 1:
            return False
        other: Any = node.args[1 - node.args.index(source)]
        if name in SUMS and self._is_a_bias(other, source):
            self.biases.append(other)
            return True
        if name in PRODUCTS or (name in QUOTIENTS and node.args[0] is source):
            self.scales[bool(self.cap)].append((other, name in QUOTIENTS))
            return not is_tensor(other) or not (example(other).dim() or example(other).requires_grad)
        return False

    def _is_a_bias(self, other: Any, source: Node) -> bool:
        if not is_tensor(other) or self.cap or self.scales[0] or self.classes_dim != example(source).dim() - 1:
            return False
        return has_one_row(other, source)


def has_one_row(bias: Node, logits: Node) -> bool:
    classes, shape = example(logits).shape[-1], example(bias).shape
    return bool(shape) and is_same_size(shape[-1], classes) and is_same_size(math.prod(shape), classes)


def _moved_to(node: Node, source: Node, dim: int) -> int | None:
    """Where a view or a reshape puts the classes. None unless it keeps each row whole, and repeats none."""
    before, after, name = example(source), example(node), pytorch_name(node)
    others = [each for each in node.all_input_nodes if each is not source]
    if node.args[:1] != (source,) or any(map(is_tensor, others)) or before.dtype != after.dtype:
        return None
    if name in RESHAPES:
        if node.kwargs and name != "flatten":
            return None
        inner = math.prod(before.shape[dim + 1 :])
        dims = [each for each in range(after.dim()) if is_same_size(math.prod(after.shape[each + 1 :]), inner)]
    elif probe.shares_memory(before, after):
        dims = [each for each in range(after.dim()) if is_same_size(after.stride(each), before.stride(dim))]
    else:
        return None
    return next((each for each in dims if is_same_size(after.shape[each], before.shape[dim])), None)
