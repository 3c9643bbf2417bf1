"""Estimates what one step costs in stock and in lazybwd, from its events and the costs that were read from graphs.

Memory is a sum, not a measured peak: the weights, their gradients, the saved activations, and the most that any one
forward and any one backward needs besides.
"""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lazybwd.core.activity import Activity, Event, Kind
from lazybwd.core.costs import BackwardCost, HeadCost, PlanCost, Work
from lazybwd.core.records import RegionRecord
from lazybwd.report.sizes import Sizes
from lazybwd.report.steady_step import Pass

FLOPS_PER_BYTE = 16
"""What writing a byte costs a CPU."""

DEVICE_FLOPS_FACTOR, DEVICE_BYTE_FACTOR = 256, 8
"""Any other device is taken to compute so much faster, and to find a byte so much dearer beside a FLOP. Both
are estimates that have not been timed."""

MEASURABLE_SHARE = 0.01
"""The report calls it no gain if a step is spared less than this of its work, and of its memory."""

MEASURABLE_FLOPS, MEASURABLE_BYTES = 1_000_000, 64 * 1024
"""Or less than these, which a call's own overhead hides however small the step is. A CPU takes 10 us for the FLOPs."""


@dataclass
class Bill:
    """What stock or lazybwd spends on one region in one pass."""

    flops: int = 0
    moved: int = 0
    held: int = 0
    """The bytes that are held while other regions run."""
    peaks: Counter[str] = field(default_factory=Counter)
    """For each moment, the most bytes that one call needs besides."""

    def add(self, *, flops: int = 0, moved: int = 0, held: int = 0) -> None:
        self.flops, self.moved, self.held = self.flops + flops, self.moved + moved, self.held + held

    def pay(self, work: Work, sizes: Sizes, times: int = 1) -> None:
        flops, moved = sizes.flops_and_bytes(work)
        self.add(flops=times * flops, moved=times * moved)

    def need(self, moment: str, size: int) -> None:
        self.peaks[moment] = max(self.peaks[moment], size)


def estimate(passes: Sequence[Pass], records: Mapping[Activity, RegionRecord]) -> dict[str, Any] | None:
    """For those of the regions that have a record here. None if none of them ran."""
    tallies = [[_Tally(records[key], events) for key, events in each.items() if key in records] for each in passes]
    every = [tally for each in tallies for tally in each]
    if not every:
        return None
    on_cpu = all(tally.on_cpu for tally in every)
    per_byte = FLOPS_PER_BYTE * (1 if on_cpu else DEVICE_BYTE_FACTOR)
    flops, moved, memory = _totals([[tally.stock for tally in each] for each in tallies])
    ours = _totals([[tally.ours for tally in each] for each in tallies])
    less_flops, less_moved, less_memory = flops - ours[0], moved - ours[1], memory - ours[2]
    less_work = less_flops + per_byte * less_moved
    work_share, memory_share = less_work / max(1, flops + per_byte * moved), less_memory / max(1, memory)
    least_work = MEASURABLE_FLOPS * (1 if on_cpu else DEVICE_FLOPS_FACTOR)
    return {
        "passes": len(passes),
        "forwards": sum(tally.forwards for tally in every),
        "flops": flops,
        "flops_spared": less_flops,
        "bytes_moved": moved,
        "bytes_moved_spared": less_moved,
        "memory_bytes": memory,
        "memory_bytes_spared": less_memory,
        "work_share": work_share,
        "memory_share": memory_share,
        "measurable": (work_share >= MEASURABLE_SHARE and less_work >= least_work)
        or (memory_share >= MEASURABLE_SHARE and less_memory >= MEASURABLE_BYTES),
    }


def _totals(passes: list[list[Bill]]) -> tuple[int, int, int]:
    """The work of the passes adds up, and their memory does not."""

    def memory(bills: list[Bill]) -> int:
        peaks = functools.reduce(Counter.__or__, (bill.peaks for bill in bills), Counter[str]())
        return sum(bill.held for bill in bills) + peaks.total()

    every = [bill for bills in passes for bill in bills]
    return sum(bill.flops for bill in every), sum(bill.moved for bill in every), max(map(memory, passes))


