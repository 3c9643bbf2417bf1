"""A backward with create_graph=True can be differentiated again, to any order."""

import pytest
import torch
import torch.nn.functional as F
from support import SETTLING_STEPS, assert_same, check, counts, grads, leaf, memory, operators_run, residual_forwards
from support.haste import reset_compiler
from support.joint_passes import assume_every_size, joint_passes
from torch import nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

import lazybwd

STEPS_TO_RESIDUAL_FORM = SETTLING_STEPS + 1


def slope(y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def network(*middle):
    return nn.Sequential(nn.Linear(2, 32), nn.Tanh(), *middle, nn.Linear(32, 32), nn.SiLU(), nn.Linear(32, 1))


def test_derivatives_up_to_the_fourth(debug):
    def program(compile):
        x = leaf(5)
        derivatives = [compile(lambda x: (x * x.sin()).exp())(x)]
        for _ in range(4):
            derivatives.append(slope(derivatives[-1], x))
        return derivatives

    check(program, debug, 1e-4)


def test_the_higher_backwards_are_compiled(inductor):
    fn, x = inductor(lambda x: x.sin().exp()), leaf(64)
    assert_same(slope(slope(fn(x), x), x), slope(slope(x.sin().exp(), x), x))
    assert not {"aten::sin", "aten::cos", "aten::exp"} & set(operators_run(lambda: slope(slope(fn(x), x), x)))
    assert counts("replays") == [4]


@pytest.mark.parametrize("dynamic", [False, True])
def test_gradgradcheck_with_two_outputs(debug, dynamic):
    fn = debug(lambda x, w: (F.softmax(x @ w, -1), (x * x).sum(0)), dynamic=dynamic, options={"max_variants": 32})
    assert torch.autograd.gradgradcheck(fn, (leaf(2, 3, dtype=torch.double), leaf(3, 4, dtype=torch.double)))
    assert lazybwd.stats()["replays"] > 0


def test_one_derivative_serves_every_size(debug):
    def program(compile):
        fn, inputs = compile(lambda x: x.sin().flatten(), dynamic=True), [leaf(3, 4), leaf(5, 2), leaf(7, 7)]
        return [slope(slope(fn(x), x), x) for x in inputs]

    check(program, debug)
    assert lazybwd.stats()["regions"] == 3


def test_maml_and_a_hessian_vector_product(debug):
    def program(compile):
        model, x = network(), torch.randn(8, 2)
        loss = compile(lambda weights: functional_call(model, weights, x).square().mean())
        weights = dict(model.named_parameters())
        first = torch.autograd.grad(loss(weights), list(weights.values()), create_graph=True)
        product = torch.autograd.grad(first, list(weights.values()), [g.detach() for g in first], retain_graph=True)
        loss({name: weight - 0.1 * g for (name, weight), g in zip(weights.items(), first)}).backward()
        return product, grads(model)

    check(program, debug)


def test_a_vectorised_hessian(debug):
    def program(compile):
        return torch.autograd.functional.hessian(compile(lambda x: x.softmax(0)[0]), torch.randn(4), vectorize=True)

    check(program, debug)


def test_an_input_computed_from_another_input_is_counted_once(debug):
    def program(compile):
        x = leaf(4)
        return slope(slope(compile(lambda a, b: (a * b).sin())(x, x.exp()), x), x)

    check(program, debug, 1e-4)


def test_mutations_happen_once_and_views_keep_their_gradients(debug):
    def program(compile):
        norm, x = nn.BatchNorm1d(3), leaf(6, 3)

        def step(hidden):
            out = norm(hidden.add_(1)).sin()
            return out[1:], out[:, 0]

        hidden = x * 2
        y = compile(step)(hidden)[1]
        return slope(slope(y.sum() + hidden.square().sum(), x).square(), x), list(norm.buffers())

    check(program, debug, 1e-3)


def test_every_order_sees_the_mask_of_the_forward(both):
    x = leaf(256)
    y = both(lambda x: F.dropout(F.dropout(x.exp(), 0.3), 0.3))(x)
    state = torch.get_rng_state()
    assert_same(slope(slope(y, x), x), y)
    assert torch.equal(torch.get_rng_state(), state)
    assert counts("replays") == [2]


def test_create_graph_through_a_checkpoint_and_under_autocast(debug):
    def program(compile):
        model, x = network(), leaf(8, 2)
        with torch.autocast("cpu", torch.bfloat16):
            y = checkpoint(compile(model), x * 2, use_reentrant=False)
        slope(y.float(), x).square().sum().backward()
        return grads(model)

    check(program, debug, 2e-2)


def test_ordinary_steps_between_penalties_hold_only_the_input_in_addition(debug):
    model, x = network(), leaf(512, 2)
    fn = debug(lambda x: model(x.exp()))
    for _ in range(2):
        fn(x + 0).sum().backward()
    ordinary, penalised = memory(lambda: fn(x + 0)).held, x + 0
    slope(fn(penalised), x)
    for step in range(4 * SETTLING_STEPS):
        y = fn(x + 0)
        (y.sum() + (slope(y, x).square().sum() if step % 4 == 0 else 0)).backward()
    assert memory(lambda: fn(x + 0)).held <= ordinary + x.nbytes
    assert lazybwd.stats()["replays"] > SETTLING_STEPS
    assert not residual_forwards()


TOO_LARGE_TO_KEEP = 128 * 1024


@pytest.mark.limit("A freed input")
def test_a_late_create_graph_whose_data_is_gone_is_right_until_it_is_differentiated(debug):
    fn, w, data = debug(lambda data, w: (data + w).exp()), leaf(TOO_LARGE_TO_KEEP), torch.randn(TOO_LARGE_TO_KEEP)
    fn(data, w).sum().backward()
    with pytest.warns(lazybwd.FallbackWarning, match="keep_inputs"):
        first = slope(fn(data + 0, w), w)
    assert_same(first, (data + w).exp())
    with pytest.raises(RuntimeError, match="keep_inputs"):
        first.sum().backward()
    assert_same(slope(slope(fn(data + 0, w), w), w), (data + w).exp())


@pytest.mark.limit("`create_graph` without a replay")
def test_a_late_create_graph_whose_differentiable_input_is_gone_is_right_until_it_is_differentiated(debug):
    fn, x = debug(lambda x: x.exp()), leaf(TOO_LARGE_TO_KEEP)
    fn(x + 0).sum().backward()
    with pytest.warns(lazybwd.FallbackWarning, match="keep_inputs"):
        first = slope(fn(x + 0), x)
    assert_same(first, x.exp())
    with pytest.raises(RuntimeError, match=r"create_graph=True.*input x has been freed.*keep_inputs"):
        torch.autograd.grad(first.sum() + x.sum(), x)


@pytest.mark.limit("Mutated metadata or aliases")
def test_a_region_that_changes_inputs_which_share_memory_cannot_be_replayed(debug):
    w, base = leaf(4), torch.randn(6)
    y = debug(lambda a, b, w: (a.mul_(2) * b * w).sin())(base[:4], base[2:], w)
    with pytest.warns(lazybwd.FallbackWarning, match="shares memory"):
        first = slope(y, w)
    with pytest.raises(RuntimeError, match=r"shares memory.*torch\.compiler\.disable"):
        first.sum().backward()


def train_on_second_derivatives(compile, model, rows=lambda step: 256, after_each_step=lambda: None, **keywords):
    fn, results = compile(model, **keywords), []
    for step in range(STEPS_TO_RESIDUAL_FORM):
        model.zero_grad()
        x = leaf(rows(step), 2)
        u = fn(x)
        du = slope(u, x)
        (u[:, 0] * du[:, 1] - slope(du[:, 0], x)[:, 0]).square().mean().backward()
        results.append(grads(model))
        after_each_step()
    return results


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_steady_second_derivative_takes_the_residual_form_and_stops_replaying(debug, dynamic):
    def program(compile):
        rows = (lambda step: 256 + step) if dynamic else (lambda step: 256)
        return train_on_second_derivatives(compile, network(), rows, note_replays, dynamic=dynamic)

    def note_replays():
        replays.append(lazybwd.stats()["replays"])

    replays = []
    check(program, debug)
    assert len(residual_forwards()) == 2
    assert replays[-1] == replays[-3] > 0


def test_the_residual_form_runs_no_more_matmuls_than_eager(debug):
    def program(compile):
        model, x = network(), leaf(256, 2)
        fn = compile(model)

        def step():
            slope(fn(x), x).square().mean().backward(inputs=list(model.parameters()))

        for _ in range(STEPS_TO_RESIDUAL_FORM):
            step()
        return sum(name in ("aten::mm", "aten::addmm") for name in operators_run(step))

    assert program(debug) <= program(lambda fn: fn)
    assert any(residual_forwards())


def test_the_residual_form_copies_no_large_residual(debug, monkeypatch):
    model, x = network(), leaf(1024, 2)

    def held():
        reset_compiler()
        fn = debug(model)
        for _ in range(STEPS_TO_RESIDUAL_FORM):
            slope(slope(fn(x), x), x).square().mean().backward()
        return memory(lambda: slope(slope(fn(x), x), x)).held

    with_small_copies = held()
    monkeypatch.setattr("lazybwd.cut.exposure.SMALL_BYTES", 0)
    assert with_small_copies - held() < 1024 * 32 * 4


def test_the_residual_form_serves_every_other_backward_and_then_gives_way(debug):
    def program(compile):
        model, x = network(nn.LayerNorm(32)), leaf(256, 2)
        fn = compile(model)
        for _ in range(STEPS_TO_RESIDUAL_FORM):
            slope(fn(x), x).square().mean().backward()
        outputs = [fn(x) for _ in range(3)]
        rows = torch.randn(2, 256, 1)
        (batched,) = torch.autograd.grad(outputs[0], x, rows, is_grads_batched=True, create_graph=True)
        weight = slope(outputs[1], model[0].weight)
        (batched.square().mean() + weight.square().mean() + outputs[2].mean()).backward()
        before[:] = residual_forwards()
        return grads(model), fn(x)

    before = []
    check(program, debug, 1e-3)
    assert before[0] > 3
    assert residual_forwards() == before


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, tangent):
        return tangent


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def scaled_without_grad(x):
    with torch.no_grad():
        scale = x.sin()
    return x * scale


