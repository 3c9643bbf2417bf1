"""`explain()`: what lazybwd did for each region, whether that helped, and what never reached it."""

import sys
from dataclasses import dataclass
from typing import Any

from lazybwd.core.records import RegionRecord, all_records
from lazybwd.frontend import report_text
from lazybwd.frontend.region_data import region_data
from lazybwd.frontend.steady_step import steady_step
from lazybwd.frontend.wording import count

_HOW_TO_COMPILE = "Compile with backend='lazybwd' or after lazybwd.enable(), and call the result."


@dataclass(frozen=True, repr=False)
class Report:
    """Print it, or read its attributes, which `json.dumps` accepts."""

    regions: list[dict[str, Any]]
    step: dict[str, Any] | None
    """Estimates for one steady step, or None if nothing has run."""
    not_compiled: list[dict[str, Any]]
    """Skipped frames, graph breaks and recompiles: one entry for each cause."""

    @property
    def helped(self) -> bool:
        """Whether a steady step takes measurably less work or memory than in stock, or stock refuses a backward."""
        return bool(self.step and self.step["measurable"]) or any(region["beyond_stock"] for region in self.regions)

    def __str__(self) -> str:
        return report_text.text(self.regions, self.step, self.not_compiled, self.helped)

    __repr__ = __str__


def explain(compiled: Any = None) -> Report:
    """A report on one result of `torch.compile`, or on everything compiled since `torch.compiler.reset()`."""
    records = [each for each in all_records() if _belongs(each.origin, compiled)]
    step, shares = _estimates(records)
    regions = [region_data(record, share) for record, share in zip(records, shares)]
    return Report(regions, step, _not_compiled(compiled, bool(records)))


def _belongs(origin: Any, compiled: Any) -> bool:
    return compiled is None or origin is None or origin.belongs_to(compiled)


def _estimates(records: list[RegionRecord]) -> tuple[dict[str, Any] | None, list[dict[str, Any] | None]]:
    """For the step, and for each region's part in it."""
    by_activity = {record.activity: record for record in records}
    passes = steady_step(list(by_activity))
    if not passes:
        return None, [None] * len(records)
    from lazybwd.frontend.estimate import estimate  # It imports PyTorch, which `import lazybwd` must not.

    return estimate(passes, by_activity), [estimate(passes, {each.activity: each}) for each in records]


def _not_compiled(compiled: Any, has_regions: bool) -> list[dict[str, Any]]:
    backend = sys.modules.get("lazybwd.backend")  # The first `torch.compile` that names lazybwd imports it.
    if backend is None:
        return [_note("nothing", "No torch.compile in this process has used lazybwd", _HOW_TO_COMPILE)]
    if backend.attempts is None:
        return [_note("unknown", backend.why_no_attempts, "TORCH_LOGS=graph_breaks,recompiles shows what is missing.")]
    from lazybwd.frontend.not_compiled import not_compiled

    attempts = [each for each in backend.attempts.all() if _belongs(each.origin, compiled)]
    found = not_compiled(attempts)
    if failure := backend.attempts.failure:
        found.append(_note("unknown", failure, "TORCH_LOGS=graph_breaks,recompiles shows what is missing."))
    return found if found or has_regions else [_note("nothing", *_why_nothing(compiled, backend.attempts, attempts))]


def _why_nothing(compiled: Any, every: Any, attempts: list[Any]) -> tuple[str, str]:
    """The reason and the advice, where Dynamo has neither made a graph nor failed to."""
    from lazybwd._torch.dynamo import origins
    from lazybwd._torch.dynamo.attempts import why_dynamo_is_off

    if reason := why_dynamo_is_off():
        return f"Dynamo is switched off: {reason}", "Undo that, and run again."
    if attempts:
        return (
            "Dynamo found no tensor operation in the frames that it traced",
            "Compile the function or module that does the work. If that has only PyTorch's own modules and is "
            "wrapped, as by DDP, compile it before wrapping it.",
        )
    if compiled is not None and not any(map(every.is_our_backend, origins.backends_behind(compiled))):
        others = f"explain() without an argument covers {count(len(all_records()), 'region')}, such as a trainer's."
        return "This object was not compiled with lazybwd", others if all_records() else _HOW_TO_COMPILE
    if compiled is None and not every.was_named():
        return "No torch.compile since the last reset has used lazybwd", _HOW_TO_COMPILE
    return (
        "Dynamo has not traced it",
        "Call the result of torch.compile, not the original. Dynamo also passes over a module's methods other than "
        "forward, code under torch.compiler.disable or a dispatch mode, and code that it has given up on before.",
    )


def _note(kind: str, reason: str, advice: str) -> dict[str, Any]:
    return {"kind": kind, "source": "", "reason": reason, "functions": [], "count": 1, "advice": advice}
