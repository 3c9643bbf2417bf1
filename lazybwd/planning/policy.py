"""Which scope a region's plan should serve, from the scopes that its backwards have had. Pure: no tensors, no compiler.

A step is a forward that follows a backward. The target has each tangent and gradient that was seen within its horizon.
One that comes back after N steps gets a horizon of 4N, so a periodic one is never dropped twice, and plans never flap.
Nothing is kept for a scope as a whole, because a loop may have another one at every step.
"""

from collections.abc import Hashable
from typing import NamedTuple

from lazybwd.core.signature import Scope

HORIZON = 7
"""Steps. Also how long a target must have stood before it is worth a compile."""
REMEMBERED_SCOPES = 64
"""Bounds what a region remembers by scope, since their number grows with two to the power of its outputs."""
_HORIZON_PER_GAP = 4
_SWITCH_STEPS = 4
"""After this many steps without the target's autocast state and tangent types, others take over: no plan has both."""
_REVIEW_STEPS = 2


class Target(NamedTuple):
    scope: Scope
    settled: bool


class _Sightings:
    """When each bit of a mask was last set, and its horizon. Bits that agree in both share an entry."""

    def __init__(self) -> None:
        self._masks: dict[tuple[int, int], int] = {}

    def see(self, mask: int, first: int, last: int) -> None:
        """The bits were set in every step from `first` to `last`."""
        masks, new = dict[tuple[int, int], int](), mask
        for (seen, horizon), group in self._masks.items():
            new &= ~group
            if absent := group & ~mask:
                masks[seen, horizon] = masks.get((seen, horizon), 0) | absent
            if present := group & mask:
                key = last, max(horizon, _HORIZON_PER_GAP * (first - seen))
                masks[key] = masks.get(key, 0) | present
        if new:
            masks[last, HORIZON] = masks.get((last, HORIZON), 0) | new
        self._masks = masks

    def within_horizon(self, step: int) -> int:
        found = 0
        for (seen, horizon), group in self._masks.items():
            if step - seen <= horizon:
                found |= group
        return found


class _History:
    """Of the scopes that have one autocast state and the same tangent types."""

    def __init__(self, like: Scope) -> None:
        self._like, self.last_seen = like, 0
        self._itself, self._tangents, self._gradients = _Sightings(), _Sightings(), _Sightings()

    def see(self, scope: Scope, first: int, last: int) -> None:
        self.last_seen = last
        self._itself.see(1, first, last)
        self._tangents.see(scope.defined_tangents, first, last)
        self._gradients.see(scope.needed_grads, first, last)

    def union(self, step: int) -> Scope | None:
        if not self._itself.within_horizon(step):
            return None
        return Scope(self._tangents.within_horizon(step), self._gradients.within_horizon(step), *self._like[2:])


class Policy:
    def __init__(self) -> None:
        self._backward_ran = False
        self._step = 0
        self._next_review = 0
        self._grew_at = 0
        self._target: Scope | None = None
        self._histories: dict[Hashable, _History] = {}
        self._latest: Scope | None = None
        self._latest_from = self._latest_until = 0
        """The steps in which the latest scope came. They enter its history only when that is needed."""

    def observe(self, scope: Scope) -> None:
        self._backward_ran = True
        if scope != self._latest:
            self._record_latest()
            self._latest, self._latest_from = scope, self._step
            if self._target is not None and self._target.covers(scope):
                self.review_soon()
            else:
                self._next_review = 0
        self._latest_until = self._step

    def _record_latest(self) -> None:
        if (scope := self._latest) is None or self._latest_from > self._latest_until:
            return
        histories = dict(self._histories)
        history = histories[scope[2:]] = histories.get(scope[2:]) or _History(scope)
        history.see(scope, self._latest_from, self._latest_until)
        if len(histories) > REMEMBERED_SCOPES:
            del histories[min(histories, key=lambda kind: histories[kind].last_seen)]
        self._histories, self._latest_from = histories, self._latest_until + 1

    def step(self) -> bool:
        """Call this at each forward. True means that the target is due for a review."""
        if not self._backward_ran:
            return False
        self._backward_ran = False
        self._step += 1
        return self._step >= self._next_review

    def review(self) -> Target | None:
        self._record_latest()
        histories, before = self._histories, self._target
        live = {kind: union for kind, history in histories.items() if (union := history.union(self._step))}
        if not live:
            return None
        if before is not None and before[2:] in live and self._step - histories[before[2:]].last_seen <= _SWITCH_STEPS:
            self._target = target = live[before[2:]]
        else:
            self._target = target = live[max(live, key=lambda kind: histories[kind].last_seen)]
        if before is None or not before.covers(target):
            self._grew_at = self._step - 1
        settled = self._step - self._grew_at >= HORIZON
        # Only time can shrink the target, and only if it is more than the latest scope.
        can_shrink = len(live) > 1 or target != self._latest
        self._next_review = self._step + (1 if not settled else _REVIEW_STEPS if can_shrink else 1 << 62)
        return Target(target, settled)

    def review_soon(self) -> None:
        """The target may have to shrink, or could not be acted on yet."""
        self._next_review = min(self._next_review, self._step + _REVIEW_STEPS)
