"""A backward that stock could not run from its saved tensors, and that runs the forward again."""

import pytest
import torch
import torch.nn.functional as F
from support import (
    assert_same,
    check,
    forwards_by_plan,
    grads,
    leaf,
)
from support.cases import on_both
from torch import nn

import lazybwd


def replays():
    return lazybwd.stats()["replays"]


def jacobian_rows(y, x, rows=None, **keywords):
    """The first time, a vmapped backward always replays."""
    rows = torch.randn(2, *y.shape) if rows is None else rows
    return torch.autograd.grad(y, x, rows, is_grads_batched=True, **keywords)[0]


def test_a_replay_draws_the_same_masks_and_leaves_the_generator_alone(both):
    x, rows = leaf(64, 16), torch.randn(2, 64, 16)
    y = both(lambda x: F.dropout(x.exp(), 0.5))(x)
    torch.rand(5)
    state = torch.get_rng_state()
    assert_same(jacobian_rows(y, x, rows), rows * y.detach())
    assert torch.equal(torch.get_rng_state(), state)
    assert replays() == 1


@torch.library.custom_op("lazybwd_tests::noise", mutates_args=())
def noise(like: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(like)


noise.register_fake(torch.empty_like)


def test_a_custom_operator_that_draws_without_saying_so_is_replayed_alike(debug):
    x, rows = leaf(64), torch.randn(2, 64)
    y = debug(lambda x: x.exp() * noise(x.detach()))(x)
    assert_same(jacobian_rows(y, x, rows), rows * y.detach())
    assert replays() == 1


def test_an_input_that_the_region_overwrites_is_replayed_from_its_old_value(debug):
    def program(compile):
        fn, start = compile(lambda x: x.mul_(2).sin()), leaf(8)
        fn(start + 1).sum().backward()
        x = start + 1
        return jacobian_rows(fn(x), start), x

    check(program, debug)
    assert replays() == 1


def test_inputs_kept_for_a_replay_go_through_saved_tensor_hooks(debug):
    def program(compile):
        fn, start = compile(lambda x: (x + 1).cumsum(0).sin()), leaf(8, 4)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().t().contiguous(), lambda t: t.t()):
            y = fn(start * 2)
        return jacobian_rows(y, start)

    check(program, debug, 1e-4)
    assert replays() == 1


def test_a_changed_saved_tensor_is_eagers_error(debug):
    y = debug(lambda x: x.exp())(leaf(3))
    y.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    assert forwards_by_plan() == [1]


def logged_zeta(x):
    return x.log().sum(), torch.special.zeta(x, 2.0)


def logged_norm(x):
    hidden = x + 1
    norm = hidden.norm()
    return hidden.relu_().sum(), norm


ERRORS = {logged_zeta: "zeta", logged_norm: "modified by an inplace"}


@on_both("function", ERRORS, inductor=[logged_norm])
def test_an_output_that_cannot_be_differentiated_is_fine_until_it_is(both, function):
    fn, x = both(function), (torch.rand(5) + 2).requires_grad_()
    for _ in range(4):
        assert_same(torch.autograd.grad(fn(x + 0)[0], x), torch.autograd.grad(function(x)[0], x))
    assert replays() == 1
    with pytest.raises(RuntimeError, match=ERRORS[function]):
        fn(x + 0)[1].sum().backward()


def router(x, w):
    with torch.autocast("cpu", enabled=False):
        return (x.sin() @ w).softmax(-1)


@pytest.mark.parametrize("in_backward", [False, True])
def test_the_backward_follows_its_own_autocast_state_and_stops_replaying(debug, in_backward):
    def program(compile):
        fn, w, results = compile(router), leaf(8, 4), []
        for _ in range(4):
            with torch.autocast("cpu", torch.bfloat16):
                y = fn(torch.randn(16, 8), w)
            with torch.autocast("cpu", torch.bfloat16, enabled=in_backward):
                results += torch.autograd.grad(y, w, torch.randn(16, 4))
        return results

    check(program, debug, 1e-6)
    assert replays() == in_backward


