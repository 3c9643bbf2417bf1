"""A graph that only casts lazy logits, as accelerate's conversion to float32 does behind a graph break.

Compiled, it would read them. In eager it is no slower, and the cast of lazy logits is lazy.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from lazybwd._torch.dynamo import frame
from lazybwd._torch.eager.lazy_tensor import LazyTensor

_CASTS = ("float", "double", "half", "bfloat16", "to", "type", "type_as")


def in_eager(module: GraphModule, examples: Sequence[Any]) -> Callable[..., Any] | None:
    """What runs the graph, if it is such a one."""
    calls = [node for node in module.graph.nodes if node.op not in ("placeholder", "output")]
    only_casts = all(node.op == "call_method" and node.target in _CASTS for node in calls)
    return frame.copy_for_later(module).forward if only_casts and LazyTensor in map(type, examples) else None