@pytest.mark.parametrize(
    ("layer", "takes_residual_form"),
    [
        (lambda x: x * x.detach().cos(), True),
        (scaled_without_grad, True),
        (lambda x: x * StraightThrough.apply(x), False),
        (F.dropout, True),
        (F.relu_, True),
    ],
    ids=["detach", "no_grad", "custom_function", "dropout", "in_place"],
)
def test_steady_higher_derivatives_respect_what_autograd_is_told(debug, layer, takes_residual_form):
    def program(compile):
        model = nn.Sequential(nn.Linear(2, 32), Lambda(layer), nn.Tanh(), nn.Linear(32, 1))
        return train_on_second_derivatives(compile, model)

    check(program, debug, 1e-4)
    assert any(residual_forwards()) == takes_residual_form


def test_a_steady_gradient_penalty_through_inductor(inductor):
    def program(compile):
        model = nn.Sequential(nn.Conv2d(2, 8, 3), nn.Softplus(), nn.Flatten(), nn.Linear(8 * 14 * 14, 1))
        fn = compile(model)
        for _ in range(STEPS_TO_RESIDUAL_FORM):
            model.zero_grad()
            x = leaf(8, 2, 16, 16)
            y = fn(x)
            (y.mean() + slope(y, x).square().sum()).backward()
        return grads(model)

    check(program, inductor, 1e-4)
    assert any(residual_forwards())


