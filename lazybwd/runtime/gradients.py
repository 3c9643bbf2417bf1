"""Stock's zeros, for the inputs that get no gradient and whose users cannot take None.

Eager never reaches such an input. Behind a region the engine still does, and would call its hooks with None.
"""

from collections.abc import Sequence
from typing import Any

import torch

from lazybwd._torch.eager import engine
from lazybwd.runtime.forward_state import ForwardState


def with_zeros_where_needed(ctx: Any, forward: ForwardState, needed: int, gradients: Sequence[Any]) -> Sequence[Any]:
    region, inputs = forward.region, forward.inputs
    missing = [(edge, index) for edge, index in region.info.edges if gradients[index] is None and needed >> index & 1]
    if not missing:
        return gradients
    gradients, edges = list(gradients), ctx.next_functions
    always = region.options.unused_gradients == "zeros"
    harmless: set[Any] = set()
    for edge, index in missing:
        node, output = edges[edge]
        if node is None:
            continue
        tensor = None if index in region.info.mutated else inputs.alive(index)
        if not isinstance(tensor, torch.Tensor):
            tensor = None
        hooked = index in inputs.hooked or (tensor is not None and engine.has_gradient_hook(tensor))
        if always or hooked or _leads_to_a_hook(node, type(ctx), harmless):
            gradients[index] = engine.zeros_for_edge(node, output) if tensor is None else torch.zeros_like(tensor)
    return gradients


def _leads_to_a_hook(start: Any, ours: type, harmless: set[Any]) -> bool:
    """Only a leaf's hooks can be seen from here. Another of our nodes looks after its own inputs."""
    stack, seen = [start], {start}
    while stack:
        node = stack.pop()
        if hasattr(node, "variable") and engine.has_gradient_hook(node.variable):
            return True
        if type(node) is not ours:
            upstream = {each for each, _ in node.next_functions if each is not None} - seen - harmless
            seen |= upstream
            stack += upstream
    harmless |= seen
    return False
