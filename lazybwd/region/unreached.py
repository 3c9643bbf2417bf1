"""What becomes of an input that gets no gradient.

Eager never reaches such an input. Behind a region the engine still does, and would call the hooks on its way with None,
and the custom Functions with zeros. Both are muted, so the leaves behind them are left alone.
"""

from types import NoneType

import torch

from lazybwd._torch.eager import engine, hooks, muting
from lazybwd.core.values import AutogradNode, Gradients, InputMask
from lazybwd.forward.backward import Partial
from lazybwd.replay.kept_inputs import Forward


def for_unreached_inputs(ctx: AutogradNode, forward: Forward, needed: InputMask, gradients: Gradients) -> Gradients:
    region, inputs = forward.region, forward.inputs
    if NoneType not in map(type, region.info.pick_differentiable(gradients)):
        return gradients
    if isinstance(gradients, Partial):
        needed &= ~gradients.delivered
    missing = [(edge, index) for edge, index in region.info.edges if gradients[index] is None and needed >> index & 1]
    if not missing:
        return gradients
    gradients, edges = list(gradients), forward.next_functions(ctx)
    zeros: dict[int, torch.Tensor] = {}
    for edge, index in missing:
        node, output = edges[edge]
        if node is None:
            continue
        tensor = None if index in region.info.mutated else inputs.alive(index)
        if not isinstance(tensor, torch.Tensor):
            tensor = None
        if region.options.unused_gradients == "zeros" and not region.info.unused_in_stock >> index & 1:
            zeros[index] = engine.zeros_for_edge(node, output) if tensor is None else torch.zeros_like(tensor)
            gradients[index] = zeros[index]
            continue
        hooked = inputs.hooks if tensor is None else hooks.of_tensors({index: tensor}, [index])
        if index in hooked and type(node) is not engine.Accumulator:
            muting.mute_tensor(hooked[index])
        _mute_upstream(node, type(ctx))
    if zeros:
        plan = forward.dispatcher.plan
        size = sum(zero.nbytes for index, zero in zeros.items() if index in plan.leaves and not zero.is_sparse)
        region.record.note_zeros([plan.input_names[index] for index in zeros], size)
    return gradients


def _mute_upstream(start: AutogradNode, ours: type) -> None:
    """A backward enters each node once. The walk stops at another region's node, which mutes its own inputs.

    A hook on a computed tensor cannot be seen from its node, so the engine still calls that hook with None.
    """
    everything_runs, stack = engine.all_grads_are_needed(), [start]
    entered = engine.backward_memo().setdefault("muted", set())
    while stack:
        node = stack.pop()
        if node not in entered and (everything_runs or engine.will_reach(node)):
            entered.add(node)
            muting.mute_node(node)
            if type(node) is not ours:
                stack += [upstream for upstream, _ in node.next_functions if upstream is not None]