def test_a_backward_under_autocast_that_it_does_not_affect_needs_no_replay(debug):
    def program(compile):
        model = nn.Linear(8, 4)
        with torch.autocast("cpu", torch.bfloat16):
            compile(model)(torch.randn(3, 8)).sum().backward()
        return grads(model)

    check(program, debug)
    assert replays() == 0


def test_an_inference_tensor_that_the_plan_does_not_save_is_a_fine_input(debug):
    def program(compile):
        with torch.inference_mode():
            teacher = torch.randn(3)
        x = leaf(3)
        first = torch.autograd.grad(compile(lambda x, t: (x - t).exp())(x, teacher).sum(), x, create_graph=True)
        return first, torch.autograd.grad(first[0].sum(), x)

    check(program, debug)
    assert replays() == 1


def test_an_uncompiled_replay_draws_the_forwards_mask_and_frees_the_graph(debug):
    x, rows = leaf(64), torch.randn(2, 3, 64)
    y = debug(lambda x: F.dropout(x.exp()))(x)
    with pytest.warns(lazybwd.FallbackWarning, match="cannot trace"):
        (gradients,) = torch.vmap(torch.vmap(lambda row: torch.autograd.grad(y, x, row)))(rows)
    assert_same(gradients, rows * y)
    with pytest.raises(RuntimeError, match="Trying to backward through the graph a second time"):
        y.sum().backward()


def test_a_region_with_an_output_that_cannot_be_differentiated_still_gives_eagers_errors(debug):
    fn, start = debug(logged_zeta), (torch.rand(5) + 2).requires_grad_()
    x = start + 0
    changed, twice = fn(x)[0], fn(start + 0)[0]
    twice.backward()
    with pytest.raises(RuntimeError, match="Trying to backward through the graph a second time"):
        twice.backward()
    x.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation: x"):
        changed.backward()


@pytest.mark.parametrize("retain", [False, True])
def test_a_replay_frees_the_graph_unless_it_is_retained(debug, retain):
    x, rows = leaf(8), torch.randn(2, 8)
    y = debug(lambda x: x.cumsum(0).sin())(x)
    first = jacobian_rows(y, x, rows, retain_graph=retain)
    assert replays() == 1
    if retain:
        assert_same(jacobian_rows(y, x, rows), first)
    else:
        with pytest.raises(RuntimeError, match="Trying to backward through the graph a second time"):
            jacobian_rows(y, x, rows)


@pytest.mark.parametrize("kind", ["small", "small beside the activations"])
def test_a_late_penalty_finds_a_temporary_input_that_was_cheap_to_keep(debug, kind):
    rows, width = (64, 16) if kind == "small" else (1024 * 96, 24)

    def program(compile):
        w, start = leaf(width), leaf(rows, 1)
        fn = compile(lambda x: ((x + 1) + w).cumsum(1).tanh().mean())
        for _ in range(2):
            fn(start * 2).backward()
        (slope,) = torch.autograd.grad(fn(start * 2), start, create_graph=True)
        return torch.autograd.grad((rows * slope).square().mean(), w)

    check(program, debug, 1e-3)
    assert replays() == 1


def test_a_late_penalty_is_differentiated_through_the_history_of_a_temporary_input(debug):
    def program(compile):
        fn, start = compile(lambda x: (x + 1).cumsum(0).tanh()), leaf(8)
        fn(start * 2).sum().backward()
        (slope,) = torch.autograd.grad(fn(start.sin()).sum(), start, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), start)

    check(program, debug)


@pytest.mark.filterwarnings("ignore:.*would draw other random numbers:lazybwd.FallbackWarning")
def test_a_replay_leaves_the_generator_alone_if_only_an_unused_checkpoint_draws(debug):
    def program(compile):
        weight = torch.ones(8, requires_grad=True)

        def region(x):
            torch.utils.checkpoint.checkpoint(
                lambda x: torch.dropout(x * weight, 0.5, True).sin(), x, use_reentrant=False
            )
            return (x * weight).softmax(0)

        return torch.autograd.grad(compile(region)(torch.arange(8.0))[0], weight, create_graph=True), torch.rand(4)

    with torch._inductor.config.patch(fallback_random=True):
        check(program, debug)
