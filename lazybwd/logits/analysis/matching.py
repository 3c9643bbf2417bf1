"""Finds the heads in Dynamo's graph: each a wide linear layer whose logits go into a cross-entropy."""

import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node

from lazybwd._torch.dynamo import frame
from lazybwd._torch.dynamo.probe import example, plain_spec
from lazybwd._torch.fx.nodes import home_of, pytorch_name
from lazybwd._torch.fx.symbols import hint
from lazybwd.core.costs import HeadCost
from lazybwd.graph.operators import COPIES, SCALINGS, Kind, is_in_place, kind_of, operator_of
from lazybwd.graph.walks import ancestors, descendants
from lazybwd.logits.analysis import layers
from lazybwd.logits.analysis.examples import Unsupported, is_size, is_tensor, name_of, other_tensors
from lazybwd.logits.analysis.layers import Linear, from_a_linear
from lazybwd.logits.analysis.steps import Path, check_unchanged

_LOSSES = ("cross_entropy", "nll_loss")
_SOFTMAXES = ("log_softmax", "logsumexp")


@dataclass(frozen=True, eq=False)
class Head:
    name: str
    linear: Linear
    path: Path
    loss: Node
    arguments: dict[str, Any]
    """The loss's arguments, by name."""
    summing: list[Node]
    """The nodes that make one weighted sum of unreduced losses, if that is all that becomes of them."""
    is_returned: bool
    """Whether an output of the graph needs its logits."""
    why_whole: str
    """Why a head that `is_returned` computes its logits, unless they can be lazy."""

    @property
    def result(self) -> Node:
        return self.summing[-1] if self.summing else self.loss

    @property
    def is_late(self) -> bool:
        """Whether the weight's or a bias's gradient needs every row's tangent, and so must wait for the backward."""
        is_trained = any(example(node).requires_grad for node in (self.linear.weight, *self.path.biases))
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


def find_heads(module: GraphModule, input_names: Sequence[str], cudagraphs: bool) -> tuple[list[Head], dict[str, str]]:
    """The heads, and why every other wide layer is not a head, by the name of its weight."""
    heads, reasons = list[Head](), dict[str, str]()
    names = dict(zip(module.graph.find_nodes(op="placeholder"), input_names))

    def name_for(linear: Linear) -> str:
        return next((names[node] for node in sorted(ancestors([linear.weight])) if node in names), "a linear layer")

    for node in module.graph.nodes:
        is_a_candidate = _is_a_loss(node) or pytorch_name(node) in _SOFTMAXES
        if not (is_a_candidate and (found := from_a_linear(node.args[0] if node.args else node.kwargs.get("input")))):
            continue
        linear, nodes = found
        name = name_for(linear)
        if not _is_a_loss(node):
            reasons.setdefault(name, f"its {name_of(node)} goes into no nll_loss")
            continue
        try:
            head = _head(module, name, linear, nodes, node)
            if cudagraphs and head.is_late:
                raise Unsupported("its losses are not summed, and a CUDA graph would compute all its logits twice")
            heads.append(head)
        except Unsupported as reason:
            reasons[name] = str(reason)
    for linear, _ in filter(None, map(from_a_linear, frame.outputs_of(module))):
        if linear.classes > layers.CLASSES_PER_FEATURE_WITHOUT_A_LOSS * linear.width:
            reasons.setdefault(name_for(linear), "its logits leave the region before any loss")
    return heads, reasons


def _is_a_loss(node: Node) -> bool:
    """ATen has an `nll_loss` too, which takes other arguments."""
    return pytorch_name(node) in _LOSSES and home_of(node.target) == "torch.nn.functional"


