"""Estimates what one step costs in stock and in lazybwd, from its events and the costs that were read from graphs.

Memory is a sum, not a measured peak: the weights, their gradients, the saved activations, and the most that any one
forward and any one backward needs besides.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lazybwd.core.activity import Activity, Event, EventKind
from lazybwd.core.costs import BackwardCost, HeadCost, PlanCost, Work, rows_spared
from lazybwd.core.records import RegionRecord
from lazybwd.core.values import Expr
from lazybwd.report.flops import Sizes
from lazybwd.report.steady_step import Pass, split_at
from lazybwd.report.text import Data

FLOPS_PER_BYTE = 16
"""A CPU does this many FLOPs in the time that it takes to write a byte."""

DEVICE_FLOPS_FACTOR, DEVICE_BYTE_FACTOR = 256, 8
"""On any other device, the factors for its speed and for `FLOPS_PER_BYTE`. Both are estimates, and were not timed."""

MEASURABLE_SHARE = 0.01
"""The report calls it no gain if a step is spared less than this of its work, and of its memory."""

MEASURABLE_FLOPS, MEASURABLE_BYTES = 1_000_000, 64 * 1024
"""A smaller gain is hidden by a call's own overhead, however small the step is. A CPU takes 10 us for these FLOPs."""

_WHOLE = ("whole logits", "the long way", "the gradient of logits")
"""The moments at which lazy logits, or their gradient, are held whole."""


class Remaining(NamedTuple):
    """What a region still spends in a step, of the kinds that a change by the user can spare."""

    forward_flops: int
    whole_logits: int
    """In bytes."""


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


def estimate(passes: Sequence[Pass], records: Mapping[Activity, RegionRecord]) -> Data | None:
    """Counts only the regions in `records`. None if none of them ran."""
    tallies = [[_Tally(records[key], events) for key, events in pass_.items() if key in records] for pass_ in passes]
    every = [tally for of_pass in tallies for tally in of_pass]
    if not every:
        return None
    on_cpu = all(tally.on_cpu for tally in every)
    per_byte = FLOPS_PER_BYTE * (1 if on_cpu else DEVICE_BYTE_FACTOR)
    flops, moved, memory = _totals([[tally.stock for tally in of_pass] for of_pass in tallies])
    our_flops, our_moved, our_memory = _totals([[tally.ours for tally in of_pass] for of_pass in tallies])
    less_flops, less_moved, less_memory = flops - our_flops, moved - our_moved, memory - our_memory
    less_work = less_flops + per_byte * less_moved
    work_share, memory_share = less_work / max(1, flops + per_byte * moved), less_memory / max(1, memory)
    least_work = MEASURABLE_FLOPS * (1 if on_cpu else DEVICE_FLOPS_FACTOR)
    return {
        "passes": len(passes),
        "forwards": sum(len(tally.forwards) for tally in every),
        "flops": flops,
        "flops_spared": less_flops,
        "bytes_moved": moved,
        "bytes_moved_spared": less_moved,
        "memory_bytes": memory,
        "memory_bytes_spared": less_memory,
        "not_counted": list(dict.fromkeys(name for tally in every for name in tally.not_counted())),
        "work_share": work_share,
        "memory_share": memory_share,
        "measurable": (work_share >= MEASURABLE_SHARE and less_work >= least_work)
        or (memory_share >= MEASURABLE_SHARE and less_memory >= MEASURABLE_BYTES),
    }


def remaining(passes: Sequence[Pass], record: RegionRecord) -> Remaining:
    tallies = [_Tally(record, pass_[record.activity]) for pass_ in passes if record.activity in pass_]
    sizes = [forward.sizes for tally in tallies for forward in tally.forwards]
    if not (record.cost and sizes):
        return Remaining(0, 0)
    flops = sum(at.flops_and_bytes(record.cost.work)[0] - sum(at(head.flops) for head in record.heads) for at in sizes)
    calls = record.cost.work.operations
    if not record.heads:  # An option or a reader in the graph has left them to it, which has them and their gradient.
        return Remaining(flops, 2 * max((sizes[-1](call.results) for call in calls), default=0))
    return Remaining(flops, max(sum(tally.ours.peaks[moment] for moment in _WHOLE) for tally in tallies))


def _totals(passes: list[list[Bill]]) -> tuple[int, int, int]:
    """The FLOPs and the bytes moved of all passes together, and the memory of the pass that needs most."""

    def memory(bills: list[Bill]) -> int:
        moments = {moment for bill in bills for moment in bill.peaks}
        return sum(bill.held for bill in bills) + sum(max(bill.peaks[moment] for bill in bills) for moment in moments)

    every = [bill for bills in passes for bill in bills]
    return sum(bill.flops for bill in every), sum(bill.moved for bill in every), max(map(memory, passes))


def _bill_heads_backward(bill: Bill, head: HeadCost, sizes: Sizes) -> None:
    if head.gradients:
        bill.add(flops=head.gradients * sizes(head.flops), moved=2 * sizes(head.logits))
        bill.need("the gradient of logits", sizes(head.logits))


