"""Calls a graph that Inductor has compiled without its wrapper, to offset what lazybwd adds to a tiny region's step.

Private APIs:
- `CompiledFxGraph.current_callable`: what the wrapper calls. After the first call, which tunes the kernels, the wrapper
  only tells a profiler or a debugger of the graph.
- `_is_profiler_enabled`, `RECORD_GRAPH_EXECUTION`, `_always_enter_call_range`: whether one of those listens.
"""

from typing import Any

import torch
from torch._inductor import debug
from torch._inductor.output_code import CompiledFxGraph

from lazybwd._torch.dynamo import stock


def unwrapped(graph: Any) -> Any:
    """A graph inside other wrappers is left as it is. On torch 2.11 every forward is."""
    is_plain = type(graph) is CompiledFxGraph and not getattr(graph, "_always_enter_call_range", False)
    if not (is_plain and stock.is_tested()):
        return graph
    has_run, profiler = False, torch.autograd.profiler

    def run(inputs: list[Any]) -> Any:
        nonlocal has_run
        if has_run and not (profiler._is_profiler_enabled or debug.RECORD_GRAPH_EXECUTION):
            return graph.current_callable(inputs)
        has_run = True
        return graph(inputs)

    return run
