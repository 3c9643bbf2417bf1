"""Nothing is compiled inside a user's own CUDA graph capture that stock would not compile there."""

import contextlib
from unittest import mock

import pytest
import torch
from support import (
    SETTLING_STEPS,
    Heads,
    assert_same,
    backwards_served,
    forwards_by_plan,
    leaf,
    residual_forwards,
    settle,
)
from support.views import transposed

import lazybwd
from lazybwd._torch.eager import cudagraphs


def capturing():
    return mock.patch.object(cudagraphs, "is_capturing", lambda: True)


@contextlib.contextmanager
def compiling_nothing():
    def compiled():
        return [lazybwd.stats()[key] for key in ("regions", "plans", "variants")]

    before = compiled()
    with capturing():
        yield
    assert compiled() == before


def test_a_later_plan_waits_until_the_capture_is_over(debug):
    forward, x = debug(Heads()), torch.randn(256, 32)
    forward(x)[0].square().mean().backward()
    with compiling_nothing():
        settle(lambda: forward(x))
    settle(lambda: forward(x))
    assert lazybwd.stats()["plans"] == 2


def test_a_region_does_not_take_the_residual_form_inside_a_capture(debug):
    forward, x = debug(Heads()), leaf(256, 32)

    def step():
        torch.autograd.grad(forward(x)[1].sum(), x, create_graph=True)[0].square().sum().backward()

    step()
    with compiling_nothing():
        for _ in range(SETTLING_STEPS):
            step()
    step()
    assert residual_forwards() == [1]


def test_a_new_layout_is_copied_inside_a_capture_and_read_in_place_after_it(debug):
    forward, x, tangent = debug(lambda x: x.sin()), leaf(4, 6), transposed(4, 6)
    forward(x).backward(torch.randn(4, 6))
    with compiling_nothing():
        assert_same(torch.autograd.grad(forward(x), x, tangent)[0], tangent * x.cos())
    forward(x).backward(tangent)
    assert (lazybwd.stats()["variants"], lazybwd.stats()["copies"]) == (2, 1)


def test_a_borrowed_variant_is_kept_inside_a_capture(debug):
    forward, x, y = debug(lambda x, y: x * y), leaf(4), leaf(4)
    forward(x, y).backward(torch.ones(4))
    torch.autograd.grad(forward(x, y), x, torch.ones(4))
    with compiling_nothing():
        assert_same(torch.autograd.grad(forward(x, y), x, torch.ones(4))[0], y)
    assert (lazybwd.stats()["variants"], backwards_served()) == (1, 3)


def test_a_borrowed_variant_is_given_up_inside_a_capture_if_what_it_reads_has_changed(debug):
    forward, x, y = debug(lambda x, y: x * y), leaf(4), leaf(4)
    forward(x, y).backward(torch.ones(4))
    first, second = forward(x, y), forward(x, y)
    x.detach().add_(1)
    with compiling_nothing(), pytest.warns(lazybwd.FallbackWarning, match="being captured"):
        assert_same(torch.autograd.grad(first, x, torch.ones(4))[0], y)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            torch.autograd.grad(second, y, torch.ones(4))


@pytest.mark.limit("A new backward inside your own capture")
def test_other_outputs_run_uncompiled_inside_a_capture_and_are_compiled_after_it(debug):
    forward, x = debug(lambda x: (x.sin(), x.exp())), leaf(4)
    forward(x)[0].sum().backward()
    with compiling_nothing(), pytest.warns(lazybwd.FallbackWarning, match="being captured"):
        assert_same(torch.autograd.grad(forward(x)[1].sum(), x)[0], x.exp())
    forward(x)[1].sum().backward()
    assert (lazybwd.stats()["variants"], lazybwd.stats()["fallbacks"]) == (2, 1)


def test_other_outputs_take_the_general_variant_inside_a_capture_if_there_is_one(debug):
    forward, x = debug(lambda x: (x.sin(), x.exp(), x.cos()), options={"max_variants": 2}), leaf(4)
    for used in (0, 1):
        forward(x)[used].sum().backward()
    with compiling_nothing():
        assert_same(torch.autograd.grad(forward(x)[2].sum(), x)[0], -x.sin())


def test_a_head_that_comes_back_inside_a_capture_is_served_without_a_compile(debug):
    model, x = Heads(), torch.randn(256, 32)
    forward, weight = debug(model), model.trunk[0].weight
    settle(lambda: forward(x))
    with compiling_nothing(), pytest.warns(lazybwd.FallbackWarning, match="being captured"):
        assert_same(*(torch.autograd.grad(each(x)[1].mean(), weight) for each in (forward, model)))


@pytest.mark.limit("A new backward inside your own capture")
def test_a_derivative_that_first_comes_inside_a_capture_runs_uncompiled(debug):
    forward, x = debug(lambda x: x.sin()), leaf(4)
    forward(x).sum().backward()
    with compiling_nothing(), pytest.warns(lazybwd.FallbackWarning, match="being captured"):
        (slope,) = torch.autograd.grad(forward(x).sum(), x, create_graph=True)
    assert_same(torch.autograd.grad(slope.sum(), x)[0], -x.sin())


def test_the_first_backward_compiles_wherever_it_comes_as_in_stock(debug):
    with capturing():
        debug(lambda x: x.sin())(leaf(4)).sum().backward()
    assert lazybwd.stats()["variants"] == 1


def test_a_capture_does_not_switch_to_a_plan_that_exists_either(debug):
    forward, x = debug(Heads()), torch.randn(256, 32)
    settle(lambda: forward(x))
    for _ in range(2):
        sum(output.square().mean() for output in forward(x)).backward()
    first, slim = forwards_by_plan()
    with compiling_nothing():
        for _ in range(2):
            settle(lambda: forward(x))
    assert forwards_by_plan() == [first + 2 * SETTLING_STEPS, slim]
