"""`explain()`: what lazybwd did for each region, whether that helped, and what never reached it."""

import copy
import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lazybwd.core.failures import Failure
from lazybwd.core.records import INTERNAL, Feature, RegionRecord, all_records
from lazybwd.report.steady_step import steady_step
from lazybwd.report.text import report_text
from lazybwd.report.wording import count, size

if TYPE_CHECKING:
    from lazybwd._torch.dynamo.attempts import Attempt, Attempts

_HOW_TO_COMPILE = "Compile with backend='lazybwd' or after lazybwd.enable(), and call the result."
_WHAT_IS_MISSING = "TORCH_LOGS=graph_breaks,recompiles shows what is missing."
_followed: list["Attempts | Failure"] = []
"""It is empty until the first `torch.compile` that names lazybwd."""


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
        return report_text(self.regions, self.step, self.not_compiled, self.helped)

    __repr__ = __str__


def explain(compiled: Any = None) -> Report:
    """A report on one result of `torch.compile`, or on everything compiled since `torch.compiler.reset()`."""
    records = [each for each in all_records() if _belongs(each.origin, compiled)]
    step, shares = _estimates(records)
    regions = [_region_data(record, share) for record, share in zip(records, shares)]
    return Report(regions, step, _not_compiled(compiled, bool(records)))


def tell_of_attempts(attempts: "Attempts | Failure") -> None:
    """From now on the report tells of the frames that Dynamo tries, or of why it cannot."""
    _followed[:] = [attempts]


def _belongs(origin: Any, compiled: Any) -> bool:
    return compiled is None or origin is None or origin.belongs_to(compiled)


def _estimates(records: list[RegionRecord]) -> tuple[dict[str, Any] | None, list[dict[str, Any] | None]]:
    """For the step, and for each region's part in it."""
    by_activity = {record.activity: record for record in records}
    passes = steady_step(list(by_activity))
    if not passes:
        return None, [None] * len(records)
    from lazybwd.report.estimate import estimate

    return estimate(passes, by_activity), [estimate(passes, {each.activity: each}) for each in records]


def _not_compiled(compiled: Any, has_regions: bool) -> list[dict[str, Any]]:
    if not _followed:
        return [_note("nothing", "No torch.compile in this process has used lazybwd", _HOW_TO_COMPILE)]
    if isinstance(every := _followed[0], Failure):
        return [_note("unknown", str(every), _WHAT_IS_MISSING)]
    from lazybwd.report.not_compiled import not_compiled

    attempts = [attempt for attempt in every.all() if _belongs(attempt.origin, compiled)]
    found = not_compiled(attempts)
    if every.failure:
        found.append(_note("unknown", every.failure, _WHAT_IS_MISSING))
    return found if found or has_regions else [_note("nothing", *_why_nothing(compiled, every, attempts))]


def _why_nothing(compiled: Any, every: "Attempts", attempts: list["Attempt"]) -> tuple[str, str]:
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


def _region_data(record: RegionRecord, step: dict[str, Any] | None) -> dict[str, Any]:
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
    region["compile_seconds"] += sum(each["compile_seconds"] for each in [*plans, *variants])
    region["bytes_not_saved"] = sum(plan["forwards"] * plan["bytes_not_saved"] for plan in plans)
    return {**region, "gains": _gains(region), "step": step}


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        fields = [each.name for each in dataclasses.fields(value) if each.metadata != INTERNAL]
        return {name: _plain(getattr(value, name)) for name in fields}
    return list(map(_plain, value)) if isinstance(value, list) else copy.deepcopy(value)


def _gains(region: dict[str, Any]) -> list[str]:
    """Over the whole run, however small."""
    variants = [variant for plan in region["plans"] for variant in plan["variants"]]
    removed = max((variant["operators_removed"] for variant in variants), default=0)
    skipped, outputs = region["deferred_forwards"] - region["deferred_computed"], region["deferred_outputs"]
    heads, chunked = ", ".join(region["chunked_heads"]), region["chunked_forwards"]
    gains = {
        f"computed the loss of {heads} by chunks in {count(chunked, 'forward')}": chunked,
        f"did not compute {', '.join(outputs)} in {count(skipped, 'forward')}": skipped,
        f"did not copy {size(region['bytes_not_copied'])} of tangents": region["bytes_not_copied"],
        f"did not allocate {size(region['zero_bytes_not_allocated'])} of zeros": region["zero_bytes_not_allocated"],
        f"dropped up to {count(removed, 'operator')} from the backward": removed,
        f"did not save {size(region['bytes_not_saved'])} of activations": region["bytes_not_saved"],
        f"added {size(region['bytes_added_in_place'])} of gradients in place": region["bytes_added_in_place"],
        f"ran {count(region['staged_backwards'], 'backward')} in stages": region["staged_backwards"],
        f"ran {count(region['beyond_stock'], 'backward')} that stock refuses or gets wrong": region["beyond_stock"],
    }
    return [words for words, amount in gains.items() if amount]
