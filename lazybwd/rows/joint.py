"""Packs the rows of a joint graph, so that its forward skips them too, and saves only the live ones."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from lazybwd._torch.aot.rewriting import Joint
from lazybwd._torch.eager import thread_state
from lazybwd._torch.fx.nodes import aten
from lazybwd.core.costs import rows_spared
from lazybwd.core.values import Expr, Values
from lazybwd.graph.specs import ScalarSpec, SymbolTable, TensorSpec, spec
from lazybwd.logits.chunked.counting import is_queued
from lazybwd.rows import calls, packing, prelude, zeroing
from lazybwd.rows.analysis import causes, padding
from lazybwd.rows.analysis.facts import Facts
from lazybwd.rows.analysis.layout import Layout, layout_of
from lazybwd.rows.analysis.liveness import Liveness
from lazybwd.rows.emitter import Emitter, Indices
from lazybwd.rows.prelude import Probe

LEAST_SPARED = 0.05
"""The part of the work that a batch must spare, to pay for the copies around attention."""
LEAST_SPARED_BESIDE_A_BACKWARD = 0.15
"""If a region returns every row, its backward may skip rows by itself, so most of the gain needs no packed forward."""
_NO_PADDING = "skip_padding has found no output whose rows an attention mask hides"


class Findings(NamedTuple):
    """What the analysis of a joint graph has found. It is stored with the compiled forward."""

    again: "Packer"
    """What rewrites any later trace of the region in the same way."""
    symbols: SymbolTable
    probe: Probe | None
    """It finds the live rows. None if no batch can have any dead ones."""
    shares: list[float]
    padding: Probe | None
    """It finds the rows of the outputs that `skip_padding` leaves."""
    why_dense: str | None
    why_no_zeros: str | None

    def counts(self, probe: Probe, inputs: Values) -> calls.Counts:
        return calls.count(probe.masks(self.symbols.read(inputs), [inputs[index] for index in probe.reads]))

    def is_enough(self, counts: calls.Counts) -> bool:
        least = LEAST_SPARED_BESIDE_A_BACKWARD if self.why_dense == causes.RETURNED else LEAST_SPARED
        return rows_spared(self.shares, counts) >= least

    def pays(self, inputs: Values) -> bool:
        return bool(self.probe and self.is_enough(self.counts(self.probe, inputs)))


@dataclass(frozen=True)
class Packer:
    """A rewrite of a region's joint graph. Its `repr` goes into the cache key."""

    skip_padding: bool
    may_pack: bool
    """Whether the region may ever skip rows, in a forward or a backward."""
    packs: bool | None = False
    """Whether this graph does. None leaves that to `batch`."""
    batch: Values = field(default=(), repr=False)
    """The inputs of the region's first call."""

    @property
    def changes_outputs(self) -> bool:
        return self.skip_padding

    def __call__(self, joint: Joint) -> Findings:
        symbols = SymbolTable([spec(node) for node in joint.inputs])
        liveness = _analysed(joint, symbols)
        shown = padding.shown_rows(liveness)
        padded, left = zeroing.padded_outputs(joint, shown), None
        if padded and self.skip_padding:
            with joint.adding_nodes() as first:
                zeroing.zero_padding(joint, liveness.facts, shown, _emitter(joint, symbols, first), first)
            liveness = _analysed(joint, symbols)
        elif padded and (mask := zeroing.mask_for(liveness.facts, max(padded), shown[max(padded)])):
            left = Probe.of(liveness.facts, mask[:1], spec(max(padded)).device, joint.attributes)
        unmet = _NO_PADDING if self.skip_padding and not padded else None
        if not self.may_pack:
            return Findings(self, symbols, None, [], None, None, unmet)
        liveness.leave_hints()
        layout = layout_of(liveness)
        blocks, shares = [found.rows for found in layout.sets], [found.share for found in layout.sets]
        findings = Findings(self, symbols, None, shares, left, causes.why_dense(liveness, layout), unmet)
        if layout.sets and self._may_pay(findings, like := spec(layout.sets[0].example)):
            findings = findings._replace(probe=Probe.of(liveness.facts, blocks, like.device, joint.attributes))
        findings = findings._replace(again=self._chosen(findings))
        if findings.again.packs:
            _pack(joint, symbols, liveness, layout)
        return findings

    def _may_pay(self, findings: Findings, like: TensorSpec) -> bool:
        """A block that returns every row still needs no keys for its padding, but that is not worth a wait in each."""
        if findings.why_dense != causes.RETURNED or self.skip_padding:
            return findings.is_enough([(0, 1)] * len(findings.shares))
        return not is_queued(like) and findings.is_enough([(1, 2)] * len(findings.shares))

    def _chosen(self, findings: Findings) -> "Packer":
        with thread_state.as_at_the_top():
            packs = findings.pays(self.batch) if self.packs is None else self.packs and findings.probe is not None
        return replace(self, packs=packs, batch=())

    def corrected(self, findings: Findings) -> "Packer | None":
        """A cache may hold the other choice, made for another run's batch, on which this run must not depend."""
        chosen = self._chosen(findings)
        return None if chosen == findings.again else chosen

    def depends_on_the_batch(self, findings: Findings) -> bool:
        return self.packs is None and findings.probe is not None


def _analysed(joint: Joint, symbols: SymbolTable) -> Liveness:
    sizes = {symbol: joint.usual_sizes[symbol] for symbol in symbols.symbols if symbol in joint.usual_sizes}
    batch = [node for node in joint.inputs if node not in joint.weights]
    return Liveness(Facts(joint.graph, sizes, set(joint.all_tangents), batch, at_hand=False))


def _emitter(joint: Joint, symbols: SymbolTable, first: torch.fx.Node) -> Emitter:
    found: dict[Expr, torch.fx.Node] = {}
    with joint.graph.inserting_before(first):
        for symbol, (index, attribute, dim) in symbols.places.items():
            found[symbol] = source = joint.inputs[index]
            if attribute:
                read = {"size": aten.sym_size.int, "stride": aten.sym_stride.int}.get(attribute)
                found[symbol] = joint.graph.call_function(
                    read or aten.sym_storage_offset.default, (source, dim)[: 1 + bool(read)]
                )
                found[symbol].meta["spec"] = ScalarSpec(symbol, int)
    return Emitter(joint.graph, found)


def _pack(joint: Joint, symbols: SymbolTable, liveness: Liveness, layout: Layout) -> None:
    nodes, device = list(joint.graph.nodes), spec(layout.sets[0].example).device
    with joint.adding_nodes() as first:
        emit = _emitter(joint, symbols, first)
        with joint.graph.inserting_before(first):
            masks = prelude.emit_masks(emit, liveness.facts, [found.rows for found in layout.sets], device, lambda n: n)
            listed, sets = emit.call(calls.LIST, (masks,), None), []
            counts = [joint.new_symbol() for _ in masks]
            lengths = [length for count, mask in zip(counts, masks) for length in (count, *spec(mask).size)]
            parts = emit.parts(listed, [TensorSpec((length,), (1,), 0, torch.int64, device) for length in lengths])
            for count, rows, places in zip(counts, parts[::2], parts[1::2]):
                emit.add_symbol(count, emit.call(aten.sym_size.int, (rows, 0), None))
                sets.append(Indices(count, rows, places))
        packing.pack(nodes, liveness, layout, emit, sets)
