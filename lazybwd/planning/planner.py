"""A region's plans, each in its dispatcher: which runs the next forward or a replay, and when another is compiled."""

import enum
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeVar

import networkx
from torch.fx import Node

from lazybwd import partition
from lazybwd._torch.dynamo import logs
from lazybwd._torch.dynamo.settings import COMPILE_LOCK, Settings
from lazybwd._torch.eager import cudagraphs, engine, subclasses
from lazybwd.compiler.plan import Plan
from lazybwd.compiler.region_graph import CannotTrace
from lazybwd.compiler.variant import cost_of_plan
from lazybwd.core import failures
from lazybwd.core.failures import Failure
from lazybwd.core.records import RegionRecord
from lazybwd.core.signature import Scope
from lazybwd.core.values import ALL, Gradients, Values
from lazybwd.dispatch import Dispatcher
from lazybwd.graph import operators
from lazybwd.graph.specs import TensorSpec, spec
from lazybwd.graph.walks import descendants
from lazybwd.planning.history import REMEMBERED_SCOPES, History
from lazybwd.planning.region_info import RegionInfo

LEAST_SAVED, LEAST_SHARE = 32 * 1024, 0.03
"""A later plan must save this much, and this share of what is saved now."""
LIMIT = 8
"""Attempts for each role."""

T = TypeVar("T")
_MAX_OPTIONAL_PLANS = 5
"""The rest of `LIMIT` is left for replays, which cannot do without their plan."""


def _is_worth_a_plan(current: Plan, symbols: Sequence[int], scope: Scope) -> bool:
    """Whether a plan for `scope` would clearly save less than `current`, which serves it, at the sizes `symbols`.

    That speeds the forward too, which no longer writes those bytes. The frontier of what it leaves out is not counted.
    """
    everything = _bytes_needed(current, symbols, current.scope)
    return everything - _bytes_needed(current, symbols, scope) >= max(LEAST_SAVED, LEAST_SHARE * everything)


def _bytes_needed(plan: Plan, symbols: Sequence[int], scope: Scope) -> int:
    """Estimates the min-cut: each piece of recomputation costs its inputs or its results, whichever are smaller."""
    backward = plan.pruned(scope.defined_tangents, scope.needed_grads).graph
    sizes = plan.args.symbols.bind(symbols)
    follows_a_tangent = descendants(node for node in backward.inputs if node.meta["arg"] in plan.args.tangents)
    if not follows_a_tangent.isdisjoint(backward.graph.output_node().all_input_nodes):
        follows_a_tangent.add(backward.graph.output_node())
    recomputation = networkx.Graph()
    for node in backward.graph.nodes:
        if node in follows_a_tangent:
            continue
        arg = node.meta.get("arg") if node.op == "placeholder" else None
        if arg is None:
            recomputation.add_edges_from([(source, node) for source in node.all_input_nodes if source in recomputation])
        elif plan.input_aliased_by(arg) is None:
            recomputation.add_node(node)

    def size(node: Node) -> int:
        return spec(node).nbytes(sizes) if isinstance(spec(node), TensorSpec) else 0

    total = 0
    for piece in networkx.connected_components(recomputation):
        results = {operators.base_of(node) for node in piece if not follows_a_tangent.isdisjoint(node.users)}
        total += min(sum(size(node) for node in piece if node.op == "placeholder"), sum(map(size, results)))
    return total


class Role(enum.Enum):
    """What is compiled. The value is its name in logs and reports."""

    REGION = "region"
    PLAN = "plan"
    DERIVATIVE = "derivative"
    RESIDUAL_FORWARD = "forward with residuals"
    RESIDUAL_DERIVATIVE = "derivative of residuals"


class CompileBudget:
    """A region's compiles after its first: each is announced, bounded in number, and not retried if it fails."""

    def __init__(self, record: RegionRecord, full_scope: Scope) -> None:
        self._record, self._full_scope = record, full_scope
        self._attempts = Counter([Role.PLAN])
        self._failures: dict[tuple[Role, Scope], str] = {}

    def attempt(self, role: Role, scope: Scope, find: Callable[[], T | None], build: Callable[[], T]) -> T:
        """What another thread has just built, or else `build()`. Raises CannotTrace if that fails, now or before."""
        if not all(subclasses.is_traceable(type_) for _, type_ in scope.tangent_types):
            raise CannotTrace("a tangent is of a kind that PyTorch cannot trace")
        with COMPILE_LOCK:
            if found := find():
                return found
            if (role, scope) in self._failures:
                raise CannotTrace(self._failures[role, scope])
            if cudagraphs.is_capturing():
                raise CannotTrace(cudagraphs.NOT_WARMED_UP)
            if self._attempts[role] >= LIMIT:
                raise CannotTrace(f"the region has used up its {LIMIT} compiles of a {role.value}")
            serves = scope.describe(self._full_scope)
            logs.report_recompile(f"lazybwd compiles a {role.value} for {self._record.title}: {serves}.")
            built = failures.attempt(build)
            self._attempts[role] += 1
            if not isinstance(built, Failure):
                return built
            is_expected = isinstance(built.error, CannotTrace)
            self._failures[role, scope] = str(built.error) if is_expected else f"a {role.value} failed: {built}"
            raise CannotTrace(self._failures[role, scope]) from built.error


