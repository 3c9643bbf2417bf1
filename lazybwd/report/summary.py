"""The report as it is printed, on one screen: the verdict, what was not compiled, and the best change."""

from dataclasses import dataclass

from lazybwd.report.text import Data, cause_lines, count, joined, listed

IN_EAGER = ("recompile limit", "skipped")
"""The kinds of cause that leave code uncompiled."""
_CAUSES_SHOWN = _NAMES_SHOWN = 2
USUAL_RECOMPILES = 2
"""Nearly every loop has one for a second size of batch, and one for its evaluation."""
_NOTICEABLE_LOSS = -0.05


@dataclass(frozen=True, repr=False)
class Contents:
    regions: list[Data]
    step: Data | None
    """Estimates for one steady step, or None if nothing has run."""
    not_compiled: list[Data]
    """Skipped frames, graph breaks and recompiles: one entry for each cause."""
    advice: str | None
    """The one change that would gain most, if the user can make any."""
    compile_seconds: float
    """How long the program has waited for Dynamo, lazybwd and Inductor together."""


def summary(report: Contents) -> str:
    more = ["print(lazybwd.explain().details()) has the rest."] if report.regions or report.not_compiled else []
    return joined([verdict(report), _not_compiled(report.not_compiled), best_change(report), more])


def verdict(report: Contents) -> list[str]:
    if not report.regions:
        return ["lazybwd compiled nothing."]
    lines = [_outcome(report)]
    if report.step:
        unseen = listed(["what runs in eager, such as the optimiser", *report.step["not_counted"]], _NAMES_SHOWN + 1)
        lines.append(f"  This is an estimate against stock, and not of the whole step. It leaves out {unseen}.")
    lines.append(f"  You waited {report.compile_seconds:.1f} s for compiles.")
    fallbacks = [(times, reason) for region in report.regions for reason, times in region["fallbacks"].items()]
    if fallbacks:
        lines.append(f"  It took {count(sum(times for times, _ in fallbacks), 'fallback')}: {max(fallbacks)[1]}")
    return lines


def best_change(report: Contents) -> list[str]:
    return [f"The change that would gain most: {report.advice}"] if report.advice else []


def is_usual(cause: Data) -> bool:
    """Whether it is a recompile that need not concern the user."""
    return cause["kind"] == "recompile" and (cause["count"] <= USUAL_RECOMPILES or not cause["is_yours"])


def _outcome(report: Contents) -> str:
    regions, step = report.regions, report.step
    refused = sum(region["beyond_stock"] for region in regions)
    gains = [f"it ran {count(refused, 'backward')} that stock refuses or gets wrong"] if refused else []
    shares = step and f"{_less(step['work_share'], 'work')} and {_less(step['memory_share'], 'memory')}"
    is_partial = any(cause["kind"] in IN_EAGER for cause in report.not_compiled)
    is_partial |= any(region["eager_layers_before"] for region in regions if region["step"])
    partly = " Some of the model was NOT compiled." * is_partial
    if step and step["measurable"] and is_partial:
        gains.insert(0, f"what was compiled takes {shares}")
        return f"lazybwd helped in only a part of the step: {', and '.join(gains)}.{partly}"
    if step and step["measurable"]:
        gains.append(f"a step takes {shares} in its compiled code")
    if gains:
        return f"lazybwd helped: {', and '.join(gains)}.{partly}"
    if step and min(step["work_share"], step["memory_share"]) <= _NOTICEABLE_LOSS:
        return f"lazybwd made no measurable gain: a step takes {shares} in its compiled code.{partly}"
    if any(region["hits"] + region["misses"] + region["replays"] for region in regions):
        return f"lazybwd made no measurable gain, so expect stock's speed and memory.{partly}"
    compiled = count(len(regions), "region")
    return f"lazybwd made no measurable gain: it compiled {compiled}, and has run no backward.{partly}"


def _less(share: float, noun: str) -> str:
    if abs(share) < 0.005:
        return f"the same {noun}"
    return f"about {abs(share):.0%} {'less' if share > 0 else 'more'} {noun}"


def _not_compiled(causes: list[Data]) -> list[str]:
    unusual = [cause for cause in causes if not is_usual(cause)]
    lines = [line for cause in unusual[:_CAUSES_SHOWN] for line in cause_lines(cause, _NAMES_SHOWN)]
    lines += [f"  And {len(unusual) - _CAUSES_SHOWN} more."] if len(unusual) > _CAUSES_SHOWN else []
    return ["Not compiled:", *lines] if lines else []
