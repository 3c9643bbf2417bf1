"""A region's compiles after its first: each is announced, bounded in number, and not retried if it fails."""

from collections import Counter
from collections.abc import Callable
from typing import TypeVar

from lazybwd._torch.aot import inductor
from lazybwd._torch.aot.residuals import CannotCut
from lazybwd._torch.dynamo import logs
from lazybwd._torch.dynamo.settings import COMPILE_LOCK
from lazybwd._torch.eager import cudagraphs, subclasses
from lazybwd.compiler.region_graph import CannotTrace
from lazybwd.core.records import RegionRecord, summary
from lazybwd.core.signature import Scope

LIMIT = 8
"""Attempts of one kind: plans, or derivatives."""

T = TypeVar("T")


class Compiles:
    def __init__(self, record: RegionRecord, whole: Scope) -> None:
        self._record, self._whole = record, whole
        self._attempts: Counter[str] = Counter(plan=1)
        self._failures: dict[tuple[str, Scope], str] = {}

    def attempt(self, what: str, scope: Scope, find: Callable[[], T | None], build: Callable[[], T]) -> T:
        """What another thread has just built, or else `build()`. Raises CannotTrace if that fails, now or before."""
        if not all(subclasses.is_traceable(kind) for _, kind in scope.kinds):
            raise CannotTrace("a tangent is of a kind that PyTorch cannot trace")
        with COMPILE_LOCK:
            if found := find():
                return found
            if (what, scope) in self._failures:
                raise CannotTrace(self._failures[what, scope])
            if cudagraphs.is_capturing():
                raise CannotTrace(cudagraphs.NOT_WARMED_UP)
            if self._attempts[what] >= LIMIT:
                raise CannotTrace(f"the region has used up its {LIMIT} compiles of a {what}")
            record = self._record
            logs.report_recompile(
                f"lazybwd compiles a {what} for {record.name} ({record.source}): {scope.describe(self._whole)}."
            )
            try:
                built = build()
            except Exception as error:
                if inductor.is_transient(error):
                    raise
                logs.log_failure(error)
                expected = isinstance(error, (CannotTrace, CannotCut))
                self._failures[what, scope] = str(error) if expected else f"a {what} failed: {summary(error)}"
                self._attempts[what] += 1
                raise CannotTrace(self._failures[what, scope]) from error
            self._attempts[what] += 1
            return built
