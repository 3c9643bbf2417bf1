"""A region's record as the plain data of `Report.regions`, with its outputs under the user's names."""

import copy
import dataclasses
from typing import Any

from lazybwd.core.records import INTERNAL, RegionRecord
from lazybwd.frontend.wording import count, size


def region_data(record: RegionRecord, step: dict[str, Any] | None) -> dict[str, Any]:
    def named(texts: list[str]) -> list[str]:
        return list(map(record.in_users_words, texts))

    region = _plain(record)
    plans = region["plans"]
    variants = [variant for plan in plans for variant in plan["variants"]]
    for variant in variants:
        for key in ("tangents", "unused_outputs", "watched_outputs"):
            variant[key] = named(variant[key])
    region["deferred_outputs"] = named(region["deferred_outputs"])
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
