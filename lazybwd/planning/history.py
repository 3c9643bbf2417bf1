"""What a region's loop has done so far, and so what it is expected to do next. It knows no tensor and no compiler.

A step begins with a forward that follows a backward, so each micro-batch is one. Whatever has happened is expected
again for a number of steps, its horizon.

The target is the scope that a plan should serve: every tangent and gradient that is still expected. Nothing is kept for
a scope as a whole, because a loop may have another one at every step.
"""

import operator
from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from lazybwd.core.signature import Scope

HORIZON = 7
"""Steps. Also how long a target must have stood before it is worth a compile."""
REMEMBERED_SCOPES = 64
"""Bounds what a region remembers by scope, since their number grows with two to the power of its outputs."""
SEPARATE_HORIZON = 20
"""The horizon of separate backwards through one forward. It counts only the partial steps, in which one could come."""
_SWITCH_STEPS = 4
"""After this many steps without the target's autocast state and tangent types, others take over: no plan has both."""
_REVIEW_STEPS = 2
_kind_of = operator.itemgetter(slice(2, None))
"""A scope's kind is all but its two masks, such as its autocast state. Only scopes of one kind have a union."""


def _horizon_after(gap: int, horizon: int) -> int:
    """What comes back after N steps is expected for 4N. So what is periodic is never dropped twice."""
    return max(horizon, 4 * gap)


class Target(NamedTuple):
    scope: Scope
    settled: bool


class _Sightings:
    """When each bit of a mask was last set, and its horizon. Bits that agree in both share an entry."""

    def __init__(self) -> None:
        self._masks: dict[tuple[int, int], int] = {}

    def see(self, mask: int, first: int, last: int) -> None:
        """The bits were set in every step from `first` to `last`."""
        masks, new = defaultdict[tuple[int, int], int](int), mask
        for (seen, horizon), group in self._masks.items():
            new &= ~group
            if absent := group & ~mask:
                masks[seen, horizon] |= absent
            if present := group & mask:
                masks[last, _horizon_after(first - seen, horizon)] |= present
        if new:
            masks[last, HORIZON] |= new
        self._masks = masks

    def within_horizon(self, step: int) -> int:
        found = 0
        for (seen, horizon), group in self._masks.items():
            if step - seen <= horizon:
                found |= group
        return found


class _Scopes:
    """What has been seen of the scopes of one kind."""

    def __init__(self, like: Scope) -> None:
        self._kind, self.last_seen = _kind_of(like), 0
        self._itself, self._tangents, self._gradients = _Sightings(), _Sightings(), _Sightings()

    def see(self, scope: Scope, first: int, last: int) -> None:
        self.last_seen = last
        self._itself.see(1, first, last)
        self._tangents.see(scope.defined_tangents, first, last)
        self._gradients.see(scope.needed_grads, first, last)

    def union(self, step: int) -> Scope | None:
        if not self._itself.within_horizon(step):
            return None
        return Scope(self._tangents.within_horizon(step), self._gradients.within_horizon(step), *self._kind)


class History:
    """There is one for each region."""

    def __init__(self) -> None:
        self.step, self._backward_ran = 0, False
        self.partial_steps, self._is_partial = 0, False
        """The number of steps in which a backward was for only a part of the outputs or gradients."""
        self.before_first_backward = True
        self.has_replayed = self._has_checked_sources = False
        self._last_separate: int | None = None
        self._separate_horizon = SEPARATE_HORIZON
        self._next_review = self._grew_at = 0
        self._target: Scope | None = None
        self._by_kind: dict[Hashable, _Scopes] = {}
        self._latest: Scope | None = None
        self._latest_from = self._latest_until = 0
        """The steps in which the latest scope came. They enter `_by_kind` only when that is needed."""

    def on_forward(self, is_recomputation: bool) -> bool:
        """Returns whether the target is due for a `review`."""
        if self._is_partial and not is_recomputation:
            self.partial_steps, self._is_partial = self.partial_steps + 1, False
        if not self._backward_ran:
            return False
        self.step, self._backward_ran = self.step + 1, False
        return self.step >= self._next_review and not is_recomputation

    def on_first_backward(self) -> None:
        self.before_first_backward = False

    def on_partial_backward(self) -> None:
        self._is_partial = True

    def on_separate_backward(self) -> None:
        if self._last_separate is not None:
            self._separate_horizon = _horizon_after(self.partial_steps - self._last_separate, self._separate_horizon)
        self._last_separate = self.partial_steps

    @property
    def expects_separate_backwards(self) -> bool:
        return self._last_separate is not None and self.partial_steps - self._last_separate <= self._separate_horizon

    def on_replay(self) -> None:
        self.has_replayed = True

    def on_sources_checked(self) -> None:
        self._has_checked_sources = True

    @property
    def expects_a_check(self) -> bool:
        """Whether a backward may well compare the fingerprints of the tensors that it recomputes from."""
        return self.before_first_backward or self.has_replayed or self._has_checked_sources

    def on_backward(self, scope: Scope) -> None:
        self._backward_ran = True
        if scope != self._latest:
            self._record_latest()
            self._latest, self._latest_from = scope, self.step
            if self._target is not None and self._target.covers(scope):
                self.review_soon()
            else:
                self._next_review = 0
        self._latest_until = self.step

    def _record_latest(self) -> None:
        if (scope := self._latest) is None or self._latest_from > self._latest_until:
            return
        by_kind, kind = dict(self._by_kind), _kind_of(scope)
        scopes = by_kind[kind] = by_kind.get(kind) or _Scopes(scope)
        scopes.see(scope, self._latest_from, self._latest_until)
        if len(by_kind) > REMEMBERED_SCOPES:
            del by_kind[min(by_kind, key=lambda kind: by_kind[kind].last_seen)]
        self._by_kind, self._latest_from = by_kind, self._latest_until + 1

    def review(self) -> Target | None:
        self._record_latest()
        by_kind, before = self._by_kind, self._target
        live = {kind: union for kind, scopes in by_kind.items() if (union := scopes.union(self.step))}
        if not live:
            return None
        kind: Hashable = None if before is None else _kind_of(before)
        if kind not in live or self.step - by_kind[kind].last_seen > _SWITCH_STEPS:
            kind = max(live, key=lambda other: by_kind[other].last_seen)
        self._target = target = live[kind]
        if before is None or not before.covers(target):
            self._grew_at = self.step - 1
        settled = self.step - self._grew_at >= HORIZON
        # Only time can shrink the target, and only if it is more than the latest scope.
        can_shrink = len(live) > 1 or target != self._latest
        self._next_review = self.step + (1 if not settled else _REVIEW_STEPS if can_shrink else 1 << 62)
        return Target(target, settled)

    def review_soon(self) -> None:
        """The target may have to shrink, or could not be acted on yet."""
        self._next_review = min(self._next_review, self.step + _REVIEW_STEPS)
