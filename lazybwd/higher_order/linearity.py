"""Refuses a higher derivative that would call a Function's nonlinear backward twice, where eager calls it once.

A derivative has its own copy of the forward. So a later backward that comes through both the region and its derivative
adds two results of each Function's backward, where eager adds the two tangents first. Clipping would show that.
"""

import torch
from torch.fx import Node

from lazybwd._torch.dynamo.functions import TracedFunction
from lazybwd._torch.dynamo.probe import example, is_alias
from lazybwd._torch.eager import engine
from lazybwd.core.values import Gradient, Values
from lazybwd.graph.operators import Kind, any_overload_has, kind_of, operator_of

_SUMS = (Kind.SUM, Kind.DIFFERENCE)
_LINEAR = {"neg", "where", "masked_fill", "addcmul", "addcdiv", "lerp"}
"""The pointwise operators that are linear, beside those that have a `Kind`."""
_NOT_LINEAR = {"norm", "linalg_vector_norm", "normalize", "amax", "amin", "max", "min", "std", "var", "topk", "sort"}
_NOT_LINEAR |= {"hardtanh", "softmax", "median", "quantile", "clip"}


def is_linear(function: TracedFunction) -> bool:
    """Whether the backward is linear in its tangents. An unknown operator, such as a kernel, counts as linear."""
    backward = function.backward
    carriers = set(backward.find_nodes(op="placeholder")[: function.num_tangents])

    def carries(value: object) -> bool:
        return isinstance(value, Node) and _memory(value) in carriers

    def vanishes(value: object) -> bool:
        """Whether the value is zero when the tangents are."""
        return carries(value) or "zeros" in operator_of(value) if isinstance(value, Node) else not value

    for node in backward.nodes:
        name, kind, value = operator_of(node), kind_of(node), example(node)
        if node.op == "output":
            return all(map(vanishes, node.args[0]))
        is_factory = name.rpartition("_")[2] == "like" or name.startswith("new_")
        only_reads_metadata = is_factory or name in ("size", "stride", "numel")
        if only_reads_metadata or not any(map(carries, node.all_input_nodes)):
            continue
        is_unknown = kind is Kind.OTHER and name not in _LINEAR and not name.endswith("backward")
        if (
            name in _NOT_LINEAR
            or (is_unknown and any_overload_has(node, torch.Tag.pointwise))
            or (kind in _SUMS and not all(map(vanishes, node.args[:2])))
            or (name in ("mul", "matmul", "mm", "bmm") and sum(map(carries, node.args)) > 1)
            or (kind is Kind.QUOTIENT and any(map(carries, node.args[1:])))
        ):
            return False
        if name in ("to", "view_as", "expand_as", "reshape_as") and not carries(node.args[0]):
            continue
        carriers.add(_memory(node))
        if not node.users and not isinstance(value, torch.Tensor):  # It is called for what it writes.
            carriers.update(map(_memory, node.all_input_nodes[:1] if name == "setitem" else _buffers(node)))
    return True


def _memory(node: Node) -> Node:
    """The first node that has the same memory as `node`."""
    # A tangent's example is its output's, which may be saved too. So a view is followed to its input, not its memory.
    for source in node.all_input_nodes[:1]:
        if is_alias(example(source), example(node)):
            return _memory(source)
    return node


def _buffers(node: Node) -> list[Node]:
    return [source for source in node.all_input_nodes if _memory(source).op != "placeholder"]


def differentiable_only_alone(gradients: Values, name: str) -> list[Gradient]:
    """Call this in a region's backward. Differentiating the results raises if another copy of `name` takes part."""
    region, this_copy = engine.current_node(), object()

    def check(_: object) -> None:
        first_copy = region.metadata.setdefault(("lazybwd", engine.current_backward()), this_copy)
        if first_copy is not this_copy or engine.will_reach(region) or torch.is_grad_enabled():
            raise RuntimeError(
                "lazybwd cannot differentiate this gradient together with the region's outputs or other gradients, or "
                f"with create_graph=True, because the backward of the autograd.Function {name} is not linear in its "
                "tangents. Keep that code out of the region with torch.compiler.disable."
            )

    copies = [grad.clone() if grad is not None and grad.requires_grad else grad for grad in gradients]
    for copy in copies:
        if copy is not None and copy.requires_grad:
            copy.grad_fn.register_prehook(check)
    return copies
