"""A region's autograd node, with the nodes that go before and after it when hooks may watch."""

from typing import Any

import torch

from lazybwd._torch.aot import calls
from lazybwd._torch.dynamo import frame
from lazybwd._torch.eager import cudagraphs, engine, hooks
from lazybwd.dispatch import Dispatcher
from lazybwd.runtime import feeding_outputs, output_watchers, pooled_grads, serving
from lazybwd.runtime.forward_state import ForwardState, Start
from lazybwd.runtime.state import RegionState


def apply(region: RegionState, dispatcher: Dispatcher, arguments: list[Any]) -> Any:
    to_save: list[torch.Tensor] = []
    # Grad mode is off inside the Function, and the copy of a mutated input needs a history for `create_graph`.
    inputs = region.retention.on_forward(dispatcher, arguments, to_save)
    given = arguments
    if detached := region.info.detached:
        arguments = [value.detach() if index in detached else value for index, value in enumerate(arguments)]
    chain = region.stager.chain_for(dispatcher.plan, arguments) if region.stager.is_active else None
    start = region, dispatcher, inputs, to_save, chain, arguments
    outputs = CompiledFunction.apply(start, *(chain.link(arguments) if chain else arguments))
    if levels := region.info.output_levels:
        return feeding_outputs.link(levels, region.info, dispatcher.plan.traced, given, outputs)
    return outputs


@calls.entered_directly
@hooks.noting_hooks
class CompiledFunction(torch.autograd.Function):
    """It has the name of stock's, which profiles and tools look for."""

    boxed_grads_call: Any = frame.BoxesTangents()

    @staticmethod
    def forward(ctx: Any, start: Start, *_: Any) -> Any:
        ctx.set_materialize_grads(False)
        region, dispatcher, arguments = start[0], start[1], start[-1]
        before = None
        if region.pooled_grads:
            pooled_grads.before_graphed_forward(dispatcher.plan.traced.cudagraph_device)
            before = cudagraphs.position(dispatcher.plan.traced.cudagraph_device)
        results = dispatcher.plan.run_forward(ctx, arguments)
        ctx.forward_state = ForwardState(ctx, start, results, before and cudagraphs.Graphed(before))
        return results[0]

    @staticmethod
    @frame.untraced
    def backward(ctx: Any, *grads: Any) -> Any:
        forward: ForwardState = ctx.forward_state
        tangents = engine.take_tangents(grads, forward.region.info.tangent_positions)
        del grads
        if not engine.all_grads_are_needed():
            output_watchers.undo_retain_grad(ctx, ctx, range(len(tangents)), tangents)
        if forward.region.pooled_grads:
            forward.region.pooled_grads.on_backward(ctx.next_functions)
        if forward.was_watched:
            gradients = feeding_outputs.finish(ctx, tangents)
        else:
            gradients = serving.gradients(ctx, forward, tangents, None)
        return (None, *gradients, None) if forward.chain else (None, *gradients)


hooks.on_first_output_hook(CompiledFunction, feeding_outputs.feeds_later_work)
