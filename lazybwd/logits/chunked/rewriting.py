"""Copies Dynamo's graph with calls of our own functions in the place of its heads. AOTAutograd traces through them."""

import functools
import math
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node

from lazybwd._torch.dynamo import as_eager, frame
from lazybwd._torch.dynamo.probe import example
from lazybwd._torch.dynamo.settings import Settings, stateless
from lazybwd._torch.eager import thread_state
from lazybwd._torch.fx.symbols import expression, hint
from lazybwd.core.values import Value
from lazybwd.graph.operators import VIEWS, Kind, kind_of, operator_of
from lazybwd.logits.analysis.matching import Head
from lazybwd.logits.analysis.steps import Scales
from lazybwd.logits.chunked import chunks, kernel
from lazybwd.logits.chunked.functions import Labels, Way, by_chunks
from lazybwd.logits.chunked.kernel import CAPS, KERNELS


@stateless
def row_numbers(hidden: Tensor, weight: Tensor) -> Tensor:
    """Stands in for the logits, with their shape. Each element is the number of its row, and no row takes memory."""
    shape = hidden.shape[:-1]
    return torch.arange(math.prod(shape), device=hidden.device).view(*shape, 1).expand(*shape, weight.shape[0])


@stateless
def reshaped(numbers: Tensor, before: int, after: int, method: str, *args: Any, **kwargs: Any) -> Tensor:
    """`reshape` or `flatten` for `row_numbers`. The classes are in dimension `before`, and then in `after`."""
    if method == "reshape":
        sizes = list(args[0] if isinstance(args[0], (tuple, list)) else args)
        args = ([*sizes[:after], 1, *sizes[after + 1 :]],)
    rows = getattr(numbers.narrow(before, 0, 1), method)(*args, **kwargs)
    return rows.expand(*rows.shape[:after], numbers.shape[before], *rows.shape[after + 1 :])


