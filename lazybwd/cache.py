"""The second-level cache: a plan's variants, by signature.

Readers take no lock. Writers hold the compile lock, and publish a variant only once it is whole. Nothing here is
stored on disk: a variant is made again from the plan's graph, and Inductor's own cache then supplies its code.
"""

from collections.abc import Sequence
from dataclasses import replace

from lazybwd._torch.aot import inductor
from lazybwd._torch.dynamo import logs
from lazybwd._torch.dynamo.settings import COMPILE_LOCK
from lazybwd._torch.eager import cudagraphs
from lazybwd.compiler import misses, variant
from lazybwd.compiler.plan import Plan
from lazybwd.compiler.variant import Call, Variant
from lazybwd.core.records import RegionRecord, summary
from lazybwd.core.signature import Signature


class VariantCache:
    def __init__(self, plan: Plan, record: RegionRecord, limit: int) -> None:
        self._plan, self._record, self._limit = plan, record, limit
        self._variants: tuple[Variant, ...] = ()
        self._failures: dict[Signature, str] = {}
        self._uncompiled: dict[Signature, Variant] = {}

    def serve(self, signature: Signature, call: Call) -> tuple[Variant, str | None]:
        """A variant for the signature, or for it once its tangents are copied; and why, if that is a fallback."""
        reserve = _reserve(signature)
        if not call.pruned.gradients and not call.pruned.graph.computes:
            return self._without_compiling(reserve, call), None
        if found := self._find(signature, call):
            return found, None
        with COMPILE_LOCK:
            failure = None
            for candidate in dict.fromkeys([signature, replace(signature, layouts=()), reserve]):
                found = self._find(candidate, call) or self._try(candidate, call)
                if found:
                    return found, failure and f"stock's backward runs, because a variant did not compile: {failure}"
                failure = failure or self._failures.get(candidate)
            if variant.needs_inductor(call.pruned.graph):
                return self._build(reserve, call), None
            reason = f"it did not compile: {failure}" if failure else f"max_variants={self._limit} is used up"
            if self._must_wait():
                reason = cudagraphs.NOT_WARMED_UP
            return self._without_compiling(reserve, call), f"a backward runs uncompiled, because {reason}"

    def has_room_for(self, signature: Signature) -> bool:
        if signature in self._failures or len(self._failures) >= self._limit:
            return False
        reserve = _reserve(signature)
        reserved = signature == reserve or any(each.signature == reserve for each in self._variants)
        return len(self._variants) < self._limit - (not reserved)

    def _must_wait(self) -> bool:
        """Stock compiles its one backward wherever it is first called. It never compiles a second inside a capture."""
        return bool(self._variants) and cudagraphs.is_capturing()

    def _find(self, signature: Signature, call: Call) -> Variant | None:
        for each in self._variants:
            if each.signature == signature and each.accepts(call.symbols_for(signature)):
                self._record.hits += 1
                return each
        return None

    def _try(self, signature: Signature, call: Call) -> Variant | None:
        if not self.has_room_for(signature) or self._must_wait():
            return None
        if self._variants:
            message = misses.against_closest(self._plan, self._record, signature, call, self._variants)
            logs.report_recompile(message)
        try:
            return self._build(signature, call)
        except Exception as error:
            if inductor.is_transient(error):
                raise
            logs.log_failure(error)
            failed: Sequence[Signature] = [signature] if signature.layouts else [signature, _reserve(signature)]
            self._failures.update(dict.fromkeys(failed, summary(error)))
            return None

    def _build(self, signature: Signature, call: Call) -> Variant:
        built = variant.build(self._plan, signature, call, self._plan.settings)
        misses.describe(self._plan, self._record, built, call)
        self._plan.record.variants.append(built.record)
        self._record.misses += 1
        self._variants += (built,)
        return built

    def _without_compiling(self, signature: Signature, call: Call) -> Variant:
        found = self._uncompiled.get(signature)
        if found is None:
            if len(self._uncompiled) >= self._limit:
                self._uncompiled.clear()
            found = self._uncompiled[signature] = variant.uncompiled(self._plan, signature, call)
        return found


def _reserve(signature: Signature) -> Signature:
    """The last place is kept for this: with its tangents copied, it serves the call at any layout, retained or not."""
    return replace(signature, layouts=(), donates=False)