def _bill_heads_backward(bill: Bill, head: HeadCost, sizes: Sizes) -> None:
    if head.gradients:
        bill.add(flops=head.gradients * sizes(head.flops), moved=2 * sizes(head.logits))
        bill.need("the gradient of logits", sizes(head.logits))


@dataclass
class _Forward:
    bindings: dict[Any, int]
    """Of Dynamo's symbols, which are the first plan's too."""
    weights: int
    is_recomputation: bool
    plan: PlanCost | None = None
    saved: int = 0
    owned: int = 0
    """The bytes that its lazy logits own."""
    has_chunks: bool = False

    def on_plan(self, plan: PlanCost, symbols: Sequence[int]) -> None:
        self.plan, self.saved = plan, Sizes(dict(zip(plan.symbols, symbols)))(plan.saved)

    def on_deferred(self, size: int) -> None:
        self.owned += size

    def on_chunks(self) -> None:
        self.has_chunks = True


@dataclass
class _Backward:
    forward: _Forward
    cost: BackwardCost
    whole: BackwardCost
    sizes: Sizes
    not_copied: int
    stages: int = 1
    frees_gradients: bool = False
    unpacks: bool = False
    zeros: int = 0

    def on_staged(self, stages: int, frees_gradients: bool, unpacks: bool) -> None:
        self.stages, self.frees_gradients, self.unpacks = stages, frees_gradients, unpacks

    def on_zeros(self, size: int) -> None:
        self.zeros += size


