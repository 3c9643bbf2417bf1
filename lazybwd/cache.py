"""The second-level cache: a plan's variants by signature, and why a signature missed.

Readers take no lock. Writers hold the compile lock, and publish a variant only once it is complete. Nothing here is
stored on disk: a variant is made again from the plan's graph, and Inductor's own cache then supplies its code.

The last free place is reserved for the general variant, which serves any scope. While there is room, another is kept
for the scope's own dense variant, so that many layouts do not bring the work of unused outputs back.

A variant that adds into `.grad` is a twin of one that does not. Twins have as many places again, and are never needed.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from lazybwd._torch.aot import inductor
from lazybwd._torch.dynamo import logs
from lazybwd._torch.dynamo.settings import COMPILE_LOCK
from lazybwd._torch.eager import cudagraphs
from lazybwd.compiler import general, variant
from lazybwd.compiler.plan import Plan
from lazybwd.compiler.variant import Call, Variant
from lazybwd.core.records import PlanRecord, RegionRecord, summary
from lazybwd.core.signature import Signature, bits


class VariantCache:
    def __init__(
        self, plan: Plan, record: RegionRecord, plan_record: PlanRecord, limit: int, may_compile: bool
    ) -> None:
        self._may_compile = may_compile
        self._plan, self._record, self._plan_record, self._limit = plan, record, plan_record, limit
        self._variants: tuple[Variant, ...] = ()
        self._failures: dict[Signature, str] = {}
        self._uncompiled: dict[Signature, Variant] = {}
        self.general = general.signature_of(plan)
        self._scopes = set() if self.general.masked else {(self.general.defined_tangents, self.general.needed_grads)}
        """The tangents and gradients that have a variant of their own, or a place for one."""
        self._is_full = limit == 1
        """Whether there is no room for another scope."""

    def is_left_to_general(self, defined_tangents: int, gradients: int) -> bool:
        """Whether this scope has no variant of its own, and will never get one."""
        return self._is_full and (defined_tangents, gradients) not in self._scopes

    def serve(self, signature: Signature, call: Call) -> tuple[Variant | None, str | None]:
        """A variant for the signature, or for it once its tangents are copied; and why, if that is a fallback."""
        if not call.pruned.gradients and not call.pruned.graph.computes:
            return self._without_compiling(_dense(signature), call), None
        if found := self._find(signature, call):
            return found, None
        with COMPILE_LOCK:
            failure = None
            for candidate in _candidates(signature):
                found = self._find(candidate, call) or self._try(candidate, call)
                if found:
                    return found, failure and f"stock's backward runs, because a variant did not compile: {failure}"
                failure = failure or self._failures.get(candidate)
            return None, failure

    def serve_staged(self, signature: Signature, call: Call) -> tuple[Variant | None, str | None]:
        """As `serve`. One in a single piece can always take its place, so it compiles only where that is allowed."""
        if self._variants and not logs.optional_compiles_allowed():
            found, failure = next(filter(None, (self._find(each, call) for each in _candidates(signature))), None), None
            reason = "compiling was not allowed"
        else:
            found, failure = self.serve(signature, call)
            reason = f"its stages did not compile: {failure}" if failure else f"max_variants={self._limit} is used up"
        if found is None:
            self._record.note_not_staged(reason)
        return found, failure if found or not failure else f"a backward runs in one piece, because {reason}"

    def last_resort(self, signature: Signature, call: Call) -> tuple[Variant, str | None]:
        """For a backward that neither a variant of its own nor the general one serves."""
        with COMPILE_LOCK:
            if variant.needs_inductor(call.pruned.graph):
                return self._find(_dense(signature), call) or self._build(_dense(signature), call), None
            failure = next(filter(None, map(self._failures.get, [*_candidates(signature), self.general])), None)
            reason = f"it did not compile: {failure}" if failure else f"max_variants={self._limit} is used up"
            if self._must_wait():
                reason = cudagraphs.NOT_WARMED_UP
            return self._without_compiling(_dense(signature), call), f"a backward runs uncompiled, because {reason}"

    def has_room_for(self, signature: Signature) -> bool:
        if not self._may_compile or signature in self._failures or len(self._failures) >= self._limit:
            return False
        reserved = {self.general, _dense(signature)} - {signature, *(each.signature for each in self._variants)}
        return len(self._variants) + len(reserved) < self._limit

    def _must_wait(self) -> bool:
        """Inside a user's CUDA graph capture only the first variant is compiled, as stock's one backward would be."""
        return bool(self._variants) and cudagraphs.is_capturing()

    def _find(self, signature: Signature, call: Call) -> Variant | None:
        for each in self._variants:
            if each.signature == signature and each.accepts(call.symbols_for(signature)):
                self._record.count(hits=1)
                return each
        return None

    def _try(self, signature: Signature, call: Call) -> Variant | None:
        if not self.has_room_for(signature) or self._must_wait():
            return None
        if self._variants:
            logs.report_recompile(self._explain_miss(signature, call))
        try:
            return self._build(signature, call)
        except Exception as error:
            if inductor.is_transient(error):
                raise
            logs.log_failure(error)
            failed: Sequence[Signature] = [signature] if signature.layouts else [signature, _dense(signature)]
            self._failures.update(dict.fromkeys(failed, summary(error)))
            return None

    def _build(self, signature: Signature, call: Call) -> Variant:
        built = variant.build(self._plan, signature, call, self._plan.settings)
        self._record.add_variant(self._plan_record, built.record)
        self._variants += (built,)
        if not signature.masked:
            self._scopes.add((signature.defined_tangents, signature.needed_grads))
        reserved = all(each.signature != self.general for each in self._variants)
        self._is_full = len(self._variants) + reserved >= self._limit
        return built

    def _without_compiling(self, signature: Signature, call: Call) -> Variant:
        found = self._uncompiled.get(signature)
        if found is None:
            if len(self._uncompiled) >= self._limit:
                self._uncompiled.clear()
            found = self._uncompiled[signature] = variant.uncompiled(self._plan, signature, call)
        return found

    def _explain_miss(self, signature: Signature, call: Call) -> str:
        plan, closest = self._plan, min(self._variants, key=lambda each: len(signature.differences(each.signature)))
        differences = signature.differences(closest.signature) or ["the sizes that it assumes"]
        lines = [
            f"lazybwd compiles another backward for {self._record.name} ({self._record.source}).",
            f"It differs from the closest earlier one in {', '.join(dict.fromkeys(differences))}.",
        ]
        names = (self._record.in_users_words(slot.name(plan.input_names)) for slot in plan.traced.slots)
        tangents = {arg: f"the tangent of {name}" for name, parts in zip(names, plan.args.parts) for arg in parts}
        for arg in sorted({*closest.shapes, *call.shapes}):
            expected, actual = closest.shapes.get(arg), call.shapes.get(arg)
            if expected != actual:
                name = tangents.get(arg, f"saved tensor {arg}")
                lines.append(f"  {name}: expected {_shape(expected)}, actual {_shape(actual)}")
        return "\n".join(lines)


class TwinCache:
    """A plan's variants that add into `.grad`."""

    def __init__(self, plan: Plan, record: RegionRecord, plan_record: PlanRecord, limit: int) -> None:
        self._plan, self._record, self._plan_record, self._limit = plan, record, plan_record, limit
        self._twins: tuple[Variant, ...] = ()
        self._seen: deque[Signature] = deque(maxlen=limit)
        self._failure: str | None = None

    def serve(self, plain: Variant, added: int, call: Call) -> tuple[Variant, bool]:
        """What adds the most of those gradients and no others, and whether the next such call should get the same.

        A variant's first twin is compiled at once, since the step may not fit in memory without it. Another is compiled
        when it is asked for a second time.
        """
        wanted, symbols = replace(plain.signature, added=added), call.symbols_for(plain.signature)
        with COMPILE_LOCK:
            twins = [t for t in self._twins if replace(t.signature, added=0) == plain.signature and t.accepts(symbols)]
            usable = [plain, *(twin for twin in twins if not twin.signature.added & ~added)]
            best = max(usable, key=lambda each: each.signature.added.bit_count())
            if best.signature == wanted:
                return best, True
            if self._failure or len(self._twins) >= self._limit:
                reason, is_final = self._failure or f"max_variants={self._limit} is used up", True
            elif not logs.optional_compiles_allowed():
                reason, is_final = "compiling was not allowed", False
            elif twins and wanted not in self._seen:
                self._seen.append(wanted)
                reason, is_final = "a single backward is not worth a compile", False
            else:
                return self._build(wanted, call) or best, True
        names = self._plan.input_names
        self._record.note_not_added(reason, (names[i] for i in bits(added & ~best.signature.added, len(names))))
        return best, is_final

    def _build(self, signature: Signature, call: Call) -> Variant | None:
        region = f"{self._record.name} ({self._record.source})"
        logs.report_recompile(f"lazybwd compiles a backward for {region} that adds into .grad.")
        try:
            built = variant.build(self._plan, signature, call, self._plan.settings)
        except Exception as error:
            if inductor.is_transient(error):
                raise
            logs.log_failure(error)
            self._failure = f"the backward that would add them did not compile: {summary(error)}"
            self._record.fall_back(f"autograd adds the gradients to .grad, because {self._failure}")
            return None
        self._record.add_variant(self._plan_record, built.record)
        self._twins += (built,)
        return built


def _shape(shape: tuple[tuple[int, ...], tuple[int, ...]] | None) -> str:
    return "none" if shape is None else f"size {shape[0]} and stride {shape[1]}"


def _candidates(signature: Signature) -> list[Signature]:
    """What can serve it, the best first."""
    return list(dict.fromkeys([signature, replace(signature, layouts=()), _dense(signature)]))


def _dense(signature: Signature) -> Signature:
    """It does not donate. With the tangents copied, it serves any call of its scope."""
    return replace(signature, layouts=(), donates=False)
