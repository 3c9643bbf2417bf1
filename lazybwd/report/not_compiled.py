"""What Dynamo did not compile for lazybwd, or compiled again: one entry for each cause, with what to do about it."""

import inspect
import re
from collections.abc import Sequence

from lazybwd._torch.dynamo.attempts import Attempt, Function, Stop
from lazybwd.report import naming
from lazybwd.report.text import Data, cause

_KINDS = ("recompile limit", "skipped", "graph break", "recompile")
"""The gravest comes first."""
_LONGEST_REASON = 200

_SIDE_EFFECT = (
    "If the side effect need not happen again in the backward, set "
    "torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True before the first step. "
    "Or turn checkpointing off: gradient_checkpointing=False in a trainer."
)
_CHECKPOINT = "Move that line out of the checkpointed function, or turn checkpointing off."
_LIMIT = (
    "Keep what the guard checks from changing, by passing it as a tensor or with dynamic=True. "
    "If it has only a few more values, raise torch._dynamo.config.recompile_limit."
)
_SKIPPED = (
    "Dynamo cannot resume after a break in a loop, a try or most with blocks. "
    "If the line must stay, compile the parts around it one by one, as with block.compile()."
)
_LIBRARY = (
    "That line is {}'s own. If the break matters, compile the model inside that library's wrapper, "
    "or call the library outside the compiled code."
)
_FOR_BREAKS = {
    r"(graph_break|skip_frame)\(\)|(compiler|dynamo)\.disable": "It was asked for. Remove it if it is not needed.",
    r"\.item\(\)|tolist": "Keep the value a tensor, or set torch._dynamo.config.capture_scalar_outputs = True.",
    r"[Dd]ata.dependent (branch|jump)": "Use torch.where or torch.cond, or branch outside the model.",
    r"[Dd]ynamic shape operator": "Use a mask, or set torch._dynamo.config.capture_dynamic_output_shape_ops = True.",
    r"print|[Ll]ogg(er|ing)": "Move it out, or put it under `if not torch.compiler.is_compiling()`.",
    "": "Change that line, or move it out of the compiled code. TORCH_LOGS=graph_breaks has Dynamo's own hints.",
}
_FOR_RECOMPILES = {
    r"grad_mode|\.training|requires_grad": "One for evaluation, or for an input that needs no gradient, is normal.",
    r"size mismatch|stride mismatch|\.size\(\)": "One is normal when a size first changes. dynamic=True spares it.",
    "": "Keep that value from changing, or pass it as a tensor. TORCH_LOGS=recompiles shows every guard.",
}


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
    skipped = [attempt.function for attempt, stop in stops if stop.ends_frame]
    if call := next(filter(None, (_checkpoint_around(stop) for _, stop in stops)), None):
        advice = _SIDE_EFFECT if re.search("side effect|Mutating", reason, re.IGNORECASE) else _CHECKPOINT
        others = _names([function for function in skipped if not _is_wrapper(function)])
        return cause("skipped", reason, advice, place, [f"all that the checkpoint at {call} runs", *others])
    library = naming.wrapping_library_of(place)
    advice = _LIBRARY.format(library) if library else _advice(_FOR_BREAKS, reason)
    if skipped:
        advice += f" {_SKIPPED}" if "skip_frame" not in reason else ""
        partly = _names([attempt.function for attempt, stop in stops if stop.is_earlier])
        functions = [f"the rest of {name}" if name in partly else name for name in _names(skipped)]
        return cause("skipped", reason, advice, place, functions)
    return cause("graph break", reason, advice, place, _names([attempt.function for attempt, _ in stops]))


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
    if limited:
        return cause("recompile limit", reason, _LIMIT, source, [function.name], len(again))
    advice = _advice(_FOR_RECOMPILES, guards[-1]) if len(again) <= 2 else _LIMIT
    return cause("recompile", reason, advice, source, [function.name], len(again))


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


def _advice(table: dict[str, str], reason: str) -> str:
    return next(advice for pattern, advice in table.items() if re.search(pattern, reason))