class _Forward:
    """One forward, read from its events. `symbols` are Dynamo's, which are the first plan's too."""

    def __init__(self, events: list[Event], symbols: Sequence[Expr]) -> None:
        self.sizes, self.weights, self.is_recomputation = Sizes(), 0, False
        self.plan: PlanCost | None = None
        self.saved, self.owned_by_lazy_logits, self.has_chunks = 0, 0, False
        self.spared, self._totals, self._bindings = 0.0, dict[int, int](), dict[Expr, int]()
        """The part of its work that dead rows have spared."""
        self._own_symbols = set(symbols)
        for event in events:
            match event:
                case EventKind.ROWS, shares, counts, True:
                    self.spared, self._totals = rows_spared(shares, counts), dict(counts)
                case EventKind.FORWARD, _, values, weights, in_backward:
                    self.sizes, self.weights, self.is_recomputation = Sizes(zip(symbols, values)), weights, in_backward
                case EventKind.PLAN, plan, values:
                    self.plan, self._bindings = plan, dict(zip(plan.symbols, values))
                    self.saved = Sizes(self._bindings.items())(plan.saved)
                case EventKind.DEFERRED, owned:
                    self.owned_by_lazy_logits += owned
                case EventKind.CHUNKS, *_:
                    self.has_chunks = True

    def as_in_stock(self, symbols: Sequence[Expr]) -> Sizes:
        """The sizes for a plan with these symbols, with all the rows in the place of each count of live ones."""
        counts = (symbol for symbol in symbols if symbol not in self._own_symbols and symbol in self._bindings)
        dense = {symbol: self._totals.get(self._bindings[symbol], self._bindings[symbol]) for symbol in counts}
        most = dict.fromkeys(symbols, max(self._totals.values(), default=1))
        return Sizes((most | self._bindings | self.sizes.bindings | dense).items())


class _Backward:
    """One backward, read from its events."""

    cost: BackwardCost
    whole: BackwardCost
    """Of its plan's backward, with nothing pruned."""

    def __init__(self, events: list[Event], forward: _Forward) -> None:
        _, self.cost, plan, values, self.not_copied = events[0]
        self.forward, self.whole, self.sizes = forward, plan.backward, Sizes(zip(plan.symbols, values))
        self.stages, self.frees_gradients, self.unpacks, self.zeros = 1, False, False, 0
        self.spared = 0.0
        for event in events:
            match event:
                case EventKind.ROWS, shares, counts, False:
                    self.spared = rows_spared(shares, counts)
                case EventKind.STAGED, stages, frees_gradients, unpacks:
                    self.stages, self.frees_gradients, self.unpacks = stages, frees_gradients, unpacks
                case EventKind.ZEROS, size:
                    self.zeros += size


