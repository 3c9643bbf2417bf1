"""Runs a compiled forward inside our autograd node, and sorts its results into outputs and saved values.

It skips the wrappers of PyTorch's that have nothing to do, to offset what lazybwd adds to a tiny region's step.

Private APIs:
- `CompiledFxGraph.current_callable`: what the wrapper calls. After the first call, which tunes the kernels, the wrapper
  only tells a profiler or a debugger of the graph.
- `_is_profiler_enabled`, `RECORD_GRAPH_EXECUTION`, `_always_enter_call_range`: whether one of those listens.
- `RuntimeWrapper.disable_amp`, `ViewAndMutationMeta`, `_should_disable_saved_tensors_hooks`: what that wrapper does.
- `Function._backward_cls`, its `apply` and `apply_boxed`, `set_code_exec_strategy`: how the engine calls a backward.
- `CompiledFunction.forward`, and the `to_save`, `_tensors_no_vc_check`, `opaque_objects` and `symints` of its `ctx`.
- `CompiledFunction.compiled_fw`, `.metadata`, `_boxed_call`, `Tensor._is_view`: the same work without the checks.
"""

import functools
import itertools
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
from lazybwd.core.values import AutogradNode, Value, Values

Results = tuple[Values, list[Value], list[Value]]
"""The outputs, the saved scalars, and the other saved values."""
RunForward = Callable[[AutogradNode, Values], Results]
_is_view = torch.Tensor._is_view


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


def runner(function: Any) -> RunForward:
    """`function` is stock's `CompiledFunction`."""
    stocks_forward, count = function.forward, function.metadata.num_outputs
    compiled = unwrapped(function.compiled_fw)

    def through_stock(ctx: AutogradNode, inputs: Values) -> Results:
        outputs = stocks_forward(ctx, *inputs)
        saved = [*ctx.to_save, *ctx._tensors_no_vc_check, *ctx.opaque_objects]
        ctx._tensors_no_vc_check = ()
        return outputs, ctx.symints, saved

    def directly(ctx: AutogradNode, inputs: Values) -> Results:
        """Skips AOTAutograd's checks, to offset the cost of recording the inputs for a replay."""
        results = compiled(list(inputs))
        saved = list(results[count:])
        for index in itertools.compress(itertools.count(), map(_is_view, saved)):
            saved[index] = _without_base(saved[index], inputs)
        return tuple(results[:count]), [], saved

    return directly if stock.is_tested() and _only_slices_its_results(function) else through_stock


def _only_slices_its_results(function: Any) -> bool:
    """Whether the results are only differentiable outputs with their own memory, and then static tensors to save."""
    metadata = function.metadata
    return (
        getattr(function.compiled_fw, "_boxed_call", False)
        and metadata.num_forward_returns == metadata.num_outputs
        and all(output.requires_grad for output in metadata.output_info)
        and not (metadata.num_outputs_aliased or metadata.num_unsafe_view_outputs)
        and not metadata.dynamic_saved_tensors_idxs
        and not (metadata.num_symints_saved_for_bw or metadata.num_opaque_objects_saved_for_bw)
        and not (metadata.num_tensors_saved_with_no_vc_check or metadata.num_graphsafe_rng_states)
    )


def _without_base(view: torch.Tensor, inputs: Values) -> torch.Tensor:
    """The base may be an output, and output -> node -> saved view -> base would be a cycle that is never freed."""
    return view if id(view) in map(id, inputs) else view.detach()


class StandInContext:
    """Takes the place of `ctx` when a forward runs outside autograd."""

    def save_for_backward(self, *tensors: torch.Tensor) -> None:
        self.to_save = tensors

    def mark_non_differentiable(self, *_: torch.Tensor) -> None:
        pass
