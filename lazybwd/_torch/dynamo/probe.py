"""What Dynamo's graph says of each node: its result, that result's memory, and the thread's state when it runs.

Private APIs:
- a node's `example_value`, `UntypedStorage._cdata`: its result as Dynamo traced it, and its memory.
- `FakeTensor`, `is_functorch_wrapped_tensor`, `_has_storage`, `_is_alias_of`: whether two results share memory.
- `_set_grad_enabled`, `_enter_autocast`, `_exit_autocast`, `torch._dynamo.variables.streams`: how a graph switches
  modes and streams.
"""

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from lazybwd._torch.eager import subclasses
from lazybwd._torch.fx.nodes import callee, home_of
from lazybwd.core.signature import Autocast
from lazybwd.core.values import Value
from lazybwd.graph.specs import TensorSpec, spec_of

_STREAMS = ("torch.ops.streams", "torch._dynamo.variables.streams")


def example(node: Node) -> Value:
    return node.meta.get("example_value")


def shares_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    return _is_plain(first) and _is_plain(second) and first.untyped_storage()._cdata == second.untyped_storage()._cdata


def is_alias(first: object, second: object) -> bool:
    """As `shares_memory`, for any two results."""
    are_stored = all(isinstance(value, torch.Tensor) and torch._C._has_storage(value) for value in (first, second))
    return are_stored and torch._C._is_alias_of(first, second)  # type: ignore[attr-defined]


def tensors_in(value: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def rough_bytes(node: Node) -> float:
    """The size of the node's results. A dynamic size may grow to anything."""
    sizes = [tensor.numel() * tensor.element_size() for tensor in tensors_in(example(node))]
    return sum(size if isinstance(size, int) else float("inf") for size in sizes)


def plain_spec(node: Node) -> TensorSpec | None:
    value = example(node)
    return spec_of(value) if isinstance(value, torch.Tensor) and _is_plain(value) else None  # type: ignore[return-value]


def _is_plain(tensor: torch.Tensor) -> bool:
    is_strided = type(tensor) is FakeTensor and subclasses.is_described_by_strides(tensor) and not tensor.is_nested
    return is_strided and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def works_on_streams(node: Node) -> bool:
    return home_of(callee(node)) in _STREAMS or isinstance(example(node), (torch.Stream, torch.Event))


def switches_a_mode(node: Node) -> bool:
    return node.target in (torch._C._set_grad_enabled, torch.amp._enter_autocast, torch.amp._exit_autocast)


def grad_modes(module: GraphModule, start: bool) -> dict[Node, bool]:
    """Whether grad mode is on when each node begins."""
    modes, mode = dict[Node, bool](), start
    for node in module.graph.nodes:
        modes[node] = mode
        mode = bool(node.args[0]) if node.target is torch._C._set_grad_enabled else mode
    return modes


def autocast_states(module: GraphModule, start: Autocast) -> dict[Node, Autocast]:
    """The state in which each node begins."""
    states, state = dict[Node, Autocast](), start
    for node in module.graph.nodes:
        states[node] = state
        if node.target is torch.amp._exit_autocast:
            state = states[node.all_input_nodes[0]]
        elif node.target is torch.amp._enter_autocast:
            device, dtype, enabled = node.args[:3]
            others = {name: its_dtype for name, its_dtype in state if name != device}
            dtype = dtype or dict(state).get(device) or torch.get_autocast_dtype(device)
            state = tuple((others | ({device: dtype} if enabled else {})).items())
    return states
