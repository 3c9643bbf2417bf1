"""The ways to run a region without some of its outputs: finds out whether each pays, and compiles its trunk."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from lazybwd._torch.aot import inductor
from lazybwd._torch.dynamo import frame, logs, probe
from lazybwd._torch.dynamo.settings import COMPILE_LOCK, Settings
from lazybwd.compiler.region_graph import CannotTrace, Check, RegionGraph
from lazybwd.core import records
from lazybwd.core.options import Options
from lazybwd.core.records import RegionRecord
from lazybwd.core.signature import Scope, bits, mask_of
from lazybwd.deferral import splitting
from lazybwd.deferral.dependencies import Dependencies
from lazybwd.deferral.splitting import Split
from lazybwd.deferral.tail import Tail
from lazybwd.loss_head.matching import Head
from lazybwd.planning.compile_budget import CompileBudget, Role
from lazybwd.planning.notes import Note
from lazybwd.planning.policy import REMEMBERED_SCOPES
from lazybwd.runtime.observer import Observer
from lazybwd.runtime.region import Region, compile_region
from lazybwd.runtime.state import RegionState

_MOST_TRUNKS = 3
_GROWTH = 4
"""Under dynamic shapes, what did not pay is looked at again once the sizes have grown by this factor."""


@dataclass(frozen=True, eq=False)
class Form:
    run: Callable[..., Sequence[Any]]
    """The trunk, or the whole region."""
    tail: Tail | None = None
    accepts: Check = lambda _: True

    @property
    def state(self) -> RegionState | None:
        return self.run.state if isinstance(self.run, Region) else None

    @property
    def observer(self) -> Observer | None:
        return self.run.state.observer if isinstance(self.run, Region) else None


def output_names(outputs: int) -> list[str]:
    return [f"output {index}" for index in bits(outputs, outputs.bit_length())]


class Forms:
    def __init__(
        self,
        whole: Callable[..., Any],
        graph: RegionGraph,
        heads: Sequence[Head],
        settings: Settings,
        options: Options,
        record: RegionRecord,
        note: Note,
    ) -> None:
        """`heads` are those of `graph` whose logits are returned."""
        self._heads, self._with_tangents = heads, 0
        self.whole, self._graph, self._settings = Form(whole), graph, settings
        self._options, self._record, self._note = options, record, note
        self._count = len(frame.outputs_of(graph.module))
        self._budget = CompileBudget(record, Scope((1 << self._count) - 1, 0))
        self._why_never = self._find_why_never()
        self._probed: tuple[Dependencies, int] | None = None
        self._costly: dict[int, int] = {}
        self._splits: dict[int, tuple[Split, Tail] | None] = {}
        self._compiled: dict[int, Form | None] = {}

    def _find_why_never(self) -> str | None:
        if not self._graph.traceable:
            return "the region takes a tensor subclass or a sparse tensor"
        if (state := self.whole.state) is None:
            return None
        if not self._options.repartition:
            return "repartition is off"
        if state.info.has_effects:
            return "the region has collectives or other effects, on which ranks must agree"
        if not state.info.first.has_own_inputs:
            return "the region changes an input's metadata, or inputs that share memory"
        return None if state.info.first.has_backward else "the region's backward cannot be traced as a whole"

    def costly_among(self, outputs: int) -> int:
        if outputs not in self._costly:
            if len(self._costly) >= REMEMBERED_SCOPES:
                return 0
            logits = (index for head in self._heads_without(outputs) for index in bits(head.logit_outputs, self._count))
            self._costly[outputs] = splitting.costly_among(self._graph.module, outputs) | mask_of(logits)
        return self._costly[outputs]

    def on_tangents(self, outputs: int) -> None:
        self._with_tangents |= outputs

    def _heads_without(self, outputs: int) -> list[Head]:
        """Those whose logits only these outputs need, and whose loss some other does."""
        return [head for head in self._heads if not head.logit_outputs & ~outputs and head.loss_outputs & ~outputs]

    def note_not_deferred(self, reason: str, outputs: int) -> None:
        self._record.note_not_deferred(reason, output_names(outputs))
        for head in self._heads:
            if head.logit_outputs & outputs:
                self._record.note_not_chunked(f"its logits are not deferred: {reason}", head.name)

    def worth_deferring(self, outputs: int, inputs: Sequence[Any]) -> int:
        """Those among them that the forward would leave out, if nobody read any."""
        found = self._split(outputs, inputs)
        if not found or (found[1].outputs in self._compiled and not self._compiled[found[1].outputs]):
            return 0
        return found[1].outputs

    def without(self, outputs: int, inputs: Sequence[Any]) -> Form | None:
        """It may leave out only some of them."""
        if not (found := self._split(outputs, inputs)):
            return None
        split, tail = found
        if tail.outputs not in self._compiled and len(self._compiled) >= _MOST_TRUNKS:
            self.note_not_deferred("the outputs that are read keep changing", tail.outputs)
            self._compiled[tail.outputs] = None
        if tail.outputs not in self._compiled and logs.optional_compiles_allowed():
            kept = Scope((1 << self._count) - 1 & ~tail.outputs, 0)
            try:
                self._compiled[tail.outputs] = self._budget.attempt(
                    Role.TRUNK, kept, lambda: self._compiled.get(tail.outputs), lambda: self._build(split, tail, inputs)
                )
            except CannotTrace as cause:
                self._compiled[tail.outputs] = None
                self._record.fall_back(f"the forward computes outputs that nobody reads, because {cause}")
        return self._compiled.get(tail.outputs)

    def _split(self, outputs: int, inputs: Sequence[Any]) -> tuple[Split, Tail] | None:
        if not (costly := self.costly_among(outputs)):
            return None
        if self._probed and not self._splits.get(outputs) and self._size(inputs) >= _GROWTH * self._probed[1]:
            self._probed, self._splits = None, {key: found for key, found in self._splits.items() if found}
        if outputs not in self._splits and logs.optional_compiles_allowed():
            with COMPILE_LOCK:
                self._splits[outputs] = self._examine(outputs, costly, inputs)
        return self._splits.get(outputs)

    def _size(self, inputs: Sequence[Any]) -> int:
        return math.prod(max(1, each) for each in self._graph.symbols.read(inputs))

    def _examine(self, outputs: int, costly: int, inputs: Sequence[Any]) -> tuple[Split, Tail] | None:
        if not self._why_never:
            try:
                return self._weigh(outputs, inputs)
            except probe.CannotProbe as cause:
                self._why_never = str(cause)
            except Exception as error:
                if inductor.is_transient(error):
                    raise
                logs.log_failure(error)
                self._why_never = f"its graph could not be split: {records.summary(error)}"
                self._record.fall_back(f"the forward computes all its outputs, because {self._why_never}")
        self.note_not_deferred(self._why_never, costly)
        return None

    def _weigh(self, outputs: int, inputs: Sequence[Any]) -> tuple[Split, Tail] | None:
        graph, settings = self._graph, self._settings
        if self._probed is None:
            start, sizes = probe.Facts(settings.grad_enabled, settings.autocast), graph.symbols.read(inputs)
            facts = probe.probe(graph.module, inputs, graph.symbols.bind(sizes), start)
            self._probed = Dependencies(facts), self._size(inputs)
        split = self._with_most_heads(self._probed[0], outputs)
        if not split.deferred:
            return None
        tail = Tail(split, self._probed[0], graph, settings, inputs)
        if tail.why_not:
            self.note_not_deferred(tail.why_not, tail.outputs)
            return None
        return split, tail

    def _with_most_heads(self, nodes: Dependencies, outputs: int) -> Split:
        heads = []
        for head in self._heads_without(outputs):
            if head.is_differentiable and not head.loss_outputs & self._with_tangents:
                self._record.note_not_chunked("its loss gets no gradient", head.name)
            else:
                heads.append(head)
        while True:
            split = Split(self._graph.module, nodes, self._graph.symbols, outputs, heads)
            spared = list(filter(split.spares, heads))
            for head in heads:
                if head not in spared:
                    self._record.note_not_chunked("work that must stay in the forward needs its logits", head.name)
            for index, reason in split.refused.items():
                if not split.shortcuts >> index & 1:
                    self.note_not_deferred(reason, 1 << index)
            if spared == heads:
                return split
            heads = spared

    @property
    def _is_warm_start(self) -> bool:
        """Whether the whole region has run no backward yet. One that needs none always counts as warm."""
        return not any(plan.variants for plan in self._record.plans)

    def _holding_logits(self, heads: Sequence[Head], note: Note) -> list[Head]:
        """Under accumulation, a weight's early gradient would be a second one beside its `.grad`."""
        if self._is_warm_start:
            (chosen,) = note.read(1) or [0]
        else:
            added = {name for plan in self._record.plans for each in plan.variants for name in each.added_in_place}
            chosen = mask_of(number for number, head in enumerate(heads) if head.has_few_rows and head.name in added)
            note.write([chosen] if chosen else None)
        return [heads[number] for number in bits(chosen, len(heads))]

    def _build(self, split: Split, tail: Tail, inputs: Sequence[Any]) -> Form:
        note, mine, whole = self._note.on(f"without-{tail.outputs:x}"), self._record, self.whole.state
        module = split.trunk_module(self._settings, self._holding_logits(split.heads, note.on("holding")))
        if module is None:
            return Form(lambda *_: [None] * self._count, tail)
        name = f"the trunk of {mine.name}"
        record = RegionRecord(name, mine.source, inputs=mine.inputs, whole=mine, origin=mine.origin)
        sizes = note.on("sizes").sizes_to_trace_with(self._graph.symbols.read(inputs), self._is_warm_start)
        (shapes, _, examples), info = self._graph.examples(inputs, sizes), whole.info if whole else None
        with self._settings.compiling(shapes, "trunk"), self._settings.as_in_the_forward():
            run, plan = compile_region(
                module, examples, self._settings, self._options, record, Role.TRUNK, True, info, note
            )
        if plan and whole and not whole.info.first.traced.forward.same_rng_ops(plan.traced.forward):
            records.unregister(record)
            raise CannotTrace("its trunk would draw other random numbers than the whole region")
        return Form(run, tail, self._graph.check(shapes))
