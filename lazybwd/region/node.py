"""A region's autograd node, with the nodes that go before and after it for hooks."""

from typing import Any

import torch

from lazybwd._torch.aot.forward import entered_directly
from lazybwd._torch.dynamo import frame
from lazybwd._torch.eager import cudagraphs, engine, hooks
from lazybwd.accumulation import pooled_grads
from lazybwd.core.values import AutogradNode, Gradient, Value, Values
from lazybwd.dispatch import Dispatcher
from lazybwd.forward.parts import Start
from lazybwd.forward.region_state import RegionState
from lazybwd.forward.state import ForwardState
from lazybwd.output_hooks import hooked_outputs, light_nodes
from lazybwd.region import serving
from lazybwd.region.features import Features
from lazybwd.replay.kept_inputs import Forward, KeptInputs


def apply(region: RegionState, features: Features, dispatcher: Dispatcher, arguments: list[Value]) -> Values:
    """What AOTAutograd's wrappers call in place of stock's `CompiledFunction.apply`."""
    to_save: list[torch.Tensor] = []
    # Grad mode is off inside the Function, and the copy of a mutated input needs a history for `create_graph`.
    inputs = features.keeper.on_forward(dispatcher, arguments, to_save)
    given = arguments
    if detached := region.info.detached:
        arguments = [value.detach() if index in detached else value for index, value in enumerate(arguments)]
    chain = features.stager.chain_for(dispatcher.plan, arguments) if features.stager.is_active else None
    start = Start(region, dispatcher, arguments, inputs, to_save, chain)
    outputs = CompiledFunction.apply((features, start), *(chain.link(arguments) if chain else arguments))
    if levels := features.links.levels:
        return features.links.link(levels, dispatcher.plan.traced, given, outputs)
    return outputs


@entered_directly
@hooks.noting_hooks
class CompiledFunction(torch.autograd.Function):
    """Named as stock's is, since profiles and tools look for that name. Its node, the `ctx`, has these attributes:

    - `forward_state`: the `ForwardState` of this forward.
    - `features`: the region's `Features`.
    - `links`: `features.links`, for `output_hooks/`, which does not know `Features`.
    - `had_a_tangent`: whether a backward has brought any tangent yet.
    - `has_hooked_outputs`: whether a light node has met a hooked output, so that some tangents may be whole.
    - `light_nodes`: weak references to the forward's light nodes. Absent until `OutputLinks.link` has made them.
    - `observers`: the forward's `OutputObservers`. Absent until an output's gradient is looked at.
    - `lazybwd_hooks`: a weak reference to the hooks on the node itself, or None. See `hooks.noting_hooks`.
    """

    boxed_grads_call: Any = frame.BoxesTangents()

    @staticmethod
    def forward(ctx: AutogradNode, setup: tuple[Features, Start[KeptInputs]], *_inputs: Value) -> Values:
        ctx.set_materialize_grads(False)
        features, start = setup
        ctx.features, ctx.links = features, features.links
        ctx.had_a_tangent = ctx.has_hooked_outputs = False
        plan, before = start.dispatcher.plan, None
        if features.pooled_grads:
            pooled_grads.before_graphed_forward(plan.traced.cudagraph_device)
            before = cudagraphs.position(plan.traced.cudagraph_device)
        results = plan.run_forward(ctx, start.arguments)
        outputs, saved, _ = results
        graphed = before and cudagraphs.Graphed(before)
        if start.inputs.serve_any_backward or engine.saved_tensor_hooks():
            start.inputs.after_forward(outputs, saved)
        ctx.forward_state = ForwardState(ctx, start, results, graphed)
        return outputs

    @staticmethod
    @frame.untraced
    def backward(ctx: AutogradNode, *grads: Gradient | list[Gradient]) -> tuple[Gradient, ...]:
        forward: Forward = ctx.forward_state
        tangents = engine.take_tangents(grads, forward.region.info.tangent_positions)
        del grads
        if not engine.all_grads_are_needed():
            hooked_outputs.undo_retain_grad(ctx, ctx, range(len(tangents)), tangents)
        if ctx.features.pooled_grads:
            ctx.features.pooled_grads.on_backward(ctx.next_functions)
        gradients = light_nodes.finish(ctx, tangents) if ctx.has_hooked_outputs else serving.gradients(ctx, tangents)
        return (None, *gradients, None) if forward.chain else (None, *gradients)


hooks.on_first_output_hook(CompiledFunction, light_nodes.look_after_hooks)
