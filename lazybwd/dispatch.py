"""From one backward's real tensors to the variant that serves them. Nothing else runs a variant on real tensors.

Recent calls are remembered by their raw strides, so the usual one builds no signature and checks no guard.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import torch

from lazybwd._torch.aot.inductor import Boxed
from lazybwd._torch.dynamo import logs
from lazybwd._torch.eager import cudagraphs, subclasses, thread_state
from lazybwd.cache import VariantCache
from lazybwd.compiler import input_layouts
from lazybwd.compiler.backward_args import SavedMetadata, now
from lazybwd.compiler.general import GeneralBackward, Restride
from lazybwd.compiler.input_layouts import InputLayout
from lazybwd.compiler.plan import Plan
from lazybwd.compiler.variant import Call, Variant
from lazybwd.core.clock import CLOCK
from lazybwd.core.layout import copied, restrided
from lazybwd.core.records import PlanRecord, RegionRecord, Traffic
from lazybwd.core.signature import ArgIndex, HookedOutputs, SavedIndex, Scope, Signature, Staging
from lazybwd.core.values import ALL, InputMask, SavedMask, TangentMask, Value, Values, bits, mask_of, picker

K = TypeVar("K")
V = TypeVar("V")
_REMEMBERED = 256
_Key = tuple[TangentMask, InputMask, SavedMask, Hashable]
"""The defined tangents, the needed gradients, the saved values to keep, and all else that decides a call."""


class LiveRows(NamedTuple):
    """The rows to which one backward may keep."""

    key: Hashable
    """The `rows` of the signature."""
    counts: tuple[int, ...]
    indices: Sequence[torch.Tensor]
    on_run: Callable[[], None]
    """It is called only if a variant really keeps to them."""


@dataclass(frozen=True, slots=True)
class PreparedCall:
    """A variant, with the copies that bring one exact set of sizes and strides to it."""

    variant: Variant
    run: Boxed
    """`variant.run`, which is wrapped if the variant is the general one."""
    symbols: list[int]
    pick_reads: Callable[[Values], Values]
    saved_reads: list[SavedIndex]
    restrides: list[Restride]
    traffic: Traffic
    fallback: str | None = None
    is_final: bool = True
    """False if the next such call may get a better variant."""
    is_hit: bool = False
    """Whether it was found among the recent calls. The variant cache counts its own hits."""
    borrowed: bool = False
    """Whether the variant computes more than the scope needs, and so may read more."""
    rows: LiveRows | None = None


class Dispatcher:
    """Runs one plan's backwards, in two steps: `prepare` may compile or raise, and `run` uses the tensors up."""

    def __init__(
        self, plan: Plan, region_record: RegionRecord, record: PlanRecord, max_variants: int, may_compile: bool = True
    ) -> None:
        self.plan, self._region_record, self.record, self._max_variants = plan, region_record, record, max_variants
        self.first_symbols: Sequence[int] = ()
        self.saved_bytes, self.is_measured = 0, False
        """What the plan's first forward held for its backward."""
        self._cache = VariantCache(plan, region_record, record, max_variants, may_compile)
        self._hooked: dict[HookedOutputs, Dispatcher] = {}
        self._recent: dict[_Key, PreparedCall] = {}
        self._copy_decisions: dict[Hashable, tuple[set[ArgIndex], Signature]] = {}
        self._seen_masks: dict[tuple[TangentMask, InputMask], None] = {}

    def measure(self, saved: Values, inputs: Values, metadata: SavedMetadata, stock_saves: int | None) -> None:
        """Call this when the plan's forward first runs. A replay gives no `stock_saves`, so its size is provisional."""
        self.first_symbols, self.is_measured = self.first_symbols or metadata.symbols, stock_saves is not None
        self.saved_bytes = self.plan.bytes_held(saved[: self.plan.args.num_checked], inputs)
        self.record.note_saved_bytes(self.saved_bytes, stock_saves or 0)

    def with_hooked(self, hooked: HookedOutputs) -> "Dispatcher":
        """The dispatcher for the backwards that begin or end at the hooked outputs. It shares this one's record."""
        if found := self._hooked.get(hooked):
            return found
        plan = self.plan.with_hooked(hooked)
        if hooked.asked and plan.backward.has_effects:
            raise RuntimeError(
                f"lazybwd cannot give an output of {self._region_record.title} its whole gradient, "
                "which a hook, retain_grad or autograd.grad asks for. The backward from the outputs that it feeds has "
                "collectives or side effects, which must not run twice. Call torch._dynamo.graph_break() after it."
            )
        has_room = len(self._hooked) < self._max_variants + len(plan.traced.slots)
        found = Dispatcher(plan, self._region_record, self.record, self._max_variants, has_room)
        return self._hooked.setdefault(hooked, found) if has_room else found

    def prepare(
        self,
        scope: Scope,
        metadata: SavedMetadata,
        tangents: Values,
        kept: SavedMask,
        may_borrow: bool = True,
        staging: Staging | None = None,
        addable: InputMask = 0,
        rows: LiveRows | None = None,
    ) -> PreparedCall:
        """The variant overwrites none of the saved values in `kept`.

        Its signature tells whether it runs by `staging`, and which of the gradients in `addable` it adds into `.grad`.
        """
        if thread_state.is_deterministic():
            self.plan.check_determinism()
        parts = tangents if self.plan.args.plain else self.plan.args.flatten(tangents, metadata)
        facts: tuple[Hashable, ...] = (kept == ALL, may_borrow, staging, addable, metadata.symbols, metadata.strides)
        if rows:
            facts += rows.key, rows.counts
        for part in parts:
            if isinstance(part, torch.Tensor):
                facts += part.stride(), part.storage_offset()
        key = (scope.defined_tangents, scope.needed_grads, kept, facts)
        call = self._recent.get(key)
        if call is None and may_borrow:
            # These calls are not remembered: the scope may never come again.
            gradients = self.plan.reach.gradients_for(scope.defined_tangents, scope.needed_grads)
            if self._cache.is_left_to_general(scope.defined_tangents, gradients):
                call = self._general(scope, gradients, metadata, parts)
            call = call or self._borrow(*key)
        if call is None:
            call = self._find(scope, metadata, parts, kept, may_borrow, staging, addable, rows)
            # A capture makes do with existing variants, which later calls must not.
            if call.is_final and not cudagraphs.is_capturing():
                _remember(self._recent, key, replace(call, is_hit=not call.fallback))
        if call.fallback:
            self._region_record.fall_back(call.fallback)
        return replace(call, rows=rows) if rows and call.variant.signature.rows else call

    def run(
        self, call: PreparedCall, metadata: SavedMetadata, saved: list[Value], tangents: list[Value], grads: Values = ()
    ) -> Values:
        """Each input's gradient. Both lists are emptied, so that each tensor is freed after its last use."""
        flat = call.run(self.begin(call, metadata, saved, tangents, grads))
        subclass_grads = self.plan.subclass_gradients
        return [subclasses.unflatten(flat, gradient) for gradient in subclass_grads] if subclass_grads else flat

    def begin(
        self, call: PreparedCall, metadata: SavedMetadata, saved: list[Value], tangents: list[Value], grads: Values
    ) -> list[Value]:
        """Counts the call, and returns the variant's arguments. `grads` are the `.grad`s that it adds into."""
        args = self.plan.args
        values = [*metadata.scalars, *saved, *(tangents if args.plain else args.flatten(tangents, metadata))]
        saved.clear()
        tangents.clear()
        for arg, stride, copy in call.restrides:
            values[arg] = (copied if copy else restrided)(now(values[arg]), stride)
        CLOCK.on_backward()
        self._region_record.count_call(self.record, call.variant.record, metadata.symbols, call.is_hit, call.traffic)
        if call.rows:
            call.rows.on_run()
        return [*call.symbols, *call.pick_reads(values), *(call.rows.indices if call.rows else ()), *grads]

    def _borrow(self, defined: TangentMask, needed: InputMask, kept: SavedMask, facts: Hashable) -> PreparedCall | None:
        """The first call that needs fewer gradients may be the only one, so it borrows a variant that gives more."""
        if (defined, needed) in self._seen_masks and not cudagraphs.is_capturing():
            return None
        _remember(self._seen_masks, (defined, needed), None)
        for (its_defined, its_needed, _, its_facts), call in list(self._recent.items()):
            gives_enough = (its_defined, its_facts) == (defined, facts) and not needed & ~its_needed
            overwrites_kept = call.variant.signature.donates and kept & mask_of(call.saved_reads)
            if gives_enough and not (overwrites_kept or call.fallback):
                return replace(call, borrowed=True)
        return None

    @functools.cached_property
    def _general_backward(self) -> GeneralBackward:
        return GeneralBackward(self.plan, self._cache.general)

    def _general(self, scope: Scope, wanted: InputMask, metadata: SavedMetadata, parts: Values) -> PreparedCall | None:
        """None if the general variant does not compile, or has assumed other sizes and there is no room for another."""
        backward = self._general_backward
        if not backward.can_run:
            return None
        call = backward.call(metadata.symbols)
        variant, _ = self._cache.serve(self._cache.general, call)
        if variant is None:
            return None
        run = functools.partial(backward.run, variant.run, call, scope.defined_tangents, wanted)
        symbols, pick, restrides = list(call.symbols), picker(backward.reads), backward.restrides(call, metadata, parts)
        traffic = Traffic(copies=len(restrides))
        return PreparedCall(variant, run, symbols, pick, backward.saved_reads, restrides, traffic, borrowed=True)

    def _find(
        self,
        scope: Scope,
        metadata: SavedMetadata,
        parts: Values,
        kept: SavedMask,
        may_borrow: bool,
        staging: Staging | None,
        addable: InputMask,
        rows: LiveRows | None,
    ) -> PreparedCall:
        plan, args = self.plan, self.plan.args
        pruned = plan.pruned(scope.defined_tangents, scope.needed_grads)
        real = input_layouts.of_call(args, pruned.reads, metadata, parts)
        call = Call(pruned, metadata.symbols, {tensor.arg: (tensor.size, tensor.stride) for tensor in real})
        saved_reads = args.saved_among(pruned.reads)
        can_donate = plan.settings.cudagraphs or not plan.traced.donated.isdisjoint(pruned.reads)
        donates = can_donate and kept != ALL and not kept & mask_of(saved_reads)
        dense = Signature(scope.defined_tangents, pruned.gradients, (), donates)
        facts = (dense, *(tensor.facts for tensor in real))
        decided = self._copy_decisions.get(facts)
        forced, signature = decided or _remember(self._copy_decisions, facts, self._decide_copies(dense, real, call))
        if rows:
            signature, call = replace(signature, rows=rows.key), replace(call, counts=rows.counts)

        variant, fallback, unstaged, is_final = None, None, None, True
        if staging:
            variant, unstaged = self._cache.serve_staged(replace(signature, staging=staging), call)
            is_final = variant is not None or logs.optional_compiles_allowed()
        if variant is None:
            variant, fallback = self._cache.serve(signature, call)
        if variant is None:
            if may_borrow and not fallback and (general := self._general(scope, pruned.gradients, metadata, parts)):
                return replace(general, fallback=unstaged)
            variant, fallback = self._cache.last_resort(signature, call)
        if addable & pruned.gradients and not fallback:
            variant, is_best = self._cache.serve_adding(variant, addable & pruned.gradients, call)
            is_final = is_final and is_best

        restrides, traffic = self._copies(variant.signature, real, forced, scope, call)
        symbols, pick, fallback = call.symbols_for(variant.signature), picker(pruned.reads), fallback or unstaged
        return PreparedCall(variant, variant.run, symbols, pick, saved_reads, restrides, traffic, fallback, is_final)

    def _copies(
        self, signature: Signature, real: list[InputLayout], forced: set[ArgIndex], scope: Scope, call: Call
    ) -> tuple[list[Restride], Traffic]:
        """How the arguments that the variant does not read in place get their traced strides, and what that costs."""
        args, in_place = self.plan.args, dict(signature.layouts)
        restrides, copies, bytes_not_copied = [], 0, 0
        for tensor in real:
            if tensor.arg not in in_place:
                copy = bool(tensor.layout) or tensor.arg in forced
                copies += copy
                if copy or tensor.stride != tensor.traced_stride:
                    restrides.append((tensor.arg, tensor.traced_stride, copy))
            elif tensor.arg in args.tangents:
                bytes_not_copied += math.prod(tensor.size) * args.specs[tensor.arg].dtype.itemsize
        tangent_bytes = args.tangent_bytes(call.symbols)
        zero_bytes = sum(tangent_bytes[slot] for slot in bits(~scope.defined_tangents, len(args.parts)))
        return restrides, Traffic(copies, bytes_not_copied, zero_bytes)

    def _decide_copies(self, dense: Signature, real: list[InputLayout], call: Call) -> tuple[set[ArgIndex], Signature]:
        """The arguments that must be copied, and the signature that reads in place all the others that gain by it."""

        def reading(chosen: list[InputLayout]) -> Signature:
            return replace(dense, layouts=tuple((tensor.arg, tensor.layout) for tensor in chosen if tensor.layout))

        plan = self.plan
        forced = {tensor.arg for tensor in real if input_layouts.must_be_copied(tensor, call)}
        free = [tensor for tensor in real if tensor.layout and tensor.arg not in forced]
        worth_timing = free and self._cache.has_room_for(reading(free)) and logs.optional_compiles_allowed()
        if worth_timing and input_layouts.can_time(plan, call):
            try:
                return forced, dense if input_layouts.copying_wins(plan, reading(free), call) else reading(free)
            except Exception as error:
                self._region_record.fall_back(f"copying was chosen by rule, because timing it failed: {error}")
        in_place = [tensor for tensor in free if not input_layouts.is_better_copied(plan.args, tensor, call)]
        return forced, reading(in_place)


def _remember(memo: dict[K, V], key: K, value: V) -> V:
    if len(memo) >= _REMEMBERED:
        memo.clear()
    memo[key] = value
    return value
