"""Region + scope -> plan: one joint graph for just those outputs and gradients, and its own min-cut."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from lazybwd._torch.aot import capture
from lazybwd._torch.aot.joint import UntraceableBackward
from lazybwd._torch.aot.traced import Traced
from lazybwd._torch.dynamo import frame
from lazybwd._torch.dynamo.settings import Settings
from lazybwd._torch.eager import subclasses
from lazybwd.compiler.plan import Plan
from lazybwd.compiler.region_graph import CannotTrace, Source
from lazybwd.core.signature import NOTHING, Scope

Adopt = Callable[[Plan], Callable[[list[Any]], Any]]
"""Given a new plan, returns what puts its forward behind an autograd node."""


def first_plan(
    source: Source, module: GraphModule, examples: Sequence[Any], settings: Settings, adopt: Adopt
) -> tuple[Callable[..., Any], Plan | None]:
    """The compiled forward, and its plan unless the region needs no backward."""
    try:
        return _compile(source, module, examples, settings, Scope(), adopt, {})
    except UntraceableBackward:
        # Some output has no derivative. Which ones are needed, the first backward will say.
        return _compile(source, source.copy_to_compile(), examples, settings, NOTHING, adopt, {})


def later_plan(
    source: Source, scope: Scope, inputs: Sequence[Any], tangents: Sequence[Any], settings: Settings, adopt: Adopt
) -> Plan:
    """`tangents` are only read where `scope.kinds` names a subclass."""
    shapes, _, examples = source.examples(inputs)
    unusual = [slot for slot, kind in scope.kinds if not isinstance(kind, subclasses.Batched)]
    with settings.compiling(shapes, "plan"), settings.as_in_the_forward():
        fakes = {slot: shapes.example_like(tangents[slot]) for slot in unusual}
        _, plan = _compile(source, source.copy_to_compile(), examples, settings, scope, adopt, fakes)
    if plan is None:
        raise CannotTrace("traced again, it needs no backward")
    plan.accepts = source.check(shapes)
    return plan


def _compile(
    source: Source,
    module: GraphModule,
    examples: Sequence[Any],
    settings: Settings,
    scope: Scope,
    adopt: Adopt,
    tangents: dict[int, torch.Tensor],
) -> tuple[Callable[..., Any], Plan | None]:
    start, plans = time.perf_counter(), []

    def make_plan(traced: Traced) -> Callable[[list[Any]], Any]:
        plans.append(Plan(scope, traced, settings, source.cloned if traced.num_inputs == len(source) else ()))
        return adopt(plans[-1])

    forward = frame.unwrap_disabled(capture.compile_forward(module, examples, settings, scope, make_plan, tangents))
    if not plans:
        return forward, None
    plans[-1].forward, plans[-1].record.compile_seconds = forward, time.perf_counter() - start
    return forward, plans[-1]
