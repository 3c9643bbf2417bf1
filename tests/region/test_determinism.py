"""Deterministic mode is turned on after the forward. No way of running the backward may ignore that."""

import contextlib

import pytest
import torch
from support import SETTLING_STEPS, Heads, assert_same, leaf, settle

import lazybwd


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def from_saved_tensors(fn, x):
    y = fn(x)[0].sum()
    return lambda: torch.autograd.grad(y, x), 0


def a_head_that_the_plan_bet_against(fn, x):
    settle(lambda: fn(x))
    y = fn(x)[1].sum()
    return lambda: torch.autograd.grad(y, x), 0


def the_second_of_separate_backwards(fn, x):
    main, side = fn(x)
    torch.autograd.grad(main.sum(), x)
    return lambda: torch.autograd.grad(side.sum(), x), 1


def vmapped_tangents(fn, x):
    y = fn(x)[0]
    return lambda: torch.autograd.grad(y, x, torch.ones(2, *y.shape), is_grads_batched=True), 1


def a_recomputed_derivative(fn, x):
    y = fn(x)[0].sum()
    return lambda: torch.autograd.grad(y, x, create_graph=True), 1


def a_derivative_of_residuals(fn, x):
    for _ in range(SETTLING_STEPS):
        torch.autograd.grad(fn(x)[0].sum(), x, create_graph=True)
    assert any(region["name"].startswith("the derivative of residuals") for region in lazybwd.explain().regions)
    y = fn(x)[0].sum()
    return lambda: torch.autograd.grad(y, x, create_graph=True), 0


@pytest.mark.parametrize(
    "way",
    [
        from_saved_tensors,
        a_head_that_the_plan_bet_against,
        the_second_of_separate_backwards,
        vmapped_tangents,
        a_recomputed_derivative,
        a_derivative_of_residuals,
    ],
)
@pytest.mark.limit("Deterministic mode turned on late")
def test_every_compiled_way_to_run_a_backward_refuses_and_loses_nothing(debug, way):
    backward, replays = way(debug(Heads()), leaf(256, 32))
    before = lazybwd.stats()["replays"]
    with deterministic(), pytest.raises(RuntimeError, match="Turn it on before the forward"):
        backward()
    assert backward()[0] is not None
    assert lazybwd.stats()["replays"] - before == replays


def test_a_replay_of_a_deterministic_forward_runs(debug):
    model, x = Heads(), leaf(8, 32)
    with deterministic():
        main, side = debug(model)(x)
        torch.autograd.grad(main.sum(), x)
        assert_same(torch.autograd.grad(side.sum(), x), torch.autograd.grad(model(x)[1].sum(), x))
    assert lazybwd.stats()["replays"] == 1
