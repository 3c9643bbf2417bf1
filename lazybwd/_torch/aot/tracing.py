"""Runs and traces a function on fake tensors as AOTAutograd would, and looks into the autograd nodes that it makes.

It also tells the partitioner which tensors of such a trace cost nothing to save.

Private APIs:
- `Node._raw_saved_*`, `Node._saved_*`, `Tensor._base`: the tensors that a node has saved, and where it holds them.
- `make_fx`, `get_proxy_mode`, `TorchDispatchMode`, `enable_python_dispatcher`, `has_free_unbacked_symbols`.
- `partitioners._size_of`: what the min-cut takes a saved tensor to cost.
"""

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._functorch import partitioners
from torch._ops import OpOverload
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.utils._python_dispatch import TorchDispatchMode

from lazybwd._torch.dynamo.fresh_shapes import FreshShapes
from lazybwd.core.values import AutogradNode, Value, Values

has_data_dependent_sizes: Callable[[Sequence[torch.Tensor]], bool] = has_free_unbacked_symbols
viewed_by: Callable[[torch.Tensor], torch.Tensor | None] = operator.attrgetter("_base")


def saved_by(node: AutogradNode) -> Iterator[tuple[str, Any, torch.Tensor]]:
    """Each tensor that the node has saved, with the name of its attribute and the `SavedTensor` that holds it."""
    for name in dir(node):
        if name.startswith("_raw_saved_"):
            sites, tensors = getattr(node, name), getattr(node, name.removeprefix("_raw"))
            pairs = zip(sites, tensors) if isinstance(tensors, tuple) else [(sites, tensors)]
            yield from ((name, site, tensor) for site, tensor in pairs if isinstance(tensor, torch.Tensor))


@contextlib.contextmanager
def on_fakes(shapes: FreshShapes) -> Iterator[None]:
    with shapes.fake_mode, enable_python_dispatcher():
        yield


def trace(function: Callable[..., Any], examples: Values, shapes: FreshShapes) -> GraphModule:
    with on_fakes(shapes), torch.autograd.set_multithreading_enabled(False):
        return make_fx(function)(*examples)


def nodes_so_far() -> set[Node]:
    """The nodes of the graph that is being traced."""
    return set(get_proxy_mode().tracer.graph.nodes)  # type: ignore[union-attr]


class Audit(TorchDispatchMode):
    """Shows `check` each operator that runs in the block, with its result."""

    def __init__(self, check: Callable[[OpOverload, Value], None]) -> None:
        super().__init__()
        self._check = check

    def __torch_dispatch__(self, overload: OpOverload, types: object, args: Any = (), kwargs: Any = None) -> Any:
        result = overload(*args, **(kwargs or {}))
        self._check(overload, result)
        return result


def free_to_save() -> contextlib.AbstractContextManager[object]:
    """Tells the min-cut that a graph's inputs and outputs are alive anyway, so that it saves nothing in their place."""
    size_of = partitioners._size_of

    def is_returned(node: Node) -> bool:
        copies = (user for user in node.users if user.target is torch.ops.aten.clone.default)
        return any(user.op == "output" for user in node.users) or any(map(is_returned, copies))

    def size_unless_alive(node: Node) -> int:
        return min(size_of(node), 1) if node.op == "placeholder" or is_returned(node) else size_of(node)

    return mock.patch.object(partitioners, "_size_of", size_unless_alive)
