"""A forward's outputs, or its gradients, are asked for in several calls without `retain_graph`."""

import contextlib
import gc
import weakref

import pytest
import torch
from support import (
    Heads,
    PassesNone,
    assert_same,
    backwards_served,
    check,
    counts,
    eager,
    grads,
    leaf,
    memory,
    operators_run,
    settle,
)

from lazybwd.planning.history import SEPARATE_HORIZON

SIZE = (64, 64)
NBYTES = 64 * 64 * 4


def two_towers(state, actor, critic):
    return (state.sin() @ actor).tanh(), (state.cos() @ critic).square()


def test_independent_outputs_go_backward_one_after_the_other_without_a_replay(both):
    def program(compile):
        fn, actor, critic = compile(two_towers), leaf(4, 4), leaf(4, 4)
        for _ in range(3):
            for output in fn(torch.randn(3, 4), actor, critic):
                output.sum().backward()
        return actor.grad, critic.grad

    check(program, both)
    assert counts("replays") == [0]


def test_separate_backwards_may_begin_after_the_plan_has_slimmed(debug):
    def program(compile):
        fn, actor, critic = compile(two_towers), leaf(64, 64), leaf(64, 64)
        settle(lambda: fn(torch.randn(256, 64), actor, critic))
        for output in fn(torch.randn(256, 64), actor, critic):
            output.mean().backward()
        return actor.grad, critic.grad

    check(program, debug, 1e-4)
    assert counts("plans", "replays") == [2, 0]


@pytest.mark.parametrize("retain", [False, True])
def test_input_gradients_first_and_weight_gradients_later_each_pay_for_themselves(debug, retain):
    model, start = Heads().side, leaf(8, 32)
    fn, weights, tangent = debug(model), list(model.parameters()), torch.randn(8, 32)
    want = torch.autograd.grad(model(start * 2), [start, *weights], tangent)
    for _ in range(3):
        y, got = fn(start * 2), []
        first = operators_run(lambda: got.extend(torch.autograd.grad(y, start, tangent, retain_graph=retain)))  # noqa: B023
        second = operators_run(lambda: got.extend(torch.autograd.grad(y, weights, tangent)))  # noqa: B023
        assert_same(got, want)
    assert [(part.count("aten::mm"), part.count("aten::addmm")) for part in (first, second)] == [(3, 0), (5, 0)]
    assert counts("variants", "replays") == ([2, 0] if retain else [3, 1])


def test_the_same_output_twice_is_eagers_error_even_where_separate_backwards_work(debug):
    fn, inputs = debug(two_towers), (torch.randn(3, 4), leaf(4, 4), leaf(4, 4))
    for _ in range(2):
        first, second = fn(*inputs)
        first.sum().backward()
        with pytest.raises(RuntimeError, match="second time"):
            first.sum().backward()
        second.sum().backward()
    assert counts("replays") == [0]


def test_twice_through_a_region_that_saves_nothing_is_fine_as_in_eager(debug):
    def program(compile):
        x = leaf(3)
        y = compile(lambda x: x + 1)(x)
        y.backward(torch.ones(3))
        y.backward(torch.ones(3))
        return x.grad

    check(program, debug)
    assert (backwards_served(), *counts("replays")) == (2, 0)


@pytest.mark.limit("Separate backwards without `retain_graph`")
def test_separate_backwards_through_a_shared_trunk_succeed(debug):
    def program(compile):
        model = Heads()
        main, side = compile(model)(torch.randn(8, 32))
        main.sum().backward(retain_graph=compile is eager)
        side.sum().backward()
        return grads(model)

    check(program, debug)
    assert counts("replays") == [1]


@pytest.mark.parametrize("first", [lambda a: a.cumsum(0).sin(), lambda a: a * 2], ids=["reads", "reads nothing"])
def test_an_independent_output_that_has_died_is_replayed_in_any_step(debug, first):
    def program(compile):
        fn, a, b = compile(lambda a, b: (first(a), b.cumsum(0).cos())), leaf(3), leaf(3)
        sum(fn(a, b)).sum().backward()
        for loss in [output.sum() for output in fn(a, b)]:
            loss.backward()
        return a.grad, b.grad

    check(program, debug)
    assert counts("replays") == [1]


@pytest.mark.limit("Separate backwards without `retain_graph`")
def test_separate_backwards_both_visit_the_history_of_a_computed_input(debug):
    first, second = debug(lambda a, b: (a.sin(), b.cos()))(leaf(3).exp(), leaf(3))
    first.sum().backward()
    with pytest.raises(RuntimeError, match="second time"):
        second.sum().backward()


def test_a_separate_backward_that_reads_no_saved_tensor_needs_no_replay(debug):
    def program(compile):
        a, b = leaf(3), leaf(3)
        for output in compile(lambda a, b: (a.sin(), b * 2))(a, b):
            output.sum().backward()
        return a.grad, b.grad

    check(program, debug)
    assert counts("replays") == [0]


