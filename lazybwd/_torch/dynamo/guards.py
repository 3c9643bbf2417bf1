"""Adds guards to the frame that Dynamo is compiling, and relaxes one.

Private APIs:
- `GuardBuilder.DUAL_LEVEL`, `GlobalStateSource`, `OutputGraph.dual_level`, `.guards`: the level of forward-mode AD.
- `OutputGraph.frame_state`, `.tracked_fakes`, `.local_scope`, `.global_scope`: what a graph is specific to.
- `OutputGraph.input_source_to_sizes_strides`, a placeholder's `_dynamo_source`: the strides that will be guarded.
- `_top_saved_tensors_default_hooks`: whether a checkpoint may be running.
"""

import contextlib
import functools
import operator
from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.source import GlobalStateSource
from torch.fx import GraphModule

from lazybwd._torch.dynamo import frame
from lazybwd._torch.fx.nodes import pytorch_name
from lazybwd.core.values import Value, Values

Key = tuple[str, int | None]
"""The source of a number, or that of a tensor and one of its dimensions."""


def is_under_forward_ad() -> bool:
    """Whether the frame was entered under forward-mode AD, whose tangents a compiled graph would drop.

    Also guards on the answer, which Dynamo does only if the frame itself switches that mode.
    """
    if (output := frame.current_output()) is None:
        return False
    output.guards.add(GlobalStateSource().make_guard(GuardBuilder.DUAL_LEVEL))
    return output.dual_level >= 0


def leave_earlier_graphs_their_calls() -> None:
    """Under saved-tensor hooks, guards this graph against the values for which its frame has a more static one.

    A checkpoint's recomputation must run the graph that its forward ran. But Dynamo tries its newest graph first, and
    that one takes as symbols the sizes and the numbers that have changed.
    """
    if (output := frame.current_output()) is None:
        return
    values = _constants(output) | _sizes_and_symbols(output)
    earlier = output.frame_state.setdefault("lazybwd_static_values", [])
    for static in earlier if torch._C._autograd._top_saved_tensors_default_hooks(True) else ():
        differences = [values[key] != value for key, value in static.items() if key in values]
        if not any(differs is True for differs in differences):
            bool(functools.reduce(operator.or_, differences, False))  # Asking for the value installs the guard.
    earlier.append({key: value for key, value in values.items() if isinstance(value, int | float)})


def _sizes_and_symbols(output: Any) -> dict[Key, Value]:
    found: dict[Key, Value] = {}
    for tracked in output.tracked_fakes:
        if isinstance(tracked.fake, torch.Tensor):
            found |= {(tracked.source.name, dim): size for dim, size in enumerate(tracked.fake.shape)}
        elif isinstance(tracked.fake, torch.SymInt | torch.SymFloat):
            found[tracked.source.name, None] = tracked.fake
    return found


def _constants(output: Any) -> dict[Key, Value]:
    """The numbers that the frame is guarded on."""
    found: dict[Key, Value] = {}
    scope = {"L": output.local_scope, "G": output.global_scope}
    for guard in output.guards:
        if guard.create_fn_name() in ("CONSTANT_MATCH", "EQUALS_MATCH"):
            with contextlib.suppress(Exception):  # Some sources name helpers that only a guard has.
                if type(value := eval(guard.name, scope)) in (int, float):
                    found[guard.name, None] = value
    return found


def relax_size_one_strides(module: GraphModule, inputs: Values) -> list[tuple[int, tuple[int, ...]]]:
    """Stops Dynamo guarding the size-1 strides of parameters. Returns each parameter's position and traced strides."""
    guarded = getattr(frame.current_output(), "input_source_to_sizes_strides", {})
    relaxed = []
    for index, (node, value) in enumerate(zip(module.graph.find_nodes(op="placeholder"), inputs)):
        entry = guarded.get(getattr(node, "_dynamo_source", None))
        if not entry or type(value) is not torch.nn.Parameter or 1 not in value.shape:
            continue
        changed_in_place = any(pytorch_name(user) == "set_" for user in node.users)
        if not changed_in_place and all(isinstance(n, int) for n in (*entry["size"], *entry["stride"])):
            relaxed.append((index, value.stride()))
            entry["stride"] = [None if n == 1 else step for n, step in zip(entry["size"], entry["stride"])]
    return relaxed
