"""Whatever the loop does with a head that goes by chunks, it gets eager's results."""

from contextlib import nullcontext

import pytest
import torch
import torch.utils.checkpoint
from support import SETTLING_STEPS, check, counts, eager, grads, step_in_hooks
from support.cases import on_both
from support.language_models import CLASSES, LOSSES, LanguageModel, by_token, chunked, flat
from torch import nn

pytestmark = pytest.mark.usefixtures("small_heads")


def retained(model, forward):
    loss = forward()[0]
    loss.backward(retain_graph=True)
    (loss * 3).backward()


def two_in_flight(model, forward):
    (forward()[0] - 2 * forward()[0]).backward()


def scaled_in_place(model, forward):
    loss, seen = forward()[0].mul_(0.25), []
    loss.register_hook(seen.append)
    loss.backward()
    return seen


def only_some_gradients(model, forward):
    return torch.autograd.grad(forward()[0], [model.head.bias, model.body.weight])


def second_order(model, forward):
    slopes = torch.autograd.grad(forward()[0], [model.body.weight, model.head.weight], create_graph=True)
    sum(each.square().sum() for each in slopes).backward()


def batched_tangents(model, forward):
    return torch.autograd.grad(forward()[0], list(model.parameters()), torch.randn(3), is_grads_batched=True)


def backward_under_autocast(model, forward):
    loss = forward()[0]
    with torch.autocast("cpu", torch.bfloat16):
        return torch.autograd.grad(loss, model.head.bias)


def one_label(model, forward):
    ids, labels = model.batch(0)
    labels[1, 2] = 4
    forward(ids, labels)[0].backward()


def no_label(model, forward):
    loss = forward(*model.batch(0))[0]
    loss.backward()
    return loss.nan_to_num(7)


def bias_changed(model, forward):
    loss = forward()[0]
    model.head.bias.data.add_(torch.randn(CLASSES))
    loss.backward()


def backward_twice(model, forward):
    loss = forward()[0]
    loss.backward()
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


# A call for only some gradients comes first, since later it would borrow the variant for all of them.
EVENTS = [only_some_gradients, retained, two_in_flight, scaled_in_place, second_order, batched_tangents]
EVENTS += [backward_under_autocast, one_label, no_label, bias_changed, backward_twice]


def after(event, loss="mean", **keywords):
    def program(compile):
        model = LanguageModel(LOSSES[loss], **keywords)
        return event(model, chunked(compile, model)), grads(model)

    return program


@pytest.mark.parametrize(("loss", "returned"), [("smoothed", True), ("masked", False), ("squared by token", False)])
def test_any_backward_gives_eagers_result(debug, loss, returned):
    """Each event has a new model, and one region serves them all."""
    for event in EVENTS:
        print(event.__name__)  # Shown on a failure.
        check(after(event, loss, returned=returned), debug, 1e-4)


def test_no_label_over_a_count_gives_nan_and_no_nan_gradient(debug):
    check(after(no_label, "sum over a count", returned=False), debug)


def test_a_retained_backward_does_not_overwrite_the_early_gradients(inductor):
    check(after(retained, returned=False, tied=True), inductor, 1e-4)


@pytest.mark.parametrize("label", [CLASSES, -1])
@pytest.mark.limit("A label out of range")
def test_a_label_out_of_range_is_an_error(both, label):
    model = LanguageModel(returned=False, tied=True)
    ids, labels = model.batch()
    labels[1, 1] = label
    with pytest.raises(RuntimeError, match="out of bounds"):
        both(model)(ids, labels)


@on_both("trained", ["head", "head.bias", "body head"], inductor=["head"])
def test_a_late_gradient_reads_nothing_that_eagers_does_not(both, trained):
    def program(compile):
        model = LanguageModel(lambda z, y: by_token(z, y + 0), returned=False)
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name.startswith(tuple(trained.split())))
        batch = model.batch()
        losses = chunked(compile, model)(*batch)[0]
        for unread in (batch[1], model.head.bias, *([] if "body" in trained else [model.head.weight])):
            unread.data.copy_(unread.flip(0))
        losses.square().sum().backward()
        return grads(model)

    check(program, both, 1e-4)


@pytest.mark.parametrize("hooks", [False, True])
def test_a_late_gradient_belongs_to_its_own_forward(both, hooks):
    def program(compile):
        model = LanguageModel(by_token, returned=False)
        forward = chunked(compile, model)
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone) if hooks else nullcontext():
            losses = [forward(*model.batch(labelled))[0].square().mean() for labelled in (1, 0.9, 1)]
        for index in (1, 0, 1, 2):
            losses[index].backward(retain_graph=True)
        return grads(model)

    check(program, both, 1e-4)


def test_a_late_gradient_reads_autocasts_copy_of_the_weight(both):
    def program(compile):
        model = LanguageModel(by_token, returned=False)
        with torch.autocast("cpu", torch.bfloat16):
            losses = chunked(compile, model)()[0]
        model.head.weight.data.neg_()
        losses.mean().backward()
        return grads(model)

    check(program, both, 3e-3)


