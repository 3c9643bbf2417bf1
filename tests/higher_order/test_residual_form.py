"""When steady `create_graph=True` gives a region the residual form, and what that form then serves."""

import pytest
import torch
from support import SETTLING_STEPS, assert_same, check, counts, leaf, residual_forwards
from support.joint_passes import assume_every_size, joint_passes

import lazybwd

ROWS = 256


def layer(x, w):
    return (x @ w).sin()


def inputs(rows=ROWS):
    return leaf(rows, 64), (torch.randn(64, 64) / 8).requires_grad_()


def penalty_step(fn, x, w):
    (slope,) = torch.autograd.grad(fn(x, w).sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().mean(), w)


def steady(fn, x, w):
    return [penalty_step(fn, x, w) for _ in range(SETTLING_STEPS)]


def test_the_residual_form_is_not_for_the_first_few_steps(debug):
    fn, (x, w) = debug(layer), inputs()
    for _ in range(3):
        penalty_step(fn, x, w)
    assert (counts("replays"), residual_forwards()) == ([3], [])


def test_the_residual_form_is_not_for_batched_tangents(debug):
    fn, (x, w) = debug(layer), inputs()
    for _ in range(SETTLING_STEPS):
        torch.autograd.grad(fn(x, w), x, torch.randn(2, ROWS, 64), create_graph=True, is_grads_batched=True)
    assert (counts("replays"), residual_forwards()) == ([SETTLING_STEPS], [])


def test_the_residual_form_is_not_for_a_region_that_saves_little(debug):
    check(lambda compile: steady(compile(layer), *inputs(4)), debug, 1e-4)
    assert not residual_forwards()


def test_the_residual_form_is_not_for_a_region_with_repartition_off(debug):
    check(lambda compile: steady(compile(layer, options={"repartition": False}), *inputs()), debug, 1e-4)
    assert not residual_forwards()


def test_the_residual_form_is_not_for_a_region_that_changes_an_input(debug):
    def program(compile):
        calls = torch.zeros(1)
        return steady(compile(lambda x, w: (calls.add_(1), layer(x, w))[1]), *inputs()), calls

    check(program, debug, 1e-4)
    assert not residual_forwards()


def test_the_residual_form_waits_until_no_hooks_pack_the_saved_tensors(debug):
    fn, (x, w) = debug(layer), inputs()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach(), lambda t: t):
        steady(fn, x, w)
    assert not residual_forwards()
    penalty_step(fn, x, w)
    assert residual_forwards() == [1]


def test_the_residual_form_waits_while_recompiles_are_forbidden(debug):
    fn, (x, w) = debug(layer), inputs()
    penalty_step(fn, x, w)
    with torch.compiler.set_stance("fail_on_recompile"):
        steady(fn, x, w)
    assert not residual_forwards()
    penalty_step(fn, x, w)
    assert residual_forwards() == [1]


def test_the_residual_form_never_replays_and_is_reused_when_it_returns_after_ordinary_steps(
    debug,
):
    fn, (x, w) = debug(layer), inputs()
    steady(fn, x, w)
    before, (forwards,) = counts("regions", "replays"), residual_forwards()
    steady(fn, x, w)
    assert (counts("regions", "replays"), residual_forwards()) == (before, [forwards + SETTLING_STEPS])
    for _ in range(2):
        fn(x, w).sum().backward()
    assert residual_forwards() == [forwards + SETTLING_STEPS + 1]
    steady(fn, x, w)
    assert residual_forwards()[0] > forwards + SETTLING_STEPS + 1
    assert counts("regions") == before[:1]


def test_the_residual_form_differentiates_a_tangent_that_begins_to_require_a_gradient(debug):
    def program(compile):
        fn, (x, w), tangent = compile(layer), inputs(), leaf(ROWS, 64)
        steady(fn, x, w)
        (slope,) = torch.autograd.grad(fn(x, w), x, tangent, create_graph=True)
        return torch.autograd.grad(slope.square().mean(), (w, tangent))

    check(program, debug, 1e-4)
    assert any(residual_forwards())


def test_the_residual_form_follows_the_autocast_state_of_the_backward(debug):
    def program(compile):
        fn, (x, w) = compile(layer), inputs()
        steady(fn, x, w)
        y, before[:] = fn(x, w), counts("replays")
        with torch.autocast("cpu", torch.bfloat16):
            (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return torch.equal(slope, slope.bfloat16().float())

    before = []
    check(program, debug)
    assert counts("replays") == [before[0] + 1]
    assert any(residual_forwards())


def test_a_changed_input_is_eagers_error_in_the_residual_form(debug):
    fn, (x, w) = debug(layer), inputs()
    steady(fn, x, w)
    y = fn(x, w)
    w.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(y.sum(), x, create_graph=True)
    assert any(residual_forwards())


def test_a_residual_form_that_fails_to_compile_warns_and_is_not_tried_again(debug):
    fn, (x, w) = debug(layer), inputs()

    def fail_once(_):
        passes.clear()
        raise ValueError("injected")

    with joint_passes() as passes:
        penalty_step(fn, x, w)
        passes.append(fail_once)
        with pytest.warns(lazybwd.FallbackWarning, match="recompute the forward.*injected"):
            assert_same(steady(fn, x, w), steady(layer, x, w), 1e-4)
    assert not residual_forwards()


def test_a_residual_form_that_assumed_a_size_serves_no_other(debug):
    def program(compile):
        fn, (x, w) = compile(layer, dynamic=True), inputs()
        with joint_passes() as passes:
            penalty_step(fn, x, w)
            passes.append(assume_every_size)
            steady(fn, x, w)
            before[:] = residual_forwards()
            return penalty_step(fn, leaf(100, 64), w)

    before = []
    check(program, debug, 1e-4)
    assert residual_forwards() == before != []
