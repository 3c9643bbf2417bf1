"""A region's compiles after its first: each is announced, bounded in number, and not retried if it fails."""

import enum
from collections import Counter
from collections.abc import Callable
from typing import TypeVar

from lazybwd._torch.dynamo import logs
from lazybwd._torch.dynamo.settings import COMPILE_LOCK
from lazybwd._torch.eager import cudagraphs, subclasses
from lazybwd.compiler.region_graph import CannotTrace
from lazybwd.core import failures
from lazybwd.core.failures import Failure
from lazybwd.core.records import RegionRecord
from lazybwd.core.signature import Scope

LIMIT = 8
"""Attempts for each role."""

T = TypeVar("T")


class Role(enum.Enum):
    """What is compiled. The value is its name in logs and reports."""

    REGION = "region"
    PLAN = "plan"
    DERIVATIVE = "derivative"
    RESIDUAL_FORWARD = "forward with residuals"
    RESIDUAL_DERIVATIVE = "derivative of residuals"


class CompileBudget:
    def __init__(self, record: RegionRecord, full_scope: Scope) -> None:
        self._record, self._full_scope = record, full_scope
        self._attempts = Counter([Role.PLAN])
        self._failures: dict[tuple[Role, Scope], str] = {}

    def attempt(self, role: Role, scope: Scope, find: Callable[[], T | None], build: Callable[[], T]) -> T:
        """What another thread has just built, or else `build()`. Raises CannotTrace if that fails, now or before."""
        if not all(subclasses.is_traceable(type_) for _, type_ in scope.tangent_types):
            raise CannotTrace("a tangent is of a kind that PyTorch cannot trace")
        with COMPILE_LOCK:
            if found := find():
                return found
            if (role, scope) in self._failures:
                raise CannotTrace(self._failures[role, scope])
            if cudagraphs.is_capturing():
                raise CannotTrace(cudagraphs.NOT_WARMED_UP)
            if self._attempts[role] >= LIMIT:
                raise CannotTrace(f"the region has used up its {LIMIT} compiles of a {role.value}")
            serves = scope.describe(self._full_scope)
            logs.report_recompile(f"lazybwd compiles a {role.value} for {self._record.title}: {serves}.")
            built = failures.attempt(build)
            self._attempts[role] += 1
            if not isinstance(built, Failure):
                return built
            is_expected = isinstance(built.error, CannotTrace)
            self._failures[role, scope] = str(built.error) if is_expected else f"a {role.value} failed: {built}"
            raise CannotTrace(self._failures[role, scope]) from built.error
