"""Tells which flows are loss heads, whose chunks run inside the compiled body.

That takes one linear layer and one reduction, which picks a label's log-probability in each row. The body can then
skip the ignored rows, add the weight's gradient into `.grad`, and be a CUDA graph. Other flows run after the body.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch.fx import Node

from lazybwd._torch.dynamo.probe import example, shares_memory
from lazybwd._torch.fx.symbols import hint, is_same_size
from lazybwd.core.costs import HeadCost
from lazybwd.graph.operators import COPIES, SCALINGS, VIEWS, Kind, is_in_place, kind_of, operator_of
from lazybwd.graph.walks import ancestors, descendants
from lazybwd.logits.analysis import writes
from lazybwd.logits.analysis.examples import has_history, is_tensor, other_tensors
from lazybwd.logits.analysis.flows import Flow
from lazybwd.logits.analysis.layers import Linear
from lazybwd.logits.chunked.program import Lowered, lower
from lazybwd.logits.recording import formulas, terms, views
from lazybwd.logits.recording.reductions import Reduction
from lazybwd.logits.recording.terms import Operand, Product, Recorded, Role, Step, Term, Unsupported


class Masking(NamedTuple):
    """A node that makes some of the unreduced scores irrelevant."""

    node: Node
    mask: Node
    before: list[Node]
    """The nodes between the scores and it, which keep their order."""


@dataclass(frozen=True, eq=False)
class Head:
    name: str
    linear: Linear
    path: dict[Node, Recorded]
    """From the layer to the logits that are reduced."""
    loss: Node
    reduction: Reduction
    biases: list[Node]
    lowered: Lowered
    summing: list[Node]
    """The nodes that make one weighted sum of unreduced scores, if that is all that becomes of them."""
    masking: Masking | None
    is_returned: bool
    """Whether an output of the graph needs its logits."""

    @property
    def result(self) -> Node:
        return self.summing[-1] if self.summing else self.loss

    @property
    def sources(self) -> set[Node]:
        """All that the body needs for it."""
        return ancestors([self.result, self.masking.mask] if self.masking else [self.result])

    @property
    def is_summed(self) -> bool:
        return self.reduction.is_summed or bool(self.summing)

    @property
    def is_late(self) -> bool:
        """Whether the weight's or a bias's gradient needs every row's tangent, and so must wait for the backward."""
        is_trained = any(example(node).requires_grad for node in (self.linear.weight, *self.biases))
        return self.is_differentiable and is_trained and not self.is_summed

    @property
    def is_differentiable(self) -> bool:
        return has_history(self.loss)

    @property
    def slices_late(self) -> bool:
        """Whether rows may be dropped after a cap or a softmax, whose backward then still reads them."""
        sliced = (recorded.term for node, recorded in self.path.items() if kind_of(node) is Kind.SLICE)
        return any(
            isinstance(step, Step) and step.name not in formulas.AFFINE
            for term in sliced
            for step in terms.terms_in(term)
        )

    @property
    def has_few_rows(self) -> bool:
        """Whether its logits were no larger than its weight, in the call that was traced."""
        return self.rows <= self.linear.width

    @property
    def is_one_chunk(self) -> bool:
        """Whether its bfloat16 logits were no larger than a float32 sum over chunks of its weight's gradient."""
        linear = self.linear
        is_bfloat16 = example(linear.weight).dtype == example(linear.node).dtype == torch.bfloat16
        is_trained = self.is_differentiable and example(linear.weight).requires_grad
        return is_bfloat16 and is_trained and self.rows <= 2 * linear.width

    @property
    def rows(self) -> float:
        return hint(example(self.reduction.labels).numel()) or math.inf

    @property
    def cost(self) -> HeadCost:
        return self.linear.cost(self.is_differentiable, has_loss=True, is_returned=self.is_returned)


def head_of(flow: Flow, name: str) -> Head | None:
    """It raises Unsupported if the flow is a loss head, and yet cannot go by chunks."""
    if flow.inputs or len(flow.linears) != 1 or len(flow.reductions) != 1 or len(flow.outputs) > 1:
        return None
    (linear,), ((loss, reduction),) = flow.linears, flow.reductions.items()
    path = _path_to(flow, loss)
    if path is None or reduction.name != "pick" or operator_of(loss) == "getitem":
        return None
    others = set(flow.lazy) - set(path)
    if has_history(linear.node) != has_history(loss) or not others <= ancestors(flow.outputs.values()):
        return None
    term, biases = _without_biases(reduction.source.term)
    lowered = lower(term, "pick", reduction.constants, 1, example(loss).device)
    is_plain = lowered.program.is_a_cross_entropy and not (lowered.by_row or lowered.shared)
    if not is_plain or lowered.program.has("narrow") or not others.isdisjoint(descendants([loss])):
        return None
    summing = _summing_of(loss) if not reduction.is_summed and has_history(loss) else []
    masking = None if summing or reduction.is_summed else _masking_of(loss)
    biases = [*filter(None, [linear.bias]), *biases]
    head = Head(name, linear, path, loss, reduction, biases, lowered, summing, masking, bool(flow.outputs))
    _check_unchanged(head)
    return head


