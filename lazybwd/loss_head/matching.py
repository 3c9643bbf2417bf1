"""Finds the heads in Dynamo's graph: each a wide linear layer whose logits go into a cross-entropy."""

import inspect
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node

from lazybwd._torch.dynamo import frame, probe
from lazybwd._torch.dynamo.probe import example, name_of
from lazybwd._torch.fx.shapes import hint
from lazybwd.core.records import RegionRecord
from lazybwd.core.signature import mask_of
from lazybwd.cut.joint_graph import ancestors
from lazybwd.loss_head import steps
from lazybwd.loss_head.steps import OtherForm, Path, is_tensor
from lazybwd.planning import worth

_LOSSES = (F.cross_entropy, F.nll_loss)
_SOFTMAXES = ("log_softmax", "logsumexp")
_SIZES = ("size", "sym_size", "numel", "sym_numel", "dim")
_LINEAR_IN_LOSSES = {*steps.RESHAPES, *steps.COPIES, *steps.PRODUCTS, *steps.QUOTIENTS, "sum", "mean", "neg"}
_LONGEST_PATH = 32
_MLP_FACTOR = 4
"""Without a loss, a layer that widens by no more than this is taken for a part of an MLP."""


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
        name = name_of(node)
        if name not in ("linear", "matmul", "mm") or node.op == "placeholder" or "out" in node.kwargs:
            return None
        given: Any = dict(zip(("input", "weight", "bias"), node.args)) | dict(node.kwargs)
        hidden, weight = given.get("input"), given.get("weight", given.get("other"))
        if not (is_tensor(node) and is_tensor(hidden) and is_tensor(weight) and example(weight).dim() == 2):
            return None
        classes, width = hint(example(node).shape[-1]), hint(example(hidden).shape[-1])
        if not (classes and width) or classes < max(worth.LEAST_CLASSES, worth.CLASSES_PER_FEATURE * width):
            return None
        return Linear(node, hidden, weight, name != "linear", given.get("bias"), width, classes)


@dataclass(frozen=True, eq=False)
class Head:
    name: str
    linear: Linear
    path: Path
    loss: Node
    arguments: dict[str, Any]
    """Those of the loss, by name."""
    summing: list[Node]
    """The nodes that make one weighted sum of unreduced losses, if that is all that becomes of them."""
    readers: set[Node]
    """All else that is computed from the logits."""
    logit_outputs: int
    """A bit for each output that needs the logits."""
    loss_outputs: int
    """And for each that needs the loss."""

    @property
    def result(self) -> Node:
        return self.summing[-1] if self.summing else self.loss

    @property
    def is_differentiable(self) -> bool:
        return example(self.loss).grad_fn is not None


def find_heads(module: GraphModule, record: RegionRecord) -> list[Head]:
    """The record is told why a wide layer under a softmax is none."""
    heads, reasons = list[Head](), dict[str, str]()
    names = dict(zip(module.graph.find_nodes(op="placeholder"), record.inputs))

    def name_for(linear: Linear) -> str:
        return next((names[each] for each in sorted(ancestors([linear.weight])) if each in names), "a linear layer")

    for node in module.graph.nodes:
        if (node.target in _LOSSES or name_of(node) in _SOFTMAXES) and (found := _back_to_a_linear(node)):
            linear, nodes = found
            name = name_for(linear)
            if node.target not in _LOSSES:
                reasons.setdefault(name, f"its {name_of(node)} goes into no nll_loss")
                continue
            try:
                heads.append(_head(module, name, linear, nodes, node))
            except OtherForm as reason:
                reasons[name] = str(reason)
    for linear in returned_logits(module):
        if linear.classes > _MLP_FACTOR * linear.width:
            reasons.setdefault(name_for(linear), "its logits leave the region before any loss")
    for name, why in reasons.items():
        if all(head.name != name for head in heads):
            record.note_not_chunked(why, name)
    return heads


def returned_logits(module: GraphModule) -> list[Linear]:
    """The wide layers whose results are returned."""
    return [found[0] for node in frame.outputs_of(module) if is_tensor(node) and (found := _from_a_linear(node))]


def _size(node: Node) -> int:
    return hint(example(node).numel()) or 0


def _back_to_a_linear(loss: Node) -> tuple[Linear, list[Node]] | None:
    logits: Any = loss.args[0] if loss.args else loss.kwargs.get("input")
    return _from_a_linear(logits) if is_tensor(logits) else None


def _from_a_linear(node: Node) -> tuple[Linear, list[Node]] | None:
    """With the nodes after it, up to this one. It follows each node's largest input, whatever the node does."""
    nodes: list[Node] = []
    while not (linear := Linear.of(node)):
        source = max(filter(is_tensor, node.all_input_nodes), key=_size, default=None)
        if source is None or _size(source) < _size(node) or len(nodes) > _LONGEST_PATH or name_of(node) == "linear":
            return None
        nodes.insert(0, node)
        node = source
    return linear, nodes


