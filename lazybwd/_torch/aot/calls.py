"""Skips wrappers of PyTorch's that have nothing to do, to offset what lazybwd adds to a tiny region's step.

Private APIs:
- `CompiledFxGraph.current_callable`: what the wrapper calls. After the first call, which tunes the kernels, the wrapper
  only tells a profiler or a debugger of the graph.
- `_is_profiler_enabled`, `RECORD_GRAPH_EXECUTION`, `_always_enter_call_range`: whether one of those listens.
- `RuntimeWrapper.disable_amp`, `ViewAndMutationMeta`, `_should_disable_saved_tensors_hooks`: what that wrapper does.
- `Function._backward_cls`, its `apply` and `apply_boxed`, `set_code_exec_strategy`: how the engine calls a backward.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C._dynamo import eval_frame
from torch._functorch._aot_autograd.runtime_wrappers import RuntimeWrapper, _should_disable_saved_tensors_hooks
from torch._functorch._aot_autograd.schemas import ViewAndMutationMeta
from torch._inductor import debug
from torch._inductor.output_code import CompiledFxGraph

from lazybwd._torch.dynamo import stock
from lazybwd._torch.eager.hooks import Function
from lazybwd.core.values import Value


def unwrapped(graph: Any) -> Any:
    """Skips Inductor's wrapper of a graph, unless other wrappers hold it, as they hold every forward on torch 2.11."""
    is_plain = type(graph) is CompiledFxGraph and not getattr(graph, "_always_enter_call_range", False)
    if not (is_plain and stock.is_tested()):
        return graph
    has_run, profiler = False, torch.autograd.profiler

    def run(inputs: list[Value]) -> Any:
        nonlocal has_run
        if has_run and not (profiler._is_profiler_enabled or debug.RECORD_GRAPH_EXECUTION):
            return graph.current_callable(inputs)
        has_run = True
        return graph(inputs)

    return run


def wrapper_is_idle(wrapper: RuntimeWrapper, metadata: ViewAndMutationMeta) -> bool:
    """Whether AOTAutograd's `RuntimeWrapper` returns its node's results as they are, and leaves the thread as it is."""
    return stock.is_tested() and not (
        wrapper.disable_amp
        or any(info.mutates_data or info.mutates_metadata for info in metadata.input_info)
        or any(info.mutates_storage_metadata or info.mutation_inductor_storage_resize for info in metadata.input_info)
        or metadata.num_forward_returns != metadata.num_outputs
        or metadata.num_outputs_aliased
        or metadata.dynamic_outputs
        or metadata.grad_enabled_mutation is not None
        or metadata.tokens
        or _should_disable_saved_tensors_hooks()
    )


def past_idle_wrapper(wrapped: Callable[..., Any], node: Sequence[Callable[..., Any]]) -> Callable[..., Any]:
    """Calls `node[0]` directly, but not at first, when the wrapper checks custom operators, nor if grad mode is off."""
    has_run, profiler = False, torch.autograd.profiler

    @functools.wraps(wrapped)
    def run(inputs: list[Value]) -> Any:
        nonlocal has_run
        if has_run and torch.is_grad_enabled() and not profiler._is_profiler_enabled:
            return list(node[0](inputs))
        has_run = True
        return wrapped(inputs)

    return run


def entered_directly(function: Function) -> Function:
    """Has the engine call the Function's untraced `backward` without the three frames that lead up to it.

    Dynamo still skips all that `backward` calls. A `backward` that asks for boxed tangents must also take them unboxed.
    """
    if stock.is_tested():
        backward, skip = function.backward.__wrapped__, eval_frame._FrameAction.SKIP  # type: ignore[attr-defined]
        eval_frame.set_code_exec_strategy(backward.__code__, eval_frame._FrameExecStrategy(skip, skip))
        nodes: Any = function._backward_cls  # type: ignore[attr-defined]
        nodes.apply = nodes.apply_boxed = backward
    return function
