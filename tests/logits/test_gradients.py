"""Lazy logits have a history like any other, and a loss by chunks goes through them if anybody looks."""

import functools

import pytest
import torch
import torch.nn.functional as F
from logits_support import (
    CLASSES,
    LABELS,
    LOGITS,
    ROWS,
    Encoder,
    always_lazy,
    batch,
    features_and_logits,
    loss_and_logits,
    whole,
)
from support import check, counts, grads, memory, mlp, step_in_hooks
from torch.utils.checkpoint import checkpoint


def with_both(model, first, logits):
    (first.sum() + whole(logits).square().mean()).backward()


def with_both_by_chunks(model, first, logits):
    (first.sum() + logits.square().mean()).backward()


def without_a_read(model, first, logits):
    logits.backward(torch.full((ROWS, CLASSES), 1e-3))


def hooked(model, first, logits):
    seen = []
    logits.register_hook(lambda gradient: seen.append(gradient) or gradient * 2)
    first.sum().backward()
    return seen


def hooked_at_its_node(model, first, logits):
    logits.grad_fn.register_prehook(lambda gradients: (gradients[0] * 2,))
    first.sum().backward()


def changed_and_retained(model, first, logits):
    logits.retain_grad()
    logits.data.zero_()
    first.sum().backward()
    return logits.grad


def asked_for(model, first, logits):
    return torch.autograd.grad(first.sum(), [logits, model.head.bias, model.body.bias], allow_unused=True)


def only_for_the_head(model, first, logits):
    return torch.autograd.grad(logits.mean(), model.head.weight)


def retained(model, first, logits):
    first.sum().backward(retain_graph=True)
    logits.mean().backward()


def second_order(model, first, logits):
    (slope,) = torch.autograd.grad(first.sum() + logits.square().mean(), model.body.weight, create_graph=True)
    logits.register_hook(lambda gradient: gradient * 2)
    slope.square().mean().backward()


def vmapped(model, first, logits):
    return torch.autograd.grad(logits.mean(0)[:4], model.body.bias, torch.eye(4), is_grads_batched=True)


def while_frozen(model, first, logits):
    model.requires_grad_(False)
    logits.detach().sum()
    model.requires_grad_(True)
    logits.square().mean().backward()


def twice(model, first, logits):
    logits.retain_grad()
    (total := first.sum() + logits.mean()).backward()
    with pytest.raises(RuntimeError, match="a second time"):
        total.backward()


def after_a_change_to_the_weight(model, first, logits):
    model.head.weight.detach().mul_(0.5)
    with pytest.raises(RuntimeError, match="inplace operation"):
        logits.mean().backward()


BACKWARDS = [with_both, without_a_read, hooked, hooked_at_its_node, changed_and_retained, asked_for, only_for_the_head]
BACKWARDS += [with_both_by_chunks, retained, second_order, vmapped, while_frozen, twice, after_a_change_to_the_weight]


def capped_and_added_to(model, hidden, x):
    logits = torch.tanh(model.head(hidden) / 2) * 3
    loss = F.cross_entropy(logits.float().view(-1, CLASSES), LABELS, reduction="sum") / (LABELS >= 0).sum()
    loss += 0.1 * hidden.square().mean()
    return loss, logits


def beside_the_loss(model, hidden, x):
    logits = model.head(hidden)
    return F.cross_entropy(logits, LABELS), logits.double()


@pytest.mark.parametrize("outputs", [features_and_logits, loss_and_logits, capped_and_added_to, beside_the_loss])
@pytest.mark.parametrize("is_lazy", [True, False], ids=["lazy", "plain"])
def test_every_kind_of_backward_gives_eagers_gradients(debug, outputs, is_lazy, monkeypatch):
    monkeypatch.setattr("lazybwd.logits.lazy.habit.Habit.on_forward", lambda *_: is_lazy)

    def program(compile):
        model, x, found = Encoder(outputs), batch(), []
        forward = compile(model)
        for backward in BACKWARDS:
            model.zero_grad()
            found.append((backward(model, *forward(x)), grads(model)))
        return found

    check(program, debug, 1e-4)
    assert counts("deferred_forwards") == [len(BACKWARDS) * is_lazy]
    assert outputs is features_and_logits or counts("chunked_forwards") == [len(BACKWARDS)]


def test_a_hook_on_the_hidden_state_sees_the_gradients_of_the_loss_and_of_the_logits(both):
    def outputs(model, hidden, x):
        return hidden, *loss_and_logits(model, hidden[:, :], x)

    def program(compile):
        model, seen = Encoder(outputs), []
        hidden, loss, logits = always_lazy(compile, model)(batch())
        hidden.register_hook(lambda gradient: seen.append(gradient) or gradient * 2)
        (loss + logits.square().mean()).backward()
        return seen, grads(model)

    check(program, both)