class Planner:
    def __init__(self, info: RegionInfo, history: History, record: RegionRecord, max_variants: int) -> None:
        self._full_scope, self._history = info.full_scope, history
        self._record, self._max_variants, self.budget = record, max_variants, CompileBudget(record, info.full_scope)
        self.first = self._active = self._dispatcher(info.first)
        self._all = [self.first]
        self._chosen: dict[Scope, Dispatcher] = {}
        self._without_gain = 0

    def for_forward(self, inputs: Values, is_review_due: bool) -> Dispatcher:
        # A capture stays with the plan that it was warmed up with, whose kernels have all been compiled and timed.
        if is_review_due and not cudagraphs.is_capturing():
            self._reconsider(inputs)
        active = self._active
        if active is self.first or engine.is_checkpointing():
            return self.first  # A checkpoint's recomputation cannot tell which plan ran, and must save the same.
        if active.plan.accepts and not active.plan.accepts(inputs):
            return self._narrowest(self._accepting(inputs), active.plan.scope) or self.first
        return active

    def _reconsider(self, inputs: Values) -> None:
        target = self._history.review()
        if target is None:
            return
        scope, settled = target
        if scope.tangent_types and self.first.plan.traced.forward.generators:
            return  # Such a plan serves nothing else, and a replay may not find the same random numbers.
        if settled and scope not in self._chosen and len(self._chosen) < REMEMBERED_SCOPES:
            self._history.review_soon()  # In case the compile is interrupted, or is not allowed now.
            if logs.optional_compiles_allowed() and not engine.is_checkpointing():
                self._chosen[scope] = self._choose(scope, inputs)
        if settled and scope in self._chosen:
            self._active = self._chosen[scope]
        elif not self._active.plan.scope.covers(scope):
            self._active = self._narrowest(self._all, scope) or self._active

    def _choose(self, scope: Scope, inputs: Values) -> Dispatcher:
        serving = self._narrowest(self._all, scope)
        if scope.tangent_types or len(self._all) + self._without_gain >= _MAX_OPTIONAL_PLANS:
            return serving or self._active
        if serving and not _is_worth_a_plan(serving.plan, serving.first_symbols, scope):
            return serving

        def find() -> Dispatcher | None:
            return next((dispatcher for dispatcher in self._all if dispatcher.plan.scope == scope), None)

        def build() -> Dispatcher:
            try:
                return self._build(scope, inputs, (), self.first.plan.settings)
            except partition.NoGain:
                self._without_gain += 1
                return serving or self.first

        try:
            return self.budget.attempt(Role.PLAN, scope, find, build)
        except CannotTrace as cause:
            self._record.fall_back(f"the forward saves more than the backward reads, because {cause}")
            return serving or self._active

    def stop_betting(self) -> None:
        """Call this if the loop changes the tensors from which a lost bet would recompute."""
        self._all = [dispatcher for dispatcher in self._all if not dispatcher.plan.is_bet]
        self._active, self._chosen, self._without_gain = self.first, {}, _MAX_OPTIONAL_PLANS

    def for_replay(self, scope: Scope, inputs: Values, tangents: Gradients) -> Dispatcher:
        def find() -> Dispatcher | None:
            # A CUDA graph's forward cannot run inside a backward.
            return self._narrowest([fit for fit in self._accepting(inputs) if not fit.plan.settings.cudagraphs], scope)

        def build() -> Dispatcher:
            return self._build(wider, inputs, tangents, self.first.plan.settings.without_cudagraphs())

        # One plan for all the outputs serves the next scope too, if they can all be traced.
        wider = scope if scope.tangent_types or not self.first.plan.has_backward else Scope(ALL, ALL, scope.autocast)
        return find() or self.budget.attempt(Role.PLAN, wider, find, build)

    def _accepting(self, inputs: Values) -> list[Dispatcher]:
        return [known for known in self._all if not known.plan.accepts or known.plan.accepts(inputs)]

    def _narrowest(self, candidates: Sequence[Dispatcher], scope: Scope) -> Dispatcher | None:
        def width(candidate: Dispatcher) -> int:
            its, full = candidate.plan.scope, self._full_scope
            masks = its.defined_tangents & full.defined_tangents, its.needed_grads & full.needed_grads
            return sum(mask.bit_count() for mask in masks)

        return min((known for known in candidates if known.plan.scope.covers(scope)), key=width, default=None)

    def _build(self, scope: Scope, inputs: Values, tangents: Gradients, settings: Settings) -> Dispatcher:
        first = self.first.plan
        plan = partition.later_plan(first, scope, inputs, tangents, settings)
        if not first.traced.forward.same_rng_ops(plan.traced.forward):
            raise CannotTrace("another plan would draw other random numbers than its first")
        if plan.traced.slots != first.traced.slots:
            raise CannotTrace("traced again, its outputs alias each other in another way")
        self._all.append(self._dispatcher(plan))
        return self._all[-1]

    def _dispatcher(self, plan: Plan) -> Dispatcher:
        serves, cost = plan.scope.describe(self._full_scope), cost_of_plan(plan)
        record = self._record.add_plan(serves, plan.forward.compile_seconds, cost)
        return Dispatcher(plan, self._record, record, self._max_variants)
