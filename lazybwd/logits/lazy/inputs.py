"""Lazy logits that enter another region. Its compiled body is not given them, since it would read them."""

from collections.abc import Callable, Sequence

import torch
from torch.fx import GraphModule, Node

from lazybwd._torch.dynamo.probe import example
from lazybwd._torch.eager import lazy_tensor
from lazybwd._torch.fx.symbols import expression
from lazybwd.compiler.region_graph import Captured
from lazybwd.core.values import Expr, Run, Values
from lazybwd.logits.recording.terms import Recorded, Unsupported, Width


def lazy_among(module: GraphModule, examples: Values) -> dict[Node, tuple[int, Width]]:
    """The inputs that have a record, each with the dimension and the number of its classes."""
    found = {}
    for node, value in zip(module.graph.find_nodes(op="placeholder"), examples):
        track = lazy_tensor.recorder_of(value)
        if track and track.has_the_values_of(value) and isinstance(track.recorded, Recorded):
            found[node] = track.recorded.dim, track.recorded.width
    return found


def _sizes_in(module: GraphModule) -> dict[Expr, Node]:
    inputs = module.graph.find_nodes(op="placeholder")
    return {expression(example(node)): node for node in inputs if isinstance(example(node), torch.SymInt)}


def check_sizes(module: GraphModule, lazy: Sequence[Node]) -> None:
    """Raises Unsupported unless the body can know their shapes without them."""
    sizes, known = [expression(size) for node in lazy for size in example(node).shape], _sizes_in(module)
    if not all(isinstance(size, int) or size in known for size in sizes):
        raise Unsupported("the region cannot tell their shape from its other inputs")


def compile_without(
    dropped: Sequence[int], body: Captured, idle: Sequence[int], compile_: Callable[[Captured, Sequence[int]], Run]
) -> Run:
    """What it returns takes every input. The body asks a dropped one only for its sizes, so an empty tensor serves."""
    if not dropped:
        return compile_(body, idle)
    graph, sizes = body.module.graph, _sizes_in(body.module)
    inputs = graph.find_nodes(op="placeholder")
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        for node in (inputs[index] for index in dropped if inputs[index].users):
            value = example(node)
            shape = [sizes.get(expression(size), expression(size)) for size in value.shape]
            empty = graph.call_function(torch.empty, (shape,), {"dtype": value.dtype, "device": value.device})
            node.replace_all_uses_with(empty, propagate_meta=True)
    for index in dropped:
        graph.erase_node(inputs[index])
    body.module.recompile()
    kept = [index for index in range(len(inputs)) if index not in dropped]
    examples, names = ([values[index] for index in kept] for values in (body.examples, body.input_names))
    run = compile_(body._replace(examples=examples, input_names=names), [kept.index(i) for i in idle if i in kept])
    return lambda *values: run(*(values[index] for index in kept))
