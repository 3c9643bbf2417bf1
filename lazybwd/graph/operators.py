"""What PyTorch's operators do: one table of their kinds, and what an ATen node does to memory, generators and fusion.

An operator has many spellings: `x * y`, `x *= y`, `x.mul_(y)`, `torch.multiply` and `aten.mul.Tensor` are all "mul". A
callable that only shares a name with one of PyTorch's is not in the table, and whatever is not in it is `Kind.OTHER`.
"""

import enum
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.fx import Node

from lazybwd._torch.fx import nodes
from lazybwd._torch.fx.nodes import aten, pytorch_name

Attributes = Mapping[Any, object]
"""The constants and subgraphs that a graph's `get_attr` nodes name."""

_MATMULS = {aten.mm.default, aten.bmm.default, aten.addmm.default, aten.baddbmm.default}
_AUTOCAST_DOWN = {*_MATMULS, aten.convolution.default, aten.mv.default, aten.addmv.default, aten.dot.default}
_SEEDED = torch.Tag.nondeterministic_seeded
_RESHAPES = {aten.view.default, nodes.UNSAFE_VIEW, aten.reshape.default}


OWN_MATMULS: dict[Any, Any] = {}
"""For each matmul that a feature defines, the operator that adds the same product into a tensor.

The adding operator takes that tensor, the permutation under which it is the product, and the matmul's own arguments.
"""
TANGENT_CHECKS: set[Any] = set()
"""The operators by which a feature checks a tangent. Each returns its first argument, and nothing may bypass it."""


class Kind(enum.Enum):
    """Each value lists the operators of that kind."""

    RESHAPE = "reshape flatten"
    """The same elements in the same order. It may have to copy them."""
    REORDER = "transpose permute movedim t getattr squeeze unsqueeze"
    """A view of every element, with the dimensions moved, or with one of size 1 added or dropped."""
    SLICE = "getitem slice narrow select"
    ALIAS = "expand alias detach"
    """Another view, which may repeat elements or drop the history."""
    COPY = "contiguous clone"
    CAST = "to"
    SUM = "add"
    DIFFERENCE = "sub"
    PRODUCT = "mul"
    QUOTIENT = "div"
    MATMUL = "linear matmul mm addmm bmm"
    SIZE = "size sym_size numel sym_numel dim"
    """It reads only its input's shape."""
    OTHER = ""


VIEWS = frozenset({Kind.REORDER, Kind.SLICE})
"""They never copy, and repeat no element."""
COPIES = frozenset({Kind.COPY, Kind.CAST})
SAME_VALUES = frozenset({Kind.RESHAPE, *VIEWS, *COPIES})
"""They compute nothing, and their result may share its input's memory."""
SCALINGS = frozenset({Kind.PRODUCT, Kind.QUOTIENT})

_KINDS = {name: kind for kind in Kind for name in kind.value.split()}
_AUGMENTED = {"iadd": "add", "isub": "sub", "imul": "mul", "itruediv": "div"}
_SPELLINGS = {
    **_AUGMENTED,
    **dict.fromkeys(("truediv", "divide", "true_divide"), "div"),
    **dict.fromkeys(("float", "double", "half", "bfloat16", "type", "type_as"), "to"),
    **dict.fromkeys(("swapaxes", "swapdims", "T", "mT"), "transpose"),
    **{"subtract": "sub", "multiply": "mul", "moveaxis": "movedim", "view": "reshape"},
}


def operator_of(node: Node) -> str:
    """The one name of the node's operator, in place or not. Empty unless the operator is PyTorch's or Python's."""
    return operator_spelled(pytorch_name(node))


def operator_spelled(name: str) -> str:
    return _SPELLINGS.get(name := name.strip("_"), name)


def is_in_place(node: Node) -> bool:
    return is_spelled_in_place(pytorch_name(node))


def is_spelled_in_place(name: str) -> bool:
    return name.strip("_") in _AUGMENTED or (name.endswith("_") and not name.startswith("__"))


def kind_of(node: Node) -> Kind:
    name = operator_of(node)
    kind = Kind.SIZE if (name, node.args[1:]) == ("getattr", ("shape",)) else _KINDS.get(name, Kind.OTHER)
    changes_metadata = (kind in SAME_VALUES or kind is Kind.ALIAS) and is_in_place(node)  # As `t_` does.
    return Kind.OTHER if changes_metadata else kind


def any_overload_has(node: Node, tag: torch.Tag) -> bool:
    """Dynamo's graph does not say which overload a node calls."""
    packet = getattr(torch.ops.aten, pytorch_name(node).strip("_"), None)
    overloads = packet.overloads() if packet is not None and hasattr(packet, "overloads") else ()
    return any(tag in getattr(packet, name).tags for name in overloads)


def define(name: str, schema: str, implementation: Callable, fake: Callable, *tags: torch.Tag) -> Any:
    """An operator of ours. Not `custom_op`, whose checks would cost more at each call than launching a kernel does."""
    torch.library.define(f"lazybwd::{name}", schema, tags=tags)
    torch.library.impl(f"lazybwd::{name}", "CompositeExplicitAutograd", implementation)
    torch.library.register_fake(f"lazybwd::{name}", fake)
    return getattr(torch.ops.lazybwd, name).default


