"""A backward needs what its plan bet against. It is served from the saved frontier, and never by a replay."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import (
    SETTLING_STEPS,
    Heads,
    assert_same,
    check,
    counts,
    eager,
    forwards_by_plan,
    grads,
    leaf,
    memory,
    settle,
)
from torch import nn
from torch.utils.checkpoint import checkpoint


def assert_lost_a_bet():
    assert forwards_by_plan()[1] > 0
    assert counts("plans", "replays") == [2, 0]


@pytest.mark.parametrize("both", ["debug", pytest.param("inductor", marks=pytest.mark.slow)], indirect=True)
def test_a_revived_head_updates_batch_norm_once_and_sees_its_own_spectral_norm(both):
    def program(compile):
        # In float64, because BatchNorm magnifies the rounding of the small activations that spectral norm leaves.
        model, x = Heads(nn.BatchNorm1d(32)).double(), torch.randn(256, 32).double()
        nn.utils.parametrizations.spectral_norm(model.side[0])
        fn = compile(model)
        settle(lambda: fn(x))
        model.side[0].parametrizations.weight.original.data.normal_()
        side = fn(x)[1]
        fn(x)
        side.backward(torch.randn_like(x))
        return grads(model), list(model.buffers())

    check(program, both, 1e-8)
    assert_lost_a_bet()


def test_a_revived_head_sees_the_old_value_of_an_input_that_the_region_overwrites(both):
    def program(compile):
        model, start = Heads(), leaf(256, 32)
        fn = compile(lambda x: model(x.mul_(2).sin()))
        settle(lambda: fn(start + 1))
        x = start + 1
        return torch.autograd.grad(fn(x)[1].sum(), start), x

    check(program, both, 1e-4)
    assert_lost_a_bet()


def test_a_revived_head_needs_no_input_to_be_kept_and_may_retain_its_graph(debug):
    def program(compile):
        model, start = Heads(), leaf(256, 32)
        fn = compile(lambda x: model(x.sin() * 2), options={"keep_inputs": False})
        settle(lambda: fn(start + 0))
        main, side = fn(start + 0)
        return [torch.autograd.grad(each.sum(), start, retain_graph=True) for each in (side, side, main)]

    check(program, debug, 1e-4)
    assert_lost_a_bet()


def test_the_weights_of_an_unused_convolution_are_saved_without_a_channels_last_copy(unpadded):
    def program(compile):
        used, unused = nn.Conv2d(72, 72, 3, padding=1), nn.Conv2d(72, 256, 3, padding=1)
        fn, x = compile(lambda x: ((hidden := used(x)), unused(hidden).sin())), torch.randn(2, 72, 8, 8)
        settle(lambda: fn(x))
        assert compile is eager or memory(lambda: fn(x)[0]).held < unused.weight.nbytes
        return torch.autograd.grad(fn(x)[1].mean(), [used.weight, unused.weight])

    check(program, unpadded, 1e-4)
    assert counts("plans", "replays") == [2, 0]


def test_a_gradient_that_comes_back_is_served_too(both):
    def program(compile):
        model, x = nn.Sequential(*(each for _ in range(3) for each in (nn.Linear(32, 32), nn.GELU()))), leaf(512, 32)
        fn = compile(model)
        for _ in range(SETTLING_STEPS):
            torch.autograd.grad(fn(x + 0).sum(), x)
        fn(x + 0).square().mean().backward()
        return grads(model), x.grad

    check(program, both)
    assert_lost_a_bet()


@torch.library.custom_op("lazybwd_tests::numpy_noise", mutates_args=())
def numpy_noise(like: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(np.random.default_rng().random(like.shape, dtype="float32"))


numpy_noise.register_fake(torch.empty_like)


def drop_path(w):
    return w * w.new_empty(len(w), 1).bernoulli_(0.5)


NOISES = {
    "dropout": F.dropout,
    "checkpointed dropout": lambda w: checkpoint(F.dropout, w, use_reentrant=False),
    "checkpointed drop path": lambda w: checkpoint(drop_path, w, use_reentrant=False),
    "its own generator": lambda w: w * numpy_noise(w.detach()),
}


@pytest.mark.parametrize(
    ("backend", "noise"),
    [*(("debug", noise) for noise in NOISES), ("inductor", "dropout"), ("inductor", "checkpointed drop path")],
)
def test_a_revived_head_sees_the_noise_of_its_forward_and_leaves_the_generator_alone(request, backend, noise):
    """The output is its noise times ones, so its gradient is itself."""
    w, a = torch.ones(256, 64, requires_grad=True), leaf(256, 64)
    fn = request.getfixturevalue(backend)(lambda w, a: (a.sin(), NOISES[noise](w), (a @ a.t()).sin()))
    settle(lambda: fn(w, a))
    y = fn(w, a)[1]
    torch.rand(5)
    state = torch.get_rng_state()
    assert_same(torch.autograd.grad(y.sum(), w)[0], y.detach())
    assert torch.equal(torch.get_rng_state(), state)
    assert_lost_a_bet()


@pytest.mark.parametrize("budget", [0.0, 0.5])
def test_a_memory_budget_never_draws_a_mask_again(debug, budget):
    x, w = torch.ones(64, 64, requires_grad=True), torch.eye(64, requires_grad=True)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        y = debug(lambda x, w: F.dropout(F.dropout(F.dropout(x @ w) @ w) @ w))(x, w)
    assert_same(torch.autograd.grad(y.sum(), x)[0], y.detach())


calls = []


@torch.library.custom_op("lazybwd_tests::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    calls.append(None)
    return x + len(calls)


counted.register_fake(torch.empty_like)


def test_an_opaque_operator_runs_once_for_each_forward(debug):
    model, x = Heads(), leaf(256, 32)
    fn = debug(lambda x: (x.sin(), model.side(x * counted(x.detach()))))
    calls.clear()
    settle(lambda: fn(x))
    fn(x)[1].sum().backward()
    assert len(calls) == SETTLING_STEPS + 1
    assert_lost_a_bet()
