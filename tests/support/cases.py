"""Breadth on the debug backend, and depth on Inductor."""

import pytest


def on_both(name, cases, *, inductor):
    """Parametrises a test that takes `both`. On Inductor, the cases that are not named are left to the slow tests."""
    assert set(inductor) <= set(cases)
    pairs = [("debug", case) for case in cases]
    pairs += [("inductor", case) if case in inductor else slow("inductor", case) for case in cases]
    return pytest.mark.parametrize(("both", name), pairs, indirect=["both"])


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)
