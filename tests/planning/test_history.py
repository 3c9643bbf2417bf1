"""When plans change, with no compiler."""

import itertools
import pickle
import random

import pytest

from lazybwd.core.signature import Scope
from lazybwd.core.values import mask_of
from lazybwd.planning.history import History

MAIN, SIDE, BOTH = Scope(0b01, 1), Scope(0b10, 1), Scope(0b11, 1)
HALF = MAIN._replace(autocast=(("cpu", "bfloat16"),))


def settled_targets(scopes):
    """The settled target in force after each step."""
    history, current, targets = History(), None, []
    for scope in scopes:
        history.on_backward(scope)
        target = history.on_forward(False) and history.review()
        if target and target.settled:
            current = target.scope
        targets.append(current)
    return targets


def changes(targets):
    return [scope for scope, _ in itertools.groupby(targets) if scope is not None]


def test_a_steady_scope_settles_within_ten_steps_and_not_at_once():
    targets = settled_targets([MAIN] * 9)
    assert targets[2] is None
    assert targets[-1] == MAIN


def test_a_scope_that_stops_is_dropped_within_ten_steps():
    assert settled_targets([BOTH] * 30 + [MAIN] * 9)[-1] == MAIN


def test_alternating_scopes_settle_on_their_union():
    assert changes(settled_targets([MAIN, MAIN, MAIN, MAIN, MAIN, SIDE] * 50)) == [BOTH]


def test_a_scope_that_comes_every_16th_step_is_dropped_only_until_it_is_seen_to_return():
    targets = settled_targets(([MAIN] * 15 + [BOTH]) * 30)
    assert changes(targets[48:]) == [BOTH]


def test_random_scopes_stop_changing_the_target():
    rng = random.Random(0)
    targets = settled_targets(rng.choices([MAIN, SIDE], [20, 1], k=2000))
    assert changes(targets[500:]) == [BOTH]


def test_another_autocast_state_takes_over_only_once_the_first_has_stopped():
    assert changes(settled_targets([MAIN, HALF] * 20)) == [MAIN]
    assert settled_targets([MAIN] * 20 + [HALF] * 12)[-1] == HALF


def random_subsets(count):
    rng = random.Random(0)
    return [Scope(mask_of(rng.sample(range(12), 3)), 1) for _ in range(count)]


def test_subsets_that_never_repeat_settle_on_every_output():
    assert changes(settled_targets(random_subsets(1000))[300:]) == [Scope(2**12 - 1, 1)]


def test_a_periodic_output_is_remembered_among_subsets_that_never_repeat():
    scopes = [each.union(Scope((step % 40 == 0) << 12, 1)) for step, each in enumerate(random_subsets(1000))]
    assert all(target.defined_tangents >> 12 for target in settled_targets(scopes)[100:])


@pytest.mark.parametrize("reviewed", [False, True])
def test_what_is_remembered_does_not_grow_with_the_scopes(reviewed):
    history, sizes = History(), []
    for size, scope in enumerate(random_subsets(1000)):
        history.on_backward(scope)
        history.on_backward(scope._replace(tangent_types=((0, size),)))
        if reviewed and history.on_forward(False):
            history.review()
        if size in (199, 999):
            sizes.append(len(pickle.dumps(history)))
    assert sizes[1] < 1.1 * sizes[0]


def test_a_steady_scope_is_not_reviewed_again():
    history, reviews = History(), []
    for step, scope in enumerate([BOTH] * 5 + [MAIN] * 50):
        history.on_backward(scope)
        if history.on_forward(False) and history.review():
            reviews.append(step)
    assert reviews[-1] < 20
