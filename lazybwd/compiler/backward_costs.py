"""Reads what a plan and its variants cost from their backward graphs, for the report."""

from collections.abc import Iterable

from lazybwd.compiler.plan import Plan
from lazybwd.core.costs import Amount, BackwardCost, PlanCost
from lazybwd.core.signature import ALL, InputMask, Signature, TangentMask, bits
from lazybwd.graph.spec_graph import SpecGraph
from lazybwd.graph.work import bytes_of, work_of
from lazybwd.passes.prune import Pruned


def of_plan(plan: Plan) -> PlanCost:
    traced, inputs = plan.traced, plan.traced.backward.inputs
    long_lived = traced.parameters | traced.leaves
    saved = {
        traced.forward.bases[plan.args.forward_outputs[arg]]: inputs[arg]  # Views of one tensor count once.
        for arg in plan.args.saved
        if plan.input_aliased_by(arg) not in long_lived
    }
    whole = _of_backward(plan, traced.backward, ALL, 0)
    return PlanCost(bytes_of(saved.values()), whole, tuple(plan.args.symbols.symbols))


def of_variant(plan: Plan, signature: Signature, pruned: Pruned) -> BackwardCost:
    # A variant that leaves nothing out must cost exactly what the whole backward does.
    graph = pruned.graph if pruned.operators_removed or plan.hooked else plan.traced.backward
    return _of_backward(plan, graph, signature.defined_tangents, signature.added)


def _of_backward(plan: Plan, backward: SpecGraph, defined_tangents: TangentMask, added: InputMask) -> BackwardCost:
    inputs, outputs, parts = plan.traced.backward.inputs, backward.outputs, plan.args.parts
    leaves = plan.traced.leaves if plan.gives_inputs_gradients else set()

    def gradients(indices: Iterable[int]) -> Amount:
        positions = (position for index in indices for position in plan.gradient_outputs[index])
        return bytes_of(outputs[position] for position in positions if position < len(outputs))

    ends = [*(node for node in backward.inputs if node.users), *outputs]
    return BackwardCost(
        work=work_of(backward.graph.nodes, backward.attributes, ends),
        tangents=bytes_of(inputs[arg] for slot in bits(defined_tangents, len(parts)) for arg in parts[slot]),
        gradients=gradients(leaves),
        added=gradients(bits(added, plan.traced.num_inputs)),
    )
