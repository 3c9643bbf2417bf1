"""What Dynamo did not compile for lazybwd, or compiled again: one entry for each cause, with what to do about it."""

import inspect
import re
from collections.abc import Sequence

from lazybwd._torch.dynamo.attempts import Attempt, Function, Stop
from lazybwd.report import naming
from lazybwd.report.summary import USUAL_RECOMPILES
from lazybwd.report.text import Data, cause

_KINDS = ("recompile limit", "skipped", "graph break", "recompile")
"""The gravest comes first."""
_LONGEST_REASON = 200

_CHECKPOINT = "Move that line out of the checkpointed function, or turn checkpointing off."
_LIBRARYS_CHECKPOINT = "Turn checkpointing off, if you have the memory."
_MORE_COMPILES = "If what the guard checks has only a few more values, raise torch._dynamo.config.recompile_limit."
_SKIPPED = (
    "Dynamo cannot resume after a break in a loop, a try or most with blocks. "
    "If the line must stay, compile the parts around it one by one, as with block.compile()."
)
_NOT_YOURS = "That code is part of {}, so there is nothing for you to change."
_SETTINGS = {
    r"\.item\(\)|tolist": "Set torch._dynamo.config.capture_scalar_outputs = True.",
    r"[Dd]ynamic shape operator": "Set torch._dynamo.config.capture_dynamic_output_shape_ops = True.",
}
"""Advice for a break in anyone's code."""
_EDITS = {
    r"(graph_break|skip_frame)\(\)|(compiler|dynamo)\.disable": "The break was asked for. Remove it if you can.",
    r"[Dd]ata.dependent (branch|jump)": "Use torch.where or torch.cond, or branch outside the model.",
    r"print|[Ll]ogg(er|ing)": "Move that line out, or put it under `if not torch.compiler.is_compiling()`.",
    "": "Change that line, or move it out of the compiled code. TORCH_LOGS=graph_breaks has Dynamo's own hints.",
}
_FOR_RECOMPILES = {
    r"grad_mode|\.training|requires_grad": "One for evaluation, or for an input that needs no gradient, is normal.",
    r"size mismatch|stride mismatch|\.size\(\)": "One is normal when a size first changes.",
}
_CHANGING = "Keep that value from changing, or pass it as a tensor. TORCH_LOGS=recompiles shows every guard."


def not_compiled(attempts: Sequence[Attempt]) -> list[Data]:
    by_function: dict[Function, list[Attempt]] = {}
    by_cause: dict[tuple[str, str], list[tuple[Attempt, Stop]]] = {}
    for attempt in attempts:
        by_function.setdefault(attempt.function, []).append(attempt)
    stops = [(attempt, attempt.stop) for attempt in attempts if attempt.stop and not _is_trivial(attempt)]
    # A stop that only says where Dynamo last resumed joins the stop with the same title that says the exact place.
    exact = {_title(stop.message): _place(attempt, stop) for attempt, stop in stops if not stop.is_earlier}
    for attempt, stop in stops:
        title, place = _title(stop.message), _place(attempt, stop)
        by_cause.setdefault((exact.get(title, place) if stop.is_earlier else place, title), []).append((attempt, stop))
    found = [_stopped(place, stops) for (place, _), stops in by_cause.items()]
    found += filter(None, map(_recompiled, by_function.values()))
    return sorted(found, key=lambda entry: _KINDS.index(entry["kind"]))


def _stopped(place: str, stops: list[tuple[Attempt, Stop]]) -> Data:
    """One entry for all these stops, since Dynamo meets the same cause again in each function on the way to it."""
    reason = max((_reason(stop.message) for _, stop in stops), key=len)
    # A library's wrapper computes nothing, and Dynamo goes on to the model inside it.
    skipped = [attempt.function for attempt, stop in stops if stop.ends_frame]
    skipped = [function for function in skipped if not naming.wrapping_library_of(function.file)]
    library = naming.library_of(place)
    if call := next(filter(None, (_checkpoint_around(stop) for _, stop in stops)), None):
        functions = [f"all that the checkpoint at {call} runs", *_names([f for f in skipped if not _is_wrapper(f)])]
        return cause("skipped", reason, _LIBRARYS_CHECKPOINT if library else _CHECKPOINT, place, functions)
    advice = _advice(_SETTINGS if library else _SETTINGS | _EDITS, reason)
    kind, functions = "graph break", _names([attempt.function for attempt, _ in stops])
    if skipped:
        if "skip_frame" not in reason and not all(naming.library_of(function.file) for function in skipped):
            advice = f"{advice or ''} {_SKIPPED}".strip()
        partly = _names([attempt.function for attempt, stop in stops if stop.is_earlier])
        kind, functions = "skipped", [f"the rest of {name}" if name in partly else name for name in _names(skipped)]
    return cause(kind, reason, advice or _NOT_YOURS.format(library), place, functions, is_yours=bool(advice))


