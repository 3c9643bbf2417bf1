"""A backward that needs what its plan did not save."""

import pytest
import torch
import torch.nn.functional as F
from support import (
    SETTLING_STEPS,
    Heads,
    assert_same,
    backwards_served,
    check,
    counts,
    eager,
    forwards_by_plan,
    grads,
    leaf,
    operators_run,
    settle,
)
from torch import nn

import lazybwd


def replays():
    return lazybwd.stats()["replays"]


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
    assert replays() == 1


def test_a_replay_draws_the_same_masks_and_leaves_the_generator_alone(both):
    def heads(x, w):
        return F.dropout(x.sin(), 0.3), F.dropout((x @ w).exp(), 0.5)

    fn, x, w = both(heads), leaf(1024, 16), torch.randn(16, 16) / 4
    settle(lambda: fn(x, w))
    side = fn(x, w)[1]
    torch.rand(5)
    state = torch.get_rng_state()
    assert_same(torch.autograd.grad(side.sum(), x)[0], side.detach() @ w.t(), 1e-3)
    assert torch.equal(torch.get_rng_state(), state)
    assert replays() == 1


@torch.library.custom_op("lazybwd_tests::noise", mutates_args=())
def noise(like: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(like)


noise.register_fake(torch.empty_like)


def test_a_custom_operator_that_draws_without_saying_so_is_replayed_alike(debug):
    fn, x = debug(lambda x: (x.sin(), x.exp() * noise(x.detach()))), leaf(256, 64)
    settle(lambda: fn(x))
    side = fn(x)[1]
    assert_same(torch.autograd.grad(side.sum(), x)[0], side.detach())
    assert replays() == 1


def test_an_input_that_the_region_overwrites_is_replayed_from_its_old_value(both):
    def program(compile):
        model, start = Heads(), leaf(256, 32)
        fn = compile(lambda x: model(x.mul_(2).sin()))
        settle(lambda: fn(start + 1))
        x = start + 1
        return torch.autograd.grad(fn(x)[1].sum(), start), x

    check(program, both, 1e-4)
    assert replays() == 1


def test_inputs_kept_for_a_replay_go_through_saved_tensor_hooks(debug):
    def program(compile):
        model, start = Heads(), leaf(256, 32)
        fn = compile(model)
        settle(lambda: fn(start * 2))
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().t().contiguous(), lambda t: t.t()):
            side = fn(start * 2)[1]
        return torch.autograd.grad(side.sum(), start)

    check(program, debug, 1e-4)
    assert replays() == 1


@pytest.mark.parametrize("changed", ["x", "side.0.bias"])
def test_a_changed_input_that_the_replay_reads_is_an_error_that_names_it(debug, changed):
    model, x = Heads(), torch.randn(256, 32)
    fn = debug(model)
    settle(lambda: fn(x))
    side = fn(x)[1]
    (x if changed == "x" else model.side[0].bias).detach().add_(1)
    with pytest.raises(RuntimeError, match=f"modified by an inplace operation: {changed}"):
        side.sum().backward()


def test_a_change_to_what_no_running_backward_reads_is_fine(debug):
    def program(compile):
        model, x = Heads(), torch.randn(256, 32)
        fn = compile(model)
        for head in [0] * SETTLING_STEPS + [1]:
            y = fn(x)[head]
            (model.main if head else model.side[0]).weight.detach().mul_(0.9)
            y.mean().backward()
        return grads(model)

    check(program, debug)
    assert replays() == 1


def test_a_changed_saved_tensor_is_eagers_error(debug):
    y = debug(lambda x: x.exp())(leaf(3))
    y.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    assert forwards_by_plan() == [1]


def test_without_kept_inputs_a_replay_works_while_they_live_and_then_names_the_option(debug):
    model, x = Heads(), torch.randn(256, 32)
    fn = debug(lambda x: model(x.sin() * 2), options={"keep_inputs": False})
    settle(lambda: fn(x))
    gone, alive = fn(x + 0)[1], fn(x)[1]
    weight = model.side[0].weight
    assert_same(torch.autograd.grad(alive.sum(), weight), torch.autograd.grad(model(x.sin() * 2)[1].sum(), weight))
    with pytest.raises(RuntimeError, match=r"input x has been freed.*keep_inputs"):
        gone.sum().backward()


def two_towers(state, actor, critic):
    return (state.sin() @ actor).tanh(), (state.cos() @ critic).square()


def test_independent_outputs_go_backward_one_after_the_other_and_replay_only_once(both):
    def program(compile):
        fn, actor, critic = compile(two_towers), leaf(4, 4), leaf(4, 4)
        for _ in range(3):
            for output in fn(torch.randn(3, 4), actor, critic):
                output.sum().backward()
        return actor.grad, critic.grad

    check(program, both)
    assert replays() == 1


