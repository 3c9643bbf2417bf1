"""Finds the heads in Dynamo's graph: each a wide linear layer whose logits go into a cross-entropy."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node

from lazybwd._torch.dynamo import frame, probe
from lazybwd._torch.dynamo.probe import example, name_of
from lazybwd._torch.fx.callees import home_of, pytorch_name
from lazybwd._torch.fx.shapes import hint
from lazybwd.core.costs import HeadCost
from lazybwd.core.records import RegionRecord
from lazybwd.cut.joint_graph import ancestors
from lazybwd.loss_head import steps
from lazybwd.loss_head.layers import Linear, back_to_a_linear, check_worth, from_a_linear
from lazybwd.loss_head.losses import arguments_of, summing_of
from lazybwd.loss_head.steps import OtherForm, Path, is_size, is_tensor
from lazybwd.loss_head.writes import check_unchanged
from lazybwd.planning import worth

_LOSSES = ("cross_entropy", "nll_loss")
_SOFTMAXES = ("log_softmax", "logsumexp")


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
    why_whole: str
    """If an output needs its logits: why they are computed, unless they can be lazy."""

    @property
    def is_returned(self) -> bool:
        return bool(self.why_whole)

    @property
    def result(self) -> Node:
        return self.summing[-1] if self.summing else self.loss

    @property
    def is_late(self) -> bool:
        """Whether its weight's gradient needs each row's tangent."""
        is_trained = any(example(each).requires_grad for each in (self.linear.weight, *self.path.biases))
        return self.is_differentiable and is_trained and self.arguments["reduction"] == "none" and not self.summing

    @property
    def is_differentiable(self) -> bool:
        return example(self.loss).grad_fn is not None

    @property
    def has_few_rows(self) -> bool:
        """Whether its logits were no larger than its weight, in the call that was traced."""
        return self._rows <= self.linear.width

    @property
    def is_one_chunk(self) -> bool:
        """Whether its bfloat16 logits were no larger than a float32 sum over chunks of its weight's gradient."""
        linear = self.linear
        is_bfloat16 = example(linear.weight).dtype == example(linear.node).dtype == torch.bfloat16
        is_trained = self.is_differentiable and example(linear.weight).requires_grad
        return is_bfloat16 and is_trained and self._rows <= 2 * linear.width

    @property
    def _rows(self) -> float:
        return hint(example(self.arguments["target"]).numel()) or math.inf

    @property
    def cost(self) -> HeadCost:
        return self.linear.cost(self.is_differentiable, has_loss=True, is_returned=self.is_returned)


def find_heads(module: GraphModule, record: RegionRecord, cudagraphs: bool) -> list[Head]:
    """The record is told why a wide layer under a softmax is none."""
    heads, reasons = list[Head](), dict[str, str]()
    names = dict(zip(module.graph.find_nodes(op="placeholder"), record.inputs))

    def name_for(linear: Linear) -> str:
        return next((names[each] for each in sorted(ancestors([linear.weight])) if each in names), "a linear layer")

    for node in module.graph.nodes:
        if (_is_a_loss(node) or pytorch_name(node) in _SOFTMAXES) and (found := back_to_a_linear(node)):
            linear, nodes = found
            name = name_for(linear)
            if not _is_a_loss(node):
                reasons.setdefault(name, f"its {name_of(node)} goes into no nll_loss")
                continue
            try:
                head = _head(module, name, linear, nodes, node)
                if cudagraphs and head.is_late:
                    raise OtherForm("its losses are not summed, and a CUDA graph would compute all its logits twice")
                heads.append(head)
            except OtherForm as reason:
                reasons[name] = str(reason)
    for node in frame.outputs_of(module):
        found = from_a_linear(node) if is_tensor(node) else None
        if found and found[0].classes > worth.CLASSES_PER_FEATURE_WITHOUT_A_LOSS * found[0].width:
            reasons.setdefault(name_for(found[0]), "its logits leave the region before any loss")
    for name, why in reasons.items():
        if all(head.name != name for head in heads):
            record.note_not_chunked(why, name)
    return heads


def _is_a_loss(node: Node) -> bool:
    """ATen has an `nll_loss` too, which takes other arguments."""
    return pytorch_name(node) in _LOSSES and home_of(node.target) == "torch.nn.functional"


def _head(module: GraphModule, name: str, linear: Linear, nodes: list[Node], loss: Node) -> Head:
    path = Path(linear.node, [linear.bias] if linear.bias else [])
    arguments = arguments_of(loss)
    operands = [linear.hidden, linear.weight, *path.biases, arguments["target"]]
    if any(probe.plain_spec(each) is None for each in (linear.node, loss, *operands)):
        raise OtherForm("it works on a tensor subclass, or under a torch.func transform")
    if any(each.target is torch.autograd.grad for each in module.graph.nodes):
        raise OtherForm("the region calls autograd.grad")
    if linear.bias and not steps.has_one_row(linear.bias, linear.node):
        raise OtherForm("its bias is not one number for each class")
    check_worth(linear)
    for node in nodes:
        path.follow(node)
    if pytorch_name(loss) == "nll_loss" and not path.is_normalised:
        raise OtherForm("its nll_loss follows no log_softmax")
    if path.classes_dim != 1:
        raise OtherForm("the classes of its loss are not the layer's outputs")
    if (example(linear.node).grad_fn is None) != (example(loss).grad_fn is None):
        raise OtherForm("a gradient ends at its loss")
    summing = summing_of(loss) if arguments["reduction"] == "none" and example(loss).grad_fn else []
    result, own = [loss, *summing][-1], {*path.nodes, loss}
    readers = descendants(user for node in path.nodes for user in node.users if user not in own and not is_size(user))
    after = descendants([result])
    returned_nodes = {each for each in frame.outputs_of(module) if isinstance(each, Node)}
    if shared := (readers & {loss, *summing, *after}) | (readers - ancestors(returned_nodes)):
        first = min(each for each in ancestors(shared) & readers if not own.isdisjoint(each.all_input_nodes))
        raise OtherForm(f"its logits also go into {name_of(first)}")
    check_unchanged(linear, path, arguments["target"], loss, result)
    why_whole = "its logits are returned" if not returned_nodes.isdisjoint(path.nodes) else ""
    why_whole = f"its logits also go into {name_of(min(readers))}" if readers else why_whole
    return Head(name, linear, path, loss, arguments, summing, why_whole)


def descendants(nodes: Iterable[Node]) -> set[Node]:
    """With `nodes` themselves, and without the graph's output node."""
    found, stack = set[Node](), list(nodes)
    while stack:
        if (node := stack.pop()) not in found and node.op != "output":
            found.add(node)
            stack += node.users
    return found
