"""What has passed, failed and not yet run, with the main questions first."""

from collections import Counter
from collections.abc import Sequence

from models.gpu_check.parts import PARTS, TESTS
from models.gpu_check.results import FAILED, NOT_RUN, PASSED, SKIPPED, Result
from models.table import accuracy_table, label, markdown, performance_table, spread

SLOWEST = 0.98
"""Of stock's speed. A slower row is pointed out, and is no failure: a time is too noisy for that."""
OUTCOMES = (PASSED, FAILED, SKIPPED, NOT_RUN)
TRAINING = "test_gpu_training.py"


def verdict(results: Sequence[Result]) -> str:
    outcomes = {each.outcome for each in results}
    return FAILED if FAILED in outcomes else NOT_RUN if NOT_RUN in outcomes or not results else PASSED


def _counts(results: Sequence[Result]) -> str:
    counts = Counter(each.outcome for each in results)
    return ", ".join(f"{counts[outcome]} {outcome}" for outcome in OUTCOMES if counts[outcome]) or NOT_RUN


def _machines(results: Sequence[Result]) -> str:
    return "; ".join(dict.fromkeys(each.machine for each in results if each.outcome != NOT_RUN))


def _against_stock(result: Result) -> str:
    if result.outcome != PASSED:
        return result.outcome
    row = next(row for row in result.rows if row.contender == "tested")
    speed = spread(row.step_speedup, row.step_speedup_low, row.step_speedup_high)
    peak = "steady peak memory" if row.has_only_steady_peak else "peak memory"
    return f"{speed} its speed" + (f", {row.shown_peak_ratio:.2f} of its {peak}" if row.shown_peak_ratio else "")


def _main_questions(tests: Sequence[Result], main: Sequence[Result]) -> str:
    training = [each for each in tests if TRAINING in each.name]
    lines = [
        ["Do the tests pass?", _counts(tests), _machines(tests)],
        ["Do Hugging Face and timm models train as in eager?", _counts(training), _machines(training)],
        *([f"{each.name} against stock", _against_stock(each), _machines([each])] for each in main),
    ]
    return markdown(["Question", "Answer", "On"], lines)


def _figures(workloads: Sequence[Result]) -> list[str]:
    sections = []
    for machine in dict.fromkeys(each.machine for each in workloads if each.rows):
        rows = [row for each in workloads if each.machine == machine for row in each.rows]
        measured, checked = [row for row in rows if not row.accuracy], [row for row in rows if row.accuracy]
        sections += [f"## On {machine}"]
        sections += [make(some) for make, some in ((accuracy_table, checked), (performance_table, measured)) if some]
        slow = [label(row) for row in measured if row.contender == "tested" and (row.step_speedup or 1) < SLOWEST]
        sections += [f"Below {SLOWEST}x stock: {', '.join(slow)}."] if slow else []
    return sections


def summary(tests: Sequence[Result], workloads: Sequence[Result], main: Sequence[Result]) -> str:
    """`main` are some of `workloads`."""
    every = [*tests, *workloads]
    headline = {PASSED: "Everything has passed", FAILED: "Something has FAILED", NOT_RUN: "Unfinished, with no failure"}
    by_part = {part: [each for each in every if each.part == part] for part in PARTS}
    overall = verdict(every) if tests or verdict(every) == FAILED else NOT_RUN
    sections = [f"# {headline[overall]}", _main_questions(tests, main)]
    sections += [markdown(["Part", "Results"], [[part, _counts(some)] for part, some in by_part.items()])]
    if failed := [f"- {each.part}: {each.name}: {each.reason}" for each in every if each.outcome == FAILED]:
        sections += ["## Failed", "\n".join(failed)]
    names = {part: [each.name for each in some if each.outcome == NOT_RUN] for part, some in by_part.items()}
    left = [f"- {part}: {', '.join(some)}" for part, some in names.items() if some and part != TESTS]
    if not tests or any(each.outcome == NOT_RUN for each in tests):
        left.insert(0, f"- {TESTS}: {sum(each.outcome == NOT_RUN for each in tests) or 'all'} of them")
    sections += ["## Left for a later call", "\n".join(left)] if left else []
    return "\n\n".join([*sections, *_figures(workloads)]) + "\n"
