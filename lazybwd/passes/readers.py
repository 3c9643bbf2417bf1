"""Finds the operators that read an input of a backward graph, and what each of them would see."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node, map_arg

from lazybwd._torch.fx.symbols import Bindings, evaluate, evaluate_all
from lazybwd.graph import operators
from lazybwd.graph.specs import ScalarSpec, SpecGraph, spec
from lazybwd.graph.walks import descendants

aten = torch.ops.aten


class Read(NamedTuple):
    """An operator that reads an input, directly or through `views`."""

    reader: Node
    views: list[Node]
    seen: torch.Tensor | None
    """A meta tensor like the one that the reader gets. None if the strides are not known, or make a view illegal."""


def input_at(backward: SpecGraph, arg: int) -> Node:
    return next(node for node in backward.inputs if node.meta["arg"] == arg)


def reads_of(node: Node, stride: Sequence[int] | None, sizes: Bindings) -> Iterator[Read]:
    real = None if stride is None else torch.empty_strided(evaluate_all(spec(node).size, sizes), stride, device="meta")
    stack = [(node, list[Node](), real)]
    while stack:
        value, views, tensor = stack.pop()
        for user in value.users:
            if operators.is_view(user) and user.args[0] is value:
                stack.append((user, [*views, user], _view(user, value, tensor, sizes)))
            else:
                yield Read(user, views, tensor)


def _view(view: Node, source: Node, tensor: torch.Tensor | None, sizes: Bindings) -> torch.Tensor | None:
    def argument(node: Node) -> torch.Tensor | int | None:
        return tensor if node is source else evaluate(spec(node).expr, sizes)

    if tensor is None or not all(n is source or isinstance(spec(n), ScalarSpec) for n in view.all_input_nodes):
        return None
    target: Any = aten.view.default if operators.is_reshape(view) else view.target
    try:
        return target(*map_arg(view.args, argument), **view.kwargs)
    except (RuntimeError, ValueError, KeyError):  # Illegal for these strides, or its size depends on data.
        return None


def takes_strides(reader: Node, view: torch.Tensor | None) -> bool:
    """Whether a reader whose kernel Inductor does not generate can use `view` with the strides that it has."""
    if view is None:
        return False
    if operators.is_matmul(reader):
        return view.dim() >= 2 and _is_blas_matrix(view) and (view.dim() == 2 or view.stride(0) > 0)
    if reader.target is aten.convolution_backward.default:
        # It converts the tangent to its saved input's format by itself, so the traced format would be a detour.
        saved: Any = reader.args[1]
        return saved.op == "placeholder" and spec(saved).is_channels_last
    return reader.op == "output"


def _is_blas_matrix(matrix: torch.Tensor) -> bool:
    (rows, columns), (down, across) = matrix.shape[-2:], matrix.stride()[-2:]
    return (across == 1 and (down >= columns or rows == 1)) or (down == 1 and (across >= rows or columns == 1))


def fused_with(node: Node) -> set[Node]:
    """All that follows from `node` through views and generated kernels alone."""

    def is_fused(user: Node) -> bool:
        return operators.fuses(user) or operators.is_view(user)

    return set(filter(is_fused, descendants(node.users, through=is_fused)))
