"""Reads what a region's forward costs in stock from Dynamo's graph, and notes each of its calls for the report."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from lazybwd._torch.dynamo import frame, probe
from lazybwd._torch.eager.engine import current_backward
from lazybwd._torch.fx.flops import bytes_of, work_of
from lazybwd._torch.fx.shapes import expression, symbols_in
from lazybwd.core.activity import CLOCK, Run
from lazybwd.core.costs import Amount, ForwardCost
from lazybwd.core.records import RegionRecord


def meter(module: GraphModule, examples: Sequence[Any], record: RegionRecord) -> Callable[[Run], Run]:
    """Call this before a compile consumes the graph. The result wraps what runs the region."""
    inputs, outputs = module.graph.find_nodes(op="placeholder"), frame.outputs_of(module)
    values = [probe.example(node) for node in inputs]
    sizes = {expression(value): index for index, value in enumerate(values) if isinstance(value, torch.SymInt)}
    symbols = {size: index for size, index in sizes.items() if symbols_in([size]) == {size}}
    weights = [index for index, value in enumerate(examples) if isinstance(value, torch.nn.Parameter)]
    cost = ForwardCost(
        work=work_of(module.graph.nodes, module, [*inputs, *outputs]),
        weights=Amount.of(bytes_of(inputs[index] for index in weights)),
        outputs=Amount.of(bytes_of(outputs)),
        symbols=tuple(symbols),
        on_cpu=all(value.is_cpu for value in examples if isinstance(value, torch.Tensor)),
    )
    record.note_cost(cost)
    # Blocks share a region, and their weights tell them from one block that is called again.
    weight = max(weights, key=lambda index: probe.rough_bytes(inputs[index]), default=None)
    return lambda run: CLOCK.noting_forwards(run, record.activity, list(symbols.values()), weight, current_backward)
