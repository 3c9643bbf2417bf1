"""From one backward call's real tensors to the variant that serves it.

A route is a variant together with the copies that bring one exact set of sizes and strides to it. Recent routes are
remembered by those raw numbers, so the usual call builds no signature and checks no guard.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from lazybwd._torch.dynamo import logs
from lazybwd._torch.eager import cudagraphs
from lazybwd.cache import VariantCache
from lazybwd.compiler import autotune, input_layouts
from lazybwd.compiler.input_layouts import Arrival
from lazybwd.compiler.plan import Plan, Saved
from lazybwd.compiler.variant import Call, Variant
from lazybwd.core.records import RegionRecord
from lazybwd.core.restride import copied, restrided
from lazybwd.core.signature import Scope, Signature, bits

_REMEMBERED = 256


@dataclass(frozen=True, slots=True)
class Route:
    variant: Variant
    symbols: list[int]
    reads: list[int]
    saved_tensors: list[int]
    """Which of the values after the scalars it reads, tangents aside."""
    fixes: list[tuple[int, tuple[int, ...], bool]]
    """The position of an input, the strides that it needs, and whether it needs a copy even if it has them."""
    copies: int
    bytes_not_copied: int
    zero_bytes: int
    fallback: str | None
    borrowed: bool = False


class Router:
    def __init__(self, plan: Plan, record: RegionRecord, cache: VariantCache) -> None:
        self._plan, self._record, self._cache = plan, record, cache
        self._recent: dict[Any, Route] = {}
        self._verdicts: dict[Any, Any] = {}
        self._asked: dict[tuple[int, int], None] = {}

    def route(self, scope: Scope, donates: bool, saved: Saved, parts: Sequence[Any]) -> Route:
        lying = [(part.stride(), part.storage_offset()) for part in parts if isinstance(part, torch.Tensor)]
        key = (scope.used, scope.wanted, donates, saved.symbols, saved.strides, *lying)
        route = self._recent.get(key)
        if route is None and (route := self._borrow(key)) is None:
            route = self._find(scope, donates, saved, parts)
            if not cudagraphs.is_capturing():  # There it makes do with the variants that exist.
                _remember(self._recent, key, route)
        elif not route.fallback:
            self._record.hits += 1
        if route.fallback:
            self._record.fall_back(route.fallback)
        return route

    def _borrow(self, key: tuple[Any, ...]) -> Route | None:
        """The first call that wants fewer gradients may be the only one, so it borrows a route that gives more."""
        used, wanted = key[:2]
        if (used, wanted) not in self._asked or cudagraphs.is_capturing():
            _remember(self._asked, (used, wanted), None)
            for other, route in list(self._recent.items()):
                if other[0] == used and not wanted & ~other[1] and other[2:] == key[2:] and not route.fallback:
                    return replace(route, borrowed=True)
        return None

    def run(self, route: Route, values: list[Any]) -> Sequence[Any]:
        """`values` are all the backward's inputs. The list is emptied, so that each is freed after its last use."""
        record = self._record
        for position, stride, copy in route.fixes:
            values[position] = (copied if copy else restrided)(values[position], stride)
        arguments = route.symbols + [values[position] for position in route.reads]
        values.clear()
        route.variant.record.calls += 1
        record.copies += route.copies
        record.bytes_not_copied += route.bytes_not_copied
        record.zero_bytes_not_allocated += route.zero_bytes
        return route.variant.run(arguments)

    def _find(self, scope: Scope, donates: bool, saved: Saved, parts: Sequence[Any]) -> Route:
        plan = self._plan
        pruned = plan.pruned(scope.used, scope.wanted)
        arrivals = input_layouts.arrivals(plan, pruned.reads, saved, parts)
        call = Call(pruned, saved.symbols, {each.position: (each.size, each.stride) for each in arrivals})
        donates = donates and (plan.settings.cudagraphs or not plan.traced.donated.isdisjoint(pruned.reads))
        dense = Signature(scope.used, pruned.gradients, (), donates)
        facts = (dense, *(each.facts for each in arrivals))
        forced, signature = self._verdicts.get(facts) or _remember(
            self._verdicts, facts, self._judge(dense, arrivals, call)
        )
        variant, fallback = self._cache.serve(signature, call)

        in_place = dict(variant.signature.layouts)
        others = [each for each in arrivals if each.position not in in_place]
        first, tangent_bytes = plan.traced.num_scalars, plan.tangent_bytes(saved.symbols)
        return Route(
            variant=variant,
            symbols=call.symbols_for(variant.signature),
            reads=pruned.reads,
            saved_tensors=[position - first for position in pruned.reads if first <= position < plan.num_saved],
            fixes=[
                (each.position, each.traced_stride, bool(each.layout) or each.position in forced)
                for each in others
                if each.layout or each.position in forced or each.stride != each.traced_stride
            ],
            copies=sum(bool(each.layout) or each.position in forced for each in others),
            bytes_not_copied=sum(
                math.prod(each.size) * plan.specs[each.position].dtype.itemsize
                for each in arrivals
                if each.position in in_place and each.position >= plan.num_saved
            ),
            zero_bytes=sum(tangent_bytes[slot] for slot in bits(~scope.used, len(plan.parts))),
            fallback=fallback,
        )

    def _judge(self, dense: Signature, arrivals: list[Arrival], call: Call) -> tuple[set[int], Signature]:
        """The inputs that must be copied, and the signature of reading in place those that gain by it."""

        def reading(chosen: list[Arrival]) -> Signature:
            return replace(dense, layouts=tuple((each.position, each.layout) for each in chosen if each.layout))

        plan = self._plan
        forced = {each.position for each in arrivals if input_layouts.must_be_copied(each, call)}
        free = [each for each in arrivals if each.layout and each.position not in forced]
        worth_timing = free and self._cache.has_room_for(reading(free)) and logs.optional_compiles_allowed()
        if worth_timing and autotune.can_time(plan, call):
            try:
                return forced, dense if autotune.copying_wins(plan, reading(free), call) else reading(free)
            except Exception as error:
                self._record.fall_back(f"copying was chosen by rule, because timing it failed: {error}")
        return forced, reading([each for each in free if not input_layouts.is_better_copied(plan, each, call)])


def _remember(memo: dict[Any, Any], key: Any, value: Any) -> Any:
    if len(memo) >= _REMEMBERED:
        memo.clear()
    memo[key] = value
    return value
