"""All that the report says in words: the verdict, what was not compiled, each region, and numbers with units."""

import re
from collections.abc import Iterable
from typing import Any

Data = dict[str, Any]
"""A part of a `Report`, which `json.dumps` accepts."""

_CAUSES_SHOWN = 6
_NAMES_SHOWN = 6
_LIBRARIES = re.compile(r"[^\s(]*[/\\](?:site|dist)-packages[/\\]")
_VARIANT_ROWS = {
    "Tangents": "tangents",
    "Unused": "unused_outputs",
    "No gradient": "no_gradient",
    "Given zeros": "zero_gradient",
    "Added in place": "added_in_place",
    "Watched": "watched_outputs",
}
_NOTES = ("graph_break", "left_to_stock", "plans", "gains", "not_deferred", "not_chunked", "not_skipped", "fallbacks")
"""A region with none of these gets no paragraph of its own."""
_CAUSES = {
    "skipped": "Runs in eager: {functions}\n    Because of {source}: {reason}",
    "graph break": "Graph break at {source}, in {functions}\n    Because: {reason}",
    "recompile": "Recompiled {times}: {functions} at {source}\n    Failed guard: {reason}",
    "recompile limit": (
        "Reached the recompile limit, so new cases run in eager: {functions} at {source}\n    Failed guard: {reason}"
    ),
    "nothing": "{reason}",
    "unknown": "This list may be incomplete, because {reason}",
}


def cause(kind: str, reason: str, advice: str, source: str = "", functions: Iterable[str] = (), count: int = 1) -> Data:
    """An entry of `Report.not_compiled`. Its `kind` is a key of `_CAUSES`."""
    unique = list(dict.fromkeys(functions))
    return {"kind": kind, "source": source, "reason": reason, "functions": unique, "count": count, "advice": advice}


def report_text(regions: list[Data], step: Data | None, not_compiled: list[Data], helped: bool) -> str:
    plain = [f"{region['name']} at {region['source']}" for region in regions if not any(map(region.get, _NOTES))]
    parts = [
        _verdict(regions, step, not_compiled, helped),
        _not_compiled(not_compiled),
        *(_region_lines(region) for region in regions if any(map(region.get, _NOTES))),
        [f"With no backward, and as in stock: {_listed(list(dict.fromkeys(plain)))}"] if plain else [],
    ]
    return _LIBRARIES.sub("", "\n\n".join("\n".join(lines) for lines in parts if lines))


def _verdict(regions: list[Data], step: Data | None, not_compiled: list[Data], helped: bool) -> list[str]:
    if not regions:
        return ["lazybwd compiled nothing."]
    refused = sum(region["beyond_stock"] for region in regions)
    gains = [f"it ran {count(refused, 'backward')} that stock refuses or gets wrong"] if refused else []
    if step and step["measurable"]:
        gains.append(f"a step takes {_less(step['work_share'], 'work')} and {_less(step['memory_share'], 'memory')}")
    if helped:
        verdict = f"lazybwd helped: {', and '.join(gains)}."
    elif any(region["hits"] + region["misses"] + region["replays"] for region in regions):
        verdict = "lazybwd made no measurable gain, so expect stock's speed and memory."
    else:
        compiled = count(len(regions), "region")
        verdict = f"lazybwd made no measurable gain: it compiled {compiled}, and has run no backward."
    if any(entry["kind"] in ("skipped", "recompile limit") for entry in not_compiled):
        verdict += " Some of the code was NOT compiled, and is not counted here."
    lines = [verdict]
    if step:
        passes = f" of {step['passes']} forward and backward passes" if step["passes"] > 1 else ""
        lines.append(f"  Estimated from the compiled graphs, one steady step{passes} spares {_spared(step)}.")
    fallbacks = sum(sum(region["fallbacks"].values()) for region in regions)
    seconds = sum(region["compile_seconds"] for region in regions)
    return [*lines, f"  It compiled for {seconds:.1f} s, and took {count(fallbacks, 'fallback')}."]


def _less(share: float, noun: str) -> str:
    if abs(share) < 0.005:
        return f"the same {noun}"
    return f"about {abs(share):.0%} {'less' if share > 0 else 'more'} {noun}"


def _spared(step: Data) -> str:
    return (
        f"{_flops(step['flops_spared'])} of {_flops(step['flops'])}, "
        f"{_size(step['bytes_moved_spared'])} of {_size(step['bytes_moved'])} moved, "
        f"and {_size(step['memory_bytes_spared'])} of {_size(step['memory_bytes'])} held"
    )


def _not_compiled(causes: list[Data]) -> list[str]:
    lines = ["Not compiled, or compiled again:"] if causes else []
    for entry in causes[:_CAUSES_SHOWN]:
        words = {**entry, "functions": _listed(entry["functions"]), "times": count(entry["count"], "time")}
        lines += [f"  {_CAUSES[entry['kind']].format(**words)}.", f"    Next: {entry['advice']}"]
    if len(causes) > _CAUSES_SHOWN:
        lines.append(f"  And {len(causes) - _CAUSES_SHOWN} more, in the report's `not_compiled`.")
    return lines


