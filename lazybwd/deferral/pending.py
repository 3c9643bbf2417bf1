"""One forward's deferred outputs, until they are read or die. The first read of any computes all that are alive."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from lazybwd._torch.aot import inductor
from lazybwd._torch.dynamo import as_eager
from lazybwd._torch.eager import engine, storages, thread_state
from lazybwd._torch.eager.announcements import ANNOUNCER
from lazybwd._torch.eager.lazy_tensor import LazyTensor
from lazybwd._torch.fx.shapes import TensorSpec
from lazybwd.compiler.region_graph import duplicate
from lazybwd.core.records import RegionRecord
from lazybwd.core.restride import restrided
from lazybwd.deferral.frontier import Frontier
from lazybwd.deferral.history import Moment
from lazybwd.deferral.shortcuts import Watchers, with_shortcut
from lazybwd.deferral.tail import Keeping, Tail
from lazybwd.deferral.tail_node import TailGraph, Work, with_history
from lazybwd.runtime import feeding_outputs


class _Value:
    """The memory of a deferred output, or of a clone or a cast of one. Detached tensors share it."""

    def __init__(self, pending: "Pending", segment: int, dtypes: tuple[torch.dtype, ...]) -> None:
        """The output is cast to each of `dtypes` in turn."""
        self._pending: Pending | None = pending
        self.segment, self._dtypes = segment, dtypes
        self.values: torch.Tensor | None = None

    def read(self) -> torch.Tensor:
        if pending := self._pending:
            pending.read(self.segment)
        assert self.values is not None
        return self.values

    def unread_copy(self, dtype: torch.dtype) -> "_Value | None":
        return self._pending.new_value(self.segment, (*self._dtypes, dtype)) if self._pending else None

    def fill(self, output: torch.Tensor, is_taken: bool) -> bool:
        """Returns whether it has taken the output's own memory."""
        cast = functools.reduce(torch.Tensor.to, self._dtypes, output)
        self.values = duplicate(output) if cast is output and is_taken else cast
        return self.values is output


