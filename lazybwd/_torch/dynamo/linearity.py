"""Refuses a higher derivative that would call a backward which is not linear in parts, where eager calls it once.

A derivative has its own copy of the forward. So a later backward that comes through both the region and its derivative
adds two results of each Function's backward, where eager adds the two tangents first. That differs if it clips them.

Private APIs:
- a node's `example_value`, `_has_storage`, `_is_alias_of`: which values a write in place reaches.
- `_current_autograd_node`, `_will_engine_execute_node`, `_current_graph_task_id`: which copies a backward runs.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from lazybwd._torch.dynamo.functions import TracedFunction
from lazybwd._torch.fx.callees import pytorch_name

_SUMS = {"add", "iadd", "sub", "isub", "subtract"}
_PRODUCTS = {"mul", "imul", "multiply", "matmul", "mm", "bmm"}
_QUOTIENTS = {"div", "divide", "truediv", "itruediv", "true_divide"}
_LINEAR = {*_SUMS, *_PRODUCTS, *_QUOTIENTS, "neg", "clone", "where", "masked_fill", "addcmul", "addcdiv", "lerp"}
_NOT_LINEAR = {"norm", "linalg_vector_norm", "normalize", "amax", "amin", "max", "min", "std", "var", "topk", "sort"}
_NOT_LINEAR |= {"hardtanh", "softmax", "median", "quantile", "clip"}


def is_linear(function: TracedFunction) -> bool:
    """Whether its backward is linear in its tangents. An unknown operator, such as a kernel, is taken to be."""
    backward = function.backward
    carriers = set(backward.find_nodes(op="placeholder")[: function.num_tangents])

    def carries(value: Any) -> bool:
        return isinstance(value, Node) and _memory(value) in carriers

    def vanishes(value: Any) -> bool:
        """Whether it is zero when the tangents are."""
        return carries(value) or "zeros" in _name(value) if isinstance(value, Node) else not value

    for node in backward.nodes:
        name, value = _name(node), node.meta.get("example_value")
        if node.op == "output":
            return all(map(vanishes, node.args[0]))
        only_reads_metadata = name.endswith("_like") or name.startswith("new_") or name in ("size", "stride", "numel")
        if only_reads_metadata or not any(map(carries, node.all_input_nodes)):
            continue
        if (
            name in _NOT_LINEAR
            or (_is_pointwise(name) and name not in _LINEAR and not name.endswith("backward"))
            or (name in _SUMS and not all(map(vanishes, node.args[:2])))
            or (name in _PRODUCTS and sum(map(carries, node.args)) > 1)
            or (name in _QUOTIENTS and any(map(carries, node.args[1:])))
        ):
            return False
        if name in ("to", "type_as", "view_as", "expand_as", "reshape_as") and not carries(node.args[0]):
            continue
        carriers.add(_memory(node))
        if not node.users and not isinstance(value, torch.Tensor):  # It is called for what it writes.
            carriers.update(map(_memory, node.all_input_nodes[:1] if name == "setitem" else _buffers(node)))
    return True


def _name(node: Node) -> str:
    return pytorch_name(node).strip("_")


def _memory(node: Node) -> Any:
    value = node.meta.get("example_value")
    if node.op == "placeholder" or not (isinstance(value, torch.Tensor) and torch._C._has_storage(value)):
        return node
    # A tangent's example is its output's, which may be saved too. So a view is followed to its input, not its memory.
    return next((_memory(each) for each in node.all_input_nodes[:1] if _aliases(each, value)), node)


def _aliases(node: Node, value: torch.Tensor) -> bool:
    other = node.meta.get("example_value")
    return isinstance(other, torch.Tensor) and torch._C._has_storage(other) and torch._C._is_alias_of(other, value)  # type: ignore[attr-defined]


def _buffers(node: Node) -> list[Node]:
    return [each for each in node.all_input_nodes if _memory(each).op != "placeholder"]


def _is_pointwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    overloads = packet.overloads() if hasattr(packet, "overloads") else ()  # type: ignore[union-attr]
    return any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in overloads)


def differentiable_only_alone(gradients: Sequence[Any], name: str) -> list[Any]:
    """Call this in a region's backward. Differentiating the results raises if another copy of `name` takes part."""
    region, this_copy = torch._C._current_autograd_node(), object()

    def check(_: Any) -> None:
        first_copy = region.metadata.setdefault(("lazybwd", torch._C._current_graph_task_id()), this_copy)  # type: ignore[attr-defined]
        if first_copy is not this_copy or torch._C._will_engine_execute_node(region) or torch.is_grad_enabled():
            raise RuntimeError(
                "lazybwd cannot differentiate this gradient together with the region's outputs or other gradients, or "
                f"with create_graph=True, because the backward of the autograd.Function {name} is not linear in its "
                "tangents. Keep that code out of the region with torch.compiler.disable."
            )

    copies = [each.clone() if each is not None and each.requires_grad else each for each in gradients]
    for copy in copies:
        if copy is not None and copy.requires_grad:
            copy.grad_fn.register_prehook(check)
    return copies
