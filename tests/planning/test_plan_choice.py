"""When a region compiles another plan, and which of its plans runs a forward."""

import pytest
import torch
from support import SETTLING_STEPS, assert_same, check, counts, forwards_by_plan, leaf, settle
from support.joint_passes import assume_every_size, joint_passes
from torch.utils.checkpoint import checkpoint

import lazybwd


def two_heads(a, b):
    return a.sin(), chain(b)


def chain(x):
    """It saves two activations, and its frontier is one."""
    return x.cumsum(0).sin().cumsum(0).sin()


def two_inputs():
    return leaf(256, 64), leaf(256, 64)


def test_a_few_steps_are_not_worth_a_plan(debug):
    fn, inputs = debug(two_heads), two_inputs()
    for _ in range(3):
        fn(*inputs)[0].sum().backward()
    assert counts("plans") == [1]
    settle(lambda: fn(*inputs))
    assert counts("plans") == [2]


def test_a_later_plan_waits_for_a_step_that_does_not_begin_inside_a_checkpoint(debug):
    fn, inputs = debug(two_heads), two_inputs()
    settle(lambda: checkpoint(fn, *inputs, use_reentrant=False) and fn(*inputs))
    assert counts("plans") == [1]
    settle(lambda: fn(*inputs))
    assert counts("plans") == [2]


def test_the_plan_does_not_change_for_a_forward_that_is_repeated_under_hooks_inside_a_backward(debug):
    fn, inputs = debug(two_heads), two_inputs()

    def repeat(_):
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach(), lambda t: t):
            fn(*inputs)[0].square().mean().backward()

    for _ in range(SETTLING_STEPS):
        y = leaf() * 2
        y.register_hook(repeat)
        y.backward()
    assert forwards_by_plan() == [SETTLING_STEPS]


def test_a_plan_whose_frontier_is_as_large_as_what_it_leaves_out_is_not_compiled(debug):
    fn, inputs = debug(lambda a, b: (a.sin(), b.cumsum(0).sin())), two_inputs()
    for _ in range(2):
        settle(lambda: fn(*inputs))
    assert forwards_by_plan() == [2 * SETTLING_STEPS]


def test_a_head_that_comes_back_for_good_gets_the_first_plan_and_a_plan_that_returns_is_not_compiled_again(debug):
    fn, inputs = debug(two_heads), two_inputs()
    settle(lambda: fn(*inputs))
    for _ in range(2):
        sum(output.square().mean() for output in fn(*inputs)).backward()
    assert counts("plans", "replays") == [2, 0]
    slim = forwards_by_plan()[1]
    for _ in range(2):
        settle(lambda: fn(*inputs))
    assert counts("plans", "replays") == [2, 0]
    assert forwards_by_plan()[1] > slim


def test_past_eight_plans_a_replay_runs_uncompiled(debug):
    fn, x = debug(lambda x: x.sin()), leaf(3)

    def rows_of_the_jacobian(count):
        rows = torch.randn(count, 3)
        assert_same(torch.autograd.grad(fn(x), x, rows, is_grads_batched=True)[0], rows * x.cos())

    for count in range(2, 9):
        rows_of_the_jacobian(count)
    with pytest.warns(lazybwd.FallbackWarning, match="used up its 8 compiles"):
        rows_of_the_jacobian(9)
    assert counts("plans") == [8]


def test_a_region_that_cannot_be_replayed_stays_with_its_first_plan(debug):
    (a, b), base = two_inputs(), torch.randn(65)
    fn = debug(lambda front, back: two_heads(a, b + front.mul_(0.5) + back))
    settle(lambda: fn(base[1:], base[:-1]))
    assert forwards_by_plan() == [SETTLING_STEPS]


def test_a_later_plan_that_assumed_a_size_serves_no_other(debug):
    def program(compile):
        fn, a, b = compile(two_heads, dynamic=True), *two_inputs()
        with joint_passes() as passes:
            fn(a, b)
            passes.append(assume_every_size)
            settle(lambda: fn(a, b))
        before[:], a = forwards_by_plan(), leaf(100, 64)
        return torch.autograd.grad(fn(a, leaf(100, 64))[0].sum(), a)

    before = []
    check(program, debug)
    first, slim = before
    assert slim > 0
    assert forwards_by_plan() == [first + 1, slim]


def test_plans_that_only_save_memory_stop_at_five(debug):
    fn, inputs = debug(lambda *xs: [chain(x) for x in xs]), [leaf(256, 64) for _ in range(5)]
    for head in range(5):
        for _ in range(2):
            settle(lambda: fn(*inputs), head)
    assert counts("plans") == [5]


def test_steady_batched_tangents_stay_with_the_plan_of_their_replay(debug):
    fn, x = debug(lambda x: (x.sin(), x.cumsum(0).sin())), leaf(256, 64)
    for _ in range(SETTLING_STEPS):
        torch.autograd.grad(fn(x)[0], x, torch.ones(2, 256, 64), is_grads_batched=True)
    assert (forwards_by_plan(), counts("replays")) == ([1, SETTLING_STEPS - 1], [1])


def test_a_steady_backward_under_autocast_gets_its_plan_even_if_it_could_never_replay(debug):
    fn, w = debug(lambda x, w: x.sin().cumsum(0) @ w, options={"keep_inputs": False}), leaf(8, 4)

    def step():
        y = fn(torch.randn(16, 8), w)
        with torch.autocast("cpu", torch.bfloat16):
            return torch.autograd.grad(y, w, torch.randn(16, 4))[0]

    with pytest.warns(lazybwd.FallbackWarning, match="full precision"):
        for _ in range(SETTLING_STEPS):
            step()
    fallbacks, gradient = counts("fallbacks"), step()
    assert torch.equal(gradient, gradient.bfloat16().float())
    assert counts("plans", "replays", "fallbacks") == [2, 0, *fallbacks]