class Pending:
    def __init__(self, tail: Tail, frontier: Frontier, sized: Any, record: RegionRecord, moment: Moment) -> None:
        self._tail, self._record, self._moment = tail, record, moment
        self._frontier: Frontier | None = frontier
        self._sized: list[tuple[TensorSpec, Sequence[Any]]] = sized
        self._values: weakref.WeakSet[_Value] = weakref.WeakSet()
        self._graphs: weakref.WeakValueDictionary[int, TailGraph] = weakref.WeakValueDictionary()
        self._changed: list[str] = []
        self._lock = threading.RLock()
        self._had_hooks = bool(engine.saved_tensor_hooks())
        device = sized[0][0].device
        self._stream = None if device.type in ("cpu", "meta") else torch.accelerator.current_stream(device)

    def new_value(self, segment: int, dtypes: tuple[torch.dtype, ...] = ()) -> _Value | None:
        with self._lock:
            if self._frontier is None:
                return None
            self._values.add(value := _Value(self, segment, dtypes))
            return value

    def new_graph(self, segment: int, anchors: dict[int, torch.Tensor]) -> TailGraph:
        self._graphs[segment] = graph = TailGraph(anchors, lambda: self.read(segment))
        return graph

    def read(self, segment: int) -> None:
        output = 1 << self._tail.segments[segment].output
        self._moment.on_read(self._tail.outputs if output & self._tail.shortcuts else output)
        with self._lock, self._as_in_the_forward():
            self._compute()
        if self._changed:
            raise RuntimeError(
                f"lazybwd had left an output of {self._record.name} ({self._record.source}) to be computed when it is "
                f"read, and cannot do so, because {', '.join(self._changed)} has changed since the forward, with no "
                "backward or optimiser step in between. Read the output before that change, or set "
                "options={'defer_outputs': False}."
            )

    def before_a_change(self, memo: dict[Any, Any]) -> None:
        """Outputs that outlive their step may be collected for a long time, so they then hold no more than values."""
        with self._lock:
            if (frontier := self._frontier) is None or not self._values:
                return
            is_costly = frontier.is_exposed and not self._tail.prefers_copies
            own_bytes = sum(self._sized[each.segment][0].nbytes({}) for each in self._values)
            with self._as_in_the_forward():
                if is_costly or (self._moment.is_past and frontier.nbytes > own_bytes):
                    self._moment.on_read(sum({1 << self._tail.segments[each.segment].output for each in self._values}))
                    self._compute_unless_it_raises()
                if self._frontier is not None:
                    frontier.copy_weights(memo)

    def let_go_of_the_weights(self) -> None:
        """From now on no change to a weight can fail a read."""
        with self._lock, self._as_in_the_forward():
            if self._frontier and self._frontier.is_exposed and not self._tail.prefers_copies:
                self._compute_unless_it_raises()
            if self._frontier:
                self._frontier.copy_weights({})

    def _compute_unless_it_raises(self) -> None:
        """An error of the tail's own, such as an index out of range, is left for whoever reads its outputs."""
        try:
            self._compute()
        except Exception as error:
            if inductor.is_transient(error):
                raise

    @contextlib.contextmanager
    def _as_in_the_forward(self) -> Iterator[None]:
        """On a device, the work is queued behind the forward's, and the caller's stream waits for it."""
        with thread_state.as_at_the_top(), self._stream or contextlib.nullcontext():
            yield
        if self._stream is not None:
            torch.accelerator.current_stream(self._stream.device).wait_stream(self._stream)

    def _compute(self) -> None:
        if (frontier := self._frontier) is None:
            return
        if changed := frontier.changed():
            self._frontier, self._changed = None, changed
            return
        values, graphs, first = list(self._values), dict(self._graphs), len(frontier.values)
        if graphs and self._had_hooks:  # Eager's graph would hold what they had packed, and allow a weight to change.
            frontier.copy_weights({})
        needed = self._needed({value.segment for value in values} | graphs.keys(), first)
        known: list[Any] = list(frontier.values)
        for number in range(len(self._tail.segments)):
            known.append(self._run(number, known, graphs.get(number), frontier) if number in needed else None)
        results, handed_out = known[first:], set[int]()
        del known
        for value in values:
            # The user may change it in place, while a graph has saved it.
            is_taken = value.segment in handed_out or storages.is_shared(results[value.segment])
            if value.fill(results[value.segment], is_taken):
                handed_out.add(value.segment)
        self._frontier = None
        self._record.count_deferred(self._tail.cost, computed=1)

    def _needed(self, alive: set[int], first: int) -> set[int]:
        for number, segment in reversed(list(enumerate(self._tail.segments))):
            if number in alive:
                alive |= {each - first for each in segment.arguments if each >= first}
        return alive

    def _run(self, number: int, known: list[Any], graph: TailGraph | None, frontier: Frontier) -> torch.Tensor:
        (spec, sizes), segment, settings = self._sized[number], self._tail.segments[number], self._tail.settings
        arguments = {each: known[each] for each in segment.arguments}
        sizes = [torch.Size(each) if isinstance(each, tuple) else each for each in sizes]
        is_recorded = graph is not None

        def run(*tensors: torch.Tensor) -> torch.Tensor:
            with settings.as_in_the_forward(), torch.set_grad_enabled(is_recorded):
                return as_eager.run_part(segment.module, *tensors, *sizes)

        result = (
            graph.record(Work(run, arguments, lambda: not frontier.changed())) if graph else run(*arguments.values())
        )
        return restrided(result.detach(), spec.stride)


def deferred_outputs(
    tail: Tail, inputs: Sequence[Any], results: Sequence[Any], record: RegionRecord, moment: Moment
) -> dict[int, torch.Tensor]:
    """By their indices. `results` are the trunk's."""
    everything, sized = [*inputs, *results], tail.sized(inputs)
    known = [everything[place] for place in tail.places]
    pending, outputs = Pending(tail, Frontier(tail, known), sized, record, moment), {}
    is_private = {number for number, keeping in enumerate(tail.keeping) if keeping is Keeping.PRIVATE}
    for place in tail.returned_places:
        feeding_outputs.feeds_later_work(everything[place])
    first, watchers = len(known), dict[int, Watchers]()
    for number, (segment, (spec, _)) in enumerate(zip(tail.segments, sized)):
        make: Callable[[], Any] = functools.partial(_lazy, pending, number, spec)
        reached = {each: known[each] for each in segment.differentiable if known[each].requires_grad}
        new_graph = functools.partial(pending.new_graph, number)
        passed = [watchers[each] for each in reached if each in watchers]
        if tail.shortcuts >> segment.output & 1:
            output = with_shortcut(results[segment.output], passed, reached, is_private, new_graph)
        else:
            output = with_history(make, reached, is_private, new_graph) if reached else make()
        if tail.shortcuts and output.requires_grad and first + number in tail.feeding:
            watchers[first + number] = Watchers(output, passed)
        known.append(output)
        outputs[segment.output] = output
    record.count_deferred(tail.cost, forwards=1)
    if moment.is_early:  # The last run had values here, so it may have changed a weight and then read them.
        pending.let_go_of_the_weights()
    if tail.heads:
        record.count_chunked(tail.heads)
    ANNOUNCER.listen(pending, for_steps=True)
    return outputs


def _lazy(pending: Pending, segment: int, spec: TensorSpec) -> LazyTensor:
    value = pending.new_value(segment)
    assert value is not None
    return LazyTensor.of(value, spec)