def _head(module: GraphModule, name: str, linear: Linear, nodes: list[Node], loss: Node) -> Head:
    path = Path(linear.node, [linear.bias] if linear.bias else [])
    arguments = _arguments_of(loss)
    operands = [linear.hidden, linear.weight, *path.biases, arguments["target"]]
    if any(probe.plain_spec(each) is None for each in (linear.node, loss, *operands)):
        raise OtherForm("it works on a tensor subclass, or under a torch.func transform")
    if any(each.target is torch.autograd.grad for each in module.graph.nodes):
        raise OtherForm("the region calls autograd.grad")
    if linear.bias and not steps.has_one_row(linear.bias, linear.node):
        raise OtherForm("its bias is not one number for each class")
    _check_worth(linear)
    for node in nodes:
        path.follow(node)
    if loss.target is F.nll_loss and not path.is_normalised:
        raise OtherForm("its nll_loss follows no log_softmax")
    if path.classes_dim != 1:
        raise OtherForm("the classes of its loss are not the layer's outputs")
    if (example(linear.node).grad_fn is None) != (example(loss).grad_fn is None):
        raise OtherForm("a gradient ends at its loss")
    summing = _summing(loss) if arguments["reduction"] == "none" and example(loss).grad_fn else []
    result, own = [loss, *summing][-1], {*path.nodes, loss}
    readers = descendants(user for node in path.nodes for user in node.users if user not in own and not is_size(user))
    after = descendants([result])
    outputs = frame.outputs_of(module)
    returned = ancestors(each for each in outputs if isinstance(each, Node))
    if shared := (readers & {loss, *summing, *after}) | (readers - returned):
        first = min(each for each in ancestors(shared) & readers if not each.all_input_nodes or _reads(each, path))
        raise OtherForm(f"its logits also go into {name_of(first)}")
    _check_unchanged(linear, path, arguments["target"], loss, result)
    logit_outputs = mask_of(i for i, each in enumerate(outputs) if each in readers or each in path.nodes)
    loss_outputs = mask_of(i for i, each in enumerate(outputs) if each in after)
    return Head(name, linear, path, loss, arguments, summing, readers, logit_outputs, loss_outputs)


def _reads(node: Node, path: Path) -> bool:
    return any(each in path.nodes for each in node.all_input_nodes)


def is_size(node: Node) -> bool:
    """Whether it asks only for its input's shape."""
    return name_of(node).partition(".")[0] in _SIZES or (name_of(node), node.args[1:]) == ("getattr", ("shape",))


def descendants(nodes: Iterable[Node]) -> set[Node]:
    """With `nodes` themselves, and without the graph's output node."""
    found, stack = set[Node](), list(nodes)
    while stack:
        if (node := stack.pop()) not in found and node.op != "output":
            found.add(node)
            stack += node.users
    return found


def _arguments_of(loss: Node) -> dict[str, Any]:
    bound = inspect.signature(loss.target).bind(*loss.args, **loss.kwargs)  # type: ignore[arg-type]
    bound.apply_defaults()
    arguments = {"label_smoothing": 0.0, **bound.arguments}
    if arguments["weight"] is not None:
        raise OtherForm("its loss has a weight for each class")
    if not is_tensor(arguments["target"]) or example(arguments["target"]).is_floating_point():
        raise OtherForm("its targets are probabilities")
    if example(arguments["target"]).dtype is not torch.int64:
        raise OtherForm(f"its targets are {example(arguments['target']).dtype}")
    if (arguments["size_average"], arguments["reduce"]) != (None, None):
        raise OtherForm("its loss is given size_average or reduce")
    if arguments["reduction"] not in ("mean", "sum", "none"):
        raise OtherForm(f"its reduction is {arguments['reduction']}")
    if isinstance(arguments["label_smoothing"], Node) or not 0 <= arguments["label_smoothing"] <= 1:
        raise OtherForm("its label smoothing is no constant from 0 to 1")
    return arguments


def _check_worth(linear: Linear) -> None:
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


def _summing(losses: Node) -> list[Node]:
    nodes = [losses]
    while example(nodes[-1]).dim():
        source, *_ = users = list(nodes[-1].users)
        if len(users) != 1 or not _is_linear_in(source, nodes[-1]):
            return []
        nodes.append(source)
    return nodes[1:]


def _is_linear_in(node: Node, source: Node) -> bool:
    name = name_of(node)
    if name not in _LINEAR_IN_LOSSES or steps.is_in_place(node) or not is_tensor(node) or node.args.count(source) != 1:
        return False
    if not (name in steps.PRODUCTS or node.args[0] is source) or node.kwargs.keys() - {"dim", "keepdim", "dtype"}:
        return False
    others = [each for each in node.all_input_nodes if each is not source and is_tensor(each)]
    is_constant = not any(example(each).requires_grad for each in others)
    value = example(node)
    return is_constant and value.grad_fn is not None and value.device == example(source).device


def _check_unchanged(linear: Linear, path: Path, target: Node, loss: Node, result: Node) -> None:
    """The chunks run at the `result`, and from the path's formula. No write in between may go unnoticed."""
    writers = [node for node in path.nodes if steps.is_in_place(node)]
    for node in path.nodes:
        own = [each for each in writers if probe.shares_memory(example(each), example(node))]
        is_read_before = own and node < own[-1] and sum(not is_size(user) for user in node.users) > 1
        if is_read_before or probe.times_written(example(node)) > len(own):
            raise OtherForm("its logits are changed in place")
    factors = [factor for each in path.scales for factor, _ in each if is_tensor(factor)]
    operands = [(each, linear.node) for each in (linear.hidden, linear.weight, *path.biases, *factors)]
    for operand, start in [*operands, (target, loss)]:
        between = [node for node in _between(max(start, operand), result) if node not in path.nodes]
        if _may_be_written(operand, between):
            raise OtherForm("one of its inputs may be changed in place before the loss")


def _between(first: Node, last: Node) -> Iterator[Node]:
    while first is not last and (first := first.next) is not last:
        yield first


def _may_be_written(operand: Node, nodes: Sequence[Node]) -> bool:
    taken = (tensor for node in nodes for each in node.all_input_nodes for tensor in probe.tensors_in(example(each)))
    return any(probe.shares_memory(each, example(operand)) and probe.times_written(each) for each in taken)
