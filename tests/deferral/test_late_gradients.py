"""A deferred output has a history like any other."""

import pytest
import torch
from deferral_support import CLASSES, LOGITS, ROWS, STEPS, WIDTH, Encoder, batch, deferring, is_lazy, settled, train
from support import check, counts, eager, grads, memory, step_in_hooks
from torch import nn

from lazybwd.deferral.history import QUIET_STEPS, READ_WINDOW


def deep(model, hidden, x):
    logits = model.head(hidden + x).tanh()
    return logits, model.pool(logits)


def with_both(model, hidden, logits, pooled):
    (hidden.sum() + logits.square().mean() + pooled.mean()).backward()


def without_a_read(model, hidden, logits, pooled):
    logits.backward(torch.full((ROWS, CLASSES), 1e-3))


def hooked(model, hidden, logits, pooled):
    seen = []
    logits.register_hook(lambda gradient: seen.append(gradient) or gradient * 2)
    hidden.retain_grad()
    pooled.mean().backward()
    return seen, hidden.grad


def asked_for(model, hidden, logits, pooled):
    return torch.autograd.grad(pooled.mean(), [logits, hidden, model.head.bias])


def retained(model, hidden, logits, pooled):
    pooled.mean().backward(retain_graph=True)
    logits.mean().backward()


def second_order(model, hidden, logits, pooled):
    (slope,) = torch.autograd.grad(pooled.square().mean(), model.trunk.weight, create_graph=True)
    slope.square().sum().backward()


def vmapped(model, hidden, logits, pooled):
    return torch.autograd.grad(pooled.mean(0), model.head.bias, torch.eye(4), is_grads_batched=True)


def twice(model, hidden, logits, pooled):
    pooled.mean().backward()
    with pytest.raises(RuntimeError, match="a second time"):
        pooled.mean().backward()


BACKWARDS = [with_both, without_a_read, hooked, asked_for, retained, second_order, vmapped, twice]


def program_with(backwards, steps=STEPS):
    def program(compile):
        model, x, found = Encoder(deep, pool=nn.Linear(CLASSES, 4)), batch(), []
        fn = compile(model)
        train(lambda: fn(x), steps)
        for backward in backwards:
            model.zero_grad()
            outputs = fn(x)
            assert compile is eager or (is_lazy(outputs[1]) and is_lazy(outputs[2]))
            found.append((backward(model, *outputs), grads(model)))
            train(lambda: fn(x), READ_WINDOW)
        return found

    return program


def test_every_kind_of_backward_goes_through_a_deferred_output(debug):
    check(program_with(BACKWARDS), debug)
    assert counts("deferred_computed") == [len(BACKWARDS)]


def test_a_deferred_output_joins_the_loss_through_inductor(inductor):
    check(program_with([hooked]), inductor, 1e-4)


@pytest.mark.parametrize("backward", [without_a_read, hooked, asked_for, second_order])
def test_a_watched_output_that_feeds_another_gets_its_whole_gradient(debug, backward):
    check(program_with([backward], QUIET_STEPS), debug)


def test_its_gradient_goes_to_the_history_that_its_source_had(debug):
    class Linear(Encoder):
        def forward(self, x):
            hidden = self.trunk(x)
            return hidden, self.head(hidden + x).tanh()

    def program(compile):
        model, fn, x = settled(compile, Linear())
        hidden, logits = deferring(compile, lambda: fn(x))
        hidden.mul_(3)
        (slope,) = torch.autograd.grad(hidden.mean() + logits.mean(), model.head.weight, create_graph=True)
        (hidden.mean() + logits.mean() + slope.square().sum()).backward()
        return grads(model)

    check(program, debug)


def test_a_weight_that_changes_between_the_read_and_the_backward_gives_eagers_error(debug, monkeypatch):
    monkeypatch.setattr("lazybwd.planning.worth.COPIED_WEIGHTS", 0)
    model, fn, x = settled(debug)
    loss = deferring(debug, lambda: fn(x))[1].mean()
    model.head.weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


