"""Chooses between a region's dense form and its packed form, and compiles the other one if the loop changes."""

from collections.abc import Callable
from dataclasses import replace

import torch

from lazybwd._torch.dynamo import frame, logs
from lazybwd._torch.dynamo.settings import COMPILE_LOCK
from lazybwd._torch.eager import cudagraphs, engine, subclasses, thread_state
from lazybwd._torch.fx.symbols import hint
from lazybwd.compiler.region_graph import Captured, Check
from lazybwd.core.failures import Failure, attempt
from lazybwd.core.records import Feature, RegionRecord
from lazybwd.core.values import Run, Value, Values
from lazybwd.graph.work import matmul_products
from lazybwd.rows import calls
from lazybwd.rows.habit import Habit
from lazybwd.rows.joint import Findings, Packer

LEAST_PRODUCTS = 5 * 10**7
"""A forward with fewer multiplications than this would spend its gain on finding the rows."""
LEAST_PRODUCTS_ON_A_DEVICE = 10**11
"""The host is then the limit, and a wait for the device would idle it. This is an estimate, and was not timed."""

CompileForm = Callable[[Packer, Values], tuple[Run, Check]]


def packer_for(captured: Captured) -> Packer | None:
    """None if the region is left as it is. The record is told why, unless it is too small."""
    options, record, examples = captured.options, captured.record, captured.examples
    tensors = [value for value in examples if isinstance(value, torch.Tensor)]
    least = LEAST_PRODUCTS if all(tensor.is_cpu for tensor in tensors) else LEAST_PRODUCTS_ON_A_DEVICE
    is_large = matmul_products(captured.module) >= least
    if not (options.skip_rows and (is_large or options.skip_padding)):
        return None
    is_a_part, is_plain = frame.is_one_of_ddps_parts(examples), all(map(subclasses.is_described_by_strides, tensors))
    if options.skip_padding and (is_a_part or not is_plain):
        split = "DDP has split its graph. Set torch._dynamo.config.optimize_ddp = False"
        record.fall_back(f"skip_padding is ignored, because {split if is_a_part else 'it has tensor subclasses'}")
    if not is_plain:
        record.why_not(Feature.DEAD_ROWS, "it has tensor subclasses")
        return None
    if captured.settings.cudagraphs:
        record.why_not(Feature.DEAD_ROWS, "it runs as a CUDA graph, whose sizes are fixed")
    skip_padding, may_pack = options.skip_padding and not is_a_part, is_large and not captured.settings.cudagraphs
    if may_pack and not (is_a_part or cudagraphs.is_capturing()):  # DDP compiles its parts on fake tensors.
        return Packer(skip_padding, True, None, [hint(v) if isinstance(v, torch.SymInt) else v for v in examples])
    return Packer(skip_padding, may_pack) if skip_padding or may_pack else None


def in_forms(
    first: Run, findings: Findings | None, record: RegionRecord, compile_form: CompileForm | None = None
) -> Run:
    """What runs a region, given the form that was compiled first."""
    for why in filter(None, [findings.why_dense, findings.why_no_zeros] if findings else []):
        record.why_not(Feature.DEAD_ROWS, why, ["the forward"])
    return Forms(first, findings, record, compile_form) if findings and (findings.probe or findings.padding) else first


class Forms:
    """Runs a region in the form that its recent batches have called for. The packed form serves any batch."""

    def __init__(self, first: Run, findings: Findings, record: RegionRecord, compile_form: CompileForm | None) -> None:
        self._first, self._findings, self._record, self._compile_form = first, findings, record, compile_form
        self._habit, self._is_packed, self._padding = Habit(), bool(findings.again.packs), findings.padding
        self._other: tuple[Run, Check] | Failure | None = None

    def __call__(self, *inputs: Value) -> Values:
        findings, first_packs = self._findings, self._findings.again.packs
        if thread_state.is_on_fake_tensors():
            return self._first(*inputs)
        is_capturing = cudagraphs.is_capturing()
        if self._padding and not is_capturing:
            ((kept, total),), self._padding = findings.counts(self._padding, inputs), None
            self._record.note_padding(1 - kept / total)
        # A checkpoint's recomputation cannot tell which form ran, and must save the same.
        is_fixed = self._compile_form is None or findings.probe is None or engine.is_checkpointing()
        if not (is_fixed or self._is_packed or is_capturing) and self._habit.looks():
            self._is_packed = findings.pays(inputs)
            self._habit.note(self._is_packed)
        packs, run = first_packs if is_fixed else self._is_packed, self._first
        if packs != first_packs:
            packs, run = (packs, other) if (other := self._other_form(inputs)) else (first_packs, run)
        calls.latest.set([])
        outputs = run(*inputs)
        if packs and (counts := calls.latest.get()):  # The residual form of a region runs every row.
            self._record.count_rows(counts, findings.shares, in_forward=True)
            self._habit.note(findings.is_enough(counts))
            self._is_packed = not self._habit.is_dense
        return outputs

    def _other_form(self, inputs: Values) -> Run | None:
        with COMPILE_LOCK:
            if self._other is None and self._compile_form and logs.optional_compiles_allowed():
                other = replace(self._findings.again, packs=not self._findings.again.packs)
                how = "skips dead rows" if other.packs else "runs every row"
                logs.report_recompile(f"lazybwd compiles a forward for {self._record.title} that {how}.")
                self._other = attempt(lambda: self._compile_form(other, inputs))  # type: ignore[misc]
                if isinstance(self._other, Failure):
                    self._record.fall_back(f"it has no forward that {how}, because that failed: {self._other}")
        if self._other is None or isinstance(self._other, Failure):
            return None
        run, accepts = self._other
        return run if accepts(inputs) else None
