"""Which of a graph's outputs are views of other outputs that are views themselves.

Private APIs:
- a node's `example_value`, with its history; `Tensor._base`.
"""

from typing import Any

import torch
from torch.fx import GraphModule, Node

from lazybwd._torch.dynamo import frame


def parents(module: GraphModule) -> dict[int, tuple[int, bool]]:
    """For each such output, the nearest one that its gradient passes in eager, and whether that is the same tensor.

    A parent comes before its own views.
    """
    examples = (each.meta.get("example_value") if isinstance(each, Node) else None for each in frame.outputs_of(module))
    views: dict[int, Any] = {index: each for index, each in enumerate(examples) if is_differentiable_view(each)}
    by_edge: dict[Any, int] = {}
    for index, view in views.items():
        by_edge.setdefault((view.grad_fn, view.output_nr), index)
    found = []
    for index, view in views.items():
        edge, path = (view.grad_fn, view.output_nr), list[int]()
        while edge[0] not in (None, view._base.grad_fn) and len(edge[0].next_functions) == 1:
            path += [by_edge[edge]] if by_edge.get(edge, index) != index else []
            edge = edge[0].next_functions[0]
        if path:
            found.append((len(path), index, (path[0], views[path[0]] is view)))
    return {index: parent for _, index, parent in sorted(found)}


def is_differentiable_view(value: Any) -> bool:
    try:
        return isinstance(value, torch.Tensor) and value._base is not None and value.grad_fn is not None
    except RuntimeError:  # Its base has changed in a way that autograd cannot follow.
        return False


def share_a_base(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first._base is second._base is not None
