"""Runs a compiled forward inside our autograd node, and sorts its results into outputs and saved values.

Private APIs:
- `CompiledFunction.forward`, and the `to_save`, `_tensors_no_vc_check`, `opaque_objects` and `symints` of its `ctx`.
- `CompiledFunction.compiled_fw`, `.metadata`, `_boxed_call`, `Tensor._is_view`: the same work without the checks.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from lazybwd._torch.aot import calls
from lazybwd._torch.dynamo import stock
from lazybwd.core.values import AutogradNode, Value

Results = tuple[Sequence[Value], list[Value], list[Value]]
"""The outputs, the saved scalars, and the other saved values."""
Run = Callable[[AutogradNode, Sequence[Value]], Results]
_is_view = torch.Tensor._is_view


def runner(function: Any) -> Run:
    """`function` is stock's `CompiledFunction`."""
    stocks_forward, count = function.forward, function.metadata.num_outputs
    compiled = calls.unwrapped(function.compiled_fw)

    def through_stock(ctx: AutogradNode, inputs: Sequence[Value]) -> Results:
        outputs = stocks_forward(ctx, *inputs)
        saved = [*ctx.to_save, *ctx._tensors_no_vc_check, *ctx.opaque_objects]
        ctx._tensors_no_vc_check = ()
        return outputs, ctx.symints, saved

    def directly(ctx: AutogradNode, inputs: Sequence[Value]) -> Results:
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


def _without_base(view: torch.Tensor, inputs: Sequence[Value]) -> torch.Tensor:
    """The base may be an output, and output -> node -> saved view -> base would be a cycle that is never freed."""
    return view if id(view) in map(id, inputs) else view.detach()


class StandInContext:
    """Takes the place of `ctx` when a forward runs outside autograd."""

    def save_for_backward(self, *tensors: torch.Tensor) -> None:
        self.to_save = tensors

    def mark_non_differentiable(self, *_: torch.Tensor) -> None:
        pass