def test_separate_backwards_may_begin_after_the_plan_has_slimmed(debug):
    def program(compile):
        fn, actor, critic = compile(two_towers), leaf(64, 64), leaf(64, 64)
        settle(lambda: fn(torch.randn(256, 64), actor, critic))
        for output in fn(torch.randn(256, 64), actor, critic):
            output.mean().backward()
        return actor.grad, critic.grad

    check(program, debug, 1e-4)
    assert counts("plans", "replays") == [2, 1]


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
    assert replays() == 1


def test_twice_through_a_region_that_saves_nothing_is_fine_as_in_eager(debug):
    def program(compile):
        x = leaf(3)
        y = compile(lambda x: x + 1)(x)
        y.backward(torch.ones(3))
        y.backward(torch.ones(3))
        return x.grad

    check(program, debug)
    assert (backwards_served(), replays()) == (2, 0)


def logged_zeta(x):
    return x.log().sum(), torch.special.zeta(x, 2.0)


def logged_norm(x):
    hidden = x + 1
    norm = hidden.norm()
    return hidden.relu_().sum(), norm


@pytest.mark.parametrize(("function", "error"), [(logged_zeta, "zeta"), (logged_norm, "modified by an inplace")])
def test_an_output_that_cannot_be_differentiated_is_fine_until_it_is(both, function, error):
    fn, x = both(function), (torch.rand(5) + 2).requires_grad_()
    for _ in range(4):
        assert_same(torch.autograd.grad(fn(x + 0)[0], x), torch.autograd.grad(function(x)[0], x))
    assert replays() == 1
    with pytest.raises(RuntimeError, match=error):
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


def test_a_late_backward_under_autocast_whose_input_is_gone_keeps_full_precision(debug):
    fn, x, w, tangent = debug(lambda x, w: x.sin().cumsum(0) @ w), torch.randn(16, 8), leaf(8, 4), torch.randn(16, 4)
    (want,) = torch.autograd.grad(fn(x, w), w, tangent)
    y = fn(x + 0, w)
    with pytest.warns(lazybwd.FallbackWarning, match="keep_inputs"), torch.autocast("cpu", torch.bfloat16):
        assert_same(torch.autograd.grad(y, w, tangent)[0], want)


def test_separate_backwards_through_a_shared_trunk_succeed(debug):
    def program(compile):
        model = Heads()
        main, side = compile(model)(torch.randn(8, 32))
        main.sum().backward(retain_graph=compile is eager)
        side.sum().backward()
        return grads(model)

    check(program, debug)
    assert replays() == 1


def test_a_change_that_moves_no_version_goes_unnoticed_by_a_replay(debug):
    model, x = Heads(), torch.randn(256, 32)
    fn, weight = debug(model), model.side[0].weight
    settle(lambda: fn(x))
    side = fn(x)[1]
    model.side[0].bias.data.add_(1)
    assert_same(torch.autograd.grad(side.mean(), weight), torch.autograd.grad(model(x)[1].mean(), weight))
    assert replays() == 1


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


def test_a_backward_that_can_neither_replay_nor_use_its_saved_tensors_says_why(debug):
    fn = debug(lambda x, a, b: ((x + a).exp(), (x + b).exp()), options={"keep_inputs": False})
    a, b = leaf(3), leaf(3)
    first, second = fn(torch.randn(3), a, b)
    first.sum().backward(inputs=[a])
    with pytest.raises(RuntimeError, match=r"a second time without retain_graph=True.*x has been freed"):
        second.sum().backward()
    with pytest.raises(RuntimeError, match=r"has create_graph=True.*x has been freed"):
        torch.autograd.grad(second.sum(), b, create_graph=True)


def test_a_separate_backward_that_reads_no_saved_tensor_needs_no_replay(debug):
    def program(compile):
        a, b = leaf(3), leaf(3)
        for output in compile(lambda a, b: (a.sin(), b * 2))(a, b):
            output.sum().backward()
        return a.grad, b.grad

    check(program, debug)
    assert replays() == 0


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


def test_a_replay_with_retain_graph_frees_nothing(debug):
    def program(compile):
        x = leaf(256, 32)
        fn = compile(Heads())
        settle(lambda: fn(x))
        main, side = fn(x)
        return [torch.autograd.grad(each.sum(), x, retain_graph=True) for each in (side, side, main)]

    check(program, debug)
    assert lazybwd.stats()["replays"] == 2


def test_a_region_that_changes_an_inputs_metadata_cannot_be_replayed(debug):
    def fn(x, w):
        torch.ops.aten.t_(x)  # Dynamo breaks the graph at the method.
        return (x @ w).sin(), (x @ w).cos()

    first, second = debug(fn)(torch.randn(3, 4), leaf(3, 2))
    first.sum().backward()
    with pytest.raises(RuntimeError, match="it changes an input's metadata"):
        second.sum().backward()
