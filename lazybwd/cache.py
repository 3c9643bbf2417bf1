"""The second-level cache: a plan's variants by signature, and why a signature missed.

Readers take no lock. Writers hold the compile lock, and publish a variant only once it is complete. Nothing here is
stored on disk: a variant is made again from the plan's graph, and Inductor's own cache then supplies its code.

The last free place is reserved for the general variant, which serves any scope. While there is room, another is kept
for the scope's own dense variant, so that many layouts do not bring the work of unused outputs back.

Accumulating variants, which add into `.grad`, are counted apart against the same limit. They are optional, since the
plain variant of the same signature can take their place.
"""

from collections import deque
from dataclasses import replace

from lazybwd._torch.dynamo import logs
from lazybwd._torch.dynamo.settings import COMPILE_LOCK
from lazybwd._torch.eager import cudagraphs
from lazybwd.compiler import general, variant
from lazybwd.compiler.plan import Plan
from lazybwd.compiler.variant import Call, Ints, Variant
from lazybwd.core.failures import Failure, attempt
from lazybwd.core.records import Feature, PlanRecord, RegionRecord
from lazybwd.core.signature import Signature
from lazybwd.core.values import InputMask, TangentMask, bits

_NOT_ALLOWED = "compiling was not allowed"
_NOT_ADDING = "the backward that would add them did not compile: {}"


