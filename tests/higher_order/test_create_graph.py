"""A backward with create_graph=True can be differentiated again, to any order."""

import pytest
import torch
import torch.nn.functional as F
from support import SETTLING_STEPS, assert_same, check, grads, leaf, memory, operators_run
from torch import nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

import lazybwd

STEPS_TO_UNFOLD = SETTLING_STEPS + 1


def slope(y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def network(*middle):
    return nn.Sequential(nn.Linear(2, 32), nn.Tanh(), *middle, nn.Linear(32, 32), nn.SiLU(), nn.Linear(32, 1))


def unfolded():
    return [region["name"] for region in lazybwd.explain().regions if region["name"].startswith("the unfolded forward")]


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


@pytest.mark.parametrize("dynamic", [False, True])
def test_gradgradcheck_with_two_outputs(debug, dynamic):
    fn = debug(lambda x, w: (F.softmax(x @ w, -1), (x * x).sum(0)), dynamic=dynamic, options={"max_variants": 32})
    assert torch.autograd.gradgradcheck(fn, (leaf(2, 3, dtype=torch.double), leaf(3, 4, dtype=torch.double)))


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
    assert not unfolded()


def test_a_late_create_graph_whose_data_is_gone_is_right_until_it_is_differentiated(debug):
    fn, w, data = debug(lambda data, w: (data + w).exp()), leaf(3), torch.randn(3)
    fn(data, w).sum().backward()
    with pytest.warns(lazybwd.FallbackWarning, match="keep_inputs"):
        first = slope(fn(data + 0, w), w)
    assert_same(first, (data + w).exp())
    with pytest.raises(RuntimeError, match="keep_inputs"):
        first.sum().backward()
    assert_same(slope(slope(fn(data + 0, w), w), w), (data + w).exp())


def test_a_late_create_graph_whose_differentiable_input_is_gone_names_the_option(debug):
    fn, x = debug(lambda x: x.exp()), leaf(3)
    fn(x + 0).sum().backward()
    with pytest.raises(RuntimeError, match=r"create_graph=True.*input x has been freed.*keep_inputs"):
        slope(fn(x + 0), x)


def test_a_region_that_changes_inputs_which_share_memory_cannot_be_replayed(debug):
    w, base = leaf(4), torch.randn(6)
    y = debug(lambda a, b, w: (a.mul_(2) * b * w).sin())(base[:4], base[2:], w)
    with pytest.warns(lazybwd.FallbackWarning, match="shares memory"):
        first = slope(y, w)
    with pytest.raises(RuntimeError, match=r"shares memory.*torch\.compiler\.disable"):
        first.sum().backward()


def train_on_second_derivatives(compile, model, rows=lambda step: 256, **keywords):
    fn, results = compile(model, **keywords), []
    for step in range(STEPS_TO_UNFOLD):
        model.zero_grad()
        x = leaf(rows(step), 2)
        u = fn(x)
        du = slope(u, x)
        (u[:, 0] * du[:, 1] - slope(du[:, 0], x)[:, 0]).square().mean().backward()
        results.append(grads(model))
    return results


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_steady_second_derivative_unfolds_and_stops_replaying(debug, dynamic):
    def program(compile):
        rows = (lambda step: 256 + step) if dynamic else (lambda step: 256)
        return train_on_second_derivatives(compile, network(), rows, dynamic=dynamic)

    check(program, debug)
    assert len(unfolded()) == 2


def test_an_unfolded_region_runs_no_more_matmuls_than_eager(debug):
    def program(compile):
        model, x = network(), leaf(256, 2)
        fn = compile(model)

        def step():
            slope(fn(x), x).square().mean().backward(inputs=list(model.parameters()))

        for _ in range(STEPS_TO_UNFOLD):
            step()
        return sum(name in ("aten::mm", "aten::addmm") for name in operators_run(step))

    assert program(debug) <= program(lambda fn: fn)


def test_an_unfolded_region_serves_every_other_backward_and_folds_again(debug):
    def program(compile):
        model, x = network(nn.LayerNorm(32)), leaf(256, 2)
        fn = compile(model)
        for _ in range(STEPS_TO_UNFOLD):
            slope(fn(x), x).square().mean().backward()
        outputs = [fn(x) for _ in range(3)]
        rows = torch.randn(2, 256, 1)
        (batched,) = torch.autograd.grad(outputs[0], x, rows, is_grads_batched=True, create_graph=True)
        weight = slope(outputs[1], model[0].weight)
        (batched.square().mean() + weight.square().mean() + outputs[2].mean()).backward()
        return grads(model), type(fn(x).grad_fn).__name__ != "_JunctionBackward"

    check(program, debug, 1e-3)
    assert unfolded()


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
    "layer",
    [lambda x: x * x.detach().cos(), scaled_without_grad, lambda x: x * StraightThrough.apply(x), F.dropout, F.relu_],
    ids=["detach", "no_grad", "custom_function", "dropout", "in_place"],
)
def test_steady_higher_derivatives_respect_what_autograd_is_told(debug, layer):
    def program(compile):
        return train_on_second_derivatives(compile, network(nn.Linear(32, 32), Lambda(layer)))

    check(program, debug, 1e-4)


def test_a_steady_gradient_penalty_through_inductor(inductor):
    def program(compile):
        model = nn.Sequential(nn.Conv2d(2, 8, 3), nn.Softplus(), nn.Flatten(), nn.Linear(8 * 14 * 14, 1))
        fn = compile(model)
        for _ in range(STEPS_TO_UNFOLD):
            model.zero_grad()
            x = leaf(8, 2, 16, 16)
            y = fn(x)
            (y.mean() + slope(y, x).square().sum()).backward()
        return grads(model)

    check(program, inductor, 1e-4)
    assert unfolded()


def test_a_late_create_graph_finds_a_temporary_input_whose_memory_the_plan_saved(debug):
    def program(compile):
        model, x = network(), leaf(4, 8, 2)
        fn = compile(model)
        fn(x * 2).sum().backward()
        slope(fn(x * 2), x).square().sum().backward()
        return grads(model)

    check(program, debug, 1e-4)
