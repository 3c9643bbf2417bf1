"""Reads what a region's forward costs in stock from Dynamo's graph, and notes each of its calls for the report."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from lazybwd._torch.dynamo import frame, probe
from lazybwd._torch.fx.symbols import expression, symbols_in
from lazybwd.core.activity import Kind
from lazybwd.core.costs import ForwardCost
from lazybwd.core.records import RegionRecord
from lazybwd.graph.work import bytes_of, work_of

_forwards = itertools.count()


def meter(module: GraphModule, examples: Sequence[Any], record: RegionRecord) -> Callable[[Sequence[Any], bool], None]:
    """Call this before a compile consumes the graph. The result is for `Clock.counting`."""
    inputs, outputs = module.graph.find_nodes(op="placeholder"), frame.outputs_of(module)
    values = [probe.example(node) for node in inputs]
    sizes = {expression(value): index for index, value in enumerate(values) if isinstance(value, torch.SymInt)}
    symbols = {size: index for size, index in sizes.items() if symbols_in([size]) == {size}}
    weights = [index for index, value in enumerate(examples) if isinstance(value, torch.nn.Parameter)]
    cost = ForwardCost(
        work=work_of(module.graph.nodes, module, [*inputs, *outputs]),
        weights=bytes_of(inputs[index] for index in weights),
        outputs=bytes_of(outputs),
        symbols=tuple(symbols),
        on_cpu=all(value.is_cpu for value in examples if isinstance(value, torch.Tensor)),
    )
    record.note_cost(cost)
    # Blocks share a region, and their weights tell them from one block that is called again.
    weight = max(weights, key=lambda index: probe.rough_bytes(inputs[index]), default=None)
    positions, note = list(symbols.values()), record.activity.note

    def on_forward(arguments: Sequence[Any], in_backward: bool) -> None:
        sizes = tuple(map(arguments.__getitem__, positions)) if positions else ()
        note(Kind.FORWARD, next(_forwards), sizes, 0 if weight is None else id(arguments[weight]), in_backward)

    return on_forward