def test_under_saved_tensor_hooks_a_weight_may_change_between_the_read_and_the_backward(debug, monkeypatch):
    monkeypatch.setattr("lazybwd.planning.worth.COPIED_WEIGHTS", 0)

    def program(compile):
        model, fn, x = settled(compile)
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda tensor: tensor):
            loss = deferring(compile, lambda: fn(x))[1].square().mean()
        model.head.weight.detach().mul_(2)
        loss.backward()
        return grads(model)

    check(program, debug)


def test_nothing_is_reached_through_a_detach(debug):
    def program(compile):
        model, fn, x = settled(compile, Encoder(lambda model, hidden, x: model.head(hidden.detach())))
        calls = []
        model.trunk.weight.register_hook(calls.append)
        deferring(compile, lambda: fn(x))[1].mean().backward()
        return grads(model), len(calls)

    check(program, debug)


def test_a_hook_on_its_source_is_not_called_by_a_backward_that_wants_only_later_gradients(debug):
    def program(compile):
        model, calls = Encoder(lambda model, hidden, x: model.head(hidden)), []
        _, fn, x = settled(compile, model)
        hidden, logits = deferring(compile, lambda: fn(x))
        hidden.register_hook(calls.append)
        return torch.autograd.grad(logits.mean(), model.head.weight), len(calls)

    check(program, debug)


def test_a_hook_on_a_source_that_another_output_feeds_is_called_when_eagers_is(debug):
    def tail(model, hidden, x):
        unused = model.norm(hidden)
        return hidden.sin(), unused, model.head(unused)

    def program(compile):
        model, x, calls = Encoder(tail, norm=nn.BatchNorm1d(WIDTH)), batch(), []
        fn = compile(model)
        train(lambda: fn(x)[1:])
        _, used, unused, _ = deferring(compile, lambda: fn(x))
        unused.register_hook(calls.append)
        used.mean().backward()
        hidden, _, source, logits = deferring(compile, lambda: fn(x))
        source.register_hook(lambda gradient: gradient * 2)
        return grads(model), len(calls), torch.autograd.grad(logits.square().sum(), hidden)

    check(program, debug, 1e-3)


def test_a_deferred_output_can_be_a_tangent(debug):
    def program(compile):
        _, fn, x = settled(compile)
        other = compile(lambda y: y.sin())
        y = torch.randn(ROWS, CLASSES, requires_grad=True)
        other(y).backward(deferring(compile, lambda: fn(x))[1].detach())
        return y.grad

    check(program, debug)
    assert counts("replays") == [0]


def test_an_optimiser_in_hooks_leaves_the_unread_head_alone(debug):
    def program(compile):
        model = step_in_hooks(Encoder(), lr=0.1, weight_decay=0.1)
        settled(compile, model, STEPS + 2)
        return list(model.parameters())

    check(program, debug)
    assert counts("deferred_forwards") == [2]


def test_zeros_are_still_given_if_they_are_asked_for(debug):
    model, fn, x = settled(lambda model: debug(model, options={"unused_gradients": "zeros"}))
    deferring(debug, lambda: fn(x))[0].sum().backward()
    assert model.head.weight.grad is not None and not model.head.weight.grad.any()


def test_a_loss_that_is_kept_holds_nothing_of_the_deferred_work(debug):
    model, fn, x = settled(debug, Encoder(deep, pool=nn.Linear(CLASSES, 4)), STEPS + 1)

    def step():
        loss = sum(output.mean() for output in fn(x))
        loss.backward()
        model.zero_grad()
        return loss

    assert memory(step).held < LOGITS / 100


def test_the_trunk_keeps_its_inputs_if_the_whole_region_had_learnt_to(debug):
    def program(compile):
        model, stem = Encoder(), nn.Linear(48, 48)
        fn = compile(lambda x: model(x.sin().sum(0)))

        def forward():
            return fn(stem(torch.randn(8, ROWS, 48)))

        def penalise():
            (slope,) = torch.autograd.grad(forward()[0].square().mean(), model.trunk.weight, create_graph=True)
            slope.square().sum().backward()

        penalise()
        train(forward, STEPS + 4)
        model.zero_grad()
        deferring(compile, penalise)
        return grads(model)

    check(program, debug)