def read_before(model, forward):
    loss, logits = forward()
    seen = logits.argmax(-1)
    loss.backward()
    return seen


def changed_before(model, forward):
    loss, logits = forward()
    logits.detach().zero_()
    loss.backward()


def read_after_the_update(model, forward):
    loss, logits = forward()
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=1, fused=True).step()
    return logits.detach() + 0


def joins_the_loss(model, forward):
    loss, logits = forward()
    (loss + logits.logsumexp(-1).square().mean()).backward()


def replaces_the_loss(model, forward):
    forward()[1].square().mean().backward()


def retains_grad(model, forward):
    loss, logits = forward()
    logits.retain_grad()
    loss.backward()
    return logits.grad


def hooked_and_dropped(model, forward):
    loss, logits = forward()
    logits.register_hook(lambda gradient: gradient.clamp_min(0))
    del logits
    loss.backward()


def asked_for(model, forward):
    loss, logits = forward()
    return torch.autograd.grad(loss, [logits, model.body.weight])


def asked_for_twice_over(model, forward):
    loss, logits = forward()
    torch.autograd.grad(loss, logits, create_graph=True)[0].square().sum().backward()


def hooked_after_a_retained_backward(model, forward):
    loss, logits = forward()
    loss.backward(retain_graph=True)
    logits.register_hook(lambda gradient: 5 * gradient)
    loss.backward()


USES = [read_before, changed_before, read_after_the_update, joins_the_loss, replaces_the_loss, retains_grad]
USES += [hooked_and_dropped, asked_for, asked_for_twice_over, hooked_after_a_retained_backward]


@pytest.mark.parametrize("use", USES)
def test_logits_that_are_used_after_all_are_eagers(debug, use):
    check(after(use, "sliced logits", tied=True), debug, 1e-4)


def test_a_hook_on_the_logits_sees_the_gradient_through_inductor(inductor):
    check(after(hooked_and_dropped), inductor, 1e-4)


def test_a_hook_at_every_step_changes_every_gradient(debug):
    def program(compile):
        model = LanguageModel()
        forward = compile(model)
        for _ in range(SETTLING_STEPS):
            loss, logits = forward(*model.batch())
            logits.register_hook(torch.neg)
            loss.backward()
        return grads(model)

    check(program, debug, 1e-4)
    assert counts("regions", "deferred_computed") == [1, 0]


@pytest.mark.parametrize("hooked", [0, 1, 2])
def test_a_loss_that_feeds_another_gets_its_whole_gradient(debug, hooked):
    def program(compile):
        model = LanguageModel()

        @compile
        def forward(ids, labels):
            hidden = model.embed(ids).tanh()
            logits = model.head(hidden)
            loss = flat(logits, labels)
            return hidden, logits, loss, loss.square() + hidden.mean()

        outputs = forward(*model.batch())
        outputs[hooked].retain_grad()
        (outputs[3] + outputs[2]).backward()
        return outputs[hooked].grad, grads(model)

    check(program, debug, 1e-4)
    assert counts("chunked_forwards") == [1]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_the_model_recomputes_the_same_form(debug, reentrant):
    def program(compile):
        model = LanguageModel(returned=not reentrant)
        forward = compile(lambda hidden, labels: (flat(z := model.head(hidden), labels), z)[: 1 + model.returned])
        for _ in range(2):
            ids, labels = model.batch()
            outputs = torch.utils.checkpoint.checkpoint(forward, model.embed(ids), labels, use_reentrant=reentrant)
            outputs[0].backward()
        return grads(model)

    check(program, debug, 1e-4)
    assert counts("chunked_forwards") > [0]


@pytest.mark.parametrize("tied", [False, True])
def test_an_optimiser_may_step_in_hooks(debug, at_any_size, tied):
    def program(compile):
        model = LanguageModel(tied=tied)
        step_in_hooks(model, lr=0.1)
        forward = chunked(compile, model)
        for _ in range(3):
            forward()[0].backward()
        return list(model.parameters())

    check(program, debug, 1e-4)


def test_a_second_derivative_at_every_step_draws_the_same_dropout(debug):
    def program(compile):
        model = LanguageModel(returned=False)
        model.body = nn.Sequential(model.body, nn.Dropout(0.3))
        model.body.weight = model.body[0].weight
        forward = compile(model)
        for _ in range(SETTLING_STEPS + 1):
            second_order(model, lambda: forward(*model.batch()))
        return grads(model)

    check(program, debug, 1e-4)


def test_a_diverged_model_has_a_loss_of_nan(both):
    model = LanguageModel(returned=False, tied=True)
    model.body.bias.data[0] = torch.nan
    for compile in (eager, both):
        model.zero_grad()
        loss = chunked(compile, model)()[0]
        loss.backward()
        assert loss.isnan() and model.head.weight.grad.isnan().all()