def test_a_late_create_graph_finds_a_temporary_input_whose_memory_the_plan_saved(debug):
    def program(compile):
        model, x = network(), leaf(4, 8, 2)
        fn = compile(model)
        fn(x * 2).sum().backward()
        slope(fn(x * 2), x).square().sum().backward()
        return grads(model)

    check(program, debug, 1e-4)


def test_a_derivative_is_compiled_again_for_a_tangent_that_begins_to_require_a_gradient(debug):
    def program(compile):
        fn, x, tangent = compile(lambda x: x.sin()), leaf(3), leaf(3)
        slope(fn(x), x)
        (first,) = torch.autograd.grad(fn(x), x, tangent, create_graph=True)
        return torch.autograd.grad(first.sum(), (x, tangent))

    check(program, debug)


def test_each_output_gets_its_own_derivative_and_takes_a_tangent_that_starts_within_its_storage(debug):
    def program(compile):
        fn, x = compile(lambda x: (x.sin(), x.exp())), leaf(4)
        firsts = [torch.autograd.grad(fn(x)[i], x, torch.randn(5)[1:], create_graph=True)[0] for i in (0, 1, 0)]
        return [slope(first, x) for first in firsts]

    check(program, debug)
    assert counts("regions") == [5]


def test_an_uncompiled_derivative_counts_an_input_computed_from_another_once(debug):
    def program(compile):
        x, rows = leaf(4), torch.randn(2, 3, 4)
        y = compile(lambda a, b: (a * b).sin())(x, x.exp())
        (first,) = torch.vmap(torch.vmap(lambda row: torch.autograd.grad(y, x, row, create_graph=True)))(rows)
        return first, torch.autograd.grad(first.sum(), x)

    with pytest.warns(lazybwd.FallbackWarning, match="cannot trace"):
        check(program, debug, 1e-4)


def test_a_derivative_that_assumed_a_size_serves_no_other(debug):
    def program(compile):
        fn = compile(lambda x: x.sin().sum(), dynamic=True)
        with joint_passes() as passes:
            fn(leaf(3))
            passes.append(assume_every_size)
            return [slope(fn(x), x) for x in (leaf(5), leaf(7), leaf(5))]

    check(program, debug)
    assert counts("regions") == [3]


def test_a_derivative_that_fails_to_compile_runs_uncompiled_and_is_not_tried_again(debug):
    fn, x, attempts = debug(lambda x: x.sin()), leaf(3), []

    def fail(_):
        attempts.append(None)
        raise ValueError("injected")

    with joint_passes() as passes, pytest.warns(lazybwd.FallbackWarning, match="uncompiled.*ValueError: injected"):
        fn(x)
        passes.append(fail)
        for _ in range(2):
            assert_same(slope(slope(fn(x), x), x), -x.sin())
    assert len(attempts) == 1