def _head(module: GraphModule, name: str, linear: Linear, nodes: list[Node], loss: Node) -> Head:
    path = Path(linear.node, [linear.bias] if linear.bias else [])
    arguments = _arguments_of(loss)
    operands = [linear.hidden, linear.weight, *path.biases, arguments["target"]]
    if any(plain_spec(node) is None for node in (linear.node, loss, *operands)):
        raise Unsupported("it works on a tensor subclass, or under a torch.func transform")
    if any(node.target is torch.autograd.grad for node in module.graph.nodes):
        raise Unsupported("the region calls autograd.grad")
    linear.check()
    for node in nodes:
        path.follow(node)
    if pytorch_name(loss) == "nll_loss" and not path.is_normalised:
        raise Unsupported("its nll_loss follows no log_softmax")
    if path.classes_dim != 1:
        raise Unsupported("the classes of its loss are not the layer's outputs")
    if (example(linear.node).grad_fn is None) != (example(loss).grad_fn is None):
        raise Unsupported("a gradient ends at its loss")
    summing = _summing_of(loss) if arguments["reduction"] == "none" and example(loss).grad_fn else []
    result, own = [loss, *summing][-1], {*path.nodes, loss}
    readers = descendants(user for node in path.nodes for user in node.users if user not in own and not is_size(user))
    after = descendants([result])
    returned_nodes = {node for node in frame.outputs_of(module) if isinstance(node, Node)}
    if shared := (readers & {loss, *summing, *after}) | (readers - ancestors(returned_nodes)):
        first = min(node for node in ancestors(shared) & readers if not own.isdisjoint(node.all_input_nodes))
        raise Unsupported(f"its logits also go into {name_of(first)}")
    check_unchanged(linear, path, arguments["target"], loss, result)
    is_returned = bool(readers) or not returned_nodes.isdisjoint(path.nodes)
    why_whole = f"its logits also go into {name_of(min(readers))}" if readers else "its logits are returned"
    return Head(name, linear, path, loss, arguments, summing, is_returned, why_whole)


def _arguments_of(loss: Node) -> dict[str, Any]:
    bound = inspect.signature(loss.target).bind(*loss.args, **loss.kwargs)  # type: ignore[arg-type]
    bound.apply_defaults()
    arguments = {"label_smoothing": 0.0, **bound.arguments}
    if arguments["weight"] is not None:
        raise Unsupported("its loss has a weight for each class")
    if not is_tensor(arguments["target"]) or example(arguments["target"]).is_floating_point():
        raise Unsupported("its targets are probabilities")
    if example(arguments["target"]).dtype is not torch.int64:
        raise Unsupported(f"its targets are {example(arguments['target']).dtype}")
    if (arguments["size_average"], arguments["reduce"]) != (None, None):
        raise Unsupported("its loss is given size_average or reduce")
    if arguments["reduction"] not in ("mean", "sum", "none"):
        raise Unsupported(f"its reduction is {arguments['reduction']}")
    if isinstance(arguments["label_smoothing"], Node) or not 0 <= arguments["label_smoothing"] <= 1:
        raise Unsupported("its label smoothing is no constant from 0 to 1")
    return arguments


def _summing_of(losses: Node) -> list[Node]:
    """The nodes that make one weighted sum of unreduced losses. Empty if the losses have any other use."""
    nodes = [losses]
    while example(nodes[-1]).dim():
        users = list(nodes[-1].users)
        if len(users) != 1 or not _is_linear_in(users[0], nodes[-1]):
            return []
        nodes += users
    return nodes[1:]


def _is_linear_in(node: Node, source: Node) -> bool:
    kind = kind_of(node)
    is_linear = kind in {Kind.RESHAPE, *COPIES, *SCALINGS} or operator_of(node) in ("sum", "mean", "neg")
    if not is_linear or is_in_place(node) or not is_tensor(node) or node.args.count(source) != 1:
        return False
    if not (kind is Kind.PRODUCT or node.args[0] is source) or node.kwargs.keys() - {"dim", "keepdim", "dtype"}:
        return False
    is_constant = not any(example(other).requires_grad for other in other_tensors(node, source))
    value = example(node)
    return is_constant and value.grad_fn is not None and value.device == example(source).device
