"""Copies Dynamo's graph with calls of `calls.py` in the place of its heads."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from lazybwd._torch.dynamo import frame
from lazybwd._torch.dynamo.probe import example
from lazybwd._torch.dynamo.settings import Settings
from lazybwd._torch.fx.symbols import expression, hint
from lazybwd.graph.kinds import VIEWS, Kind, kind_of, operator_of
from lazybwd.logits.analysis.matching import Head
from lazybwd.logits.chunked import calls, chunks, kernel
from lazybwd.logits.chunked.functions import Way


def by_chunks(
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
    replace(linear.node, call(linear.node, calls.row_numbers, linear.hidden, weight))
    for node, source, before, after in head.path.steps:
        if kind_of(node) is Kind.RESHAPE:
            arguments = source, before, after, operator_of(node), *node.args[1:]
            replace(node, call(node, calls.reshaped, *arguments, **node.kwargs))
        elif kind_of(node) not in VIEWS:  # A view stays as it is, and views the numbers of the rows.
            replace(node, copies[source])

    target, result = head.arguments["target"], head.result
    operands = linear.hidden, weight, head.path.biases, head.path.scales, head.path.nodes[-1], target
    options = {"constants": tuple(way), "ignore_index": head.arguments["ignore_index"]}
    options |= {"differentiable": head.is_differentiable, "dtype": example(result).dtype}
    if head.summing:  # These nodes stay, to find the share of each loss in the sum.
        replace(head.loss, call(head.loss, calls.zero_losses, target, example(head.loss).dtype))
        users, total = list(copies[result].users), copies[result]
        copies[result] = total.next
        shares = call(result, calls.shares_in, total, head.loss)
        copies[result] = call(result, calls.loss, *operands, shares, reduction="sum", **options)
        for user in users:
            user.replace_input_with(total, copies[result])
    else:
        replace(result, call(result, calls.loss, *operands, None, reduction=head.arguments["reduction"], **options))
    copies[result].meta["example_value"] = example(result)