@pytest.mark.parametrize("is_body_frozen", [False, True])
def test_the_logits_gradient_after_a_silent_write_to_the_weight_is_right_or_refused(debug, is_body_frozen):
    def program(compile):
        model, labels, x = Encoder(), LABELS.clone(), batch()
        model.body.requires_grad_(not is_body_frozen)

        def region(x, labels):
            logits = model.head(model.body(x))
            return F.cross_entropy(logits, labels.roll(1)), logits

        loss, logits = compile(region)(x, labels)
        for each in (model.head.weight, model.head.bias, labels):
            each.data.zero_()
        return torch.autograd.grad(loss, logits)

    if is_body_frozen:  # Eager's backward would not read the weight at all.
        check(program, debug, reaches_backward=False)
    else:
        with pytest.raises(RuntimeError, match="its weight has been changed"):
            program(debug)


@pytest.mark.parametrize("outputs", [features_and_logits, loss_and_logits])
def test_under_saved_tensor_hooks_the_weight_may_change_before_the_backward(debug, outputs):
    def program(compile):
        model = Encoder(outputs)
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda tensor: tensor):
            first, logits = always_lazy(compile, model)(batch())
        model.head.weight.detach().mul_(2)
        logits.retain_grad()
        (first.sum() + logits.square().mean()).backward()
        return grads(model), logits.grad

    check(program, debug)


def test_a_saved_tensor_hook_may_do_anything_with_the_value_of_a_cap(debug):
    def pack(tensor):
        return tensor.detach() / (scale := tensor.detach().abs().max().item() + 1), scale

    def program(compile):
        model = Encoder(lambda model, hidden, x: (hidden, model.head(hidden).tanh() * 3))
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed[0] * packed[1]):
            logits = compile(model)(batch())[1]
        return torch.autograd.grad(logits.square().mean(), model.head.weight)

    check(program, debug, reaches_backward=False)
    assert counts("deferred_forwards") == [1]


@pytest.mark.parametrize("wanted", ["other", "body", "head"])
def test_their_hooks_run_only_in_a_backward_that_eager_would_take_through_them(debug, wanted):
    def program(compile):
        model = Encoder(lambda model, hidden, x: (model.other(x), *loss_and_logits(model, hidden, x)), other=mlp(16, 1))
        calls, (other, loss, logits) = [], compile(model)(batch())
        logits.register_hook(calls.append)
        logits.retain_grad()
        (loss + other.sum() + logits.mean()).backward(inputs=list(getattr(model, wanted).parameters()))
        return calls, grads(model), logits.grad

    check(program, debug, reaches_backward=wanted != "head")


def test_they_can_be_a_tangent(debug):
    def program(compile):
        y = torch.randn(ROWS, CLASSES, requires_grad=True)
        compile(lambda y: y.sin())(y).backward(always_lazy(compile, Encoder())(batch())[1].detach())
        return y.grad

    check(program, debug)
    assert counts("replays") == [0]


@pytest.mark.parametrize("outputs", [features_and_logits, loss_and_logits])
def test_an_optimiser_in_hooks_steps_the_head_when_eagers_does(debug, outputs):
    def program(compile):
        model = step_in_hooks(Encoder(outputs), lr=0.1, weight_decay=0.1)
        forward = compile(model)
        for _ in range(3):
            first, logits = forward(batch())
            first.mean().backward()
        return list(model.parameters()), logits

    check(program, debug)
    assert counts("deferred_forwards") == [3]


def test_the_hooks_of_an_unread_head_are_not_called_if_its_input_is_used(debug):
    model, calls = Encoder(lambda model, hidden, x: (hidden, model.head(hidden))), []
    model.head.weight.register_post_accumulate_grad_hook(calls.append)
    always_lazy(debug, model)(batch())[0].sum().backward()
    assert not calls and model.body.weight.grad is not None


@pytest.mark.parametrize("outputs", [features_and_logits, lambda model, hidden, x: (hidden, model.head(hidden))])
def test_zeros_are_still_given_if_they_are_asked_for(debug, outputs):
    model = Encoder(outputs)
    always_lazy(debug, model, options={"unused_gradients": "zeros"})(batch())[0].sum().backward()
    assert model.head.weight.grad is not None and not model.head.weight.grad.any()


@pytest.mark.parametrize("outputs", [loss_and_logits, capped_and_added_to])
@pytest.mark.parametrize("is_hooked", [False, True])
def test_a_loss_that_is_kept_holds_nothing_after_its_backward(debug, outputs, is_hooked):
    model, x = Encoder(outputs), batch()
    forward = debug(model)

    def step():
        loss, logits = forward(x)
        whole(logits)
        if is_hooked:
            logits.register_hook(lambda gradient: gradient * 2)
        loss.backward()
        model.zero_grad()
        return loss

    step()
    assert memory(step).held < LOGITS / 1000


@pytest.mark.parametrize("outputs", [features_and_logits, loss_and_logits])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_may_recompute_lazy_logits_as_plain_ones(debug, outputs, reentrant):
    def program(compile):
        model, x = Encoder(outputs), batch().requires_grad_()
        forward = functools.partial(checkpoint, compile(model), x, use_reentrant=reentrant)
        in_flight = forward()
        for _ in range(5):
            with_both(model, *forward())
        with_both(model, *in_flight)
        return grads(model), x.grad

    check(program, debug, 1e-4)
    assert 0 < counts("deferred_forwards")[0] < 12
