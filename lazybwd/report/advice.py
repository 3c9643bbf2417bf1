"""Chooses the one change that would gain most, among those that the user can make."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lazybwd.report import naming
from lazybwd.report.estimate import MEASURABLE_SHARE, Remaining
from lazybwd.report.summary import IN_EAGER, is_usual
from lazybwd.report.text import Data, count

_OPTION = re.compile(r"\b(chunk_loss|defer_outputs) is off")
_READ = re.compile(r" at (.+):\d+ ")


class Change(NamedTuple):
    gain: float
    """Its share of the step's work or memory. Code that is not compiled has no estimate, and counts as all of it."""
    words: str


def best_change(regions: Sequence[tuple[Data, Remaining]], step: Data | None, causes: Sequence[Data]) -> str | None:
    changes = [_for_a_cause(cause) for cause in causes if cause["is_yours"] and not is_usual(cause)]
    if not any(cause["kind"] in IN_EAGER for cause in causes):
        changes += [_for_eager_layers(region) for region, _ in regions if region["eager_layers_before"]]
    if step:
        padding = sum(region["padding_share"] * left.forward_flops for region, left in regions) / max(1, step["flops"])
        changes.append(_for_padding(padding))
        for region, left in regions:
            changes += [Change(left.whole_logits / max(1, step["memory_bytes"]), how) for how in _for_logits(region)]
    best = max(changes, key=lambda change: change.gain, default=None)
    return best.words if best and best.gain >= MEASURABLE_SHARE else None


def _for_a_cause(cause: Data) -> Change:
    """A graph break or a recompile leaves nothing in eager, so any gain that can be estimated comes first."""
    gain = MEASURABLE_SHARE if cause["kind"] in ("graph break", "recompile", "unknown") else 1
    return Change(gain, f"{cause['advice']} ({cause['source']})" if cause["source"] else cause["advice"])


def _for_eager_layers(region: Data) -> Change:
    layers = count(region["eager_layers_before"], "layer")
    return Change(1, f"Compile the whole model. {layers} ran in eager before {region['name']}.")


def _for_padding(share: float) -> Change:
    words = (
        "If nothing reads the outputs at padded positions, set skip_padding=True. The forward would skip them too, "
        f"which is about {share:.0%} of the work."
    )
    return Change(share, words)


def _for_logits(region: Data) -> Iterator[str]:
    for reason in [*region["not_chunked"], *region["not_deferred"]]:
        if option := _OPTION.search(reason):
            yield f"Leave {option[1]} on, so that the logits are never whole."
        elif reason.startswith("a hook") or ((read := _READ.search(reason)) and not naming.library_of(read[1])):
            yield f"The logits are whole, because {reason}. Leave that out, or do it only now and then."
