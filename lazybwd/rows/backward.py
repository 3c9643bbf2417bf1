"""Skips rows in a backward whose forward ran them all, from the zero rows of the tangents that have arrived."""

import functools
from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from lazybwd._torch.dynamo import logs
from lazybwd._torch.dynamo.settings import COMPILE_LOCK
from lazybwd._torch.eager import cudagraphs, engine
from lazybwd._torch.fx.symbols import new_symbol
from lazybwd.compiler.plan import Plan
from lazybwd.core.costs import rows_spared
from lazybwd.core.failures import Failure, attempt
from lazybwd.core.records import Feature, RegionRecord
from lazybwd.core.signature import ArgIndex, Scope
from lazybwd.core.values import AutogradNode, Expr, Tangents
from lazybwd.dispatch import LiveRows
from lazybwd.forward.state import ForwardState
from lazybwd.graph.specs import SpecGraph, TensorSpec, spec
from lazybwd.logits.chunked.counting import is_queued
from lazybwd.passes import build
from lazybwd.passes.build import Draft
from lazybwd.rows import calls, packing
from lazybwd.rows.analysis import causes, formulas
from lazybwd.rows.analysis.facts import Facts, hint_of
from lazybwd.rows.analysis.layout import Layout, layout_of
from lazybwd.rows.analysis.liveness import Liveness
from lazybwd.rows.emitter import Emitter, Indices
from lazybwd.rows.habit import Habit
from lazybwd.rows.joint import Findings
from lazybwd.rows.prelude import Probe

LEAST_SPARED = 0.12
"""The part of the work that a batch must spare, to pay for gathering the saved activations."""
_SCOPES = 8
"""How many scopes of a region are analysed."""
_HAS_WAITED = object()
"""A key of the engine's memo, which all regions share for one backward."""


@dataclass(frozen=True, eq=False)
class Packed:
    """The `rows` of a signature: its pruned backward, packed on the sets that one probe finds."""

    backward: SpecGraph


def pack(draft: Draft) -> None:
    """The first pass."""
    if isinstance(draft.signature.rows, Packed):
        draft.backward.become(draft.signature.rows.backward)


def _pack(backward: SpecGraph, liveness: Liveness, layout: Layout) -> None:
    """The graph takes a symbol for each set after its other symbols, and the indices after its other inputs."""
    graph, nodes, sets = backward.graph, list(backward.graph.nodes), list[Indices]()
    emit = Emitter(graph, dict(zip(backward.symbols, backward.inputs)))
    first_tensor, first_call = backward.inputs[len(backward.symbols)], backward.inputs[-1].next
    for number, found in enumerate(layout.sets):
        count, parts = new_symbol(f"rows_{number}"), []
        with graph.inserting_before(first_tensor):
            emit.add_symbol(count, build.symbol_input(graph, str(count), count))
        for name, length in ("rows", count), ("places", formulas.product(found.rows.shape)):
            with graph.inserting_before(first_call):
                parts.append(graph.placeholder(f"live_{name}_{number}"))
            parts[-1].meta.update(spec=TensorSpec((length,), (1,), 0, torch.int64, spec(found.example).device), arg=-1)
        sets.append(Indices(count, *parts))
    packing.pack(nodes, liveness, layout, emit, sets)


class _Watch(NamedTuple):
    packed: Packed
    probe: Probe
    reads: list[ArgIndex]
    """The arguments of the plan's backward that the probe takes."""
    shares: list[float]
    habit: Habit
    has_run: set[bool]
    """Whether a packed backward has run, and whether a dense one has."""


