"""Which scope a region's plan should serve, from the scopes that its backwards have had. Pure: no tensors, no compiler.

A step is a forward that follows a backward. The target is the union of the scopes seen within their horizons. A scope
that comes back after N steps gets a horizon of 4N, so a periodic one is never dropped twice, and plans never flap.
"""

import functools
from typing import NamedTuple

from lazybwd.core.signature import Scope

HORIZON = 7
"""Steps. Also how long a target must have stood before it is worth a compile."""
WORTH_BYTES, WORTH_SHARE = 32 * 1024, 0.03
"""A compile that nothing forces must save this much, and this share of what is saved now."""
REMEMBERED_SCOPES = 64
"""Bounds what a region remembers by scope, since their number grows with two to the power of its outputs."""
_HORIZON_PER_GAP = 4
_SWITCH_STEPS = 4
"""After this many steps without the target's autocast state and tangent types, others take over: no plan has both."""
_REVIEW_STEPS = 2
_REMEMBERED = 256


class Target(NamedTuple):
    scope: Scope
    settled: bool


class Policy:
    def __init__(self) -> None:
        self._backward_ran = False
        self._step = 0
        self._next_review = 0
        self._grew_at = 0
        self._target: Scope | None = None
        self._last_seen: dict[Scope, int] = {}
        self._horizons: dict[Scope, int] = {}

    def observe(self, scope: Scope) -> None:
        self._backward_ran = True
        last, self._last_seen[scope] = self._last_seen.get(scope), self._step
        if last is None or self._step - last > 1:
            self._next_review = 0
            if last is not None:
                self._horizons[scope] = max(self._horizons.get(scope, HORIZON), _HORIZON_PER_GAP * (self._step - last))

    def step(self) -> bool:
        """Call this at each forward. True means that the target is due for a review."""
        if not self._backward_ran:
            return False
        self._backward_ran = False
        self._step += 1
        return self._step >= self._next_review

    def review(self) -> Target | None:
        seen = dict(self._last_seen)
        live = [scope for scope, last in seen.items() if self._step - last <= self._horizons.get(scope, HORIZON)]
        if not live:
            return None
        self._forget(seen)
        recent = [scope for scope in live if self._step - seen[scope] <= _SWITCH_STEPS]
        before = self._target
        stays = before is not None and any(before.traces_like(scope) for scope in recent)
        leader = before if before is not None and stays else max(live, key=seen.__getitem__)
        self._target = target = functools.reduce(Scope.union, [scope for scope in live if leader.traces_like(scope)])
        if before is None or not before.covers(target):
            self._grew_at = self._step - 1
        settled = self._step - self._grew_at >= HORIZON
        # Only time can shrink the target, and only if it is the union of several scopes.
        self._next_review = self._step + (1 if not settled else _REVIEW_STEPS if len(live) > 1 else 1 << 62)
        return Target(target, settled)

    def review_soon(self) -> None:
        """The last target could not be acted on yet."""
        self._next_review = min(self._next_review, self._step + _REVIEW_STEPS)

    def _forget(self, seen: dict[Scope, int]) -> None:
        for scope in sorted(seen, key=seen.__getitem__)[:-_REMEMBERED]:
            self._last_seen.pop(scope, None)
            self._horizons.pop(scope, None)