class VariantCache:
    def __init__(self, plan: Plan, record: RegionRecord, plan_record: PlanRecord, limit: int, compiles: bool) -> None:
        self._plan, self._record, self._plan_record = plan, record, plan_record
        self._limit, self._may_compile = limit, compiles
        self._used_up = f"max_variants={limit} is used up"
        self._variants: tuple[Variant, ...] = ()
        self._failures: dict[Signature, str] = {}
        self._uncompiled: dict[Signature, Variant] = {}
        self._asked_once: deque[Signature] = deque(maxlen=limit)
        self.general = general.signature_of(plan)
        self._scopes = set() if self.general.masked else {(self.general.defined_tangents, self.general.needed_grads)}
        """The tangents and gradients that have a variant of their own, or a place for one."""
        self._is_full = limit == 1
        """Whether there is no room for another scope."""

    def is_left_to_general(self, defined_tangents: TangentMask, gradients: InputMask) -> bool:
        """Whether this scope has no variant of its own, and will never get one."""
        return self._is_full and (defined_tangents, gradients) not in self._scopes

    def serve(self, signature: Signature, call: Call) -> tuple[Variant | None, str | None]:
        """A variant for the signature, which may need the tangents copied, and the reason if that is a fallback."""
        if not call.pruned.gradients and not call.pruned.graph.computes:
            return self._without_compiling(_dense(signature), call), None
        if found := self._find(signature, call):
            return found, None
        with COMPILE_LOCK:
            failure = None
            for candidate in _candidates(signature):
                found = self._find(candidate, call) or self._build_if_room(candidate, call)
                if found:
                    return found, failure and f"stock's backward runs, because a variant did not compile: {failure}"
                failure = failure or self._failures.get(candidate)
            return None, failure

    def serve_staged(self, signature: Signature, call: Call) -> tuple[Variant | None, str | None]:
        """As `serve`. A backward can always run in one piece, so compiling its stages is optional."""
        if self._variants and not logs.optional_compiles_allowed():
            existing = (self._find(candidate, call) for candidate in _candidates(signature))
            found, failure, reason = next(filter(None, existing), None), None, _NOT_ALLOWED
        else:
            found, failure = self.serve(signature, call)
            reason = f"its stages did not compile: {failure}" if failure else self._used_up
        if found is None:
            self._record.why_not(Feature.STAGES, reason)
        return found, failure if found or not failure else f"a backward runs in one piece, because {reason}"

    def serve_adding(self, plain: Variant, addable: InputMask, call: Call) -> tuple[Variant, bool]:
        """The variant that adds the most of `addable` and no more, and whether the next such call should get it too.

        The first accumulating variant for `plain` is compiled at once, since the step may not fit in memory without it.
        A later one is compiled when it is asked for a second time.
        """
        wanted, symbols = replace(plain.signature, added=addable), call.symbols_for(plain.signature)
        with COMPILE_LOCK:
            adding = [built for built in self._variants if built.signature.added]
            alike = [built for built in adding if replace(built.signature, added=addable) == wanted]
            alike = [built for built in alike if built.accepts(symbols)]
            usable = [plain, *(built for built in alike if not built.signature.added & ~addable)]
            best = max(usable, key=lambda built: built.signature.added.bit_count())
            if best.signature == wanted:
                return best, True
            failure = next((why for signature, why in self._failures.items() if signature.added), None)
            if failure or len(adding) >= self._limit:
                reason, is_final = _NOT_ADDING.format(failure) if failure else self._used_up, True
            elif not logs.optional_compiles_allowed():
                reason, is_final = _NOT_ALLOWED, False
            elif alike and wanted not in self._asked_once:
                self._asked_once.append(wanted)
                reason, is_final = "a single backward is not worth a compile", False
            else:
                logs.report_recompile(f"lazybwd compiles a backward for {self._record.title} that adds into .grad.")
                if not (found := self._attempt(wanted, call)):
                    why = _NOT_ADDING.format(self._failures[wanted])
                    self._record.fall_back(f"autograd adds the gradients to .grad, because {why}")
                return found or best, True
        names = self._plan.input_names
        left = bits(addable & ~best.signature.added, len(names))
        self._record.why_not(Feature.ACCUMULATION, reason, (names[index] for index in left))
        return best, is_final

    def last_resort(self, signature: Signature, call: Call) -> tuple[Variant, str | None]:
        """For a backward that neither a variant of its own nor the general one serves."""
        with COMPILE_LOCK:
            if variant.needs_inductor(call.pruned.graph):
                return self._find(_dense(signature), call) or self._build(_dense(signature), call), None
            failure = next(filter(None, map(self._failures.get, [*_candidates(signature), self.general])), None)
            reason = f"it did not compile: {failure}" if failure else self._used_up
            if self._must_wait():
                reason = cudagraphs.NOT_WARMED_UP
            return self._without_compiling(_dense(signature), call), f"a backward runs uncompiled, because {reason}"

    def has_room_for(self, signature: Signature) -> bool:
        """Whether a plain variant may be compiled for the signature."""
        failures = [failed for failed in self._failures if not failed.added]
        if not self._may_compile or signature in failures or len(failures) >= self._limit:
            return False
        taken = [built.signature for built in self._plain]
        reserved = {self.general, _dense(signature)} - {signature, *taken}
        return len(taken) + len(reserved) < self._limit

    @property
    def _plain(self) -> list[Variant]:
        """The variants that add into no `.grad`."""
        return [built for built in self._variants if not built.signature.added]

    def _must_wait(self) -> bool:
        """Inside a user's CUDA graph capture only the first variant is compiled, as stock's one backward would be."""
        return bool(self._variants) and cudagraphs.is_capturing()

    def _find(self, signature: Signature, call: Call) -> Variant | None:
        for built in self._variants:
            if built.signature == signature and built.accepts(call.symbols_for(signature)):
                self._record.count("hits")
                return built
        return None

    def _build_if_room(self, signature: Signature, call: Call) -> Variant | None:
        if not self.has_room_for(signature) or self._must_wait():
            return None
        if self._variants:
            logs.report_recompile(self._explain_miss(signature, call))
        return self._attempt(signature, call)

    def _attempt(self, signature: Signature, call: Call) -> Variant | None:
        built = attempt(lambda: self._build(signature, call))
        if not isinstance(built, Failure):
            return built
        self._failures[signature] = str(built)
        if not (signature.layouts or signature.rows):  # Donating alone is not what makes a compile fail.
            self._failures[_dense(signature)] = str(built)
        return None

    def _build(self, signature: Signature, call: Call) -> Variant:
        with self._record.timing_a_compile():
            built = variant.build(self._plan, signature, call, self._plan.settings)
        self._record.add_variant(self._plan_record, built.record)
        self._variants += (built,)
        if not (signature.masked or signature.added):
            self._scopes.add((signature.defined_tangents, signature.needed_grads))
        taken = [plain.signature for plain in self._plain]
        self._is_full = len(taken) + (self.general not in taken) >= self._limit
        return built

    def _without_compiling(self, signature: Signature, call: Call) -> Variant:
        found = self._uncompiled.get(signature)
        if found is None:
            if len(self._uncompiled) >= self._limit:
                self._uncompiled.clear()
            found = self._uncompiled[signature] = variant.uncompiled(self._plan, signature, call)
        return found

    def _explain_miss(self, signature: Signature, call: Call) -> str:
        plan, closest = self._plan, min(self._plain, key=lambda built: len(signature.differences(built.signature)))
        differences = signature.differences(closest.signature) or ["the sizes that it assumes"]
        lines = [
            f"lazybwd compiles another backward for {self._record.title}.",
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


def _shape(shape: tuple[Ints, Ints] | None) -> str:
    return "none" if shape is None else "size {} and stride {}".format(*shape)


def _candidates(signature: Signature) -> list[Signature]:
    """The signatures whose variants can serve this one, the best first."""
    return list(dict.fromkeys([signature, replace(signature, layouts=()), _dense(signature)]))


def _dense(signature: Signature) -> Signature:
    """The signature that serves any call of its scope: it takes copied tangents, runs every row and never donates."""
    return replace(signature, layouts=(), donates=False, rows=None)
