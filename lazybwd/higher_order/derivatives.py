"""Picks the form that serves `create_graph=True`: the recomputed one, and the residual one once that is steady.

The residual form takes more compiles, and repays them: on the runner's three higher-order workloads, on a CPU, a step
is 1.3 to 2.3 times as fast. A region goes back to the other once a forward's first backward is an ordinary one.
"""

from collections.abc import Callable, Sequence
from typing import Any

from lazybwd._torch.dynamo import logs
from lazybwd._torch.eager import engine
from lazybwd.compiler.region_graph import CannotTrace, RegionGraph
from lazybwd.core.records import RegionRecord
from lazybwd.core.signature import Scope
from lazybwd.higher_order.from_residuals import ResidualForm, Streak
from lazybwd.higher_order.recomputed import CompileRegion, RecomputedForm
from lazybwd.higher_order.residuals import CannotCut
from lazybwd.planning import savings
from lazybwd.planning.compile_budget import Role
from lazybwd.planning.planner import Planner


class Derivatives:
    def __init__(
        self, graph: RegionGraph, planner: Planner, record: RegionRecord, compile: CompileRegion, after: int | None
    ) -> None:
        """The residual form takes over once the streak has the length `after`, or never."""
        self._graph, self._planner, self._record = graph, planner, record
        self._compile, self._streak_needed, self.streak = compile, after, Streak()
        self._derivatives: list[tuple[Scope, Callable[..., Any], Callable[..., bool]]] = []
        self._residual_form: ResidualForm | None = None
        self._last_scope = Scope()

    def recomputed_for(self, scope: Scope, inputs: Sequence[Any], tangents: Sequence[Any]) -> Callable[..., Any]:
        def find() -> Callable[..., Any] | None:
            served = (run for each, run, accepts in self._derivatives if each == scope and accepts(inputs, tangents))
            return next(served, None)

        def build() -> Callable[..., Any]:
            form = RecomputedForm(self._graph, self._planner.first.plan, scope)
            run, accepts = form.compiled(inputs, tangents, self._compile)
            self._derivatives.append((scope, run, accepts))
            return run

        self._last_scope = scope
        return find() or self._planner.budget.attempt(Role.DERIVATIVE, scope, find, build)

    def residual_form_for(self, inputs: Sequence[Any]) -> ResidualForm | None:
        if self._streak_needed is None or self.streak.length < self._streak_needed or engine.saved_tensor_hooks():
            return None
        scope, saved_bytes = self._last_scope, self._planner.stock_saves
        worth_it = not (scope.tangent_types or scope.autocast) and saved_bytes >= savings.LEAST_SAVED
        if self._residual_form is None and worth_it and logs.optional_compiles_allowed():
            self._compile_residual_form(scope, inputs)
        return self._residual_form if self._residual_form and self._residual_form.accepts(inputs) else None

    def _compile_residual_form(self, scope: Scope, inputs: Sequence[Any]) -> None:
        def build() -> ResidualForm:
            self._residual_form = ResidualForm(self._graph, self._planner, self._compile, self.streak, scope, inputs)
            return self._residual_form

        try:
            self._planner.budget.attempt(Role.RESIDUAL_FORWARD, scope, lambda: self._residual_form, build)
        except CannotTrace as cause:
            self._streak_needed = None
            if not isinstance(cause.__cause__, CannotCut):  # Some regions have no residual form, which is no failure.
                self._record.fall_back(f"higher derivatives recompute the forward, because {cause}")
