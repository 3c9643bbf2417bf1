"""Finds the steady step in what the regions did lately: the passes that repeat, or else the latest pass.

A pass is one tick of the `CLOCK`, so a step with several micro-batches may have several. A block that is called several
times counts once for each call, and a region that a recompile has replaced does not count.
"""

from collections import Counter
from collections.abc import Hashable, Sequence

from lazybwd.core.activity import PASSES_KEPT, Activity, Event, EventKind

Pass = dict[Activity, list[Event]]
"""The events of each region that ran in one pass."""


def steady_step(activities: Sequence[Activity]) -> list[Pass]:
    numbered: dict[int, Pass] = {}
    for activity in activities:
        for number, events in activity.passes().items():
            numbered.setdefault(number, {})[activity] = events
    passes = [numbered[number] for number in sorted(numbered)]
    trained = [index for index, pass_ in enumerate(passes) if any(map(_has_backward, pass_.values()))]
    if not trained:
        return _round_of_forwards(passes)
    # Forwards after the last backward are an evaluation, or a step that is not over.
    passes = _without_evaluation(passes[: trained[-1] + 1][-PASSES_KEPT:])
    return passes[-_period(list(map(_pattern, passes))) :]


def split_at(kind: EventKind, events: list[Event]) -> list[list[Event]]:
    """The events before the first of that kind, and then each event of that kind with those up to the next."""
    groups: list[list[Event]] = [[]]
    for event in events:
        if event[0] is kind:
            groups.append([])
        groups[-1].append(event)
    return groups


def _calls(events: list[Event]) -> list[list[Event]]:
    return split_at(EventKind.FORWARD, events)[1:]


def _has_backward(events: list[Event]) -> bool:
    return any(kind is EventKind.BACKWARD for kind, *_ in events)


def _without_evaluation(passes: list[Pass]) -> list[Pass]:
    """A region without a backward keeps only as many calls as it had in one of the two passes before.

    So a teacher's forwards belong to the step, and those of an occasional evaluation do not.
    """
    found = passes[:1]
    for index, pass_ in enumerate(passes[1:], 1):
        found.append({})
        for activity, events in pass_.items():
            if not _has_backward(events):
                usual = max(len(_calls(earlier.get(activity, []))) for earlier in passes[max(0, index - 2) : index])
                events = [event for call in _calls(events)[-usual:] for event in call] if usual else []
            if events:
                found[-1][activity] = events
    return found


def _pattern(pass_: Pass) -> Hashable:
    """What ran, whatever the sizes were. An event's cost tells which plan, head or variant it was."""
    with_cost = EventKind.PLAN, EventKind.COMPUTED, EventKind.BACKWARD
    ran = Counter[Hashable]()
    for activity, events in pass_.items():
        ran.update((activity, kind, cost if kind in with_cost else None) for kind, cost, *_ in events)
    return frozenset(ran.items())


def _period(patterns: Sequence[Hashable]) -> int:
    """The shortest of the periods that hold for longest, counting back from the end. 1 if nothing repeats."""
    numbers: dict[Hashable, int] = {}
    latest_first = [numbers.setdefault(pattern, len(numbers)) for pattern in reversed(patterns)]
    best, longest = 1, 0
    for period in range(1, len(patterns) // 2 + 1):
        pairs = enumerate(zip(latest_first, latest_first[period:]))
        repeated = next((index for index, (later, earlier) in pairs if later != earlier), len(patterns) - period)
        if repeated >= period and repeated + period > longest:
            best, longest = period, repeated + period
    return best


def _round_of_forwards(passes: list[Pass]) -> list[Pass]:
    """With no backward to mark the steps, a step ends where a region meets the same weights again."""
    calls = {}
    for activity, events in (item for pass_ in passes for item in pass_.items()):
        for call in _calls(events):
            _, number, _, weights, _ = call[0]
            calls[number] = activity, weights or activity, call
    found: Pass = {}
    seen = set()
    for number in sorted(calls, reverse=True):
        activity, block, call = calls[number]
        if block in seen:
            break
        seen.add(block)
        found[activity] = call + found.get(activity, [])
    return [found] if found else []