class BackwardRows:
    """One region's choice, for each backward, between the variant that skips rows and the one that does not."""

    @staticmethod
    def of(findings: Findings | None, record: RegionRecord) -> "BackwardRows | None":
        return BackwardRows(record, bool(findings.again.packs)) if findings and findings.again.may_pack else None

    def __init__(self, record: RegionRecord, is_packed: bool) -> None:
        """`is_packed` says that the forward skips rows already."""
        self._record, self._is_packed = record, is_packed
        self._watches: dict[tuple[Plan, Scope], _Watch | None] = {}

    def find(self, ctx: AutogradNode, forward: ForwardState, scope: Scope, tangents: Tangents) -> LiveRows | None:
        plan, symbols = forward.dispatcher.plan, forward.metadata.symbols
        if scope.hooked:
            plan = forward.dispatcher.with_hooked(scope.hooked).plan
        if (plan, scope) not in self._watches:
            if len(self._watches) >= _SCOPES or not logs.optional_compiles_allowed():
                return None
            self._watches[plan, scope] = self._watch(plan, scope, symbols)
        watch = self._watches[plan, scope]
        if not (watch and self._may_wait(tangents) and watch.habit.looks()):
            return None
        saved = forward.peek_at(ctx, plan.args.saved_among(watch.reads))
        values = dict(zip(plan.args.scalars, forward.metadata.scalars)) | dict(zip(plan.args.tangents, tangents))
        values |= zip((arg for arg in watch.reads if arg in plan.args.saved), saved)
        masks = watch.probe.masks(symbols, [values[arg] for arg in watch.reads])
        if is_queued(masks[0]):
            engine.backward_memo()[_HAS_WAITED] = True
        spared = rows_spared(watch.shares, counts := calls.count(masks))
        watch.habit.note(packs := spared >= LEAST_SPARED)
        if packs not in watch.has_run and watch.has_run:
            # An odd batch without padding is not worth a compile, since the packed variant serves it too.
            packs ^= not (logs.optional_compiles_allowed() and (packs or watch.habit.is_dense))
        watch.has_run.add(packs)
        if not packs:
            return None
        on_run = functools.partial(self._record.count_rows, counts, watch.shares, in_forward=False)
        return LiveRows(watch.packed, tuple(live for live, _ in counts), calls.indices(masks, counts), on_run)

    def _may_wait(self, tangents: Tangents) -> bool:
        """Each wait empties the device's queue, so only the first region of a backward gets one."""
        if not any(tangent is not None and is_queued(tangent) for tangent in tangents):
            return True
        if _HAS_WAITED in engine.backward_memo():
            self._record.why_not(Feature.DEAD_ROWS, "a backward waits for the device only once", ["the backward"])
        return not (cudagraphs.is_capturing() or _HAS_WAITED in engine.backward_memo())

    def _watch(self, plan: Plan, scope: Scope, symbols: tuple[int, ...]) -> _Watch | None:
        backward = plan.pruned(scope.defined_tangents, scope.needed_grads).graph
        if not (plan.args.plain and plan.traced.flat) or backward.has_effects or scope.tangent_types:
            return None
        with COMPILE_LOCK, self._record.timing_a_compile():
            watch = attempt(lambda: self._analyse(backward.copy(), plan.args.symbols.bind(symbols), plan.args.tangents))
        if isinstance(watch, Failure):
            self._record.fall_back(f"a backward runs every row, because the analysis of its rows failed: {watch}")
            return None
        return watch

    def _analyse(self, backward: SpecGraph, sizes: Mapping[Expr, int], tangent_args: Container[int]) -> _Watch | None:
        tangents = {node for node in backward.inputs if node.meta["arg"] in tangent_args}
        # A value without a hint is one that a pass has made, such as the copy of a mask.
        hinted = ((node, hint_of(node)) for node in backward.inputs if node not in tangents)
        batch = [node for node, hint in hinted if not hint or hint.is_from_the_batch]
        liveness = Liveness(Facts(backward.graph, sizes, tangents, batch, at_hand=True))
        layout = layout_of(liveness)
        if why := not self._is_packed and causes.why_dense(liveness, layout):
            self._record.why_not(Feature.DEAD_ROWS, why, ["the backward"])
        blocks, shares = [found.rows for found in layout.sets], [found.share for found in layout.sets]
        if sum(shares) < LEAST_SPARED:
            return None
        probe = Probe.of(liveness.facts, blocks, spec(layout.sets[0].example).device, backward.attributes)
        reads = [backward.inputs[index].meta["arg"] for index in probe.reads]
        _pack(backward, liveness, layout)
        return _Watch(Packed(backward), probe, reads, shares, Habit(), set())
