"""`skip_padding`: makes the padding of a joint graph's outputs zeros, and refuses any gradient for it."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch.fx import Node

from lazybwd._torch.aot.rewriting import Joint
from lazybwd.graph import operators
from lazybwd.graph.specs import spec
from lazybwd.rows import calls, prelude
from lazybwd.rows.analysis import formulas
from lazybwd.rows.analysis.facts import Facts, is_float
from lazybwd.rows.analysis.formulas import Block, Formula
from lazybwd.rows.emitter import Emitter


def padded_outputs(joint: Joint, shown: Mapping[Node, Formula]) -> dict[Node, Node]:
    """Each output that has padding, with the value to make zeros in. That is its base, which other outputs may view."""
    found = {}
    for node in filter(is_float, joint.outputs.values()):
        if node in shown and (base := operators.base_of(node)).op != "placeholder":
            found[node] = base if base in shown else node
    return found


def mask_for(facts: Facts, node: Node, shown: Formula) -> tuple[Block, Sequence[Any]] | None:
    """A block for the mask, and the shape in which it broadcasts over the value."""
    shape, dims = facts.shape(node), formulas.dims_of(shown)
    found = formulas.block_of(shown, {dim: shape[dim] for dim in dims})
    return found and (found[0], [size if dim in dims else 1 for dim, size in enumerate(shape)])


def zero_padding(joint: Joint, facts: Facts, shown: Mapping[Node, Formula], emit: Emitter, first: Node) -> None:
    """The masks are computed before the node `first`."""
    padded, graph = padded_outputs(joint, shown), emit.graph
    masks = {node: mask for node in (*padded, *padded.values()) if (mask := mask_for(facts, node, shown[node]))}
    blocks = list(dict.fromkeys(block for block, _ in masks.values()))
    with graph.inserting_before(first):
        flat = dict(zip(blocks, prelude.emit_masks(emit, facts, blocks, spec(next(iter(masks))).device, lambda n: n)))
        keep = {node: emit.reshape(flat[block], shape) for node, (block, shape) in masks.items()}
        for size in (size for node in padded.values() for size in facts.shape(node)):
            emit.size(size)
    zeroed: dict[Node, Node] = {}
    for base in sorted(set(padded.values())):
        with graph.inserting_before(base.next):
            zeroed[base] = emit.laid_out_as(emit.zero_unless(keep[base], base), spec(base))

    def viewed_again(node: Any) -> Node:
        if (
            node not in zeroed
            and operators.shares_memory(node)
            and (source := viewed_again(node.args[0])) is not node.args[0]
        ):
            with graph.inserting_before(max(node, source).next):
                zeroed[node] = emit.call(node.target, (source, *node.args[1:]), spec(node), **node.kwargs)
        return zeroed.get(node, node)

    results = list(graph.output_node().args[0])  # type: ignore[arg-type]
    for position, node in joint.outputs.items():
        results[position] = viewed_again(node)
        if node in padded and (tangent := joint.tangents.get(position)) and (users := list(tangent.users)):
            with graph.inserting_before(min(users)):
                checked = emit.call(calls.REFUSE, (tangent, keep[node]), spec(tangent))
            for user in users:
                user.replace_input_with(tangent, checked)
    graph.output_node().args = (results,)
