"""Has a checkpoint's recomputation run the graph that its forward ran, although Dynamo has compiled another since.

Dynamo tries its newest graph first, and that one takes as symbols the sizes and the numbers that have changed.

Private APIs:
- `OutputGraph.frame_state`, `.tracked_fakes`, `.guards`, `.local_scope`, `.global_scope`: what a graph is specific to.
- `_top_saved_tensors_default_hooks`: whether a checkpoint may be running.
"""

import contextlib
import functools
import operator
from typing import Any

import torch

from lazybwd._torch.dynamo import frame

Key = tuple[str, int | None]
"""The source of a number, or that of a tensor and one of its dimensions."""


def leave_them_their_calls() -> None:
    """Under saved-tensor hooks, guards this graph against the values for which its frame has a more static one."""
    if (output := frame.current_output()) is None:
        return
    values = _constants(output) | _sizes_and_symbols(output)
    earlier = output.frame_state.setdefault("lazybwd_static_values", [])
    for static in earlier if torch._C._autograd._top_saved_tensors_default_hooks(True) else ():
        differences = [values[key] != value for key, value in static.items() if key in values]
        if not any(each is True for each in differences):
            bool(functools.reduce(operator.or_, differences, False))  # Asking for the value installs the guard.
    earlier.append({key: value for key, value in values.items() if isinstance(value, int | float)})


def _sizes_and_symbols(output: Any) -> dict[Key, Any]:
    found: dict[Key, Any] = {}
    for each in output.tracked_fakes:
        if isinstance(each.fake, torch.Tensor):
            found |= {(each.source.name, dim): size for dim, size in enumerate(each.fake.shape)}
        elif isinstance(each.fake, torch.SymInt | torch.SymFloat):
            found[each.source.name, None] = each.fake
    return found


def _constants(output: Any) -> dict[Key, Any]:
    """The numbers that the frame is guarded on."""
    found: dict[Key, Any] = {}
    scope = {"L": output.local_scope, "G": output.global_scope}
    for guard in output.guards:
        if guard.create_fn_name() in ("CONSTANT_MATCH", "EQUALS_MATCH"):
            with contextlib.suppress(Exception):  # Some sources name helpers that only a guard has.
                if type(value := eval(guard.name, scope)) in (int, float):
                    found[guard.name, None] = value
    return found
