"""Builds a region from one graph, and picks what runs each of its forwards."""

import functools
from collections.abc import Collection

from torch.fx import GraphModule

from lazybwd import partition
from lazybwd._torch.dynamo.settings import Settings
from lazybwd._torch.eager import engine
from lazybwd.accumulation.pooled_grads import PooledGrads
from lazybwd.accumulation.safe_grads import Accumulation
from lazybwd.compiler.plan import Plan
from lazybwd.compiler.region_graph import CannotTrace, Captured, Check, RegionGraph
from lazybwd.core import records
from lazybwd.core.values import Run, Value, Values
from lazybwd.dispatch import Dispatcher
from lazybwd.forward.region_state import RegionState, Retention
from lazybwd.higher_order.derivatives import Derivatives
from lazybwd.output_hooks.light_nodes import NestedViews, OutputLinks
from lazybwd.output_hooks.marks import OutputLevels
from lazybwd.planning.history import HORIZON, History
from lazybwd.planning.planner import Planner, Role
from lazybwd.planning.region_info import RegionInfo
from lazybwd.region import node, serving
from lazybwd.region.features import PIPELINE, Features
from lazybwd.replay.kept_inputs import InputKeeper
from lazybwd.rows.backward import BackwardRows
from lazybwd.rows.forward import in_forms
from lazybwd.rows.joint import Packer
from lazybwd.stages.chain import Stager

_STREAK_NEEDED = {Role.REGION: HORIZON, Role.RESIDUAL_DERIVATIVE: 1}
"""By a region's role, after how many `create_graph` steps in a row it takes the residual form. Other roles never do."""


def compile_region(captured: Captured, role: Role, idle_inputs: Collection[int] = ()) -> tuple[Run, Plan | None]:
    """What runs the region, and its first plan. A region that needs no backward has no plan, and runs as in stock.

    `idle_inputs` keep their autograd edges even if no output depends on them.
    """
    graph, nested = RegionGraph(captured, PIPELINE), NestedViews(captured.module)
    first = partition.first_plan(graph, captured)
    records.register(captured.record)
    if not isinstance(first, Plan):
        return in_forms(nested.around(first.run), first.findings, captured.record), None
    region, findings = Region(RegionInfo(first, idle_inputs), nested, captured, role), first.traced.uncompiled.findings
    lasting = captured._replace(module=graph.module, examples=(), rewrite=None)

    def compile_form(packer: Packer, inputs: Values) -> tuple[Run, Check]:
        shapes, _, examples = graph.examples(inputs)
        other = lasting._replace(module=graph.copy_to_compile(), examples=examples, rewrite=packer)
        with other.settings.compiling(shapes, "form"), other.settings.as_in_the_forward():
            its_graph, its_views = RegionGraph(other, PIPELINE), NestedViews(other.module)
            if not isinstance(plan := partition.first_plan(its_graph, other), Plan):
                raise CannotTrace("traced again, it needs no backward")
        return Region(RegionInfo(plan, idle_inputs), its_views, other, role), graph.check(shapes)

    can_trace_again = graph.traceable and first.has_own_inputs
    return in_forms(region, findings, captured.record, compile_form if can_trace_again else None), first


class Region:
    def __init__(self, info: RegionInfo, nested: NestedViews, captured: Captured, role: Role) -> None:
        first, traced, history = info.first, info.first.traced, History()
        options, record = captured.options, captured.record
        planner = Planner(info, history, record, options.max_variants)
        self.state = RegionState(info, history, Retention(info, history, options.keep_inputs), planner, options, record)
        can_retrace = options.repartition and info.can_replay and info.graph.traceable
        # With collectives every rank must run the same plan, and a CUDA graph's memory is fixed.
        self._can_repartition = can_retrace and not (info.has_effects or info.cudagraphs)

        levels = OutputLevels.of(first) if role is Role.REGION else None  # Nobody can hook a derivative's outputs.
        has_residual_form = self._can_repartition and first.has_backward and traced.flat and traced.is_functional
        has_residual_form = has_residual_form and not info.graph.has_other_outputs
        # The residual form has no light nodes, so a hook on an output that feeds another would miss that gradient.
        streak_needed = _STREAK_NEEDED.get(role) if has_residual_form and not levels else None
        self._features = Features(
            keeper=InputKeeper(info, history, options.keep_inputs),
            derivatives=Derivatives(planner, record, self._derive, streak_needed),
            links=OutputLinks(info, levels, nested, serving.gradients),
            stager=Stager(info, record, options.stages),
            accumulation=Accumulation(info, record, options.fuse_accumulation),
            pooled_grads=PooledGrads(info.edges) if info.cudagraphs else None,
            rows=BackwardRows.of(traced.uncompiled.findings, record),
        )
        self._forward_of = functools.cache(self._bind)

    def __call__(self, *inputs: Value) -> Values:
        state, derivatives = self.state, self._features.derivatives
        if derivatives.streak and (form := derivatives.residual_form_for(inputs)):
            return form(inputs, derivatives.on_first_backward)
        is_review_due = state.history.on_forward(bool(engine.saved_tensor_hooks() and engine.is_recomputing()))
        if state.retention.lingering:
            state.retention.let_go_of_the_overdue()
        dispatcher = state.planner.for_forward(inputs, is_review_due) if self._can_repartition else state.planner.first
        return self._forward_of(dispatcher)(*inputs)

    def _bind(self, dispatcher: Dispatcher) -> Run:
        apply = functools.partial(node.apply, self.state, self._features, dispatcher)
        return self._features.links.around(dispatcher.plan.forward.bind(apply))

    def _derive(self, role: Role, module: GraphModule, examples: Values, settings: Settings) -> tuple[Run, Plan | None]:
        """A derivative is a region too, so this is the one call from a lower layer back into this one."""
        known = self.state.info.graph.input_names
        names = [*known, *(f"value {index}" for index in range(len(examples) - len(known)))]
        record = self.state.record.derived(role.value)
        return compile_region(Captured(module, examples, names, settings, self.state.options, record), role)