class _Tally:
    """The two bills of one region in one pass."""

    def __init__(self, record: RegionRecord, events: list[Event]) -> None:
        self.stock, self.ours, self._record = Bill(), Bill(), record
        self._first: PlanCost | None = record.plans[0].cost if record.plans else None
        self._forwards, self._backwards = list[_Forward](), list[_Backward]()
        self._read(events)
        self.forwards, self.on_cpu = len(self._forwards), not record.cost or record.cost.on_cpu
        self._is_checkpointed = any(each.is_recomputation for each in self._forwards)
        for forward in self._forwards:
            self._bill_forward(forward)
        for backward in self._backwards:
            self._bill_backward(backward)
        self._bill_unpacking()
        self._bill_weights()

    def _read(self, events: list[Event]) -> None:
        forward, waiting = _Forward({}, 0, False), list[_Forward]()
        for kind, *facts in events:
            if kind is Kind.FORWARD and self._record.cost:
                forward = _Forward(dict(zip(self._record.cost.symbols, facts[1])), *facts[2:])
                self._forwards.append(forward)
                waiting += [] if forward.is_recomputation else [forward]
            elif kind is Kind.PLAN:
                forward.on_plan(*facts)
            elif kind is Kind.DEFERRED:
                forward.on_deferred(*facts)
            elif kind is Kind.COMPUTED:
                self._bill_logits(facts[0], Sizes(forward.bindings))
            elif kind is Kind.HEAD_BACKWARD:  # Stock has it in the backward of a region that has a plan.
                for bill in [self.ours] if self._first else [self.ours, self.stock]:
                    _bill_heads_backward(bill, facts[0], Sizes(forward.bindings))
            elif kind is Kind.LONG_WAY:
                self._bill_long_way(facts[0], Sizes(forward.bindings))
            elif kind is Kind.CHUNKS:
                forward.on_chunks()
                self.ours.add(flops=facts[0], moved=2 * facts[1])
                self.ours.need("chunks", facts[2])
            elif kind is Kind.BACKWARD:
                cost, plan, symbols, not_copied = facts
                its = waiting.pop() if waiting else forward
                sizes = Sizes(dict(zip(plan.symbols, symbols)))
                self._backwards.append(_Backward(its, cost, plan.backward, sizes, not_copied))
            elif kind is Kind.STAGED and self._backwards:
                self._backwards[-1].on_staged(*facts)
            elif kind is Kind.ZEROS and self._backwards:
                self._backwards[-1].on_zeros(*facts)

    def _bill_forward(self, forward: _Forward) -> None:
        cost, sizes = self._record.cost, Sizes(forward.bindings)
        assert cost is not None
        # Stock's backward is not seen, and is taken to cost twice its forward.
        times = 3 if self._record.left_to_stock else 1
        self.stock.pay(cost.work, sizes, times)
        self.ours.pay(cost.work, sizes, times)
        stocks_outputs = outputs = sizes(cost.outputs)
        stock_saves = saved = forward.saved
        if self._first and forward.plan is not self._first:
            stock_saves = sizes(self._first.saved)
        self.ours.add(moved=2 * forward.owned)
        outputs += forward.owned
        for head in self._record.heads:  # No plan has these whole.
            logits = sizes(head.logits)
            self.ours.add(flops=-sizes(head.flops), moved=-(2 + head.is_returned) * logits)
            outputs -= logits * head.is_returned
            if head.has_loss and head.gradients:
                stock_saves += logits
            elif not head.is_returned:
                stocks_outputs += logits
        if not forward.has_chunks:  # A CUDA graph replays a head without its Python, and on every row.
            for head in (each for each in self._record.heads if each.has_loss):
                self.ours.add(flops=(1 + head.gradients) * sizes(head.flops))
                self.ours.add(moved=2 * (1 + bool(head.gradients)) * sizes(head.logits))
                self.ours.need("chunks", sizes(head.logits) // 4)
        for bill, its_outputs, its_saved in (self.stock, stocks_outputs, stock_saves), (self.ours, outputs, saved):
            bill.need("forward", its_outputs)
            if self._is_checkpointed:
                bill.need("recomputation", its_saved)
            else:
                bill.add(held=its_saved)

    def _bill_logits(self, head: HeadCost, sizes: Sizes) -> None:
        self.ours.add(flops=sizes(head.flops), moved=3 * sizes(head.logits))
        self.ours.need("whole logits", sizes(head.logits))

    def _bill_long_way(self, head: HeadCost, sizes: Sizes) -> None:
        """Eager's loss holds the log-softmax and its gradient, beside the gradient of the logits."""
        self.ours.add(flops=sizes(head.flops), moved=6 * sizes(head.logits))
        self.ours.need("the long way", 2 * sizes(head.logits))

    def _stocks(self, backward: _Backward) -> tuple[BackwardCost, Sizes]:
        """Stock's is the first plan's, whole. A derivative has none in stock, so it is compared with itself."""
        if self._first and backward.whole is self._first.backward:
            return (backward.whole if self._record.cost else backward.cost), backward.sizes
        if self._record.cost and self._first and self._first.backward.tangents.terms:
            return self._first.backward, Sizes(backward.forward.bindings)
        return backward.cost, backward.sizes

    def _bill_backward(self, backward: _Backward) -> None:
        (whole, stocks), cost, sizes = self._stocks(backward), backward.cost, backward.sizes
        self.stock.pay(whole.work, stocks)
        self.ours.pay(cost.work, sizes)
        tangents, added = sizes(cost.tangents), sizes(cost.added)
        # Stock writes zeros, copies, and gradients that it then reads to add them.
        besides = max(0, stocks(whole.tangents) - tangents) + backward.not_copied + added
        self.stock.add(moved=besides + backward.not_copied + added)
        self.ours.add(moved=backward.zeros)
        for head in self._record.heads:
            _bill_heads_backward(self.stock, head, Sizes(backward.forward.bindings))
        self.stock.need("backward", tangents + besides)
        self.ours.need("backward", tangents)

    def _bill_unpacking(self) -> None:
        """Saved-tensor hooks hold what is saved until it is unpacked: all at once in stock, and here by stages."""
        if not self._is_checkpointed:
            for backward in {id(each.forward): each for each in self._backwards if each.unpacks}.values():
                self.ours.add(held=backward.forward.saved // backward.stages - backward.forward.saved)

    def _bill_weights(self) -> None:
        """Weights and their gradients count once, however often the region is called with them."""
        for forward in {each.weights: each for each in self._forwards}.values():
            size = Sizes(forward.bindings)(self._record.cost.weights) if self._record.cost else 0
            self.stock.add(held=size)
            self.ours.add(held=size)
        stocks, ours = Counter[int](), Counter[int]()
        for backward in self._backwards:
            (whole, sizes), weights = self._stocks(backward), backward.forward.weights
            size = backward.sizes(backward.cost.gradients) + backward.zeros
            stocks[weights] = max(stocks[weights], sizes(whole.gradients))
            ours[weights] = max(ours[weights], size // backward.stages if backward.frees_gradients else size)
        self.stock.add(held=stocks.total())
        self.ours.add(held=ours.total())
