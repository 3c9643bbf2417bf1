"""When plans change, with no compiler."""

import itertools
import random

from lazybwd.core.signature import Scope
from lazybwd.planning.policy import Policy

MAIN, SIDE, BOTH = Scope(0b01, 1), Scope(0b10, 1), Scope(0b11, 1)
HALF = MAIN._replace(autocast=(("cpu", "bfloat16"),))


def settled_targets(scopes):
    """The settled target in force after each step."""
    policy, current, history = Policy(), None, []
    for scope in scopes:
        policy.observe(scope)
        target = policy.step() and policy.review()
        if target and target.settled:
            current = target.scope
        history.append(current)
    return history


def changes(history):
    return [scope for scope, _ in itertools.groupby(history) if scope is not None]


def test_a_steady_scope_settles_within_ten_steps_and_not_at_once():
    history = settled_targets([MAIN] * 9)
    assert history[2] is None
    assert history[-1] == MAIN


def test_a_scope_that_stops_is_dropped_within_ten_steps():
    assert settled_targets([BOTH] * 30 + [MAIN] * 9)[-1] == MAIN


def test_alternating_scopes_settle_on_their_union():
    assert changes(settled_targets([MAIN, MAIN, MAIN, MAIN, MAIN, SIDE] * 50)) == [BOTH]


def test_a_scope_that_comes_every_16th_step_is_dropped_only_until_it_is_seen_to_return():
    history = settled_targets(([MAIN] * 15 + [BOTH]) * 30)
    assert changes(history[48:]) == [BOTH]


def test_random_scopes_stop_changing_the_target():
    rng = random.Random(0)
    history = settled_targets(rng.choices([MAIN, SIDE], [20, 1], k=2000))
    assert changes(history[500:]) == [BOTH]


def test_another_autocast_state_takes_over_only_once_the_first_has_stopped():
    assert changes(settled_targets([MAIN, HALF] * 20)) == [MAIN]
    assert settled_targets([MAIN] * 20 + [HALF] * 12)[-1] == HALF
