"""One graph from Dynamo, through its life: its plans, which of them runs the next forward, and its derivatives."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from lazybwd import node, partition, records
from lazybwd._torch import dynamo, engine, inductor, operators
from lazybwd._torch.graphs import spec
from lazybwd._torch.settings import COMPILE_LOCK, Settings
from lazybwd._torch.shapes import TensorSpec
from lazybwd.cache import VariantCache
from lazybwd.derivative import Derivative
from lazybwd.kept import Inputs
from lazybwd.options import Options
from lazybwd.plan import Plan
from lazybwd.policy import Policy
from lazybwd.records import RegionRecord
from lazybwd.routes import Router
from lazybwd.signature import ALL, NOTHING, Autocast, Scope, mask_of
from lazybwd.source import CannotTrace, Source

MAX_PLANS = 8
"""Also the bound on a region's derivatives."""
_MAX_OPTIONAL_PLANS = 5
_REMEMBERED_SCOPES = 64


def compile_region(
    module: GraphModule, examples: Sequence[Any], settings: Settings, options: Options, record: RegionRecord
) -> tuple[Callable[..., Any], Plan | None]:
    """What runs the region, and its first plan. One that needs no backward has none, and runs exactly as in stock."""
    region = Region(Source(module, dynamo.traced_inputs(module, examples)), options, record)
    forward, first = partition.first_plan(region.source, module, examples, settings, region.adopt)
    if first is None:
        return forward, None
    region.start(first)
    return region, first


