"""Keeps a compiled graph from being given dual tensors, whose tangents its kernels would drop.

Private APIs:
- `GuardBuilder.DUAL_LEVEL`, `OutputGraph.dual_level`, `.guards`: the level of forward-mode AD that a frame began in.
"""

from torch._dynamo.guards import GuardBuilder
from torch._dynamo.source import GlobalStateSource

from lazybwd._torch.dynamo import frame


def guard_and_ask_if_on() -> bool:
    """Whether the frame was entered under forward-mode AD. Dynamo guards that only if the frame itself switches it."""
    if (output := frame.current_output()) is None:
        return False
    output.guards.add(GlobalStateSource().make_guard(GuardBuilder.DUAL_LEVEL))
    return output.dual_level >= 0
