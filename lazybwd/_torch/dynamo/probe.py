"""What Dynamo's graph says of each node: its result, that result's memory, and the thread's state when it runs.

Private APIs:
- a node's `example_value`, `UntypedStorage._cdata`: its result as Dynamo traced it, and its memory.
- `_enter_autocast`, `_exit_autocast`: how a graph switches autocast.
"""

from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from lazybwd._torch.eager import engine, subclasses
from lazybwd._torch.fx.callees import callee, home_of, pytorch_name
from lazybwd._torch.fx.shapes import TensorSpec, spec_of
from lazybwd.core.signature import Autocast

_STREAMS = ("torch.ops.streams", "torch._dynamo.variables.streams")


def example(node: Node) -> Any:
    return node.meta.get("example_value")


def name_of(node: Node) -> str:
    """For a message. What it calls is told by `pytorch_name`."""
    return str(getattr(node.target, "__name__", node.target)) if node.op.startswith("call") else ""


def shares_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    return _is_plain(first) and _is_plain(second) and first.untyped_storage()._cdata == second.untyped_storage()._cdata


def times_written(example: torch.Tensor) -> int:
    """By the whole graph, through any view of it."""
    return engine.version(example)


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [each for each in tree_leaves(value) if isinstance(each, torch.Tensor)]


def rough_bytes(node: Node) -> float:
    """Of its results. A dynamic size may grow to anything."""
    sizes = [tensor.numel() * tensor.element_size() for tensor in tensors_in(example(node))]
    return sum(size if isinstance(size, int) else float("inf") for size in sizes)


def plain_spec(node: Node) -> TensorSpec | None:
    value: Any = example(node)
    return spec_of(value) if isinstance(value, torch.Tensor) and _is_plain(value) else None  # type: ignore[return-value]


def has_history(node: Node) -> bool:
    return isinstance(example(node), torch.Tensor) and example(node).grad_fn is not None


def passes_no_gradient(node: Node) -> bool:
    tensors = tensors_in(example(node))
    return bool(tensors) and not any(tensor.requires_grad for tensor in tensors)


def _is_plain(tensor: torch.Tensor) -> bool:
    is_strided = type(tensor) is FakeTensor and subclasses.is_described_by_strides(tensor) and not tensor.is_nested
    return is_strided and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def is_simple(node: Node) -> bool:
    """Whether it calls an operator of PyTorch's that returns something, has no subgraph and draws no random numbers."""
    name = pytorch_name(node)
    if not name or example(node) is None or isinstance(node.target, torch._ops.HigherOrderOperator):
        return False
    packet: Any = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, each) for each in packet.overloads()] if hasattr(packet, "overloads") else []
    is_random = any(torch.Tag.nondeterministic_seeded in each.tags for each in overloads)
    return not (is_random or "dropout" in name or name == "gumbel_softmax")  # Some are written in Python.


def works_on_streams(node: Node) -> bool:
    return home_of(callee(node)) in _STREAMS or isinstance(example(node), (torch.Stream, torch.Event))


def autocast_states(module: GraphModule, start: Autocast) -> dict[Node, Autocast]:
    """The state in which each node begins."""
    states, state = dict[Node, Autocast](), start
    for node in module.graph.nodes:
        states[node] = state
        if node.target is torch.amp._exit_autocast:
            state = states[node.all_input_nodes[0]]
        elif node.target is torch.amp._enter_autocast:
            device, dtype, enabled = node.args[:3]
            others = {name: each for name, each in state if name != device}
            dtype = dtype or dict(state).get(device) or torch.get_autocast_dtype(device)
            state = tuple((others | ({device: dtype} if enabled else {})).items())
    return states
