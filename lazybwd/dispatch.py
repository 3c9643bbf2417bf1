"""From one backward's real tensors to the variant that serves them. Nothing else runs a variant on real tensors.

Recent calls are remembered by their raw strides, so the usual one builds no signature and checks no guard.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from lazybwd._torch.aot.inductor import Boxed
from lazybwd._torch.dynamo import logs
from lazybwd._torch.eager import cudagraphs, subclasses, thread_state
from lazybwd.cache import TwinCache, VariantCache
from lazybwd.compiler import autotune, backward_costs, input_layouts
from lazybwd.compiler.backward_args import SavedMetadata
from lazybwd.compiler.general import GeneralBackward, Restride
from lazybwd.compiler.input_layouts import InputLayout
from lazybwd.compiler.picking import Pick, picker
from lazybwd.compiler.plan import Plan
from lazybwd.compiler.staged import now
from lazybwd.compiler.variant import Call, Variant
from lazybwd.core.activity import CLOCK
from lazybwd.core.records import PlanRecord, RegionRecord
from lazybwd.core.restride import copied, restrided
from lazybwd.core.signature import ArgIndex, SavedIndex, Scope, Signature, Staging, Watch, bits

_REMEMBERED = 256
_NONE = None, None


@dataclass(frozen=True, slots=True)
class PreparedCall:
    """A variant, with the copies that bring one exact set of sizes and strides to it."""

    variant: Variant
    run: Boxed
    """The variant's own, unless it is the general one."""
    symbols: list[int]
    pick_reads: Pick
    saved_reads: list[SavedIndex]
    restrides: list[Restride]
    copies: int
    bytes_not_copied: int
    zero_bytes: int
    fallback: str | None
    is_hit: bool = False
    """Whether it was found among the recent calls. The variant cache counts its own hits."""
    borrowed: bool = False
    """Whether the variant computes more than the scope needs, and so may read more."""
    is_final: bool = True
    """False if the next such call may get a better variant."""


