"""Copies Dynamo's graph with calls of our own functions in the place of its heads. AOTAutograd traces through them."""

import functools
import itertools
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
from lazybwd.core.values import Value
from lazybwd.graph.operators import VIEWS, Kind, kind_of, operator_of
from lazybwd.logits.analysis.matching import Head
from lazybwd.logits.chunked import chunks
from lazybwd.logits.chunked.functions import Way, by_chunks
from lazybwd.logits.chunked.kernel import KERNELS, kernel_for
from lazybwd.logits.chunked.labels import Labels
from lazybwd.logits.recording.formulas import CAPS
from lazybwd.logits.recording.reductions import Loss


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


@stateless
def needed_by(operator: str, mask: Tensor) -> Tensor:
    """For each score in their order, whether the operator lets it through."""
    return (mask == 0 if operator == "masked_fill" else mask != 0).reshape(-1)


def _loss(
    compute: Callable[..., Tensor],
    hidden: Tensor,
    weight: Tensor,
    biases: Sequence[Tensor],
    numbers: Sequence[Value],
    logits: Tensor,
    target: Tensor,
    *,
    shares: Tensor | None = None,
    is_needed: Tensor | None = None,
    weighing: Sequence[Value] | None,
    dim: int,
    constants: tuple[Value, ...],
    differentiable: bool,
    dtype: torch.dtype,
) -> Tensor:
    """`logits` are from `row_numbers`, with their classes in `dim`. `weighing` is a `Loss`."""
    way, loss = Way(*constants), Loss(*weighing) if weighing else None
    program = KERNELS[way.kernel].program
    with torch.set_grad_enabled(differentiable), thread_state.autocast_set_to(()):
        one = torch.ones((), dtype=program.precision, device=hidden.device)
        known = Labels.of(target, loss, one.dtype)
        if shares is not None:
            known = known._replace(
                weights=torch.where(known.is_labelled, known.weights * shares.reshape(-1).to(one.dtype), 0)
            )
        known = known if is_needed is None else known.only(is_needed)
        bias: Value = sum(term.reshape(-1).to(one.dtype) for term in biases) if biases else None
        stacked = torch.stack([(one * number).to(one.dtype).reshape(()) for number in numbers]) if numbers else None
        states = hidden.reshape(-1, hidden.shape[-1]).to(program.chunks[0].dtype)
        result = compute(states, weight, bias, stacked, logits.select(dim, 0).reshape(-1), known, way)
        if not way.is_summed:
            return result.to(dtype).view(target.shape)
        if shares is not None:  # An ignored row's loss is zero, which an infinite share makes NaN.
            result = result + (shares * 0).sum()
        if shares is not None and bias is not None and not program.has(*CAPS):
            # A label whose class the bias rules out has an infinite loss, which a share of zero makes NaN.
            is_ruled_out = bias.isinf()[known.labels.clamp(0, bias.shape[0] - 1)]
            result = result + torch.where((known.is_labelled & (known.weights == 0) & is_ruled_out).any(), math.nan, 0)
        return (result / known.denominator if loss and loss.is_a_mean else result).to(dtype)


def _whole(
    states: Tensor, weight: Tensor, bias: Tensor | None, numbers: Tensor | None, rows: Tensor, known: Labels, way: Way
) -> Tensor:
    """As `by_chunks`, from ordinary operators, which have higher derivatives."""
    program = KERNELS[way.kernel].program
    logits = F.linear(states, weight.to(states.dtype))
    inputs = [logits if way.slices_late else logits[rows], known.labels[:, None]]
    inputs += [vector for vector in (bias, numbers) if vector is not None]
    scores = program.values(inputs)[program.reduced]
    losses = known.weighted(program.reduce(scores[rows] if way.slices_late else scores, inputs)[0][:, 0])
    return losses.sum() if way.is_summed else losses


@stateless
def loss(*args: Any, **kwargs: Any) -> Tensor:
    """A loss head. See `_loss` for the arguments."""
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
    heads in `numbers` answer `requesting`.
    """
    copied = frame.copy_for_later(module, only, outputs)
    copies = frame.originals_to_copies(module, copied, only)
    for head in heads:
        exposed = head.linear.exposed()
        way = Way(
            kernel=_kernel_of(head, settings),
            skips_rows=not settings.cudagraphs,
            is_summed=head.is_summed,
            holds_logits=head in holding,
            exposed=chunks.HIDDEN * exposed.hidden | chunks.WEIGHT * exposed.weight,
            slices_late=head.slices_late,
            is_one_chunk=head.is_one_chunk and not settings.cudagraphs,
            number=numbers.get(head, -1),
        )
        _replace(head, copies, way)
    copied.recompile()
    return copied


def _kernel_of(head: Head, settings: Settings) -> str:
    """The kernel is compiled here, so that a failure belongs to the region's compile and not to a step."""
    kernel, classes = kernel_for(head.lowered.program, settings), head.linear.classes
    rows = chunks.rows_per_chunk(int(min(head.rows, 2**30)), classes, kernel.program.device)
    for with_gradient in {head.is_differentiable, head.is_differentiable and not (head.is_late or head.is_one_chunk)}:
        kernel.prepare(rows, classes, with_gradient)
    return kernel.name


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
    for (source, before), (node, after) in itertools.pairwise(head.path.items()):
        if kind_of(node) is Kind.RESHAPE:
            arguments = source, before.dim, after.dim, operator_of(node), *node.args[1:]
            replace(node, call(node, reshaped, *arguments, **node.kwargs))
        elif kind_of(node) not in VIEWS:  # A view stays as it is, and views the numbers of the rows.
            replace(node, copies[source])

    reduction, result, masking = head.reduction, head.result, head.masking
    numbers = [number.value for number in head.lowered.numbers]
    operands = linear.hidden, weight, head.biases, numbers, [*head.path][-1], reduction.labels
    options = {
        "constants": tuple(way),
        "weighing": reduction.loss and tuple(reduction.loss),
        "dim": reduction.source.dim,
    }
    options |= {"differentiable": head.is_differentiable, "dtype": example(result).dtype}
    if head.summing:  # These nodes stay, to find the share of each loss in the sum.
        replace(head.loss, call(head.loss, zero_losses, reduction.labels, example(head.loss).dtype))
        users, total = list(copies[result].users), copies[result]
        copies[result] = total.next
        shares = call(result, shares_in, total, head.loss)
        copies[result] = call(result, loss, *operands, shares=shares, **options)
        for user in users:
            user.replace_input_with(total, copies[result])
    elif masking:  # The loss must wait for its mask.
        between = [node for node in masking.before if node in copies]
        if (last := copies[masking.mask]) > copies[result]:
            for node in (node for node in (result, *between) if node < masking.mask):
                last.append(last := copies[node])
        is_needed = call(result, needed_by, operator_of(masking.node), masking.mask)
        replace(result, call(result, loss, *operands, is_needed=is_needed, **options))
    else:
        replace(result, call(result, loss, *operands, **options))
    copies[result].meta["example_value"] = example(result)
