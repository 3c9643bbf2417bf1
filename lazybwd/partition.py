"""Region graph + scope -> plan: the whole joint graph, cut so that the backward for that scope is the cheap one."""

from lazybwd._torch.aot.capture import CompiledForward, Inference, compile_forward
from lazybwd._torch.aot.joint import UntraceableBackward
from lazybwd._torch.dynamo.settings import Settings
from lazybwd._torch.eager import subclasses
from lazybwd.compiler.plan import Plan
from lazybwd.compiler.region_graph import CannotTrace, Captured, RegionGraph
from lazybwd.core.signature import NO_BACKWARD, Scope
from lazybwd.core.values import ALL, Values
from lazybwd.cut.saved_values import Bet, Chooser


class NoGain(Exception):
    """With its frontier, the plan for a bet would hold as much as the first plan does."""


def first_plan(graph: RegionGraph, captured: Captured) -> Plan | Inference:
    """A region that needs no backward has no plan, only a compiled function."""
    found = _first_plan(graph, captured)
    findings = found.traced.uncompiled.findings if isinstance(found, Plan) else None
    if captured.rewrite and findings and (corrected := captured.rewrite.corrected(findings)):
        return _first_plan(graph, captured._replace(module=graph.copy_to_compile(), rewrite=corrected))
    return found


def _first_plan(graph: RegionGraph, captured: Captured) -> Plan | Inference:
    examples, settings, rewrite = captured.examples, captured.settings, captured.rewrite
    scope, chooser = Scope(), Chooser(None, settings.private)
    try:
        forward = compile_forward(captured.module, examples, settings, scope, {}, chooser, rewrite)
    except UntraceableBackward:
        # Some output has no derivative. The first backward will show which outputs are needed.
        scope = NO_BACKWARD
        forward = compile_forward(graph.copy_to_compile(), examples, settings, scope, {}, chooser, rewrite)
    return Plan(graph, scope, scope, settings, forward, None) if isinstance(forward, CompiledForward) else forward


def later_plan(first: Plan, scope: Scope, inputs: Values, tangents: Values, settings: Settings) -> Plan:
    """`tangents` are only read where `scope.tangent_types` names a subclass. May raise NoGain."""
    graph, is_whole = first.graph, first.has_backward and not scope.tangent_types
    serves = Scope(ALL, ALL, scope.autocast) if is_whole else scope
    chooser = Chooser(Bet(*first.in_joint_graph(scope)) if serves != scope else None, settings.private)
    rewrite = (findings := first.traced.uncompiled.findings) and findings.again
    shapes, _, examples = graph.examples(inputs)
    wrapped = [slot for slot, type_ in scope.tangent_types if not isinstance(type_, subclasses.Batched)]
    with settings.compiling(shapes, "plan"), settings.as_in_the_forward():
        fakes = {slot: shapes.example_like(tangents[slot]) for slot in wrapped}
        forward = compile_forward(graph.copy_to_compile(), examples, settings, serves, fakes, chooser, rewrite)
    if not isinstance(forward, CompiledForward):
        raise CannotTrace("traced again, it needs no backward")
    plan = Plan(graph, scope, serves, settings, forward, graph.check(shapes))
    if plan.is_bet and first.serves.covers(scope) and _saved_names(plan) == _saved_names(first):
        raise NoGain
    return plan


def _saved_names(plan: Plan) -> list[str]:
    return [plan.traced.backward.inputs[arg].name for arg in plan.args.saved]
