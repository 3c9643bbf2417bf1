"""One graph from Dynamo, through its life: what is known of it, and what runs its next forward."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from lazybwd import partition
from lazybwd._torch.dynamo import frame
from lazybwd._torch.dynamo.settings import Settings
from lazybwd._torch.eager import engine
from lazybwd._torch.fx import operators
from lazybwd._torch.fx.graphs import spec
from lazybwd._torch.fx.shapes import TensorSpec
from lazybwd.cache import VariantCache
from lazybwd.compiler.plan import Plan
from lazybwd.compiler.region_graph import Source
from lazybwd.core import records
from lazybwd.core.options import Options
from lazybwd.core.records import RegionRecord
from lazybwd.core.signature import ALL, Autocast, Scope, mask_of
from lazybwd.dispatch import Router
from lazybwd.higher_order.selector import HigherOrder
from lazybwd.planning.compile_budget import Compiles
from lazybwd.planning.planner import Planner
from lazybwd.planning.policy import HORIZON, REMEMBERED_SCOPES
from lazybwd.runtime import node
from lazybwd.runtime.replay_inputs import Inputs

_PATIENCE = {"the derivative": None, "the unfolded forward": None, "the unfolded derivative": 1}
"""How soon the regions that serve `create_graph` unfold in their turn."""


def compile_region(
    module: GraphModule,
    examples: Sequence[Any],
    settings: Settings,
    options: Options,
    record: RegionRecord,
    patience: int | None = HORIZON,
) -> tuple[Callable[..., Any], Plan | None]:
    """What runs the region, and its first plan. One that needs no backward has none, and runs exactly as in stock."""
    region = Region(Source(module, frame.traced_inputs(module, examples)), options, record)
    forward, first = partition.first_plan(region.source, module, examples, settings, region.adopt)
    records.register(record)
    if first is None:
        return forward, None
    region.start(first, patience)
    return region, first


class Region:
    def __init__(self, source: Source, options: Options, record: RegionRecord) -> None:
        self.source, self.options, self.record = source, options, record
        self.learning = True
        """No backward has yet shown what the region needs."""
        self.replayed = self.separate = False
        """Whether a backward ever needed a replay, and whether one ever followed another without `retain_graph`."""
        self.lingering: Any = None
        """Inputs that a separate backward might yet want, held until the next forward."""
        self.has_independent_outputs = functools.lru_cache(REMEMBERED_SCOPES)(self._has_independent_outputs)
        self.follows_autocast = functools.cache(self._follows_autocast)
        self.inputs_read_for = functools.lru_cache(REMEMBERED_SCOPES)(self._inputs_read_for)

    def adopt(self, plan: Plan) -> Callable[[list[Any]], Any]:
        plan.router = Router(plan, self.record, VariantCache(plan, self.record, self.options.max_variants))
        return functools.partial(node.apply, self, plan)

    def start(self, first: Plan, patience: int | None) -> None:
        traced, source, record = first.traced, self.source, self.record
        self.first = first
        self.has_own_inputs = traced.num_inputs == len(source) and not traced.mutates_metadata
        """Whether the node's inputs are the graph's. AOTAutograd merges mutated inputs that share memory."""
        tensors = source.tensors
        if not self.has_own_inputs:
            record.inputs = [f"input {index}" for index in range(traced.num_inputs)]
            flat = traced.forward.inputs
            tensors = [i for i in range(traced.num_inputs) if not traced.flat or isinstance(flat[i], TensorSpec)]
        self.inputs = Inputs(first, tensors if self.has_own_inputs else (), record.inputs)
        self.detached = frozenset(traced.detached if first.has_backward else ())
        """The inputs that no output depends on differentiably. Without an edge, the engine never visits them."""
        self.positions = [slot.position for slot in traced.slots]
        differentiable = traced.requires_grad - self.detached
        self.edges = [(edge, index) for edge, index in enumerate(tensors) if index in differentiable]
        self.whole = Scope((1 << len(traced.slots)) - 1, mask_of(differentiable))
        self.has_effects = traced.forward.effects or traced.backward.has_effects
        self.replays = self.has_own_inputs and not traced.forward.effects
        self.cudagraphs = first.settings.cudagraphs
        self._switches = (
            self.options.repartition and self.replays and source.traceable and not (self.has_effects or self.cudagraphs)
        )
        compiles = Compiles(record, self.whole)
        self.planner = Planner(source, first, self.whole, record, compiles, self.adopt)
        unfolds = self._switches and first.has_backward and traced.flat and traced.is_function
        self.higher_order = HigherOrder(
            source, first, record, compiles, self._compile_related, patience if unfolds else None
        )

    def __call__(self, *inputs: Any) -> Any:
        self.lingering = None
        if not self._switches:
            return self.first.forward(*inputs)
        if self.higher_order.streak and (unfolded := self.higher_order.unfolded_for(inputs)):
            return unfolded(inputs)
        return self.planner.plan_for_forward(inputs, () if self.replayed else self.inputs.transient).forward(*inputs)

    def _compile_related(
        self, role: str, module: GraphModule, examples: Sequence[Any], settings: Settings
    ) -> tuple[Callable[..., Any], Plan | None]:
        mine = self.record
        names = [*mine.inputs, *(f"value {index}" for index in range(len(examples) - len(mine.inputs)))]
        record = RegionRecord(f"{role} of {mine.name}", mine.source, inputs=names, origin=mine.origin)
        return compile_region(module, examples, settings, self.options, record, _PATIENCE[role])

    def keeps_inputs(self, plan: Plan) -> bool:
        keep = self.options.keep_inputs
        if keep == "auto":
            keep = self.learning or self.replayed or plan is not self.first or engine.is_checkpointing()
        return keep or not plan.has_backward

    def expects_separate_backwards(self, early: bool) -> bool:
        keep = self.options.keep_inputs
        return (early or self.separate) if keep == "auto" else keep

    def reads_saved_tensors(self, scope: Scope, plan: Plan) -> bool:
        reads = plan.pruned(scope.used, scope.wanted).reads
        return not plan.has_backward or any(plan.traced.num_scalars <= position < plan.num_saved for position in reads)

    def _inputs_read_for(self, scope: Scope) -> int:
        first = self.first
        return first.inputs_behind(first.pruned(scope.used, scope.wanted).reads) if first.has_backward else ALL

    def _has_independent_outputs(self, scope: Scope) -> bool:
        """Whether the unused outputs lead to gradients, and to none of those that the used ones do."""
        if self.options.keep_inputs is False or not self.inputs.transient or scope.used in (0, self.whole.used):
            return False
        if self.cudagraphs:  # A recorded graph expects its inputs to die when they first did.
            return False
        used, unused = (self.first.pruned(mask, self.whole.wanted).gradients for mask in (scope.used, ~scope.used))
        return not self.first.has_backward or (bool(unused) and not used & unused)

    def _follows_autocast(self, state: Autocast) -> bool:
        """Whether eager's backward would compute anything in another precision under this state."""

        def is_cast(traced: Any) -> bool:
            if not isinstance(traced, TensorSpec):
                return True
            kept = (torch.float64, dict(state).get(traced.device.type, traced.dtype))
            return traced.dtype.is_floating_point and traced.dtype not in kept

        nodes = self.first.traced.backward.graph.nodes
        return not self.first.has_backward or any(operators.follows_autocast(n) and is_cast(spec(n)) for n in nodes)