class Dispatcher:
    """Runs one plan's backwards, in two steps: `prepare` may compile or raise, and `run` uses the tensors up."""

    def __init__(
        self, plan: Plan, region: RegionRecord, record: PlanRecord, max_variants: int, may_compile: bool = True
    ) -> None:
        self.plan, self._region, self.record, self._max_variants = plan, region, record, max_variants
        if record.cost is None:  # One that watches shares its plan's record.
            record.note_cost(backward_costs.of_plan(plan))
        self.first_symbols: Sequence[int] = ()
        self._cache = VariantCache(plan, region, record, max_variants, may_compile)
        self._twins = TwinCache(plan, region, record, max_variants)
        self._watching: dict[Watch, Dispatcher] = {}
        self._recent: dict[tuple[int, int, tuple[Any, ...]], PreparedCall] = {}
        self._copy_decisions: dict[Any, tuple[set[ArgIndex], Signature]] = {}
        self._seen_masks: dict[tuple[int, int], None] = {}

    def measure(self, saved: Sequence[Any], inputs: Sequence[Any], metadata: SavedMetadata, stock_saves: int) -> None:
        """Call this the first time that the plan's forward runs."""
        self.first_symbols = self.first_symbols or metadata.symbols
        self.record.note_saved_bytes(self.plan.bytes_held(saved, inputs), stock_saves)

    def watching(self, watch: Watch) -> "Dispatcher":
        """The one for the backwards that begin or end at those outputs. It shares this one's record."""
        if found := self._watching.get(watch):
            return found
        plan = self.plan.watching(watch)
        if watch.asked and plan.backward.has_effects:
            raise RuntimeError(
                f"lazybwd cannot give an output of {self._region.name} ({self._region.source}) its whole gradient, "
                "which a hook, retain_grad or autograd.grad asks for. The backward from the outputs that it feeds has "
                "collectives or side effects, which must not run twice. Call torch._dynamo.graph_break() after it."
            )
        has_room = len(self._watching) < self._max_variants + len(plan.traced.slots)
        found = Dispatcher(plan, self._region, self.record, self._max_variants, has_room)
        return self._watching.setdefault(watch, found) if has_room else found

    def prepare(
        self,
        scope: Scope,
        metadata: SavedMetadata,
        tangents: Sequence[Any],
        donates: bool,
        may_borrow: bool = True,
        staging: Staging | None = None,
        addable: int = 0,
    ) -> PreparedCall:
        """The variant may run by `staging`, and may add the gradients with a bit in `addable`. Its signature tells."""
        if thread_state.is_deterministic():
            self.plan.check_determinism()
        parts = tangents if self.plan.args.plain else self.plan.args.flatten(tangents, metadata)
        layouts = [(part.stride(), part.storage_offset()) for part in parts if isinstance(part, torch.Tensor)]
        facts = (donates, may_borrow, staging, addable, metadata.symbols, metadata.strides, *layouts)
        key = (scope.defined_tangents, scope.needed_grads, facts)
        call = self._recent.get(key)
        if call is None and may_borrow:
            # These calls are not remembered: the scope may never come again.
            gradients = self.plan.reach.gradients_for(scope.defined_tangents, scope.needed_grads)
            if self._cache.is_left_to_general(scope.defined_tangents, gradients):
                call = self._general(scope, gradients, metadata, parts)
            call = call or self._borrow(*key)
        if call is None:
            call = self._find(scope, metadata, parts, donates, may_borrow, staging, addable)
            # A capture makes do with existing variants, which later calls must not.
            if call.is_final and not cudagraphs.is_capturing():
                _remember(self._recent, key, replace(call, is_hit=not call.fallback))
        if call.fallback:
            self._region.fall_back(call.fallback)
        return call

    def run(
        self, call: PreparedCall, metadata: SavedMetadata, saved: list[Any], tangents: list[Any], grads: Any = ()
    ) -> Sequence[Any]:
        """Each input's gradient. Both lists are emptied, so that each tensor is freed after its last use."""
        flat, subclass_grads = (
            call.run(self.begin(call, metadata, saved, tangents, grads)),
            self.plan.subclass_gradients,
        )
        return [subclasses.unflatten(flat, gradient) for gradient in subclass_grads] if subclass_grads else flat

    def begin(
        self, call: PreparedCall, metadata: SavedMetadata, saved: list[Any], tangents: list[Any], grads: Sequence[Any]
    ) -> list[Any]:
        """Counts the call, and returns the variant's arguments. `grads` are those that it adds into."""
        args = self.plan.args
        values = args.in_order(metadata.scalars, saved, tangents if args.plain else args.flatten(tangents, metadata))
        saved.clear()
        tangents.clear()
        for arg, stride, copy in call.restrides:
            values[arg] = (copied if copy else restrided)(now(values[arg]), stride)
        region, record = self._region, call.variant.record
        region.count_call(record, call.is_hit, call.copies, call.bytes_not_copied, call.zero_bytes)
        CLOCK.on_backward(region.activity, record.cost, self.record.cost, metadata.symbols, call.bytes_not_copied)
        return [*call.symbols, *call.pick_reads(values), *grads]

    def _borrow(self, defined: int, needed: int, layouts: tuple[Any, ...]) -> PreparedCall | None:
        """The first call that needs fewer gradients may be the only one, so it borrows a variant that gives more."""
        if (defined, needed) not in self._seen_masks or cudagraphs.is_capturing():
            _remember(self._seen_masks, (defined, needed), None)
            for (its_defined, its_needed, its_layouts), call in list(self._recent.items()):
                if (its_defined, its_layouts) == (defined, layouts) and not needed & ~its_needed and not call.fallback:
                    return replace(call, borrowed=True)
        return None

    @functools.cached_property
    def _general_backward(self) -> GeneralBackward:
        return GeneralBackward(self.plan, self._cache.general)

    def _general(
        self, scope: Scope, gradients: int, metadata: SavedMetadata, parts: Sequence[Any]
    ) -> PreparedCall | None:
        """None if the general variant does not compile, or has assumed other sizes and there is no room for another."""
        backward = self._general_backward
        if not backward.can_run:
            return None
        call = backward.call(metadata.symbols)
        variant, _ = self._cache.serve(self._cache.general, call)
        if variant is None:
            return None
        restrides = backward.restrides(call, metadata, parts)
        return PreparedCall(
            variant=variant,
            run=backward.for_subset(variant.run, call, scope.defined_tangents, gradients),
            symbols=list(metadata.symbols),
            pick_reads=picker(backward.reads),
            saved_reads=backward.saved_reads,
            restrides=restrides,
            copies=len(restrides),
            bytes_not_copied=0,
            zero_bytes=0,
            fallback=None,
            borrowed=True,
        )

    def _find(
        self,
        scope: Scope,
        metadata: SavedMetadata,
        parts: Sequence[Any],
        donates: bool,
        may_borrow: bool,
        staging: Staging | None,
        addable: int,
    ) -> PreparedCall:
        plan, args = self.plan, self.plan.args
        pruned = plan.pruned(scope.defined_tangents, scope.needed_grads)
        real = input_layouts.of_call(args, pruned.reads, metadata, parts)
        call = Call(pruned, metadata.symbols, {each.arg: (each.size, each.stride) for each in real})
        donates = donates and (plan.settings.cudagraphs or not plan.traced.donated.isdisjoint(pruned.reads))
        dense = Signature(scope.defined_tangents, pruned.gradients, (), donates)
        facts = (dense, *(each.facts for each in real))
        decided = self._copy_decisions.get(facts)
        forced, signature = decided or _remember(self._copy_decisions, facts, self._decide_copies(dense, real, call))
        variant, unstaged = self._cache.serve_staged(replace(signature, staging=staging), call) if staging else _NONE
        is_final = not staging or bool(variant) or logs.optional_compiles_allowed()
        variant, fallback = (variant, None) if variant else self._cache.serve(signature, call)
        if variant is None:
            if may_borrow and not fallback and (general := self._general(scope, pruned.gradients, metadata, parts)):
                return replace(general, fallback=unstaged)
            variant, fallback = self._cache.last_resort(signature, call)
        if addable & pruned.gradients and not fallback:
            variant, is_best = self._twins.serve(variant, addable & pruned.gradients, call)
            is_final = is_final and is_best

        in_place, tangent_bytes = dict(variant.signature.layouts), args.tangent_bytes(metadata.symbols)
        copies = {each: bool(each.layout) or each.arg in forced for each in real if each.arg not in in_place}
        read_in_place = [each for each in real if each.arg in in_place and each.arg in args.tangents]
        return PreparedCall(
            variant=variant,
            run=variant.run,
            symbols=call.symbols_for(variant.signature),
            pick_reads=picker(pruned.reads),
            saved_reads=args.saved_among(pruned.reads),
            restrides=[(e.arg, e.traced_stride, c) for e, c in copies.items() if c or e.stride != e.traced_stride],
            copies=sum(copies.values()),
            bytes_not_copied=sum(math.prod(each.size) * args.specs[each.arg].dtype.itemsize for each in read_in_place),
            zero_bytes=sum(tangent_bytes[slot] for slot in bits(~scope.defined_tangents, len(args.parts))),
            fallback=fallback or unstaged,
            is_final=is_final,
        )

    def _decide_copies(self, dense: Signature, real: list[InputLayout], call: Call) -> tuple[set[ArgIndex], Signature]:
        """The arguments that must be copied, and the signature of reading in place those that gain by it."""

        def reading(chosen: list[InputLayout]) -> Signature:
            return replace(dense, layouts=tuple((each.arg, each.layout) for each in chosen if each.layout))

        plan = self.plan
        forced = {each.arg for each in real if input_layouts.must_be_copied(each, call)}
        free = [each for each in real if each.layout and each.arg not in forced]
        worth_timing = free and self._cache.has_room_for(reading(free)) and logs.optional_compiles_allowed()
        if worth_timing and autotune.can_time(plan, call):
            try:
                return forced, dense if autotune.copying_wins(plan, reading(free), call) else reading(free)
            except Exception as error:
                self._region.fall_back(f"copying was chosen by rule, because timing it failed: {error}")
        return forced, reading([each for each in free if not input_layouts.is_better_copied(plan.args, each, call)])


def _remember(memo: dict[Any, Any], key: Any, value: Any) -> Any:
    if len(memo) >= _REMEMBERED:
        memo.clear()
    memo[key] = value
    return value