class _Tally:
    """Stock's bill and ours, for one region in one pass."""

    def __init__(self, record: RegionRecord, events: list[Event]) -> None:
        self.stock, self.ours, self._record = Bill(), Bill(), record
        self.on_cpu = not record.cost or record.cost.on_cpu
        self._first_plan = record.plans[0].cost if record.plans else None
        self.forwards, self._backwards = list[_Forward](), list[_Backward]()
        self._read(events)
        self._is_checkpointed = any(forward.is_recomputation for forward in self.forwards)
        for forward in self.forwards:
            self._bill_forward(forward)
        for backward in self._backwards:
            self._bill_backward(backward)
        self._bill_unpacking()
        self._bill_weights()

    def not_counted(self) -> list[str]:
        cost = self._record.cost
        return self.forwards[-1].sizes.not_counted(cost.work) if cost and self.forwards else []

    def _read(self, events: list[Event]) -> None:
        """Gives each backward the latest forward that still waits for one, and bills what the heads did."""
        symbols = self._record.cost.symbols if self._record.cost else ()
        # A region that lazybwd derived notes no forwards, so all its events come before the first.
        before_first, *calls = split_at(EventKind.FORWARD, events)
        self.forwards += [_Forward(call, symbols) for call in calls]
        forwards, backwards = iter(self.forwards), iter(split_at(EventKind.BACKWARD, events)[1:])
        forward, waiting = _Forward(before_first, ()), list[_Forward]()
        for event in events:
            match event:
                case EventKind.FORWARD, *_:
                    forward = next(forwards)
                    waiting += [] if forward.is_recomputation else [forward]
                case EventKind.BACKWARD, *_:
                    self._backwards.append(_Backward(next(backwards), waiting.pop() if waiting else forward))
                case EventKind.COMPUTED, head:
                    self.ours.add(flops=forward.sizes(head.flops), moved=3 * forward.sizes(head.logits))
                    self.ours.need("whole logits", forward.sizes(head.logits))
                case EventKind.HEAD_BACKWARD, head:  # With a plan, `_bill_backward` bills this to stock.
                    for bill in [self.ours] if self._first_plan else [self.ours, self.stock]:
                        _bill_heads_backward(bill, head, forward.sizes)
                case EventKind.LONG_WAY, head:  # Eager's loss holds the log-softmax and its gradient too.
                    self.ours.add(flops=forward.sizes(head.flops), moved=6 * forward.sizes(head.logits))
                    self.ours.need("the long way", 2 * forward.sizes(head.logits))
                case EventKind.REDUCED, head, has_history:  # Stock reads them, and saves a result of their size.
                    if not head.has_loss:
                        self.stock.add(moved=(1 + 3 * has_history) * forward.sizes(head.logits))
                        self.stock.need("the loss", has_history * forward.sizes(head.logits))
                    if has_history and not self._first_plan:
                        _bill_heads_backward(self.stock, head, forward.sizes)
                case EventKind.CHUNKS, flops, written, held:
                    self.ours.add(flops=flops, moved=2 * written)
                    self.ours.need("chunks", held)

    def _bill_forward(self, forward: _Forward) -> None:
        cost, sizes = self._record.cost, forward.sizes
        assert cost is not None
        # Stock's backward is not seen, and is taken to cost twice its forward.
        times = 3 if self._record.left_to_stock else 1
        self.stock.pay(cost.work, sizes, times)
        self.ours.pay(cost.work, sizes, times)
        stocks_outputs, stocks_saved = sizes(cost.outputs), forward.saved
        if self._first_plan and (forward.spared or forward.plan is not self._first_plan):
            stocks_saved = forward.as_in_stock(self._first_plan.symbols)(self._first_plan.saved)
        flops, moved = sizes.flops_and_bytes(cost.work)
        flops -= sum(sizes(head.flops) for head in self._record.heads)
        moved -= sizes(cost.work.ends) + 2 * sum(sizes(head.logits) for head in self._record.heads)
        self.ours.add(flops=-int(forward.spared * flops), moved=-int(forward.spared * moved))
        our_outputs = sizes(cost.outputs) + forward.owned_by_lazy_logits
        self.ours.add(moved=2 * forward.owned_by_lazy_logits)
        for head in self._record.heads:  # `cost` has each head's whole logits, and no plan of ours does.
            logits = sizes(head.logits)
            self.ours.add(flops=-sizes(head.flops), moved=-(2 + head.is_returned) * logits)
            our_outputs -= logits * head.is_returned
            if head.has_loss and head.gradients:
                stocks_saved += logits
            elif not head.is_returned:
                stocks_outputs += logits
            if head.has_loss and not forward.has_chunks:  # A CUDA graph replays it without its Python, on every row.
                self.ours.add(flops=(1 + head.gradients) * sizes(head.flops))
                self.ours.add(moved=2 * (1 + bool(head.gradients)) * logits)
                self.ours.need("chunks", logits // 4)
        for bill, outputs, saved in (self.stock, stocks_outputs, stocks_saved), (self.ours, our_outputs, forward.saved):
            bill.need("forward", outputs)
            if self._is_checkpointed:
                bill.need("recomputation", saved)
            else:
                bill.add(held=saved)

    def _stocks(self, backward: _Backward) -> tuple[BackwardCost, Sizes]:
        """Stock runs the first plan's whole backward. It has no derivatives, so each is compared with itself."""
        if self._first_plan and backward.whole is self._first_plan.backward and not backward.forward.spared:
            return (backward.whole if self._record.cost else backward.cost), backward.sizes
        if self._record.cost and self._first_plan and self._first_plan.backward.tangents.terms:
            return self._first_plan.backward, backward.forward.as_in_stock(self._first_plan.symbols)
        return backward.cost, backward.sizes

    def _bill_backward(self, backward: _Backward) -> None:
        (whole, stocks_sizes), cost, sizes = self._stocks(backward), backward.cost, backward.sizes
        self.stock.pay(whole.work, stocks_sizes)
        self.ours.pay(cost.work, sizes)
        flops, moved = sizes.flops_and_bytes(cost.work)
        self.ours.add(
            flops=-int(backward.spared * flops), moved=-int(backward.spared * (moved - sizes(cost.work.ends)))
        )
        tangents, added = sizes(cost.tangents), sizes(cost.added)
        # Stock writes zeros, copies, and gradients that it then reads to add them.
        besides = max(0, stocks_sizes(whole.tangents) - tangents) + backward.not_copied + added
        self.stock.add(moved=besides + backward.not_copied + added)
        self.ours.add(moved=backward.zeros)
        for head in self._record.heads:
            _bill_heads_backward(self.stock, head, backward.forward.sizes)
        self.stock.need("backward", tangents + besides)
        self.ours.need("backward", tangents)

    def _bill_unpacking(self) -> None:
        """Saved-tensor hooks hold what is saved until it is unpacked: all at once in stock, and here by stages."""
        if not self._is_checkpointed:
            stages_of = {backward.forward: backward.stages for backward in self._backwards if backward.unpacks}
            for forward, stages in stages_of.items():
                self.ours.add(held=forward.saved // stages - forward.saved)

    def _bill_weights(self) -> None:
        """Weights and their gradients count once, however often the region is called with them."""
        for forward in {forward.weights: forward for forward in self.forwards}.values():
            size = forward.sizes(self._record.cost.weights) if self._record.cost else 0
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
