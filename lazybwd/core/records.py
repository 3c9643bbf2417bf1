"""What each region did, as plain data that outlives it. `stats()` sums it, and `explain()` tells it."""

import enum
import re
import threading
import warnings
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lazybwd.core.activity import Activity, EventKind
from lazybwd.core.costs import BackwardCost, ForwardCost, HeadCost, PlanCost
from lazybwd.core.waits import WAITS

INTERNAL = {"internal": True}
"""Marks the fields that `Report.regions` leaves out."""
_TOTALS = ["hits", "misses", "copies", "replays", "bytes_not_copied", "zero_bytes_not_allocated"]
_TOTALS += ["bytes_added_in_place", "staged_backwards", "deferred_forwards", "deferred_computed", "chunked_forwards"]
_TOTALS += ["rows_skipped"]
_OUTPUT = re.compile(r"^(the base of )?output (\d+)")


class Feature(enum.Enum):
    """Each value is the key of `Report.regions` under which the feature's reasons for not applying are listed."""

    ACCUMULATION = "not_added"
    STAGES = "not_staged"
    LAZY_LOGITS = "not_deferred"
    CHUNKED_LOSS = "not_chunked"
    DEAD_ROWS = "not_skipped"


class FallbackWarning(UserWarning):
    """lazybwd could not take its usual path, and took a slower one."""


class Traffic(NamedTuple):
    """What one backward spends on its tangents, and what it is spared."""

    copies: int
    bytes_not_copied: int = 0
    zero_bytes: int = 0
    """The bytes of zeros that stock would have allocated for the undefined tangents."""


@dataclass
class VariantRecord:
    tangents: list[str]
    """Each tangent's layout, in words."""
    unused_outputs: list[str]
    no_gradient: list[str]
    """The inputs that require a gradient and get none, because no used output needs them or nobody asked."""
    operators_removed: int
    compile_seconds: float
    added_in_place: list[str]
    """The inputs whose gradients it adds into their `.grad`."""
    stages: int
    watched_outputs: list[str]
    """The hooked outputs, whose whole gradient it computes or takes. The field's name is a key of the report."""
    cost: BackwardCost = field(metadata=INTERNAL)
    calls: int = 0
    zero_gradient: list[str] = field(default_factory=list)
    """The inputs that it has no gradient for, and that were given zeros."""

    def note_zeros(self, name: str) -> None:
        if name not in self.zero_gradient and name in self.no_gradient:
            self.zero_gradient = [*self.zero_gradient, name]
            self.no_gradient = [other for other in self.no_gradient if other != name]


@dataclass(kw_only=True)
class PlanRecord:
    serves: str
    saved_bytes: int = 0
    """Held from forward to backward in its first call: activations, with the copies that it makes."""
    bytes_not_saved: int = 0
    """How much less `saved_bytes` is than the first plan's activations, which are stock's."""
    compile_seconds: float
    forwards: int = 0
    variants: list[VariantRecord] = field(default_factory=list)
    cost: PlanCost = field(metadata=INTERNAL)

    def note_saved_bytes(self, saved: int, stock_saves: int) -> None:
        self.saved_bytes, self.bytes_not_saved = saved, max(0, stock_saves - saved)


