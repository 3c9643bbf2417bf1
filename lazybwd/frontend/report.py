"""`explain()`: what lazybwd did for each region, and whether that helped."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from lazybwd.core.records import all_records

_NAMES_SHOWN = 6
_VARIANT_ROWS = {
    "Tangents": "tangents",
    "Unused": "unused_outputs",
    "No gradient": "no_gradient",
    "Added in place": "added_in_place",
    "Watched": "watched_outputs",
}


@dataclass(frozen=True, repr=False)
class Report:
    """Print it, or read `regions`: a list of dicts that `json.dumps` accepts."""

    regions: list[dict[str, Any]]

    @property
    def helped(self) -> bool:
        """Whether any region avoided something that stock would have done, or ran a backward that stock refuses."""
        return any(region["gains"] for region in self.regions)

    def __str__(self) -> str:
        if not self.regions:
            return (
                "lazybwd compiled nothing. Check that the model was compiled with backend='lazybwd' or after "
                "lazybwd.enable(), and that it has been called."
            )
        return "\n\n".join([_verdict(self.regions), *("\n".join(_lines(region)) for region in self.regions)])

    __repr__ = __str__


def explain(compiled: Any = None) -> Report:
    """A report on one result of `torch.compile`, or on everything compiled since `torch.compiler.reset()`."""
    regions = []
    for record in all_records():
        if compiled is None or record.origin is None or record.origin.belongs_to(compiled):
            region = asdict(replace(record, origin=None))
            del region["origin"], region["inputs"]
            plans = region["plans"]
            compiles = [*plans, *(variant for plan in plans for variant in plan["variants"])]
            region["compile_seconds"] += sum(each["compile_seconds"] for each in compiles)
            region["bytes_not_saved"] = sum(plan["forwards"] * plan["bytes_not_saved"] for plan in plans)
            regions.append({**region, "gains": _gains(region)})
    return Report(regions)


def _gains(region: dict[str, Any]) -> list[str]:
    variants = [variant for plan in region["plans"] for variant in plan["variants"]]
    removed = max((variant["operators_removed"] for variant in variants), default=0)
    skipped, outputs = region["deferred_forwards"] - region["deferred_computed"], region["deferred_outputs"]
    heads, chunked = ", ".join(region["chunked_heads"]), region["chunked_forwards"]
    gains = {
        f"computed the loss of {heads} by chunks in {_count(chunked, 'forward')}": chunked,
        f"did not compute {', '.join(outputs)} in {_count(skipped, 'forward')}": skipped,
        f"did not copy {_size(region['bytes_not_copied'])} of tangents": region["bytes_not_copied"],
        f"did not allocate {_size(region['zero_bytes_not_allocated'])} of zeros": region["zero_bytes_not_allocated"],
        f"dropped up to {_count(removed, 'operator')} from the backward": removed,
        f"did not save {_size(region['bytes_not_saved'])} of activations": region["bytes_not_saved"],
        f"added {_size(region['bytes_added_in_place'])} of gradients in place": region["bytes_added_in_place"],
        f"ran {_count(region['staged_backwards'], 'backward')} in stages": region["staged_backwards"],
        f"ran {_count(region['beyond_stock'], 'backward')} that stock refuses or gets wrong": region["beyond_stock"],
    }
    return [words for words, amount in gains.items() if amount]


def _verdict(regions: list[dict[str, Any]]) -> str:
    helped = sum(bool(region["gains"]) for region in regions)
    if helped:
        verdict = f"lazybwd helped in {helped} of {_count(len(regions), 'region')}."
    elif any(region["hits"] + region["misses"] + region["replays"] for region in regions):
        verdict = "lazybwd did not help: it ran the backwards that stock Inductor would have, so expect stock's speed."
    else:
        verdict = f"lazybwd did not help: it compiled {_count(len(regions), 'region')}, and has run no backward."
    fallbacks = sum(sum(region["fallbacks"].values()) for region in regions)
    seconds = sum(region["compile_seconds"] for region in regions)
    return f"{verdict} It compiled for {seconds:.1f} s, and took {_count(fallbacks, 'fallback')}."


def _lines(region: dict[str, Any]) -> list[str]:
    lines = [f"{region['name']} at {region['source']}"]
    if region["graph_break"]:
        lines.append(f"  It ends in a graph break: {region['graph_break']}")
    if region["left_to_stock"]:
        lines.append(f"  Left to stock, because {region['left_to_stock']}.")
    elif not region["plans"]:
        how = f"it {'; '.join(region['gains'])}" if region["gains"] else "runs as in stock"
        lines.append(f"  It needs no backward, and {how}.")
    else:
        lines.append(f"  In all it {'; '.join(region['gains'])}." if region["gains"] else "  No gain here.")
        counts = [_count(region["hits"], "hit"), _count(region["misses"], "miss", "misses")]
        counts += [_count(region["copies"], "copy", "copies"), _count(region["replays"], "replay")]
        lines.append(f"  {', '.join(counts)}.")
    for number, plan in enumerate(region["plans"], 1):
        lines.append(
            f"  Plan {number}, for {plan['serves']}: {_count(plan['forwards'], 'forward')}, "
            f"saves {_size(plan['saved_bytes'])}, compiled in {plan['compile_seconds']:.1f} s."
        )
        for variant in plan["variants"]:
            stages = f", in {variant['stages']} stages" if variant["stages"] > 1 else ""
            calls = _count(variant["calls"], "call")
            lines.append(f"    Variant: {calls}{stages}, compiled in {variant['compile_seconds']:.1f} s.")
            lines += [f"      {label}: {_listed(variant[key])}" for label, key in _VARIANT_ROWS.items() if variant[key]]
    lines += [f"  Not added in place, because {why}: {_listed(names)}" for why, names in region["not_added"].items()]
    lines += [f"  Not run in stages, because {reason}." for reason in region["not_staged"]]
    if region["deferred_forwards"]:
        forwards, late = _count(region["deferred_forwards"], "forward"), region["deferred_computed"]
        lines.append(
            f"  Deferred in {forwards}, and computed after all in {late}: {_listed(region['deferred_outputs'])}"
        )
    lines += [f"  Not deferred, because {why}: {_listed(names)}" for why, names in region["not_deferred"].items()]
    lines += [f"  Not by chunks, because {why}: {_listed(names)}" for why, names in region["not_chunked"].items()]
    return lines + [f"  Fallback, {_count(n, 'time')}: {reason}" for reason, n in region["fallbacks"].items()]


def _listed(names: list[str]) -> str:
    rest = len(names) - _NAMES_SHOWN
    return "; ".join(names[:_NAMES_SHOWN]) + (f"; and {rest} more" if rest > 0 else "")


def _count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number} {noun if number == 1 else plural or noun + 's'}"


def _size(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} GiB"
