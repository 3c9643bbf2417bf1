"""What becomes of an input that gets no gradient.

Eager never reaches such an input. Behind a region the engine still does, and would call the hooks on its way with None.
A leaf's hooks are muted, so the leaf is left alone. A hook on a computed tensor or on its node gets stock's zeros.
"""

from collections.abc import Sequence
from typing import Any

import torch

from lazybwd._torch.eager import engine, hooks
from lazybwd.runtime.forward_state import ForwardState


class Partial(list[Any]):
    """Gradients among which None may also stand for one that has been added to `.grad`, or that a later stage gives."""

    def __init__(self, gradients: Sequence[Any], further: dict[int, Any], delivered: int) -> None:
        super().__init__(map(further.get, range(len(gradients)), gradients))
        self.delivered = delivered
        """A bit for each of those."""


def for_unreached_inputs(ctx: Any, forward: ForwardState, needed: int, gradients: Sequence[Any]) -> Sequence[Any]:
    region, inputs = forward.region, forward.inputs
    if isinstance(gradients, Partial):
        needed &= ~gradients.delivered
    missing = [(edge, index) for edge, index in region.info.edges if gradients[index] is None and needed >> index & 1]
    if not missing:
        return gradients
    gradients, edges = list(gradients), forward.next_functions(ctx)
    always = region.options.unused_gradients == "zeros"
    verdicts, zeros = engine.backward_memo(), list[int]()
    for edge, index in missing:
        node, output = edges[edge]
        if node is None:
            continue
        tensor = None if index in region.info.mutated else inputs.alive(index)
        if not isinstance(tensor, torch.Tensor):
            tensor = None
        hooked = index in inputs.hooked or (
            tensor is not None and not tensor.is_leaf and hooks.has_gradient_hook(tensor)
        )
        if always or hooked or _leads_to_a_hook(node, type(ctx), verdicts):
            gradients[index] = engine.zeros_for_edge(node, output) if tensor is None else torch.zeros_like(tensor)
            zeros.append(index)
    if zeros:
        plan = forward.dispatcher.plan
        size = sum(
            gradients[index].nbytes for index in zeros if index in plan.leaves and not gradients[index].is_sparse
        )
        region.record.note_zeros([plan.input_names[index] for index in zeros], size)
    return gradients


def _leads_to_a_hook(start: Any, ours: type, verdicts: dict[Any, bool]) -> bool:
    """Whether a node upstream has a hook that needs zeros. The leaves that it meets on the way are muted.

    It searches depth first, and adds to `verdicts` every node that it enters, so that a backward enters each one once.
    A hook on a computed tensor cannot be seen from its node. Another of our nodes looks after its own inputs.
    """
    everything_runs, stack, path = engine.all_grads_are_needed(), [(start, 0)], list[Any]()
    while stack:
        node, depth = stack.pop()
        path[depth:] = [node]
        if node not in verdicts and (everything_runs or engine.will_reach(node)):
            is_leaf = type(node) is engine.Accumulator
            verdicts[node] = not is_leaf and hooks.has_node_hook(node)
            if is_leaf:
                hooks.mute_unless_reached(node)
            elif type(node) is not ours:
                stack += [(each, depth + 1) for each, _ in node.next_functions if each is not None]
        if verdicts.get(node):
            # The nodes on the path lead here. Every other one that was entered has been searched to its end.
            verdicts.update(dict.fromkeys(path, True))
            return True
    return False