class Region:
    def __init__(self, source: Source, options: Options, record: RegionRecord) -> None:
        self.source, self.options, self.record = source, options, record
        self.policy = Policy()
        self.learning = True
        """No backward has yet shown what the region needs."""
        self.replayed = self.separate = False
        """Whether a backward ever needed a replay, and whether one ever followed another without `retain_graph`."""
        self.lingering: Any = None
        """Inputs that a separate backward might yet want, held until the next forward."""
        self._plans: list[Plan] = []
        self._chosen: dict[Scope, Plan] = {}
        self._derivatives: list[tuple[Scope, Callable[..., Any], Callable[..., bool]]] = []
        self._failures: dict[Any, str] = {}

    def adopt(self, plan: Plan) -> Callable[[list[Any]], Any]:
        plan.router = Router(plan, self.record, VariantCache(plan, self.record, self.options.max_variants))
        return functools.partial(node.apply, self, plan)

    def start(self, first: Plan) -> None:
        traced, source = first.traced, self.source
        self.first = self._active = first
        self.has_own_inputs = traced.num_inputs == len(source) and not traced.mutates_metadata
        """Whether the node's inputs are the graph's. AOTAutograd merges mutated inputs that share memory."""
        if not self.has_own_inputs:
            self.record.inputs = [f"input {index}" for index in range(traced.num_inputs)]
        flat = traced.forward.inputs
        merged = [i for i in range(traced.num_inputs) if not traced.flat or isinstance(flat[i], TensorSpec)]
        tensors = source.tensors if self.has_own_inputs else merged
        self.inputs = Inputs(first, tensors if self.has_own_inputs else (), self.record.inputs)
        self.detached = frozenset(traced.detached if first.scope.used else ())
        self.positions = [slot.position for slot in traced.slots]
        differentiable = traced.requires_grad - self.detached
        self.edges = [(edge, index) for edge, index in enumerate(tensors) if index in differentiable]
        self.whole = Scope((1 << len(traced.slots)) - 1, mask_of(differentiable))
        self.has_effects = traced.forward.effects or traced.backward.has_effects
        self.replays = self.has_own_inputs and not traced.forward.effects
        self._switches = (
            self.options.repartition
            and self.replays
            and source.traceable
            and not (self.has_effects or first.settings.cudagraphs)
        )
        self.has_independent_outputs = functools.lru_cache(_REMEMBERED_SCOPES)(self._has_independent_outputs)
        self.follows_autocast = functools.cache(self._follows_autocast)
        self.inputs_read_for = functools.lru_cache(_REMEMBERED_SCOPES)(self._inputs_read_for)
        self._add(first)

    def __call__(self, *inputs: Any) -> Any:
        self.lingering = None
        if self.policy.backward_ran and self._switches:
            self._reconsider(inputs)
        plan = self._active
        if plan is not self.first:
            if engine.is_checkpointing():
                plan = self.first  # Its recomputation cannot tell which plan ran, and must save the same tensors.
            elif plan.accepts and not plan.accepts(inputs):
                plan = self._narrowest(self._accepting(inputs), plan.scope) or self.first
        return plan.forward(*inputs)

    def keeps_inputs(self, plan: Plan) -> bool:
        keep = self.options.keep_inputs
        if keep == "auto":
            return self.learning or self.replayed or plan.scope != _FIRST or engine.is_checkpointing()
        return keep or not plan.scope.used

    def expects_separate_backwards(self, early: bool) -> bool:
        keep = self.options.keep_inputs
        return (early or self.separate) if keep == "auto" else keep

    def observe_create_graph(self, scope: Scope) -> None:
        self.policy.observe(NOTHING)  # The derivative reads nothing that the plan saved.

    def reads_saved_tensors(self, scope: Scope, plan: Plan | None = None) -> bool:
        plan = plan or self.first
        reads = plan.pruned(scope.used, scope.wanted).reads
        return not plan.scope.used or any(plan.traced.num_scalars <= position < plan.num_saved for position in reads)

    def _inputs_read_for(self, scope: Scope) -> int:
        first = self.first
        return first.inputs_behind(first.pruned(scope.used, scope.wanted).reads) if first.scope.used else ALL

    def _has_independent_outputs(self, scope: Scope) -> bool:
        """Whether the unused outputs lead to gradients, and to none of those that the used ones do."""
        if self.options.keep_inputs is False or not self.inputs.transient or scope.used == self.whole.used:
            return False
        used, unused = (self.first.pruned(mask, self.whole.wanted).gradients for mask in (scope.used, ~scope.used))
        return bool(unused) and not used & unused

    def _follows_autocast(self, state: Autocast) -> bool:
        """Whether eager's backward would compute anything in another precision under this state."""
        dtypes = dict(state)

        def is_cast(traced: Any) -> bool:
            if not isinstance(traced, TensorSpec):
                return True
            return traced.dtype.is_floating_point and traced.dtype not in (
                torch.float64,
                dtypes.get(traced.device.type, traced.dtype),
            )

        nodes = self.first.traced.backward.graph.nodes
        return not self.first.scope.used or any(operators.follows_autocast(n) and is_cast(spec(n)) for n in nodes)

    def _reconsider(self, inputs: Sequence[Any]) -> None:
        if engine.is_recomputing():
            return
        target = self.policy.step()
        if target is None:
            return
        scope, settled = target
        if settled and scope not in self._chosen and len(self._chosen) < _REMEMBERED_SCOPES:
            if dynamo.optional_compiles_allowed() and not engine.is_checkpointing():
                with COMPILE_LOCK:
                    self._chosen[scope] = self._chosen.get(scope) or self._choose(scope, inputs)
            else:
                self.policy.review_soon()
        if settled and scope in self._chosen:
            self._active = self._chosen[scope]
        elif not self._active.scope.covers(scope):
            self._active = self._narrowest(self._plans, scope) or self._active

    def _choose(self, scope: Scope, inputs: Sequence[Any]) -> Plan:
        serving = self._narrowest(self._plans, scope)
        if scope.kinds or len(self._plans) >= _MAX_OPTIONAL_PLANS:
            return serving or self._active
        kept = {index: inputs[index].numel() * inputs[index].element_size() for index in self.inputs.transient}
        if serving and not partition.is_worth_a_plan(serving, scope, {} if self.replayed else kept):
            return serving
        try:
            return self._build(scope, inputs, (), self.first.settings)
        except CannotTrace as cause:
            self.record.fall_back(f"the forward saves more than the backward reads, because {cause}")
            return serving or self._active

    def _accepting(self, inputs: Sequence[Any]) -> list[Plan]:
        return [plan for plan in self._plans if not plan.accepts or plan.accepts(inputs)]

    def _narrowest(self, plans: Sequence[Plan], scope: Scope) -> Plan | None:
        def width(plan: Plan) -> int:
            return (plan.scope.used & self.whole.used).bit_count() + (plan.scope.wanted & self.whole.wanted).bit_count()

        return min((plan for plan in plans if plan.scope.covers(scope)), key=width, default=None)

    def plan_for(self, scope: Scope, inputs: Sequence[Any], tangents: Sequence[Any]) -> Plan:
        """A plan to replay. A CUDA graph's forward cannot run inside a backward."""

        def find() -> Plan | None:
            return self._narrowest([plan for plan in self._accepting(inputs) if not plan.settings.cudagraphs], scope)

        if found := find():
            return found
        # One plan for all the outputs serves the next scope too, if they can all be traced.
        wider = scope if scope.kinds or not self.first.scope.used else scope._replace(used=ALL, wanted=ALL)
        with COMPILE_LOCK:
            return find() or self._build(wider, inputs, tangents, self.first.settings.without_cudagraphs())

    def _build(self, scope: Scope, inputs: Sequence[Any], tangents: Sequence[Any], settings: Settings) -> Plan:
        def build() -> Plan:
            plan = partition.later_plan(self.source, scope, inputs, tangents, settings, self.adopt)
            if not self.first.traced.forward.draws_like(plan.traced.forward):
                raise CannotTrace("another plan would draw other random numbers than its first")
            if plan.traced.slots != self.first.traced.slots:
                raise CannotTrace("traced again, its outputs alias each other in another way")
            return plan

        plan = self._compile("plan", scope, len(self._plans), build)
        self._add(plan)
        return plan

    def _add(self, plan: Plan) -> None:
        plan.record.serves = plan.scope.describe(self.whole)
        self.record.plans.append(plan.record)
        self._plans.append(plan)

    def derivative_for(self, scope: Scope, inputs: Sequence[Any], tangents: Sequence[Any]) -> Callable[..., Any]:
        def find() -> Callable[..., Any] | None:
            served = (run for each, run, accepts in self._derivatives if each == scope and accepts(inputs, tangents))
            return next(served, None)

        def build() -> Callable[..., Any]:
            names = [*self.record.inputs, *(f"tangent {slot}" for slot in range(scope.used.bit_count()))]
            record = RegionRecord(f"the derivative of {self.record.name}", self.record.source, inputs=names)
            record.origin = self.record.origin
            compile_ = functools.partial(
                compile_region, settings=self.first.settings.for_derivative(), options=self.options, record=record
            )
            run, accepts = Derivative(self.source, self.first, scope).compiled(inputs, tangents, compile_)
            self._derivatives.append((scope, run, accepts))
            records.register(record)
            return run

        if found := find():
            return found
        with COMPILE_LOCK:
            return find() or self._compile("derivative", scope, len(self._derivatives), build)

    def _compile(self, what: str, scope: Scope, existing: int, build: Callable[[], Any]) -> Any:
        """Raises CannotTrace if `build` fails, now or before."""
        if (what, scope) in self._failures:
            raise CannotTrace(self._failures[what, scope])
        if existing >= MAX_PLANS or len(self._failures) >= _REMEMBERED_SCOPES:
            raise CannotTrace(f"the region already has {MAX_PLANS} {what}s")
        record = self.record
        message = f"lazybwd compiles a {what} of {record.name} ({record.source}) for {scope.describe(self.whole)}."
        dynamo.report_recompile(message)
        try:
            return build()
        except Exception as error:
            if inductor.is_transient(error):
                raise
            dynamo.log_failure(error)
            reason = str(error) if isinstance(error, CannotTrace) else f"a {what} failed: {records.summary(error)}"
            self._failures[what, scope] = reason
            raise CannotTrace(reason) from error


_FIRST = Scope()
