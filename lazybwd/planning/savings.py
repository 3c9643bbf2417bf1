"""Estimates what a plan for a narrower scope would save, without tracing it."""

from torch.fx import Node

from lazybwd._torch.fx import operators
from lazybwd._torch.fx.graphs import spec
from lazybwd._torch.fx.shapes import TensorSpec
from lazybwd.compiler.plan import Plan
from lazybwd.core.signature import Scope
from lazybwd.planning.policy import WORTH_BYTES, WORTH_SHARE


def is_worth_a_plan(current: Plan, scope: Scope, input_bytes: dict[int, int]) -> bool:
    """Whether a plan for `scope` would clearly save less than `current`, which serves it.

    That speeds the forward too, which no longer writes those bytes. `input_bytes` has the inputs that it must keep.
    """
    everything = _bytes_needed(current, current.scope)
    already_kept = {current.input_aliased_by(position) for position in range(current.num_saved)}
    newly_kept = sum(size for index, size in input_bytes.items() if index not in already_kept)
    gain = everything - _bytes_needed(current, scope) - (newly_kept if current.scope == Scope() else 0)
    return gain >= max(WORTH_BYTES, WORTH_SHARE * everything)


def _bytes_needed(plan: Plan, scope: Scope) -> int:
    """Estimates the min-cut: each piece of recomputation costs its inputs or its results, whichever are smaller."""
    backward = plan.pruned(scope.used, scope.wanted).graph
    sizes = plan.symbols.bind(plan.first_symbols)
    follows_a_tangent: set[Node] = set()
    pieces: dict[Node, list[Node]] = {}
    for node in backward.graph.nodes:
        source = node.meta.get("source") if node.op == "placeholder" else None
        if (source or 0) >= plan.num_saved or not follows_a_tangent.isdisjoint(node.all_input_nodes):
            follows_a_tangent.add(node)
        elif source is None:
            if any(each in pieces for each in node.all_input_nodes):
                _join(pieces, node)
        elif plan.input_aliased_by(source) is None:
            _join(pieces, node)

    def size(node: Node) -> int:
        return spec(node).nbytes(sizes) if isinstance(spec(node), TensorSpec) else 0

    total = 0
    for piece in {id(piece): piece for piece in pieces.values()}.values():
        results = {operators.base_of(node) for node in piece if not follows_a_tangent.isdisjoint(node.users)}
        total += min(sum(size(node) for node in piece if node.op == "placeholder"), sum(map(size, results)))
    return total


def _join(pieces: dict[Node, list[Node]], node: Node) -> None:
    joined = {id(pieces[each]): pieces[each] for each in node.all_input_nodes if each in pieces}
    largest, *others = sorted([[node], *joined.values()], key=len, reverse=True)
    for other in others:
        largest += other
        pieces.update(dict.fromkeys(other, largest))
    pieces[node] = largest
