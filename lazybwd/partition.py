"""Region graph + scope -> plan: one joint graph for just those outputs and gradients, and its own min-cut."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from lazybwd._torch.aot.capture import CompiledForward, compile_forward
from lazybwd._torch.aot.joint import UntraceableBackward
from lazybwd._torch.dynamo.settings import Settings
from lazybwd._torch.eager import subclasses
from lazybwd.compiler.plan import Plan
from lazybwd.compiler.region_graph import CannotTrace, RegionGraph
from lazybwd.core.signature import NO_BACKWARD, Scope


def first_plan(
    graph: RegionGraph, module: GraphModule, examples: Sequence[Any], settings: Settings
) -> Plan | Callable[..., Any]:
    """A region that needs no backward has no plan, only a compiled function."""
    try:
        scope, forward = Scope(), compile_forward(module, examples, settings, Scope(), {})
    except UntraceableBackward:
        # Some output has no derivative. The first backward will show which outputs are needed.
        scope, forward = NO_BACKWARD, compile_forward(graph.copy_to_compile(), examples, settings, NO_BACKWARD, {})
    return Plan(graph, scope, settings, forward, None) if isinstance(forward, CompiledForward) else forward


def later_plan(graph: RegionGraph, scope: Scope, inputs: Sequence[Any], tangents: Any, settings: Settings) -> Plan:
    """`tangents` are only read where `scope.tangent_types` names a subclass."""
    shapes, _, examples = graph.examples(inputs)
    wrapped = [slot for slot, type_ in scope.tangent_types if not isinstance(type_, subclasses.Batched)]
    with settings.compiling(shapes, "plan"), settings.as_in_the_forward():
        fakes = {slot: shapes.example_like(tangents[slot]) for slot in wrapped}
        forward = compile_forward(graph.copy_to_compile(), examples, settings, scope, fakes)
    if not isinstance(forward, CompiledForward):
        raise CannotTrace("traced again, it needs no backward")
    return Plan(graph, scope, settings, forward, graph.check(shapes))