def _path_to(flow: Flow, node: Node) -> dict[Node, Recorded] | None:
    """None unless it is one chain, whose views take each row at most once."""
    path: dict[Node, Recorded] = {}
    while sources := [source for source in node.all_input_nodes if source in flow.lazy]:
        node, recorded = sources[0], flow.lazy[sources[0]]
        if len(sources) > 1 or not isinstance(recorded, Recorded):
            return None
        if kind_of(node) in VIEWS:
            is_known = is_tensor(source := node.all_input_nodes[0]) and shares_memory(example(node), example(source))
        else:
            is_known = kind_of(node) is Kind.RESHAPE or operator_of(node) not in (*views.RESHAPES, "index_select")
        if not is_known:
            return None
        path = {node: recorded} | path
    return path


def _without_biases(term: Term) -> tuple[Term, list[Node]]:
    """The vectors that are added to the product before all else are taken for a part of its bias."""
    (product, *_), biases = terms.products_in(term), list[Node]()
    last: Term = product
    for step in (step for step in terms.terms_in(term) if isinstance(step, Step)):
        others = [source for _, source in step.inputs if source is not last]
        if step.name == "add" and not step.constants and len(others) == 1 and _is_a_bias(others[0], product):
            biases.append(others[0].value)  # type: ignore[union-attr]
        elif step.name != "widen":
            break
        last = step
    if not biases:
        return term, []
    biased = Step("widen", (("input", replace(product, has_bias=True)),), (), last.dtype)
    return terms.substituted(term, {last: biased}), biases


def _is_a_bias(term: Term, product: Product) -> bool:
    return isinstance(term, Operand) and term.role is Role.SHARED and term.width == product.width


def _check_unchanged(head: Head) -> None:
    """The chunks run only when their weights are known, so they would miss a write before that."""
    linear, loss, masking = head.linear, head.reduction.loss, head.masking
    numbers = [number.value for number in head.lowered.numbers]
    starts = dict.fromkeys((linear.hidden, linear.weight, *head.biases, *filter(is_tensor, numbers)), linear.node)
    starts |= dict.fromkeys(filter(is_tensor, [head.reduction.labels, loss and loss.class_weights]), head.loss)
    starts |= {masking.mask: head.loss} if masking else {}
    last = masking.node if masking else head.result
    for operand, start in starts.items():
        if writes.is_written_between(max(start, operand), last, operand, [*head.path]):
            raise Unsupported("one of its inputs may be changed in place before the loss")


def _summing_of(scores: Node) -> list[Node]:
    """The nodes that make one weighted sum of unreduced scores. Empty if the scores have any other use."""
    nodes = [scores]
    while example(nodes[-1]).dim():
        users = list(nodes[-1].users)
        if len(users) != 1 or not _is_linear_in(users[0], nodes[-1]):
            return []
        nodes += users
    return nodes[1:]


def _is_linear_in(node: Node, source: Node) -> bool:
    kind = kind_of(node)
    is_linear = kind in {Kind.RESHAPE, *COPIES, *SCALINGS} or operator_of(node) in ("sum", "mean", "neg")
    if not (is_linear or _keeps_the_order(node, source)):
        return False
    if is_in_place(node) or not is_tensor(node) or node.args.count(source) != 1:
        return False
    if not (kind is Kind.PRODUCT or node.args[0] is source) or node.kwargs.keys() - {"dim", "keepdim", "dtype"}:
        return False
    is_constant = not any(example(other).requires_grad for other in other_tensors(node, source))
    value = example(node)
    return is_constant and value.grad_fn is not None and value.device == example(source).device


def _keeps_the_order(node: Node, source: Node) -> bool:
    is_known = kind_of(node) in {Kind.RESHAPE, *COPIES} or operator_of(node) in (
        "squeeze",
        "unsqueeze",
        "getitem",
        "neg",
    )
    if not (is_known and is_tensor(node)) or is_in_place(node) or other_tensors(node, source):
        return False
    value, before = example(node), example(source)
    is_alike = value.device == before.device and value.is_floating_point() and has_history(node) == has_history(source)
    is_a_view = operator_of(node) != "getitem" or shares_memory(value, before)
    return is_alike and is_a_view and is_same_size(value.numel(), before.numel())


def _masking_of(scores: Node) -> Masking | None:
    nodes = [scores]
    while len(nodes[-1].users) == 1 and _keeps_the_order(user := next(iter(nodes[-1].users)), nodes[-1]):
        nodes.append(user)
    source, node = nodes[-1], next(iter(nodes[-1].users), None)
    if len(source.users) != 1 or not is_tensor(node) or node.kwargs or node.args.count(source) != 1:
        return None
    place = node.args.index(source)
    masks = {("mul", 0): 1, ("mul", 1): 0, ("masked_fill", 0): 1} | (
        {("where", 1): 0} if node.target is torch.where else {}
    )
    mask = node.args[masks[key]] if (key := (operator_of(node), place)) in masks else None
    if not is_tensor(mask) or example(mask).requires_grad or (is_in_place(node) and place):
        return None
    is_alike = all(is_same_size(example(other).numel(), example(source).numel()) for other in (node, mask))
    return Masking(node, mask, nodes[1:]) if is_alike and example(mask).device == example(source).device else None