@stateless
def zero_losses(target: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros(target.shape, dtype=dtype, device=target.device).requires_grad_()


@stateless
def shares_in(total: Tensor, losses: Tensor) -> Tensor:
    """The weight of each of `zero_losses` in a scalar that is linear in them."""
    with thread_state.autocast_off():
        return torch.autograd.grad(total, losses)[0]


def _loss(
    compute: Callable[..., Tensor],
    hidden: Tensor,
    weight: Tensor,
    biases: Sequence[Tensor],
    factors: tuple[Scales, Scales],
    numbers: Tensor,
    target: Tensor,
    shares: Tensor | None,
    *,
    ignore_index: int,
    reduction: str,
    constants: tuple[Value, ...],
    differentiable: bool,
    dtype: torch.dtype,
) -> Tensor:
    way = Way(*constants)
    formula = KERNELS[way.kernel].formula
    with torch.set_grad_enabled(differentiable), thread_state.autocast_set_to(()):
        labels, one = target.reshape(-1), torch.ones((), dtype=formula.precision, device=hidden.device)
        is_labelled = labels != ignore_index
        weights = torch.where(is_labelled, one if shares is None else shares.reshape(-1).to(one.dtype), 0)
        known = Labels(numbers.select(1, 0).reshape(-1), torch.where(is_labelled, labels, 0), weights, is_labelled)
        bias: Value = sum(term.reshape(-1).to(one.dtype) for term in biases) if biases else None
        scales = torch.stack([functools.reduce(_scaled, side, one) for side in factors]) if formula.is_scaled else None
        states = hidden.reshape(-1, hidden.shape[-1]).to(formula.dtype)
        result = compute(states, weight, bias, scales, known, way)
        if reduction == "none":
            return result.to(dtype).view(target.shape)
        if shares is not None:  # An ignored row's loss is zero, which an infinite share makes NaN.
            result = result + (shares * 0).sum()
        if shares is not None and bias is not None and not formula.cap:
            # A label whose class the bias rules out has an infinite loss, which a share of zero makes NaN.
            is_lost = is_labelled & (weights == 0) & bias.isinf()[known.labels.clamp(0, bias.shape[0] - 1)]
            result = result + torch.where(is_lost.any(), math.nan, 0)
        return (result / is_labelled.sum() if reduction == "mean" else result).to(dtype)


def _scaled(value: Tensor, scale: tuple[Value, bool]) -> Tensor:
    factor, divides = scale
    return (value / factor if divides else value * factor).to(value.dtype)


def _whole(states: Tensor, weight: Tensor, bias: Tensor | None, scales: Value, known: Labels, way: Way) -> Tensor:
    """As `by_chunks`, from ordinary operators, which have higher derivatives."""
    formula = KERNELS[way.kernel].formula
    scores = F.linear(states, weight.to(formula.dtype))
    scores = (scores if way.slices_late else scores[known.rows]).to(formula.precision)
    scores = scores if bias is None else scores + bias
    if scales is not None:
        scores = scores * scales[0]
        if formula.cap:
            cap, _ = CAPS[formula.cap]
            scores = cap(scores)
        scores = scores * scales[1]
    scores = scores.log_softmax(1)[known.rows] if way.slices_late else scores
    losses = known.weighted(F.cross_entropy(scores, known.labels, reduction="none", label_smoothing=formula.smoothing))
    return losses.sum() if way.is_summed else losses


@stateless
def loss(*args: Any, **kwargs: Any) -> Tensor:
    """The cross-entropy of a linear layer. See `_loss` for the arguments."""
    return _loss(by_chunks, *args, **kwargs)


as_eager.substitute(loss, functools.partial(_loss, _whole))


def with_chunks(
    module: GraphModule,
    heads: Sequence[Head],
    settings: Settings,
    only: Container[Node] | None,
    outputs: tuple[Node | None, ...] | None,
    holding: Container[Head],
    numbers: Mapping[Head, int],
) -> GraphModule:
    """`only` and `outputs` are as in `copy_for_later`. Nothing else that is copied may read the heads' logits.

    The heads in `holding` hold the gradient of their logits for the backward, and not that of their weight. The
    heads in `numbers` answer `requesting_logits`.
    """
    copied = frame.copy_for_later(module, only, outputs)
    copies = frame.originals_to_copies(module, copied, only)
    for head in heads:
        exposed = head.linear.exposed()
        way = Way(
            kernel=_kernel_of(head, settings),
            skips_rows=not settings.cudagraphs,
            is_summed=bool(head.summing) or head.arguments["reduction"] != "none",
            holds_logits=head in holding,
            exposed=chunks.HIDDEN * exposed.hidden | chunks.WEIGHT * exposed.weight,
            slices_late=head.path.slices_late,
            is_one_chunk=head.is_one_chunk and not settings.cudagraphs,
            number=numbers.get(head, -1),
        )
        _replace(head, copies, way)
    copied.recompile()
    return copied


def _kernel_of(head: Head, settings: Settings) -> str:
    """The kernel is compiled here, so that a failure belongs to the region's compile and not to a step."""
    logits, path = example(head.linear.node), head.path
    precision = chunks.wide(example(path.nodes[-1]).dtype)
    is_scaled, smoothing = bool(path.cap or path.scales[0]), float(head.arguments["label_smoothing"])
    any_classes = not isinstance(expression(logits.shape[-1]), int)
    formula = kernel.Formula(
        logits.dtype, precision, logits.device, bool(path.biases), is_scaled, path.cap, smoothing, any_classes
    )
    name = kernel.register(formula, settings)
    labels, classes = hint(example(head.arguments["target"]).numel()) or 0, head.linear.classes
    rows = chunks.rows_per_chunk(labels, classes, logits.device)
    for with_gradient in {head.is_differentiable, head.is_differentiable and not (head.is_late or head.is_one_chunk)}:
        kernel.KERNELS[name].prepare(rows, classes, with_gradient)
    return name


def _replace(head: Head, copies: dict[Node, Node], way: Way) -> None:
    """Updates `copies`, so that a later head may use this head's result."""
    linear, graph = head.linear, copies[head.loss].graph

    def call(at: Node, function: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> Node:
        args, kwargs = torch.fx.map_arg((args, kwargs), lambda node: copies[node] if node.graph is not graph else node)
        with graph.inserting_before(copies[at]):
            return graph.call_function(function, args, kwargs)

    def replace(node: Node, new: Node) -> None:
        copies[node].replace_all_uses_with(new)
        graph.erase_node(copies[node])
        new.meta.setdefault("example_value", example(node))  # AOTAutograd caches no call of a method without it.
        copies[node] = new

    weight = call(linear.node, torch.t, linear.weight) if linear.is_transposed else linear.weight
    replace(linear.node, call(linear.node, row_numbers, linear.hidden, weight))
    for node, source, before, after in head.path.steps:
        if kind_of(node) is Kind.RESHAPE:
            arguments = source, before, after, operator_of(node), *node.args[1:]
            replace(node, call(node, reshaped, *arguments, **node.kwargs))
        elif kind_of(node) not in VIEWS:  # A view stays as it is, and views the numbers of the rows.
            replace(node, copies[source])

    target, result = head.arguments["target"], head.result
    operands = linear.hidden, weight, head.path.biases, head.path.scales, head.path.nodes[-1], target
    options = {"constants": tuple(way), "ignore_index": head.arguments["ignore_index"]}
    options |= {"differentiable": head.is_differentiable, "dtype": example(result).dtype}
    if head.summing:  # These nodes stay, to find the share of each loss in the sum.
        replace(head.loss, call(head.loss, zero_losses, target, example(head.loss).dtype))
        users, total = list(copies[result].users), copies[result]
        copies[result] = total.next
        shares = call(result, shares_in, total, head.loss)
        copies[result] = call(result, loss, *operands, shares, reduction="sum", **options)
        for user in users:
            user.replace_input_with(total, copies[result])
    else:
        replace(result, call(result, loss, *operands, None, reduction=head.arguments["reduction"], **options))
    copies[result].meta["example_value"] = example(result)
