"""Copies Dynamo's graph with calls of `calls.py` in the place of its heads."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from lazybwd._torch.dynamo import frame, probe
from lazybwd._torch.dynamo.probe import example
from lazybwd._torch.dynamo.settings import Settings
from lazybwd._torch.fx.callees import pytorch_name
from lazybwd._torch.fx.shapes import expression, hint
from lazybwd.loss_head import calls, chunks, kernel, steps
from lazybwd.loss_head.matching import Head


def by_chunks(
    module: GraphModule,
    heads: Sequence[Head],
    settings: Settings,
    only: Container[Node] | None,
    outputs: Any,
    holding: Container[Head],
    numbers: Mapping[Head, int],
) -> GraphModule:
    """`only` and `outputs` are as in `copy_for_later`. Nothing else that is copied may read the heads' logits.

    The heads in `holding` hold the gradient of their logits for the backward, and not that of their weight. Those in
    `numbers` can be asked for their `whole_logits`.
    """
    copied = frame.copy_for_later(module, only, outputs)
    twins = frame.originals_to_copies(module, copied, only)
    for head in heads:
        options: dict[str, Any] = {"skips_rows": not settings.cudagraphs, "holds_logits": head in holding}
        options["number"] = numbers.get(head, -1)
        options |= {"slices_late": head.path.slices_late, "is_one_chunk": head.is_one_chunk and not settings.cudagraphs}
        _replace(head, twins, kernel=_kernel_of(head, settings), exposed=_exposed(module, head), **options)
    copied.recompile()
    return copied


def _exposed(module: GraphModule, head: Head) -> int:
    """Which of its factors the user can change before the backward. Autocast multiplies a copy."""
    linear = head.linear
    reachable = [*module.graph.find_nodes(op="placeholder"), *frame.outputs_of(module)]
    tensors = [example(node) for node in reachable if steps.is_tensor(node)]
    return sum(
        bit
        for bit, factor in ((chunks.HIDDEN, example(linear.hidden)), (chunks.WEIGHT, example(linear.weight)))
        if factor.dtype == example(linear.node).dtype and any(probe.shares_memory(factor, each) for each in tensors)
    )


def _kernel_of(head: Head, settings: Settings) -> str:
    """It is compiled here, so that a failure is one of the region's compile and not of a step."""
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


def _replace(head: Head, twins: dict[Node, Node], **options: Any) -> None:
    """Updates `twins`, so that a later head may use this one's result."""
    linear, graph = head.linear, twins[head.loss].graph

    def call(at: Node, function: Any, *args: Any, **kwargs: Any) -> Node:
        args, kwargs = torch.fx.map_arg((args, kwargs), lambda node: twins[node] if node.graph is not graph else node)
        with graph.inserting_before(twins[at]):
            return graph.call_function(function, args, kwargs)

    def replace(node: Node, new: Node) -> None:
        twins[node].replace_all_uses_with(new)
        graph.erase_node(twins[node])
        new.meta.setdefault("example_value", example(node))  # AOTAutograd caches no call of a method without it.
        twins[node] = new

    weight = call(linear.node, torch.t, linear.weight) if linear.is_transposed else linear.weight
    replace(linear.node, call(linear.node, calls.row_numbers, linear.hidden, weight))
    for node, source, before, after in head.path.steps:
        name = pytorch_name(node)
        if name in steps.RESHAPES:
            arguments = source, before, after, steps.RESHAPES[name], *node.args[1:]
            replace(node, call(node, calls.reshaped, *arguments, **node.kwargs))
        elif name not in steps.VIEWS:  # A view stays as it is, and views the numbers of the rows.
            replace(node, twins[source])

    target, result = head.arguments["target"], head.result
    operands = linear.hidden, weight, head.path.biases, head.path.scales, head.path.nodes[-1], target
    options["ignore_index"] = head.arguments["ignore_index"]
    options |= {"differentiable": head.is_differentiable, "dtype": example(result).dtype}
    if head.summing:  # Its nodes stay, and find the share of each loss in the sum.
        replace(head.loss, call(head.loss, calls.zero_losses, target, example(head.loss).dtype))
        users, total = list(twins[result].users), twins[result]
        twins[result] = total.next
        shares = call(result, calls.shares_in, total, head.loss)
        twins[result] = call(result, calls.loss, *operands, shares, reduction="sum", **options)
        for user in users:
            user.replace_input_with(total, twins[result])
    else:
        replace(result, call(result, calls.loss, *operands, None, reduction=head.arguments["reduction"], **options))
    twins[result].meta["example_value"] = example(result)
