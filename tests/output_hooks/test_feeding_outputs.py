"""An output that feeds another output has its whole gradient, for whoever looks."""

import functools
import gc
import weakref

import pytest
import torch
from support import SETTLING_STEPS, check, counts, grads, leaf, mlp, variants
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import lazybwd

pytestmark = pytest.mark.filterwarnings("ignore:Using backward")


class Layers(nn.Module):
    """Each output feeds the next, and the first also skips to the last."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = mlp(8, 1), nn.Linear(8, 8), mlp(8, 1)

    def forward(self, x):
        early = self.first(x)
        late = self.second(early)
        return self.head(late) * early, late, early


def retained(_, scores, *features):
    for each in features:
        each.retain_grad()
    (scores.sum() + features[1].square().sum()).backward()
    return [each.grad for each in features]


def changed_by_hooks(_, scores, late, early):
    late.register_hook(lambda gradient: gradient.clamp(max=0))
    early.register_hook(torch.zeros_like)
    scores.sum().backward()


def only_the_first(_, scores, late, early):
    early.register_hook(torch.neg)
    (scores.sum() + late.sum()).backward()


def asked_for(_, scores, *features):
    found = torch.autograd.grad(scores[0].sum(), features[1], retain_graph=True)
    return found, torch.autograd.grad(scores[1].sum(), features)


def asked_for_with_a_weight(model, scores, late, _):
    return torch.autograd.grad(scores.sum(), [model.first[0].weight, torch.autograd.graph.get_gradient_edge(late)])


def among_the_inputs(_, scores, late, __):
    scores.sum().backward(inputs=[late])
    return late.grad


def asked_for_and_then_trained(_, scores, late, __):
    found = torch.autograd.grad(scores.sum(), late, retain_graph=True)
    scores.square().sum().backward()
    return found


def changed_in_place(_, scores, late, __):
    late.retain_grad()
    scores.mul_(2).sum().backward()
    return late.grad


def in_a_penalty(_, scores, late, __):
    (gradient,) = torch.autograd.grad(scores.sum(), late, create_graph=True)
    gradient.square().sum().backward()
    return gradient


def hooked_with_create_graph(model, scores, late, _):
    late.register_hook(torch.neg)
    return torch.autograd.grad(scores.sum(), list(model.parameters()), create_graph=True)


def first_hooked_with_create_graph(_, scores, __, early):
    early.register_hook(torch.neg)
    scores.sum().backward(create_graph=True)


def vmapped(model, scores, late, early):
    late.register_hook(torch.neg)
    tangents = torch.randn(3, *scores.shape)
    return torch.autograd.grad(scores, [early, model.first[0].bias], tangents, is_grads_batched=True)


def under_autocast(_, scores, late, __):
    with torch.autocast("cpu", torch.bfloat16):
        return torch.autograd.grad(scores.sum(), late)


def not_reached(model, scores, late, early):
    seen = []
    for each in (late, early):
        each.register_hook(lambda gradient: seen.append(gradient.clone()))
    torch.autograd.grad(scores.sum() + early.sum(), model.second.bias, retain_graph=True)
    torch.autograd.grad(scores.sum(), early, retain_graph=True)
    early.sum().backward()
    return seen


WATCHERS = [
    not_reached,
    retained,
    changed_by_hooks,
    only_the_first,
    asked_for,
    asked_for_with_a_weight,
    among_the_inputs,
    asked_for_and_then_trained,
    changed_in_place,
    in_a_penalty,
    hooked_with_create_graph,
    vmapped,
    under_autocast,
]


class Pooled(Layers):
    """The second output is a view of the third, or of something that the third is a view of too."""

    def __init__(self, has_hidden_base):
        super().__init__()
        self.has_hidden_base = has_hidden_base

    def forward(self, x):
        hidden = self.second(self.first(x)).sin()
        early, late = hidden[:, 1:] if self.has_hidden_base else hidden, hidden[:, 0]
        return self.head(late) * early.sum(1), late, early


def watched_by(watch, compile, steps_before=0, call=lambda fn, x: fn(x), make=Layers):
    model, x = make(), torch.randn(2, 1024 if steps_before else 3, 8)
    fn = compile(model)
    for _ in range(steps_before):
        fn(x)[2].mean().backward()
    model.zero_grad()
    return watch(model, *call(fn, x)), grads(model)


@pytest.mark.parametrize("watch", WATCHERS)
def test_every_way_to_look_sees_eagers_gradient_from_the_first_step(debug, watch):
    check(functools.partial(watched_by, watch), debug)


@pytest.mark.parametrize("has_hidden_base", [False, True])
@pytest.mark.parametrize(
    "watch", [not_reached, retained, changed_by_hooks, only_the_first, asked_for, in_a_penalty, vmapped]
)
def test_an_output_that_is_a_view_of_another_has_its_whole_gradient_too(debug, watch, has_hidden_base):
    check(functools.partial(watched_by, watch, make=lambda: Pooled(has_hidden_base)), debug)


class Patches(Layers):
    """The third output is one of two views of the input, and the second is computed from both."""

    def forward(self, x):
        early, rest = x.chunk(2)
        late = self.second(self.first(early)) * rest
        return self.head(late) * early, late, early


@pytest.mark.parametrize("is_leaf", [False, True])
@pytest.mark.parametrize(
    "watch", [not_reached, retained, only_the_first, asked_for_with_a_weight, first_hooked_with_create_graph]
)
def test_an_output_that_is_a_view_of_an_input_has_its_whole_gradient_too(debug, watch, is_leaf):
    def program(compile):
        model, x = Patches(), leaf(4, 8)
        return watch(model, *compile(model)(x if is_leaf else x.sin().t().t())), grads(model), x.grad

    check(program, debug)


def test_a_view_of_a_weight_feeds_the_only_other_output(both, at_any_size):
    def program(compile):
        weight, seen = leaf(3, 4), []
        fn = compile(lambda x: ((turned := weight.t()), x @ turned))
        for is_watched in (False, True, False):
            turned, product = fn(torch.randn(2, 4))
            if is_watched:
                turned.register_hook(lambda gradient: seen.append(gradient.clone()) or -gradient)
            product.sum().backward()
        return seen, weight.grad

    check(program, both)


def negated_features(compile, ask):
    x, scale = leaf(3), leaf(3)
    features, scores = compile(lambda x, scale: ((features := x.sin()), features * scale))(x, scale)
    features.register_hook(torch.neg)
    return ask(scores.sum(), x, features, scale)


@pytest.mark.parametrize(
    "ask",
    [
        lambda score, x, features, scale: torch.autograd.grad(score, features),
        lambda score, x, features, scale: torch.autograd.grad(score, [x, features]),
        lambda score, x, features, scale: score.backward(inputs=[features, scale]) or (features.grad, scale.grad),
    ],
    ids=["alone", "with_an_earlier_leaf", "among_the_inputs"],
)
def test_an_output_that_is_asked_for_is_changed_by_its_hook_where_eagers_is(debug, ask):
    check(functools.partial(negated_features, ask=ask), debug)


def test_through_inductor_with_a_later_plan(inductor):
    check(functools.partial(watched_by, changed_by_hooks, steps_before=SETTLING_STEPS), inductor, 1e-3)
    assert counts("replays") == [0]
    assert "Watched: late; early" in lazybwd.explain().details()


def test_under_a_checkpoint(debug):
    check(functools.partial(watched_by, retained, call=functools.partial(checkpoint, use_reentrant=False)), debug)


def test_with_stages_and_accumulation(debug, at_any_size):
    def program(compile):
        model = Layers()
        model.second.weight.register_post_accumulate_grad_hook(lambda _: None)
        fn = compile(model)
        return [retained(model, *fn(torch.randn(3, 8))) for _ in range(2)], grads(model)

    check(program, debug)
    assert counts("staged_backwards") == [2]
    assert variants()[-1]["added_in_place"]


def test_a_hook_whose_tensor_has_died_is_seen(debug):
    def program(compile):
        model = Layers()
        scores, late, _ = compile(model)(torch.randn(3, 8))
        late.register_hook(torch.neg)
        del late, _
        scores.sum().backward()
        return grads(model)

    check(program, debug)


def test_outputs_of_a_subclass(debug):
    def program(compile):
        x = TwoTensor(torch.randn(3), torch.randn(3)).requires_grad_()
        features, scores = compile(lambda x: ((features := x.sin()), features.exp() * x))(x)
        features.register_hook(torch.neg)
        found = torch.autograd.grad(scores, [features, x], TwoTensor(torch.ones(3), torch.ones(3)))
        return [(each.a, each.b) for each in found]

    check(program, debug)


def test_an_output_that_is_returned_twice_or_that_a_view_is_taken_of(debug):
    def region(x):
        features = x.sin()
        return features, features.contiguous(), features[0], features.exp()

    def program(compile):
        x = leaf(3, 4)
        features, again, row, scores = compile(region)(x)
        features.retain_grad()
        (again.sum() + row.square().sum() + scores.sum()).backward()
        return features.grad, x.grad

    check(program, debug)


def test_with_no_output_hooked_it_runs_one_variant_even_under_autograd_grad(debug):
    model = Layers()
    fn = debug(model)
    fn(torch.randn(3, 8))[0].sum().backward()
    torch.autograd.grad(fn(torch.randn(3, 8))[0].sum(), list(model.parameters()))
    assert [(variant["calls"], variant["watched_outputs"]) for variant in variants()] == [(2, [])]


def test_nothing_outlives_its_step(debug):
    fn = debug(Layers())
    fn(torch.randn(3, 8))
    gc.disable()
    try:
        outputs = fn(torch.randn(3, 8))
        references = [weakref.ref(each) for output in outputs for each in (output, output.grad_fn)]
        retained(None, *outputs)
        del outputs
        assert [reference() for reference in references] == [None] * 6
    finally:
        gc.enable()


class Counts(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, counter):
        ctx.counter = counter
        return x * 2

    @staticmethod
    def backward(ctx, tangent):
        ctx.counter.add_(1)
        return tangent * 2, None


def test_a_mutation_in_the_backward_between_two_outputs_is_made_once(debug):
    def program(compile):
        x, counter = leaf(3), torch.zeros(())
        features, scores = compile(lambda x: ((features := x.sin()), Counts.apply(features, counter)))(x)
        features.retain_grad()
        scores.sum().backward()
        return features.grad, x.grad, counter

    check(program, debug)
