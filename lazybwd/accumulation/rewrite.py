"""Turns a gradient that the backward returns into an addition to its `.grad`, which becomes an input.

A matmul adds its own product, and a scatter goes straight into `.grad`, so neither gradient ever exists. Any other
gradient is added as soon as it is complete, and is then freed.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import Argument

from lazybwd._torch.fx.nodes import aten
from lazybwd.core.values import bits
from lazybwd.graph import operators
from lazybwd.graph.specs import TensorSpec, spec
from lazybwd.passes import build
from lazybwd.passes.build import Draft


def _add_matmul(total: torch.Tensor, order: list[int], left: torch.Tensor, right: torch.Tensor) -> None:
    product = total.permute(order).view(*left.shape[:-1], right.shape[-1])
    (product.addmm_ if left.dim() == 2 else product.baddbmm_)(left, right)


def _add(total: torch.Tensor, term: torch.Tensor) -> None:
    total.add_(term)


def _define(name: str, arguments: str, implementation: Callable[..., None]) -> Callable[..., None]:
    schema = f"(Tensor(a!) total, {arguments}) -> ()"
    return operators.define(name, schema, implementation, lambda *_: None, torch.Tag.flexible_layout)


ADD_MATMUL = _define("add_matmul", "int[] order, Tensor left, Tensor right", _add_matmul)
"""Inductor would make `addmm_` an `addmm` into a temporary, and a copy."""
ADD = _define("add", "Tensor term", _add)
"""For a term that no generated kernel makes. The kernels around it then stay those that are already compiled."""


class _Term(NamedTuple):
    value: Node
    views: list[Node]
    """The views that lead from `value` to the gradient."""
    is_shared: bool
    """Whether something else reads `value` too, so that it must be computed as it is."""


def grad_spec(leaf: TensorSpec) -> TensorSpec:
    """The layout that autograd gives a leaf's `.grad`."""
    return replace(leaf, offset=0) if leaf.dense_order() is not None else leaf.contiguous()


def add_into_grads(draft: Draft) -> None:
    backward, added = draft.backward, draft.signature.added
    graph, outputs = backward.graph, backward.outputs
    # A weight that is used several times gets each term as soon as that is ready, unless a hook may run in between.
    by_terms = not draft.signature.staging
    for position in bits(added, added.bit_length()):
        with graph.inserting_after(backward.inputs[-1]):
            total = graph.placeholder(f"grad_{position}")
        total.meta.update(spec=grad_spec(draft.leaves[position]), arg=draft.num_args + position, grad_of=position)
        gradient, outputs[position] = outputs[position], None
        graph.output_node().args = (tuple(outputs),)
        for term in _terms(gradient, [], 0, by_terms and _is_wide(gradient)):
            _add_term(total, term, by_terms)
        _erase_unused(gradient)


def _is_wide(node: Node) -> bool:
    """In half precision, small terms would vanish one by one."""
    return isinstance(spec(node), TensorSpec) and spec(node).dtype in (torch.float32, torch.float64)


def _terms(value: Node, views: list[Node], own_users: int, by_terms: bool) -> list[_Term]:
    """The addends of a gradient. `own_users` is how many of the users of `value` belong to that gradient."""
    arguments: Any = value.args
    if len(value.users) > own_users:
        return [_Term(value, views, True)]
    if value.target in (aten.permute.default, aten.t.default, aten.transpose.int) or operators.is_reshape(value):
        return _terms(arguments[0], [value, *views], 1, by_terms)
    if by_terms and _is_plain_sum(value):
        return [term for addend in arguments for term in _terms(addend, views, 1, by_terms)]
    itself = _Term(value, views, False)
    if _is_scattered(itself, by_terms) and not operators.scatters_into_zeros(value):
        return [*_terms(arguments[0], views, 1, by_terms), itself]
    return [itself]


def _is_scattered(term: _Term, by_terms: bool) -> bool:
    value = term.value
    if term.is_shared or term.views or not _is_wide(value):
        return False
    return operators.accumulates(value) if by_terms else operators.scatters_into_zeros(value)


def _is_plain_sum(node: Node) -> bool:
    if node.target is not aten.add.Tensor or node.kwargs or len(node.all_input_nodes) != 2:
        return False
    parts = list(map(spec, (node, *node.all_input_nodes)))
    return all(isinstance(p, TensorSpec) and (p.size, p.dtype) == (parts[0].size, parts[0].dtype) for p in parts)


def _add_term(total: Node, term: _Term, by_terms: bool) -> None:
    graph, value, order = total.graph, term.value, _order_before(term.views, spec(total))
    adding = {aten.mm.default: ADD_MATMUL, aten.bmm.default: ADD_MATMUL, **operators.OWN_MATMULS}.get(value.target)
    after = value.next
    while after.op == "placeholder":
        after = after.next
    with graph.inserting_before(after):
        if adding and not term.is_shared and order is not None:
            graph.call_function(adding, (total, order, *value.args))
        elif _is_scattered(term, by_terms):
            graph.call_function(aten.index_put_.default, (total, *_indices_and_values(value), True))
        else:
            add = aten.add_.Tensor if operators.fuses(operators.base_of(value)) else ADD
            for view in term.views:
                value = graph.call_function(view.target, (value, *view.args[1:]))  # type: ignore[arg-type]
            graph.call_function(add, (total, value))


def _indices_and_values(scatter: Node) -> tuple[Argument, Argument]:
    arguments: Any = scatter.args
    if operators.is_index_put(scatter):
        return arguments[1:3]
    # A masked scatter has no in-place operator. Where its mask is false, its indices may be out of range.
    (_, mask, indices, values), call, layout = arguments, scatter.graph.call_function, spec(scatter)
    zero = build.constant(scatter.graph, 0, layout.dtype, layout.device)
    clamped = [
        index and call(aten.clamp_max.default, (call(aten.clamp_min.default, (index, -size)), size - 1))
        for index, size in zip(indices, layout.size)
    ]
    return clamped, call(aten.where.self, (mask, values, zero))


def _order_before(views: list[Node], layout: TensorSpec) -> list[int] | None:
    """The permutation of `.grad` that undoes the views, but for a first reshape. None if there is none."""
    order = list(range(len(layout.size)))
    views = [view for view in views if not (operators.is_reshape(view) and _keeps_size(view))]
    for view in reversed(views):
        if operators.is_reshape(view):
            return order if view is views[0] and order == layout.dense_order() else None
        # Each dimension has its own size here, so the view shows where it goes.
        target: Any = view.target
        dims = target(torch.empty(tuple(range(len(order))), device="meta"), *view.args[1:]).shape
        order = [dim for _, dim in sorted(zip(dims, order))]
    return order


def _keeps_size(view: Node) -> bool:
    before, after = spec(view.all_input_nodes[0]), spec(view)
    return bool(before and after) and before.size == after.size


def _erase_unused(gradient: Node) -> None:
    stack, erased = [gradient], set[Node]()
    while stack:
        node = stack.pop()
        if node.op == "call_function" and not (node.users or node in erased or node.is_impure()):
            stack += node.all_input_nodes
            erased.add(node)
            node.graph.erase_node(node)
