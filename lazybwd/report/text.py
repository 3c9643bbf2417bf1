"""The words for the parts of a report: a cause, a region, and numbers with units."""

import re
from collections.abc import Iterable
from typing import Any

Data = dict[str, Any]
"""A part of a `Report`, which `json.dumps` accepts."""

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


def cause(
    kind: str,
    reason: str,
    advice: str,
    source: str = "",
    functions: Iterable[str] = (),
    count: int = 1,
    is_yours: bool = True,
) -> Data:
    """An entry of `Report.not_compiled`. Its `kind` is a key of `_CAUSES`. `is_yours` says that the user can act."""
    entry = {"kind": kind, "source": source, "reason": reason, "functions": list(dict.fromkeys(functions))}
    return entry | {"count": count, "advice": advice, "is_yours": is_yours}


def joined(paragraphs: Iterable[list[str]]) -> str:
    """A library's files are named from the library down."""
    return _LIBRARIES.sub("", "\n\n".join("\n".join(lines) for lines in paragraphs if lines))


def details(regions: list[Data], step: Data | None, causes: list[Data]) -> list[list[str]]:
    plain = [f"{region['name']} at {region['source']}" for region in regions if not any(map(region.get, _NOTES))]
    passes = f" of {step['passes']} forward and backward passes" if step and step["passes"] > 1 else ""
    told = [line for entry in causes for line in (*cause_lines(entry), f"    Next: {entry['advice']}")]
    return [
        [f"Estimated from the compiled graphs, one steady step{passes} spares {_spared(step)}."] if step else [],
        ["Not compiled, or compiled again:", *told] if causes else [],
        *(_region_lines(region) for region in regions if any(map(region.get, _NOTES))),
        [f"With no backward, and as in stock: {listed(list(dict.fromkeys(plain)))}"] if plain else [],
    ]


def _spared(step: Data) -> str:
    return (
        f"{_flops(step['flops_spared'])} of {_flops(step['flops'])}, "
        f"{_size(step['bytes_moved_spared'])} of {_size(step['bytes_moved'])} moved, "
        f"and {_size(step['memory_bytes_spared'])} of {_size(step['memory_bytes'])} held"
    )


def cause_lines(entry: Data, names_shown: int = _NAMES_SHOWN) -> list[str]:
    words = {**entry, "functions": listed(entry["functions"], names_shown), "times": count(entry["count"], "time")}
    return f"  {_CAUSES[entry['kind']].format(**words)}.".splitlines()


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
            lines += [f"      {label}: {listed(variant[key])}" for label, key in _VARIANT_ROWS.items() if variant[key]]
    lines += [f"  Not added in place, because {why}: {listed(names)}" for why, names in region["not_added"].items()]
    lines += [f"  Not run in stages, because {reason}." for reason in region["not_staged"]]
    if region["deferred_forwards"]:
        forwards, late = count(region["deferred_forwards"], "forward"), region["deferred_computed"]
        lines.append(f"  Lazy in {forwards}, and read in {late}: {listed(region['deferred_outputs'])}")
    lines += [f"  Not lazy, because {why}: {listed(names)}" for why, names in region["not_deferred"].items()]
    lines += [f"  Not by chunks, because {why}: {listed(names)}" for why, names in region["not_chunked"].items()]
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


def listed(names: list[str], shown: int = _NAMES_SHOWN) -> str:
    rest = len(names) - shown
    return "; ".join(names[:shown]) + (f"; and {rest} more" if rest > 0 else "")


def count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number} {noun if number == 1 else plural or noun + 's'}"


def _size(amount: float) -> str:
    return _scaled(amount, 1024, ("B", "KiB", "MiB", "GiB"))


def _flops(amount: float) -> str:
    return _scaled(amount, 1000, ("FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP"))


def _scaled(amount: float, base: int, units: tuple[str, ...]) -> str:
    power = next((power for power in range(len(units)) if abs(amount) < base ** (power + 1)), len(units) - 1)
    return f"{amount / base**power:.{1 if power else 0}f} {units[power]}"