def _checkpoint_around(stop: Stop) -> str | None:
    """A checkpoint that Dynamo cannot trace switches Dynamo off, so the functions inside are never even tried.

    Dynamo leaves the checkpoint's own frame out of the stack, so this looks for the line that calls it.
    """
    outer = stop.stack if "utils.checkpoint" in stop.message else stop.stack[:-1]
    calls = [frame for frame in outer if re.search(r"checkpoint(_fn|ing_func|_sequential)?\(", frame.line or "")]
    return f"{calls[-1].filename}:{calls[-1].lineno}" if calls else None


def _recompiled(attempts: list[Attempt]) -> Data | None:
    """The entry for the attempts at one function, if any. A compile that made no graph took no time to speak of."""
    function, again = attempts[0].function, [attempt for attempt in attempts if attempt.operators][1:]
    limited = [attempt for attempt in attempts if attempt.reached_limit]
    if not (again or limited):
        return None
    forward = getattr(attempts[0].origin.entry(), "forward", None)
    code = getattr(forward and inspect.unwrap(forward), "__code__", None)
    if _is_wrapper(function) and code and not _is_wrapper(Function.of(code)):
        function = Function.of(code)
    source = f"{function.file}:{function.line}"
    guards = [_guard(attempt.recompile_reason) for attempt in limited[-1:] or again]
    reason = "; ".join(list(dict.fromkeys(guards))[-2:])
    library = naming.library_of(function.file)
    if limited:
        remedy = _MORE_COMPILES if library else f"{_CHANGING} {_MORE_COMPILES}"
        return cause("recompile limit", reason, remedy, source, [function.name], len(again))
    usual = _advice(_FOR_RECOMPILES, guards[-1]) if len(again) <= USUAL_RECOMPILES else None
    advice = usual or (_NOT_YOURS.format(library) if library else _CHANGING)
    return cause("recompile", reason, advice, source, [function.name], len(again), is_yours=bool(usual) or not library)


def _is_wrapper(function: Function) -> bool:
    return naming.is_wrapper(function.file, function.code_name)


def _is_trivial(attempt: Attempt) -> bool:
    """A comprehension in the bookkeeping of a library's wrapper, or a break that PyTorch's own wrappers always have."""
    stack = attempt.stop.stack if attempt.stop else []
    is_plumbing = bool(stack) and naming.is_plumbing(stack[-1].filename)
    return _is_wrapper(attempt.function) and (attempt.function.name.endswith(">") or is_plumbing)


def _names(functions: list[Function]) -> list[str]:
    """Wrappers are named only if there is nothing else."""
    users = [function for function in functions if not _is_wrapper(function)]
    return [function.name for function in users or functions]


def _place(attempt: Attempt, stop: Stop) -> str:
    if stop.stack:
        return f"{stop.stack[-1].filename}:{stop.stack[-1].lineno}"
    return f"{attempt.function.file}:{attempt.function.line}"


def _title(message: str) -> str:
    title = message.strip().partition("\n")[0]
    return "Data-dependent branching" if title.startswith("generic_jump") else title


def _reason(message: str) -> str:
    """Dynamo's title, with the first sentence of its explanation."""
    title = _title(message)
    found = re.search(r"Explanation: (.*?\.(?= [A-Z])|.*)", message)
    explained = f"{title}: {found[1]}" if found and found[1] != "Dynamo does not support this." else title
    return _shortened(explained.rstrip("."))


def _guard(reason: str | None) -> str:
    """The guard that failed, without the compile's number before it and the source line after it."""
    line = (reason or "an unknown guard").strip().partition("\n")[0]
    return _shortened(re.sub(r"^[\d/!]+: |\s+#.*", "", line).strip())


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_REASON else f"{text[:_LONGEST_REASON]}..."


def _advice(table: dict[str, str], reason: str) -> str | None:
    return next((advice for pattern, advice in table.items() if re.search(pattern, reason)), None)
