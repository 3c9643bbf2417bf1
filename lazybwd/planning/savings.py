"""Estimates what a plan for a narrower scope would save, without tracing it."""

from collections.abc import Sequence

import networkx
from torch.fx import Node

from lazybwd.compiler.plan import Plan
from lazybwd.core.signature import Scope
from lazybwd.graph import operators
from lazybwd.graph.specs import TensorSpec, spec
from lazybwd.graph.walks import descendants

LEAST_SAVED, LEAST_SHARE = 32 * 1024, 0.03
"""A later plan must save this much, and this share of what is saved now."""


def is_worth_a_plan(current: Plan, symbols: Sequence[int], scope: Scope) -> bool:
    """Whether a plan for `scope` would clearly save less than `current`, which serves it, at the sizes `symbols`.

    That speeds the forward too, which no longer writes those bytes. The frontier of what it leaves out is not counted.
    """
    everything = _bytes_needed(current, symbols, current.scope)
    return everything - _bytes_needed(current, symbols, scope) >= max(LEAST_SAVED, LEAST_SHARE * everything)


def _bytes_needed(plan: Plan, symbols: Sequence[int], scope: Scope) -> int:
    """Estimates the min-cut: each piece of recomputation costs its inputs or its results, whichever are smaller."""
    backward = plan.pruned(scope.defined_tangents, scope.needed_grads).graph
    sizes = plan.args.symbols.bind(symbols)
    follows_a_tangent = descendants(node for node in backward.inputs if node.meta["arg"] in plan.args.tangents)
    if not follows_a_tangent.isdisjoint(backward.graph.output_node().all_input_nodes):
        follows_a_tangent.add(backward.graph.output_node())
    recomputation = networkx.Graph()
    for node in backward.graph.nodes:
        if node in follows_a_tangent:
            continue
        arg = node.meta.get("arg") if node.op == "placeholder" else None
        if arg is None:
            recomputation.add_edges_from([(source, node) for source in node.all_input_nodes if source in recomputation])
        elif plan.input_aliased_by(arg) is None:
            recomputation.add_node(node)

    def size(node: Node) -> int:
        return spec(node).nbytes(sizes) if isinstance(spec(node), TensorSpec) else 0

    total = 0
    for piece in networkx.connected_components(recomputation):
        results = {operators.base_of(node) for node in piece if not follows_a_tangent.isdisjoint(node.users)}
        total += min(sum(size(node) for node in piece if node.op == "placeholder"), sum(map(size, results)))
    return total