@dataclass
class RegionRecord:
    name: str
    source: str
    graph_break: str | None = None
    """Why Dynamo ended the graph here, unless the function simply returned."""
    left_to_stock: str | None = None
    """Why stock compiled the whole region, if it did."""
    eager_layers_before: int = 0
    """How many matmuls, convolutions and the like had run in eager to make the inputs of its first call."""
    outputs: list[str] = field(default_factory=list, metadata=INTERNAL)
    """The user's names for its outputs. All the other fields call one by its number, as in "output 3"."""
    origin: Any = field(default=None, metadata=INTERNAL)
    """An `origins.Origin`, which tells which compiled objects run the region."""
    plans: list[PlanRecord] = field(default_factory=list)
    """Empty for a region that needs no backward."""
    hits: int = 0
    misses: int = 0
    copies: int = 0
    replays: int = 0
    beyond_stock: int = 0
    """Backwards that stock would have refused, or run in another precision."""
    compile_seconds: float = 0.0
    """Spent on a region without plans."""
    bytes_not_copied: int = 0
    zero_bytes_not_allocated: int = 0
    bytes_added_in_place: int = 0
    staged_backwards: int = 0
    deferred_outputs: list[str] = field(default_factory=list)
    """The logits that some forward has returned lazy."""
    deferred_forwards: int = 0
    deferred_computed: int = 0
    """How many of `deferred_forwards` had their logits read."""
    chunked_heads: list[str] = field(default_factory=list)
    """The weights of the heads that some forward has computed by chunks."""
    chunked_forwards: int = 0
    rows_skipped: int = 0
    rows_seen: int = 0
    """These two count what ran packed. Where layers have different sets of rows, each weighs as much as its work."""
    padding_share: float = 0.0
    """The part of its first batch's output rows that `skip_padding` would make zeros."""
    reasons: dict[Feature, dict[str, list[str]]] = field(default_factory=dict, metadata=INTERNAL)
    """Why each feature did not apply, each reason with the names of the inputs or outputs that it held for."""
    fallbacks: dict[str, int] = field(default_factory=dict)
    cost: ForwardCost | None = field(default=None, metadata=INTERNAL)
    """None for a region that lazybwd derived from another."""
    heads: tuple[HeadCost, ...] = field(default=(), metadata=INTERNAL)
    """The heads that go by chunks, or that have been split from the body."""
    activity: Activity = field(default_factory=Activity, init=False, metadata=INTERNAL)
    _latest_variant: VariantRecord | None = field(default=None, init=False, metadata=INTERNAL)

    @property
    def title(self) -> str:
        return f"{self.name} ({self.source})"

    def derived(self, role: str) -> "RegionRecord":
        """A new record, for a region that lazybwd makes from this one."""
        return RegionRecord(f"the {role} of {self.name}", self.source, origin=self.origin)

    def in_users_words(self, text: str) -> str:
        """Names the output that `text` begins with. A body may return more than its region, for its heads."""

        def name(found: re.Match[str]) -> str:
            index, known = int(found[2]), len(self.outputs)
            if index < known:
                return f"{found[1] or ''}{self.outputs[index]}"
            return f"{found[1] or ''}value {index - known} for the head" if self.heads else found[0]

        return _OUTPUT.sub(name, text)

    def note_cost(self, cost: ForwardCost) -> None:
        self.cost = cost

    def note_heads(self, heads: Iterable[HeadCost]) -> None:
        self.heads = tuple(heads)

    def add_plan(self, serves: str, compile_seconds: float, cost: PlanCost) -> PlanRecord:
        self.plans.append(PlanRecord(serves=serves, compile_seconds=compile_seconds, cost=cost))
        return self.plans[-1]

    def add_variant(self, plan: PlanRecord, variant: VariantRecord) -> None:
        plan.variants.append(variant)
        self.misses += 1

    def count_forward(self, plan: PlanRecord, symbols: Sequence[int]) -> None:
        plan.forwards += 1
        self.activity.note(EventKind.PLAN, plan.cost, symbols)

    def count_call(
        self, plan: PlanRecord, variant: VariantRecord, symbols: Sequence[int], is_hit: bool, traffic: Traffic
    ) -> None:
        self._latest_variant = variant
        variant.calls += 1
        self.hits += is_hit
        self.copies += traffic.copies
        self.bytes_not_copied += traffic.bytes_not_copied
        self.zero_bytes_not_allocated += traffic.zero_bytes
        self.activity.note(EventKind.BACKWARD, variant.cost, plan.cost, symbols, traffic.bytes_not_copied)

    def timing_a_compile(self) -> AbstractContextManager[None]:
        return WAITS.timed(self.origin)

    def note_compile_time(self, seconds: float) -> None:
        """Counts only for a region without plans, since each plan has its own time."""
        self.compile_seconds = 0 if self.plans else seconds

    def count(self, counter: str, amount: int = 1) -> None:
        """`counter` is the name of a field."""
        setattr(self, counter, getattr(self, counter) + amount)

    def note_zeros(self, names: Iterable[str], size: int) -> None:
        """The variant that has just run had no gradient for these inputs."""
        self.activity.note(EventKind.ZEROS, size)
        for name in names:
            if self._latest_variant:
                self._latest_variant.note_zeros(name)

    def why_not(self, feature: Feature, reason: str, names: Iterable[str] = ()) -> None:
        reasons = self.reasons.setdefault(feature, {})
        reasons[reason] = list(dict.fromkeys([*reasons.get(reason, ()), *names]))

    def count_deferred(self, output: str) -> None:
        self.deferred_forwards += 1
        if output not in self.deferred_outputs:
            self.deferred_outputs.append(output)

    def count_chunked(self, heads: list[str]) -> None:
        self.chunked_forwards += 1
        self.chunked_heads = list(dict.fromkeys([*self.chunked_heads, *heads]))

    def count_rows(self, counts: Sequence[tuple[int, int]], shares: Sequence[float], *, in_forward: bool) -> None:
        """For each set of rows: how many were live and of how many, and the part of the work that runs on it."""
        self.activity.note(EventKind.ROWS, shares, counts, in_forward)
        weights = [share / sum(shares) for share in shares]
        self.rows_skipped += round(sum(weight * (total - live) for weight, (live, total) in zip(weights, counts)))
        self.rows_seen += round(sum(weight * total for weight, (_, total) in zip(weights, counts)))

    def note_padding(self, share: float) -> None:
        self.padding_share = share

    def leave_to_stock(self, reason: str, *, warn: bool, is_fallback: bool = True) -> None:
        self.left_to_stock = reason
        if warn:
            self.fall_back(f"stock compiles this region, because {reason}")
        elif is_fallback:
            self.fallbacks[reason] = 1

    def fall_back(self, reason: str) -> None:
        """Count a fallback. The first one for each reason also warns."""
        with _lock:
            seen = self.fallbacks.get(reason, 0)
            self.fallbacks[reason] = seen + 1
        if not seen:
            warnings.warn(f"lazybwd, in {self.title}: {reason}", FallbackWarning, stacklevel=2)


_lock = threading.Lock()
_records: list[RegionRecord] = []


def register(record: RegionRecord) -> None:
    _records.append(record)


def unregister(record: RegionRecord) -> None:
    _records[:] = [other for other in _records if other is not record]


def all_records() -> list[RegionRecord]:
    return list(_records)


def clear() -> None:
    _records.clear()


def stats() -> dict[str, Any]:
    """Totals over every region compiled since the last `torch.compiler.reset()`."""
    regions = all_records()
    plans = [plan for region in regions for plan in region.plans]
    return {
        "regions": len(regions),
        "plans": len(plans),
        "variants": sum(len(plan.variants) for plan in plans),
        "fallbacks": sum(sum(region.fallbacks.values()) for region in regions),
        "saved_bytes": [plan.saved_bytes for plan in plans],
        **{counter: sum(getattr(region, counter) for region in regions) for counter in _TOTALS},
    }
