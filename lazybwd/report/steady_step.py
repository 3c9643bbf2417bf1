"""Finds the steady step in what the regions did lately: the passes that repeat, or else the latest one."""

from collections import Counter
from collections.abc import Hashable, Sequence

from lazybwd.core.activity import PASSES_KEPT, Activity, Event, Kind

Pass = dict[Activity, list[Event]]


def steady_step(activities: Sequence[Activity]) -> list[Pass]:
    numbered: dict[int, Pass] = {}
    for activity in activities:
        for number, events in activity.passes().items():
            numbered.setdefault(number, {})[activity] = events
    passes = [numbered[number] for number in sorted(numbered)]
    trained = [index for index, each in enumerate(passes) if any(map(_has_backward, each.values()))]
    if not trained:
        return _round_of_forwards(passes)
    # Forwards after the last backward are an evaluation, or a step that is not over.
    passes = _without_evaluation(passes[: trained[-1] + 1][-PASSES_KEPT:])
    return passes[-_period(list(map(_pattern, passes))) :]


def calls_in(events: list[Event]) -> list[list[Event]]:
    """Each forward's event, with those that follow it."""
    calls: list[list[Event]] = []
    for event in events:
        if event[0] is Kind.FORWARD:
            calls.append([])
        if calls:
            calls[-1].append(event)
    return calls


def _has_backward(events: list[Event]) -> bool:
    return any(event[0] is Kind.BACKWARD for event in events)


def _without_evaluation(passes: list[Pass]) -> list[Pass]:
    """A region without a backward keeps as many calls as it had in one of the two passes before, as a teacher does."""
    found = passes[:1]
    for index, each in enumerate(passes[1:], 1):
        found.append({})
        for activity, events in each.items():
            if not _has_backward(events):
                usual = max(len(calls_in(earlier.get(activity, []))) for earlier in passes[max(0, index - 2) : index])
                events = [event for call in calls_in(events)[::-1][:usual][::-1] for event in call]
            if events:
                found[-1][activity] = events
    return found


def _pattern(each: Pass) -> Hashable:
    """What ran, whatever the sizes were."""
    with_costs = Kind.PLAN, Kind.COMPUTED, Kind.BACKWARD
    events = ((activity, event) for activity, events in each.items() for event in events)
    return frozenset(Counter((key, *event[: 1 + (event[0] in with_costs)]) for key, event in events).items())


def _period(patterns: Sequence[Hashable]) -> int:
    """The shortest of those that repeat for longest, counting back from the end. It is 1 if none has come twice."""
    numbers: dict[Hashable, int] = {}
    latest_first = [numbers.setdefault(each, len(numbers)) for each in reversed(patterns)]
    best, longest = 1, 0
    for period in range(1, len(patterns) // 2 + 1):
        pairs = enumerate(zip(latest_first, latest_first[period:]))
        repeated = next((index for index, (later, earlier) in pairs if later != earlier), len(patterns) - period)
        if repeated >= period and repeated + period > longest:
            best, longest = period, repeated + period
    return best


def _round_of_forwards(passes: list[Pass]) -> list[Pass]:
    """With no backward to mark the steps, one ends where a region meets the same weights again."""
    calls = [(activity, call) for each in passes for activity, events in each.items() for call in calls_in(events)]
    found: Pass = {}
    seen = set()
    for activity, call in sorted(calls, key=lambda pair: -pair[1][0][1]):
        weights = call[0][3]
        if (weights or activity) in seen:
            break
        seen.add(weights or activity)
        found[activity] = call + found.get(activity, [])
    return [found] if found else []
