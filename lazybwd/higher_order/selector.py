"""How a region serves `create_graph=True`: by derivatives that recompute it, or unfolded once that is steady."""

from collections.abc import Callable, Sequence
from typing import Any

from lazybwd._torch.aot.residuals import CannotCut
from lazybwd._torch.dynamo import logs
from lazybwd._torch.eager import engine
from lazybwd.compiler.plan import Plan
from lazybwd.compiler.region_graph import CannotTrace, Source
from lazybwd.core.records import RegionRecord
from lazybwd.core.signature import Scope
from lazybwd.higher_order.from_residuals import Unfolded
from lazybwd.higher_order.recomputed import CompileRegion, Derivative
from lazybwd.planning.compile_budget import Compiles
from lazybwd.planning.policy import WORTH_BYTES


class HigherOrder:
    def __init__(
        self,
        source: Source,
        first: Plan,
        record: RegionRecord,
        compiles: Compiles,
        compile_region: CompileRegion,
        patience: int | None,
    ) -> None:
        """The region unfolds after `patience` forwards in a row whose first backward had `create_graph`, or never."""
        self._source, self._first, self._record = source, first, record
        self._compiles, self._compile, self._patience = compiles, compile_region, patience
        self._derivatives: list[tuple[Scope, Callable[..., Any], Callable[..., bool]]] = []
        self._unfolded: Unfolded | None = None
        self._scope = Scope()
        self.streak = 0

    def observe(self, create_graph: bool) -> None:
        """Call this at each forward's first backward."""
        self.streak = self.streak + 1 if create_graph else 0

    def derivative_for(self, scope: Scope, inputs: Sequence[Any], tangents: Sequence[Any]) -> Callable[..., Any]:
        def find() -> Callable[..., Any] | None:
            served = (run for each, run, accepts in self._derivatives if each == scope and accepts(inputs, tangents))
            return next(served, None)

        def build() -> Callable[..., Any]:
            run, accepts = Derivative(self._source, self._first, scope).compiled(inputs, tangents, self._compile)
            self._derivatives.append((scope, run, accepts))
            return run

        self._scope = scope
        return find() or self._compiles.attempt("derivative", scope, find, build)

    def unfolded_for(self, inputs: Sequence[Any]) -> Unfolded | None:
        if self._patience is None or self.streak < self._patience or engine.saved_tensor_hooks():
            return None
        if self._unfolded is None and self._is_worth_unfolding() and logs.optional_compiles_allowed():
            self._unfold(inputs)
        return self._unfolded if self._unfolded and self._unfolded.accepts(inputs) else None

    def _is_worth_unfolding(self) -> bool:
        return not (self._scope.kinds or self._scope.autocast) and self._first.record.saved_bytes >= WORTH_BYTES

    def _unfold(self, inputs: Sequence[Any]) -> None:
        def build() -> Unfolded:
            self._unfolded = Unfolded(
                self._source, self._first, inputs, scope, self._compile, self._compiles, self.observe
            )
            return self._unfolded

        scope = self._scope
        try:
            self._compiles.attempt("forward with residuals", scope, lambda: self._unfolded, build)
        except CannotTrace as cause:
            self._patience = None
            if not isinstance(cause.__cause__, CannotCut):  # That is no failure, just a region of the other sort.
                self._record.fall_back(f"higher derivatives recompute the forward, because {cause}")
