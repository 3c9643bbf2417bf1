"""Picks the form that serves `create_graph=True`: the recomputed one, and the residual one once that is steady.

The residual form takes more compiles, and repays them: on the runner's three higher-order workloads, on a CPU, a step
is 1.3 to 2.3 times as fast. The recomputed form returns once a forward's first backward is an ordinary one.
"""

from lazybwd._torch.dynamo import logs
from lazybwd._torch.eager import engine
from lazybwd.compiler.region_graph import CannotTrace
from lazybwd.core.records import RegionRecord
from lazybwd.core.signature import Scope
from lazybwd.core.values import Values
from lazybwd.higher_order.recomputed import Accepts, CompileRegion, Derivative, RecomputedForm
from lazybwd.higher_order.residuals import CannotCut, ResidualForm
from lazybwd.planning import planner
from lazybwd.planning.planner import Planner, Role


class Derivatives:
    def __init__(self, planner: Planner, record: RegionRecord, compile: CompileRegion, after: int | None) -> None:
        """The residual form takes over once `streak` reaches `after`, and never if that is None."""
        self._planner, self._record = planner, record
        self._compile, self._streak_needed = compile, after
        self.streak = 0
        """How many forwards in a row have had `create_graph=True` in their first backward."""
        self._derivatives: list[tuple[Scope, Derivative, Accepts]] = []
        self._residual_form: ResidualForm | None = None
        self._last_scope = Scope()

    def on_first_backward(self, create_graph: bool) -> None:
        self.streak = self.streak + 1 if create_graph else 0

    def recomputed_for(self, scope: Scope, inputs: Values, tangents: Values) -> Derivative:
        def find() -> Derivative | None:
            served = (run for key, run, accepts in self._derivatives if key == scope and accepts(inputs, tangents))
            return next(served, None)

        def build() -> Derivative:
            form = RecomputedForm(self._planner.first.plan, scope)
            run, accepts = form.compiled(inputs, tangents, self._compile)
            self._derivatives.append((scope, run, accepts))
            return run

        self._last_scope = scope
        return find() or self._planner.budget.attempt(Role.DERIVATIVE, scope, find, build)

    def residual_form_for(self, inputs: Values) -> ResidualForm | None:
        if self._streak_needed is None or self.streak < self._streak_needed or engine.saved_tensor_hooks():
            return None
        scope, saved_bytes = self._last_scope, self._planner.first.saved_bytes
        worth_it = not (scope.tangent_types or scope.autocast) and saved_bytes >= planner.LEAST_SAVED
        if self._residual_form is None and worth_it and logs.optional_compiles_allowed():
            self._compile_residual_form(scope, inputs)
        return self._residual_form if self._residual_form and self._residual_form.accepts(inputs) else None

    def _compile_residual_form(self, scope: Scope, inputs: Values) -> None:
        def build() -> ResidualForm:
            self._residual_form = ResidualForm(self._planner, self._compile, scope, inputs)
            return self._residual_form

        try:
            self._planner.budget.attempt(Role.RESIDUAL_FORWARD, scope, lambda: self._residual_form, build)
        except CannotTrace as cause:
            self._streak_needed = None
            if not isinstance(cause.__cause__, CannotCut):  # Some regions have no residual form, which is no failure.
                self._record.fall_back(f"higher derivatives recompute the forward, because {cause}")