def is_reshape(node: Node) -> bool:
    return node.target in _RESHAPES


def is_view(node: Node) -> bool:
    """A view that means the same whatever its input's strides are, which `as_strided` does not."""
    return is_reshape(node) or (bool(nodes.overload_of(node)) and kind_of(node) in (*VIEWS, Kind.ALIAS))


def base_of(node: Any) -> Node:
    while shares_memory(node):
        node = node.args[0]
    return node


def shares_memory(node: Node) -> bool:
    """Any view of its first argument: also `as_strided`, another dtype, and one part of a split."""
    source = node.args[0] if node.args else None
    if not isinstance(source, Node):
        return False
    if node.target is operator.getitem:
        return shares_memory(source)
    return is_view(node) or ((target := nodes.overload_of(node)) is not None and target.is_view)


def may_alias(node: Node) -> bool:
    return (target := nodes.overload_of(node)) is None or target.is_view


def is_index_put(node: Node) -> bool:
    return node.target in (aten.index_put.default, nodes.UNSAFE_INDEX_PUT)


def accumulates(node: Node) -> bool:
    """Whether it adds values into some places of its first argument, and leaves the rest as it is."""
    if is_index_put(node):
        return bool(nodes.argument(node, "accumulate"))
    return node.target is nodes.MASKED_SCATTER_ADD


def scatters_into_zeros(node: Any) -> bool:
    return accumulates(node) and node.args[0].target is aten.full.default and node.args[0].args[1] == 0


def reduces(node: Node) -> bool:
    return pytorch_name(node) in ("sum", "mean", "amax", "amin", "prod", "var", "var_mean")


def is_matmul(node: Node) -> bool:
    return node.target in _MATMULS


def reads_storage(node: Node) -> bool:
    return pytorch_name(node).startswith("as_strided")


def is_opaque(node: Node) -> bool:
    """A custom operator, a kernel of the user's, or an operator with subgraphs."""
    target = nodes.overload_of(node)
    return target.namespace not in ("aten", "prims") if target else nodes.is_higher_order(node)


def fuses(node: Node) -> bool:
    """Whether Inductor generates this operator's kernel, so that it reads any strides and writes any order."""
    if not nodes.overload_of(node) or is_opaque(node) or is_matmul(node):
        return False
    if pytorch_name(node).startswith("convolution") or reads_storage(node):
        return False
    return nodes.has_lowering(node) or _has_tag(node, torch.Tag.pointwise)


def is_inlined(node: Node) -> bool:
    """A view or a pointwise operator: it takes no memory of its own, and may run at any time."""
    is_pointwise = fuses(node) and _has_tag(node, torch.Tag.pointwise) and not node.is_impure()
    return is_pointwise or is_view(node)


def fills_with_nonzero(node: Node) -> bool:
    """The node reads only the shape of its input."""
    return pytorch_name(node) in ("ones_like", "full_like", "new_ones", "new_full")


def follows_autocast(node: Node) -> bool:
    return node.target in _AUTOCAST_DOWN or is_opaque(node)


def _with_subgraphs(node: Node, attributes: Attributes) -> Iterator[Node]:
    yield node
    for source in node.all_input_nodes:
        module = attributes.get(source.target) if source.op == "get_attr" else None
        if isinstance(module, torch.fx.GraphModule):
            children = dict(module.named_children())
            for inner in module.graph.nodes:
                yield from _with_subgraphs(inner, children)


def has_effect(node: Node, attributes: Attributes) -> bool:
    """A collective, or an operator with an ordered side effect, here or in a subgraph."""
    return any(nodes.is_collective(inner) or nodes.orders_effects(inner) for inner in _with_subgraphs(node, attributes))


def is_stride_sensitive(node: Node, attributes: Attributes) -> bool:
    """The node or a subgraph addresses memory itself, and Inductor has no record of the strides that it expects."""
    return any(reads_storage(inner) or nodes.orders_effects(inner) for inner in _with_subgraphs(node, attributes))


def must_run(node: Node, attributes: Attributes) -> bool:
    if node.op != "call_function" or nodes.is_assertion(node) or node.target is operator.getitem:
        return False
    return has_effect(node, attributes) or (node.is_impure() and not _has_tag(node, _SEEDED))


def _has_tag(node: Node, tag: torch.Tag) -> bool:
    return (target := nodes.overload_of(node)) is not None and tag in target.tags


def rng_ops(node: Node, attributes: Attributes) -> list[Node]:
    """The operators that are known to draw random numbers, here or in a subgraph."""
    return [inner for inner in _with_subgraphs(node, attributes) if _is_rng(inner)]


def _is_rng(node: Node) -> bool:
    if nodes.is_inductor_rng(node) or pytorch_name(node).endswith("rng_state"):
        return True
    return uses_generator(node) and not pytorch_name(node).startswith("inductor_")


def uses_generator(node: Node) -> bool:
    return _has_tag(node, _SEEDED) and (is_opaque(node) or nodes.argument(node, "dropout_p") != 0)
