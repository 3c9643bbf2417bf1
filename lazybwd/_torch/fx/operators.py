"""What sort of operator an FX node calls.

Private APIs:
- `OpOverload._schema`, `HigherOrderOperator`: arguments by name, mutation, and operators with subgraphs.
- `torch._inductor.lowering`: which operators Inductor generates code for, and so fuses.
- `inductor_prims`, and ATen operators with private names: Inductor's own random numbers, copies and scatters.
"""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch._inductor import inductor_prims, lowering
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx import Node

from lazybwd._torch.fx.callees import pytorch_name

aten = torch.ops.aten
ASSERT_TENSOR = aten._assert_async.msg
FORCE_STRIDES = inductor_prims.force_stride_order

COLLECTIVE_NAMESPACES = {"_c10d_functional", "_c10d_functional_autograd", "c10d_functional", "c10d", "_dtensor"}
COLLECTIVE_NAMESPACES |= {"symm_mem", "fsdp"}
_MATMULS = {aten.mm.default, aten.bmm.default, aten.addmm.default, aten.baddbmm.default}
_AUTOCAST_DOWN = {*_MATMULS, aten.convolution.default, aten.mv.default, aten.addmv.default, aten.dot.default}
_RESHAPES = {aten.view.default, aten._unsafe_view.default, aten.reshape.default}
_OTHER_VIEWS = {"permute", "t", "transpose", "select", "slice", "squeeze", "unsqueeze", "expand", "alias", "detach"}


def define(name: str, schema: str, implementation: Any, fake: Any, *tags: torch.Tag) -> Any:
    """An operator of ours. Not `custom_op`, whose checks would cost more at each call than launching a kernel does."""
    torch.library.define(f"lazybwd::{name}", schema, tags=tags)
    torch.library.impl(f"lazybwd::{name}", "CompositeExplicitAutograd", implementation)
    torch.library.register_fake(f"lazybwd::{name}", fake)
    return getattr(torch.ops.lazybwd, name).default


def describe(node: Node) -> str:
    """The operator's name. One that mutates or has an effect is an argument of a higher-order operator."""
    return str(next((each for each in node.args if isinstance(each, OpOverload)), node.target))


def is_reshape(node: Node) -> bool:
    return node.target in _RESHAPES


def is_view(node: Node) -> bool:
    """A view that means the same whatever its input's strides are, which `as_strided` does not."""
    return is_reshape(node) or (isinstance(node.target, OpOverload) and pytorch_name(node) in _OTHER_VIEWS)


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
    return is_view(node) or (isinstance(node.target, OpOverload) and node.target.is_view)


def may_alias(node: Node) -> bool:
    return not isinstance(node.target, OpOverload) or node.target.is_view


def mutates(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def is_index_put(node: Node) -> bool:
    return node.target in (aten.index_put.default, aten._unsafe_index_put.default)


def accumulates(node: Node) -> bool:
    """Whether it adds values into some places of its first argument, and leaves the rest as it is."""
    if is_index_put(node):
        return bool(_argument(node, "accumulate"))
    return node.target is aten._unsafe_masked_index_put_accumulate.default


def scatters_into_zeros(node: Any) -> bool:
    return accumulates(node) and node.args[0].target is aten.full.default and node.args[0].args[1] == 0


def reduces(node: Node) -> bool:
    return pytorch_name(node) in ("sum", "mean", "amax", "amin", "prod", "var", "var_mean")


def is_matmul(node: Node) -> bool:
    return node.target in _MATMULS


def reads_storage(node: Node) -> bool:
    return pytorch_name(node).startswith("as_strided")


def is_opaque(node: Node) -> bool:
    if isinstance(node.target, OpOverload):
        return node.target.namespace not in ("aten", "prims")
    return isinstance(node.target, HigherOrderOperator)


def fuses(node: Node) -> bool:
    """Whether Inductor generates this operator's kernel, so that it reads any strides and writes any order."""
    if not isinstance(node.target, OpOverload) or is_opaque(node) or is_matmul(node):
        return False
    if pytorch_name(node).startswith("convolution") or reads_storage(node):
        return False
    generated = node.target in lowering.lowerings and node.target not in lowering.fallbacks
    return generated or torch.Tag.pointwise in node.target.tags


def is_inlined(node: Node) -> bool:
    """A view or a pointwise operator: it takes no memory of its own, and may run at any time."""
    is_pointwise = fuses(node) and torch.Tag.pointwise in node.target.tags and not node.is_impure()  # type: ignore[union-attr]
    return is_pointwise or is_view(node)


def is_assertion(node: Node) -> bool:
    return pytorch_name(node).startswith(("_assert", "sym_constrain"))


def fills_with_nonzero(node: Node) -> bool:
    """Its input lends it only a shape."""
    return pytorch_name(node) in ("ones_like", "full_like", "new_ones", "new_full")


def follows_autocast(node: Node) -> bool:
    return node.target in _AUTOCAST_DOWN or is_opaque(node)


def _with_subgraphs(node: Node, attributes: Any) -> Iterator[Node]:
    yield node
    for argument in node.all_input_nodes:
        module = attributes.get(argument.target) if argument.op == "get_attr" else None
        if isinstance(module, torch.fx.GraphModule):
            children = dict(module.named_children())
            for inner in module.graph.nodes:
                yield from _with_subgraphs(inner, children)


def has_effect(node: Node, attributes: Any) -> bool:
    """A collective, or an operator with an ordered side effect, here or in a subgraph."""
    return any(
        getattr(inner.target, "namespace", None) in COLLECTIVE_NAMESPACES
        or pytorch_name(inner) in ("with_effects", "_sink_tokens")
        for inner in _with_subgraphs(node, attributes)
    )


def is_stride_sensitive(node: Node, attributes: Any) -> bool:
    """It addresses memory itself, here or in a subgraph, and Inductor has no record of the strides that it expects."""
    return any(
        reads_storage(inner) or pytorch_name(inner) == "with_effects" for inner in _with_subgraphs(node, attributes)
    )


def must_run(node: Node, attributes: Any) -> bool:
    if node.op != "call_function" or is_assertion(node) or node.target is operator.getitem:
        return False
    return has_effect(node, attributes) or (node.is_impure() and not _is_seeded(node))


def _is_seeded(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and torch.Tag.nondeterministic_seeded in node.target.tags


def rng_ops(node: Node, attributes: Any) -> list[Node]:
    """The operators that are known to draw random numbers, here or in a subgraph."""
    return [inner for inner in _with_subgraphs(node, attributes) if _is_rng(inner)]


def _is_rng(node: Node) -> bool:
    if is_inductor_rng(node) or pytorch_name(node).endswith("rng_state"):
        return True
    return uses_generator(node) and not pytorch_name(node).startswith("inductor_")


def uses_generator(node: Node) -> bool:
    return _is_seeded(node) and (is_opaque(node) or _argument(node, "dropout_p") != 0)


def is_inductor_rng(node: Node) -> bool:
    """Inductor's own random numbers. Run outside Inductor, these operators draw other ones."""
    return pytorch_name(node).startswith("inductor_rand")


def _argument(node: Node, name: str) -> Any:
    for index, formal in enumerate(node.target._schema.arguments):  # type: ignore[union-attr]
        if formal.name == name:
            return node.args[index] if index < len(node.args) else node.kwargs.get(name, formal.default_value)
    return None
