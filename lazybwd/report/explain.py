"""`explain()`: what lazybwd did for each region, whether that helped, and what never reached it."""

import copy
import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lazybwd.core.failures import Failure
from lazybwd.core.records import INTERNAL, Feature, RegionRecord, all_records
from lazybwd.core.waits import WAITS
from lazybwd.report import summary
from lazybwd.report.steady_step import steady_step
from lazybwd.report.text import Data, cause, count, details, gains_of, joined

if TYPE_CHECKING:
    from lazybwd._torch.dynamo.attempts import Attempt, Attempts
    from lazybwd._torch.dynamo.origins import Origin

_HOW_TO_COMPILE = "Compile with backend='lazybwd' or after lazybwd.enable(), and call the result."
_WHAT_IS_MISSING = "TORCH_LOGS=graph_breaks,recompiles shows what is missing."
_followed: list["Attempts | Failure"] = []
"""What `tell_of_attempts` was given. Empty until the first `torch.compile` that names lazybwd."""


@dataclass(frozen=True, repr=False)
class Report(summary.Contents):
    """Print it, or read its attributes, which `json.dumps` accepts."""

    @property
    def helped(self) -> bool:
        """Whether a steady step takes measurably less work or memory than in stock, or stock refuses a backward."""
        return bool(self.step and self.step["measurable"]) or any(region["beyond_stock"] for region in self.regions)

    def details(self) -> str:
        """The whole report, with every cause and every region."""
        parts = details(self.regions, self.step, self.not_compiled)
        return joined([summary.verdict(self), summary.best_change(self), *parts])

    def __str__(self) -> str:
        return summary.summary(self)

    __repr__ = __str__


def explain(compiled: object = None) -> Report:
    """A report on one result of `torch.compile`, or on everything compiled since `torch.compiler.reset()`."""
    records = [record for record in all_records() if _belongs(record.origin, compiled)]
    causes = _not_compiled(compiled, bool(records))
    waited = sum((seconds for origin, seconds in WAITS.seconds if _belongs(origin, compiled)), 0.0)
    if not records:
        return Report([], None, causes, next((entry["advice"] for entry in causes if entry["is_yours"]), None), waited)
    from lazybwd.report import advice, estimate  # They import torch, which `import lazybwd` must not.

    by_activity = {record.activity: record for record in records}
    passes = steady_step(list(by_activity))
    step = estimate.estimate(passes, by_activity)
    regions = [_region_data(record, estimate.estimate(passes, {record.activity: record})) for record in records]
    steady = [
        (region, estimate.remaining(passes, record)) for region, record in zip(regions, records) if region["step"]
    ]
    return Report(regions, step, causes, advice.best_change(steady, step, causes), waited)


def tell_of_attempts(attempts: "Attempts | Failure") -> None:
    """From now on the report tells of the frames that Dynamo tries, or of why it cannot."""
    _followed[:] = [attempts]


def _belongs(origin: "Origin | None", compiled: object) -> bool:
    return compiled is None or origin is None or origin.belongs_to(compiled)


def _not_compiled(compiled: object, has_regions: bool) -> list[Data]:
    if not _followed:
        return [cause("nothing", "No torch.compile in this process has used lazybwd", _HOW_TO_COMPILE)]
    if isinstance(followed := _followed[0], Failure):
        return [cause("unknown", str(followed), _WHAT_IS_MISSING)]
    from lazybwd.report.not_compiled import not_compiled

    attempts = [attempt for attempt in followed.all() if _belongs(attempt.origin, compiled)]
    found = not_compiled(attempts)
    if followed.failure:
        found.append(cause("unknown", followed.failure, _WHAT_IS_MISSING))
    return found if found or has_regions else [cause("nothing", *_why_nothing(compiled, followed, attempts))]


def _why_nothing(compiled: object, followed: "Attempts", attempts: list["Attempt"]) -> tuple[str, str]:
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
    if compiled is not None and not any(map(followed.is_our_backend, origins.backends_behind(compiled))):
        others = f"explain() without an argument covers {count(len(all_records()), 'region')}, such as a trainer's."
        return "This object was not compiled with lazybwd", others if all_records() else _HOW_TO_COMPILE
    if compiled is None and not followed.was_named():
        return "No torch.compile since the last reset has used lazybwd", _HOW_TO_COMPILE
    return (
        "Dynamo has not traced it",
        "Call the result of torch.compile, not the original. Dynamo also passes over a module's methods other than "
        "forward, code under torch.compiler.disable or a dispatch mode, and code that it has given up on before.",
    )


def _region_data(record: RegionRecord, step: Data | None) -> Data:
    def named(texts: list[str]) -> list[str]:
        return list(map(record.in_users_words, texts))

    region = _plain(record)
    plans = region["plans"]
    variants = [variant for plan in plans for variant in plan["variants"]]
    for variant in variants:
        for key in ("tangents", "unused_outputs", "watched_outputs"):
            variant[key] = named(variant[key])
    region["deferred_outputs"] = named(region["deferred_outputs"])
    region |= {feature.value: copy.deepcopy(record.reasons.get(feature, {})) for feature in Feature}
    region["not_staged"] = list(region["not_staged"])
    region["not_deferred"] = {reason: named(outputs) for reason, outputs in region["not_deferred"].items()}
    region["rows_skipped_share"] = region["rows_skipped"] / max(1, region["rows_seen"])
    region["compile_seconds"] += sum(part["compile_seconds"] for part in [*plans, *variants])
    region["bytes_not_saved"] = sum(plan["forwards"] * plan["bytes_not_saved"] for plan in plans)
    return {**region, "gains": gains_of(region), "step": step}


def _plain(value: Any) -> Any:
    """A record as dicts and lists that share nothing with it, without its internal fields."""
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if field.metadata != INTERNAL]
        return {name: _plain(getattr(value, name)) for name in names}
    return list(map(_plain, value)) if isinstance(value, list) else copy.deepcopy(value)