@contextlib.contextmanager
def no_collector():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def test_the_last_separate_backward_frees_the_saved_tensors(debug):
    fn = debug(lambda x, a, b: ((x + a).cumsum(0).sin().sum(), (x + b).cumsum(0).sin().sum()))
    x, weights = torch.randn(SIZE), (leaf(*SIZE), leaf(*SIZE))

    def step(parts, last_has_create_graph=False):
        outputs = fn(x, *weights)
        for part in range(parts):
            create_graph = last_has_create_graph and part == 1
            torch.autograd.grad(outputs[part], weights[part], create_graph=create_graph, retain_graph=False)
        return outputs

    step(2)
    step(2, last_has_create_graph=True)
    held = [memory(lambda: step(1)), memory(lambda: step(2)), memory(lambda: step(2, last_has_create_graph=True))]
    assert [each.held // NBYTES for each in held] == [1, 0, 0]


def test_a_change_between_separate_backwards_is_an_error_only_for_the_part_that_reads_it(debug):
    fn, a, b = debug(lambda a, b: (a.sin(), b.sin())), leaf(3), leaf(3)
    for output in fn(a, b):
        output.sum().backward()
    for changed in (a, b):
        first, second = fn(a, b)
        first.sum().backward()
        changed.detach().add_(1)
        if changed is a:
            assert_same(torch.autograd.grad(second.sum(), b)[0], b.cos())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        second.sum().backward()
    assert counts("replays") == [0]


@pytest.mark.parametrize("first_part", ["reads nothing", "has no tangent"])
def test_a_separate_backward_that_reads_no_saved_tensor_leaves_them_for_the_next(debug, first_part):
    fn, weights = debug(lambda x, a, b: (*two_towers(x, a, b), a * 2)), (leaf(*SIZE), leaf(*SIZE))
    x = torch.randn(SIZE)
    for output in fn(x, *weights)[:2]:
        output.sum().backward()
    first, second, doubled = fn(x, *weights)
    if first_part == "has no tangent":
        first.sum().backward()
        doubled = PassesNone.apply(doubled)
    doubled.sum().backward()
    assert_same(*(torch.autograd.grad(y.mean(), weights[1]) for y in (second, two_towers(x, *weights)[1])))
    assert counts("replays") == [0]


class SineOnTheContext(torch.autograd.Function):
    """What it puts on `ctx` is saved without autograd."""

    @staticmethod
    def forward(ctx, x):
        ctx.sums = x.cumsum(0)
        return ctx.sums.sin().sum()

    @staticmethod
    def backward(ctx, tangent):
        return (tangent * ctx.sums.cos()).flip(0).cumsum(0).flip(0)


def test_tensors_on_a_custom_functions_context_last_until_the_last_separate_backward(debug):
    fn = debug(lambda a, b: (SineOnTheContext.apply(a), SineOnTheContext.apply(b)))
    inputs = leaf(*SIZE), leaf(*SIZE)
    expected = [torch.autograd.grad(SineOnTheContext.apply(x), x) for x in inputs]

    def step():
        outputs = fn(*inputs)
        assert_same([torch.autograd.grad(y, x) for y, x in zip(outputs, inputs)], expected, 1e-4)
        return outputs

    step()
    assert memory(step).held < NBYTES
    assert counts("replays") == [0]


def two_losses(x, a, b):
    """Each saves one activation."""
    return (x + a).cumsum(0).sin().sum(), (x + b).cumsum(0).sin().sum()


def trunk_and_two_losses(x, a, b):
    return two_losses((x + a).cumsum(0).sin(), a, b)


@pytest.mark.parametrize(
    ("region", "kept", "activations"),
    [(two_losses, 2, 1), (two_losses, 1, 0), (trunk_and_two_losses, 2, 0)],
    ids=["an independent output", "that has died", "an output that shares a trunk"],
)
def test_a_backward_leaves_only_what_eager_would_and_no_input(debug, region, kept, activations):
    fn, weights = debug(region, options={"repartition": False}), (leaf(*SIZE), leaf(*SIZE))

    def step():
        outputs = fn(torch.randn(SIZE), *weights)
        torch.autograd.grad(outputs[0], weights[0])
        return outputs[:kept]

    step()
    with no_collector():
        assert memory(step).held // NBYTES == activations


def test_after_separate_backwards_have_stopped_a_loss_holds_nothing_again(debug):
    fn, weights = debug(trunk_and_two_losses, options={"repartition": False}), (leaf(*SIZE), leaf(*SIZE))

    def steps(count):
        losses = []
        for _ in range(count):
            losses.append(fn(torch.randn(SIZE), *weights)[0])
            losses[-1].backward()
        return losses

    for output in fn(torch.randn(SIZE), *weights):
        output.backward()
    # While another part is expected, it is only the latest forward that waits for it.
    assert NBYTES < memory(lambda: steps(5)).held == memory(lambda: steps(1)).held + 4 * 4
    steps(SEPARATE_HORIZON)
    assert memory(lambda: steps(5)).held == 5 * 4


def test_the_losses_of_one_step_hold_no_samples_of_a_bets_inputs(debug):
    a, b = leaf(64, 64), leaf(64, 64)
    fn = debug(lambda x: ((x.sin() @ a).tanh().sum(), (x.cos() @ b).square().sum()))
    settle(lambda: fn(torch.randn(1024, 64)))

    def micro_batches():
        losses = [fn(torch.randn(1024, 64))[0] for _ in range(5)]
        for loss in losses:
            loss.backward()
        return losses

    assert memory(micro_batches).held < 5 * 32  # Each loss, and the checksums of what its backward did not read.
    assert counts("plans") == [2]


def test_a_forward_whose_second_backward_never_comes_dies_without_the_collector(debug):
    fn, weights = debug(lambda x, a, b: two_towers(x, a, a @ b)), (leaf(*SIZE), leaf(*SIZE))
    for output in fn(torch.randn(SIZE), *weights):
        output.sum().backward(inputs=[weights[0]], retain_graph=False)
    with no_collector():
        outputs = fn(torch.randn(SIZE), *weights)
        outputs[1].sum().backward()
        storage = weakref.ref(outputs[0].untyped_storage())
        del outputs
        assert storage() is None
    assert counts("variants")[0] > 1
