"""A hook, `retain_grad` or `autograd.grad` on any output sees what it does in eager, or gets an error that says why."""

import pytest
import torch
from support import check, leaf

REGIONS = {
    "feeding": lambda x, scale: ((features := x.sin()), features.exp() * scale),
    "independent": lambda x, scale: (x.sin(), scale.exp()),
    "fed": lambda x, scale: ((y := x.sin()) * 2, scale.exp() * y.detach(), y),
}


def test_a_hook_on_an_unused_output_is_not_called(debug):
    def program(compile):
        x, seen = leaf(3), []
        used, unused = compile(lambda x: (x.sin(), x.exp()))(x)
        unused.register_hook(seen.append)
        used.sum().backward()
        return len(seen), x.grad

    check(program, debug)


@pytest.mark.parametrize("region", REGIONS)
def test_an_output_that_eager_would_stop_short_of_is_left_alone(debug, region):
    def program(compile):
        x, scale, seen, found = leaf(3), leaf(3), [], []
        first, second, *_ = compile(REGIONS[region])(x, scale)
        first.retain_grad(), first.register_hook(seen.append)
        for wanted in (scale, x, scale):
            torch.autograd.grad(first.square().sum() + second.sum(), wanted, retain_graph=True)
            found.append(first.grad)
        return found, seen

    check(program, debug)


@pytest.mark.parametrize("region", ["feeding", "independent"])
@pytest.mark.limit("A hook that replaces a requested gradient")
def test_autograd_grad_refuses_to_miss_a_hook_that_eager_would_apply(debug, region):
    x, scale = leaf(3), leaf(3)
    first, second = debug(REGIONS[region])(x, scale)
    first.register_hook(torch.neg)
    with pytest.raises(RuntimeError, match="as a hook has replaced it"):
        torch.autograd.grad(first.sum() + second.sum(), [first, scale])


def test_a_hook_runs_in_a_region_with_an_output_that_cannot_be_differentiated(debug):
    def program(compile):
        x = (torch.rand(5) + 2).requires_grad_()
        used, _ = compile(lambda x: (x.log(), torch.special.zeta(x, 2.0)))(x)
        used.register_hook(torch.neg)
        return torch.autograd.grad(used.sum(), x)

    check(program, debug)


PASSED = {
    "an output that feeds another": lambda x: ((features := x.sin()), features.exp() * x),
    "a view that feeds another output": lambda x: ((view := (a := x.sin())[1:]), a, view.exp() * x[1:]),
    "an output that its own operator saves": lambda x: (x.tanh(),),
    "such an output that another feeds": lambda x: ((y := x + 1).tanh(), y * 2),
}
WATCHERS = {"hook": lambda output: output.register_hook(torch.neg), "retain_grad": torch.Tensor.retain_grad}


@pytest.mark.parametrize("how", ["hook", "hook of a dead tensor", "late hook", "late retain_grad", "asked for"])
@pytest.mark.parametrize("region", PASSED)
@pytest.mark.limit("A second derivative through a hooked output")
def test_a_second_derivative_refuses_to_miss_a_hooked_output(debug, region, how):
    x = leaf(3)
    output, *others = debug(PASSED[region])(x)
    loss, wanted = output.sum() + sum(each.sum() for each in others), output if how == "asked for" else x
    if how.startswith("hook"):
        WATCHERS["hook"](output)
    if "dead" in how:
        del output, others
    (slope,) = torch.autograd.grad(loss, x, create_graph=True)
    if how.startswith("late"):
        WATCHERS[how.removeprefix("late ")](output)
    del loss
    with pytest.raises(RuntimeError, match="eager's backward would pass through that output"):
        torch.autograd.grad(slope.sum(), wanted, allow_unused=True)


@pytest.mark.parametrize("how", [*WATCHERS, "a hook that is removed"])
def test_a_second_derivative_that_misses_nothing_is_eagers(debug, how):
    def program(compile):
        x = leaf(3)
        features, scores = compile(PASSED["an output that feeds another"])(x)
        handle = WATCHERS[how](scores) if how in WATCHERS else features.register_hook(torch.neg)
        (slope,) = torch.autograd.grad(scores.sum(), x, create_graph=True)
        if how not in WATCHERS:
            handle.remove()
        return slope, torch.autograd.grad(slope.square().sum(), x)

    check(program, debug)


def test_a_penalty_leaves_an_independent_output_its_backward(debug):
    def program(compile):
        fn, x, w = compile(lambda x, w: (x.tanh(), (w * torch.ones(4096, 1)).cumsum(0).sin())), leaf(3), leaf(3)
        for _ in range(2):
            first, second = fn(x, w)
            torch.autograd.grad(first.sum(), x, create_graph=True)[0].sum().backward()
            second.mean().backward()
        return x.grad, w.grad

    check(program, debug, 1e-3)


@pytest.mark.limit("A hook that eager would not reach")
def test_the_engine_visits_a_tensor_after_an_output_that_eager_would_stop_short_of(debug):
    x, scale = leaf(3), leaf(3)
    first, second = debug(REGIONS["independent"])(x, scale)
    (after := first * 2).retain_grad()
    torch.autograd.grad(after.square().sum() + second.sum(), scale)
    torch.testing.assert_close(after.grad, 2 * after.detach())
