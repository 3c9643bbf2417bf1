"""A region's plans: which one runs the next forward, which one a replay runs, and when another is compiled."""

from collections.abc import Sequence
from typing import Any

from lazybwd import partition
from lazybwd._torch.dynamo import logs
from lazybwd._torch.dynamo.settings import Settings
from lazybwd._torch.eager import cudagraphs, engine
from lazybwd.compiler.plan import Plan
from lazybwd.compiler.region_graph import CannotTrace, Source
from lazybwd.core.records import RegionRecord
from lazybwd.core.signature import ALL, Scope
from lazybwd.planning import savings
from lazybwd.planning.compile_budget import Compiles
from lazybwd.planning.policy import REMEMBERED_SCOPES, Policy

_MAX_OPTIONAL_PLANS = 5
"""The rest of `compiles.LIMIT` is left for replays, which cannot do without."""


class Planner:
    def __init__(
        self,
        source: Source,
        first: Plan,
        whole: Scope,
        record: RegionRecord,
        compiles: Compiles,
        adopt: partition.Adopt,
    ) -> None:
        self._source, self._first, self._whole, self._record = source, first, whole, record
        self._compiles, self._adopt = compiles, adopt
        self.policy = Policy()
        self._plans: list[Plan] = []
        self._active = first
        self._chosen: dict[Scope, Plan] = {}
        self._add(first)

    def plan_for_forward(self, inputs: Sequence[Any], to_keep: Sequence[int]) -> Plan:
        """`to_keep` are the inputs that only a later plan would have to keep."""
        # A capture stays with the plan that it was warmed up with, whose kernels have all been compiled and timed.
        if self.policy.step() and not engine.is_recomputing() and not cudagraphs.is_capturing():
            self._reconsider(inputs, to_keep)
        plan = self._active
        if plan is self._first or engine.is_checkpointing():
            return self._first  # A checkpoint's recomputation cannot tell which plan ran, and must save the same.
        if plan.accepts and not plan.accepts(inputs):
            return self._narrowest(self._accepting(inputs), plan.scope) or self._first
        return plan

    def _reconsider(self, inputs: Sequence[Any], to_keep: Sequence[int]) -> None:
        target = self.policy.review()
        if target is None:
            return
        scope, settled = target
        if settled and scope not in self._chosen and len(self._chosen) < REMEMBERED_SCOPES:
            self.policy.review_soon()  # In case this is cut short, or cannot be done now.
            if logs.optional_compiles_allowed() and not engine.is_checkpointing():
                self._chosen[scope] = self._choose(scope, inputs, to_keep)
        if settled and scope in self._chosen:
            self._active = self._chosen[scope]
        elif not self._active.scope.covers(scope):
            self._active = self._narrowest(self._plans, scope) or self._active

    def _choose(self, scope: Scope, inputs: Sequence[Any], to_keep: Sequence[int]) -> Plan:
        serving = self._narrowest(self._plans, scope)
        if scope.kinds or len(self._plans) >= _MAX_OPTIONAL_PLANS:
            return serving or self._active
        input_bytes = {index: inputs[index].numel() * inputs[index].element_size() for index in to_keep}
        if serving and not savings.is_worth_a_plan(serving, scope, input_bytes):
            return serving
        try:
            return self._compiles.attempt(
                "plan",
                scope,
                lambda: next((plan for plan in self._plans if plan.scope == scope), None),
                lambda: self._build(scope, inputs, (), self._first.settings),
            )
        except CannotTrace as cause:
            self._record.fall_back(f"the forward saves more than the backward reads, because {cause}")
            return serving or self._active

    def plan_for_replay(self, scope: Scope, inputs: Sequence[Any], tangents: Sequence[Any]) -> Plan:
        def find() -> Plan | None:
            # A CUDA graph's forward cannot run inside a backward.
            return self._narrowest([plan for plan in self._accepting(inputs) if not plan.settings.cudagraphs], scope)

        def build() -> Plan:
            return self._build(wider, inputs, tangents, self._first.settings.without_cudagraphs())

        # One plan for all the outputs serves the next scope too, if they can all be traced.
        wider = scope if scope.kinds or not self._first.has_backward else scope._replace(used=ALL, wanted=ALL)
        return find() or self._compiles.attempt("plan", wider, find, build)

    def _accepting(self, inputs: Sequence[Any]) -> list[Plan]:
        return [plan for plan in self._plans if not plan.accepts or plan.accepts(inputs)]

    def _narrowest(self, plans: Sequence[Plan], scope: Scope) -> Plan | None:
        def width(plan: Plan) -> int:
            return (plan.scope.used & whole.used).bit_count() + (plan.scope.wanted & whole.wanted).bit_count()

        whole = self._whole
        return min((plan for plan in plans if plan.scope.covers(scope)), key=width, default=None)

    def _build(self, scope: Scope, inputs: Sequence[Any], tangents: Sequence[Any], settings: Settings) -> Plan:
        plan, first = partition.later_plan(self._source, scope, inputs, tangents, settings, self._adopt), self._first
        if not first.traced.forward.draws_like(plan.traced.forward):
            raise CannotTrace("another plan would draw other random numbers than its first")
        if plan.traced.slots != first.traced.slots:
            raise CannotTrace("traced again, its outputs alias each other in another way")
        self._add(plan)
        return plan

    def _add(self, plan: Plan) -> None:
        plan.record.serves = plan.scope.describe(self._whole)
        self._record.plans.append(plan.record)
        self._plans.append(plan)