def _region_lines(region: Data) -> list[str]:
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
        counts = [count(region["hits"], "hit"), count(region["misses"], "miss", "misses")]
        counts += [count(region["copies"], "copy", "copies"), count(region["replays"], "replay")]
        lines.append(f"  {', '.join(counts)}.")
    if region["step"] and region["gains"]:
        calls = count(region["step"]["forwards"], "forward")
        lines.append(f"  In a steady step it has {calls}, and spares {_spared(region['step'])}.")
    elif not region["step"]:
        lines.append("  It is no part of the steady step.")
    for number, plan in enumerate(region["plans"], 1):
        lines.append(
            f"  Plan {number}, for {plan['serves']}: {count(plan['forwards'], 'forward')}, "
            f"saves {_size(plan['saved_bytes'])}, compiled in {plan['compile_seconds']:.1f} s."
        )
        for variant in plan["variants"]:
            stages = f", in {variant['stages']} stages" if variant["stages"] > 1 else ""
            calls = count(variant["calls"], "call")
            lines.append(f"    Variant: {calls}{stages}, compiled in {variant['compile_seconds']:.1f} s.")
            lines += [f"      {label}: {_listed(variant[key])}" for label, key in _VARIANT_ROWS.items() if variant[key]]
    lines += [f"  Not added in place, because {why}: {_listed(names)}" for why, names in region["not_added"].items()]
    lines += [f"  Not run in stages, because {reason}." for reason in region["not_staged"]]
    if region["deferred_forwards"]:
        forwards, late = count(region["deferred_forwards"], "forward"), region["deferred_computed"]
        lines.append(f"  Lazy in {forwards}, and read in {late}: {_listed(region['deferred_outputs'])}")
    lines += [f"  Not lazy, because {why}: {_listed(names)}" for why, names in region["not_deferred"].items()]
    lines += [f"  Not by chunks, because {why}: {_listed(names)}" for why, names in region["not_chunked"].items()]
    for why, where in region["not_skipped"].items():
        lines.append(f"  Rows are not skipped{' in ' * bool(where)}{' and '.join(where)}, because {why}.")
    if region["padding_share"]:
        lines.append(
            f"  With skip_padding=True its forward would also skip the {region['padding_share']:.0%} of its rows "
            "that are padding, and return zeros for them."
        )
    return lines + [f"  Fallback, {count(n, 'time')}: {reason}" for reason, n in region["fallbacks"].items()]


def gains_of(region: Data) -> list[str]:
    """What lazybwd did for the region over the whole run, however little."""
    variants = [variant for plan in region["plans"] for variant in plan["variants"]]
    removed = max((variant["operators_removed"] for variant in variants), default=0)
    skipped, outputs = region["deferred_forwards"] - region["deferred_computed"], region["deferred_outputs"]
    heads, chunked = ", ".join(region["chunked_heads"]), region["chunked_forwards"]
    gains = {
        f"skipped {region['rows_skipped_share']:.0%} of the rows": region["rows_skipped"],
        f"computed the loss of {heads} by chunks in {count(chunked, 'forward')}": chunked,
        f"did not compute {', '.join(outputs)} in {count(skipped, 'forward')}": skipped,
        f"did not copy {_size(region['bytes_not_copied'])} of tangents": region["bytes_not_copied"],
        f"did not allocate {_size(region['zero_bytes_not_allocated'])} of zeros": region["zero_bytes_not_allocated"],
        f"dropped up to {count(removed, 'operator')} from the backward": removed,
        f"did not save {_size(region['bytes_not_saved'])} of activations": region["bytes_not_saved"],
        f"added {_size(region['bytes_added_in_place'])} of gradients in place": region["bytes_added_in_place"],
        f"ran {count(region['staged_backwards'], 'backward')} in stages": region["staged_backwards"],
        f"ran {count(region['beyond_stock'], 'backward')} that stock refuses or gets wrong": region["beyond_stock"],
    }
    return [words for words, amount in gains.items() if amount]


def _listed(names: list[str]) -> str:
    rest = len(names) - _NAMES_SHOWN
    return "; ".join(names[:_NAMES_SHOWN]) + (f"; and {rest} more" if rest > 0 else "")


def count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number} {noun if number == 1 else plural or noun + 's'}"


def _size(amount: float) -> str:
    return _scaled(amount, 1024, ("B", "KiB", "MiB", "GiB"))


def _flops(amount: float) -> str:
    return _scaled(amount, 1000, ("FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP"))


def _scaled(amount: float, base: int, units: tuple[str, ...]) -> str:
    power = next((power for power in range(len(units)) if abs(amount) < base ** (power + 1)), len(units) - 1)
    return f"{amount / base**power:.{1 if power else 0}f} {units[power]}"
