"""Builds a region from one graph, and picks what runs each of its forwards."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch.fx import GraphModule

from lazybwd import partition
from lazybwd._torch.dynamo.settings import Settings
from lazybwd.compiler.plan import Plan
from lazybwd.compiler.region_graph import RegionGraph
from lazybwd.core import records
from lazybwd.core.options import Options
from lazybwd.core.records import RegionRecord
from lazybwd.dispatch import Dispatcher
from lazybwd.higher_order.selector import HigherOrderSelector
from lazybwd.planning.compile_budget import Role
from lazybwd.planning.planner import Planner
from lazybwd.planning.policy import HORIZON
from lazybwd.runtime import feeding_outputs, node
from lazybwd.runtime.accumulation import Accumulation
from lazybwd.runtime.nested_views import NestedViews
from lazybwd.runtime.pooled_grads import PooledGrads
from lazybwd.runtime.region_info import RegionInfo
from lazybwd.runtime.retention import Retention
from lazybwd.runtime.stage_chain import Stager
from lazybwd.runtime.state import RegionState

_STREAK_NEEDED = {Role.REGION: HORIZON, Role.RESIDUAL_DERIVATIVE: 1}
"""By a region's role, after how many `create_graph` steps in a row it takes the residual form. The others never do."""


def compile_region(
    module: GraphModule,
    examples: Sequence[Any],
    settings: Settings,
    options: Options,
    record: RegionRecord,
    role: Role,
    idle_inputs: Collection[int] = (),
) -> tuple[Callable[..., Any], Plan | None]:
    """What runs the region, and its first plan. One that needs no backward has none, and runs exactly as in stock.

    `idle_inputs` keep their autograd edges even if no output depends on them.
    """
    graph = RegionGraph(module, examples, record.inputs)
    nested = NestedViews(module)
    first = partition.first_plan(graph, module, examples, settings)
    records.register(record)
    if not isinstance(first, Plan):
        return functools.partial(nested.run, first) if nested else first, None
    info = RegionInfo(graph, first, nested, role is Role.REGION, idle_inputs)
    return Region(info, options, record, role), first


class Region:
    def __init__(self, info: RegionInfo, options: Options, record: RegionRecord, role: Role) -> None:
        graph, first, traced = info.graph, info.first, info.first.traced
        can_retrace = options.repartition and info.can_replay and graph.traceable
        self._can_repartition = can_retrace and not (info.has_effects or info.cudagraphs)
        has_residual_form = self._can_repartition and first.has_backward and traced.flat and traced.is_functional
        has_residual_form = has_residual_form and not info.output_levels  # Its outputs could not be watched.
        planner = Planner(graph, first, info.full_scope, record, options.max_variants)
        streak_needed = _STREAK_NEEDED.get(role) if has_residual_form else None
        selector = HigherOrderSelector(graph, planner, record, self._compile_related, streak_needed)
        retention, stager = Retention(info, options.keep_inputs), Stager(info, record, options.stages)
        accumulation = Accumulation(info, record, options.fuse_accumulation)
        pooled = PooledGrads(info.edges) if info.cudagraphs else None
        self.state = RegionState(info, retention, planner, selector, accumulation, stager, pooled, options, record)
        self._forward_of = functools.cache(self._bind)

    def __call__(self, *inputs: Any) -> Any:
        state = self.state
        if not self._can_repartition:
            return self._forward_of(state.planner.first)(*inputs)
        if state.higher_order.streak.length and (form := state.higher_order.residual_form_for(inputs)):
            return form(inputs)
        return self._forward_of(state.planner.for_forward(inputs))(*inputs)

    def _bind(self, dispatcher: Dispatcher) -> Callable[..., Any]:
        run = dispatcher.plan.forward.bind(functools.partial(node.apply, self.state, dispatcher))
        levels, nested = self.state.info.output_levels, self.state.info.nested_views
        if levels and levels.views:
            run = functools.partial(feeding_outputs.with_linked_views, run)
        return functools.partial(nested.run, run) if nested else run

    def _compile_related(self, role: Role, module: GraphModule, examples: Sequence[Any], settings: Settings) -> Any:
        """A derivative is a region too, so this is the one call from a lower layer back into this one."""
        mine = self.state.record
        names = [*mine.inputs, *(f"value {index}" for index in range(len(examples) - len(mine.inputs)))]
        record = RegionRecord(f"the {role.value} of {mine.name}", mine.source, inputs=names, origin=mine.origin)
        return compile_region(module, examples, settings, self.state.options, record, role)
