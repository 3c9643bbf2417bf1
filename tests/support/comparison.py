"""The comparison with eager."""

import torch
from torch.utils import _pytree as pytree

from support.reports import backwards_served


def eager(fn, **_):
    return fn


def assert_same(actual, expected, tol=1e-5):
    """Leaf by leaf. None is not zeros, and NaN matches nothing."""
    actual, expected = pytree.tree_leaves(actual), pytree.tree_leaves(expected)
    assert [leaf is None for leaf in actual] == [leaf is None for leaf in expected], "None in other places"
    for got, want in zip(actual, expected):
        if isinstance(want, torch.Tensor):
            torch.testing.assert_close(got, want, rtol=tol, atol=tol)
        else:
            assert got == want


def check(program, compile, tol=1e-5, *, reaches_backward=True):
    """Runs `program(compile)` from one seed, eagerly and compiled, and compares what it returns.

    Eager and stock would pass that comparison too, so lazybwd must also have served a backward of the compiled run.
    With `reaches_backward=False`, it must have served none.
    """
    torch.manual_seed(0)
    expected = program(eager)
    before = backwards_served()
    torch.manual_seed(0)
    actual = program(compile)
    served = backwards_served() - before
    assert_same(actual, expected, tol)
    if reaches_backward:
        assert served > 0, "no backward went through lazybwd"
    else:
        assert served == 0, "a backward went through lazybwd"
