"""Breadth on the debug backend, and depth on Inductor."""

import pytest


def on_both(name, cases, *, inductor):
    """Parametrises a test that takes `both`. Every case runs on the debug backend, and those named on Inductor too."""
    assert set(inductor) <= set(cases)
    pairs = [("debug", case) for case in cases] + [("inductor", case) for case in inductor]
    return pytest.mark.parametrize(("both", name), pairs, indirect=["both"])


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)
