"""With `skip_padding`, output rows that a mask hides from every query are always zeros, and take no gradient."""

import copy

import pytest
import torch
from support import assert_same, counts, grads
from support.cases import on_both
from support.encoders import ATTENTION, WIDTH, Encoder, masked_mean, padded, step
from support.profiling import products

import lazybwd

SKIPPING = {"skip_padding": True}


@pytest.mark.usefixtures("few_rows")
@on_both("attention", ["added", "causal and masked", "filled by hand"], inductor=[])
def test_padding_is_zeros_and_costs_nothing(both, attention):
    model, (ids, mask) = Encoder(attention, None), padded()
    reference, fn = copy.deepcopy(model), both(model, options=SKIPPING)
    assert_same(
        [step(fn, ids, mask), grads(model)], [step(reference, ids, mask) * mask[..., None], grads(reference)], 1e-4
    )
    assert products(lambda: step(fn, ids, mask)) < 0.55 * products(lambda: step(model, ids, mask))


@pytest.mark.parametrize("with_gradients", [True, False])
def test_padding_is_zeros_in_a_region_that_is_too_small_to_pack(debug, with_gradients):
    model, (ids, mask) = Encoder("added by hand", None), [each.flip(1) for each in padded()]
    with torch.set_grad_enabled(with_gradients):
        assert_same(debug(model, options=SKIPPING)(ids, mask), model(ids, mask) * mask[..., None])
    assert counts("rows_skipped") == [0]


@pytest.mark.usefixtures("small_heads")
def test_a_loss_outside_the_region_multiplies_no_row_of_padding(debug):
    model, head, (ids, mask) = Encoder(loss=None), torch.nn.Linear(WIDTH, 999, bias=False), padded()

    def logits(ids, mask):
        return head(model(ids, mask))

    def loss_and_gradients(logits):
        scores = logits.log_softmax(-1).gather(-1, ids[..., None])[..., 0]
        return scores, torch.autograd.grad((scores * mask).sum(), [head.weight, *model.parameters()])

    forward = debug(logits, options=SKIPPING)
    assert_same(loss_and_gradients(forward(ids, mask)), loss_and_gradients(logits(ids, mask) * mask[..., None]), 1e-4)
    lazy = forward(ids, mask)
    assert products(lambda: lazy.logsumexp(-1)) == mask.sum() * head.weight.numel()


def test_without_a_mask_no_row_is_padding(debug):
    model, batch = Encoder("causal", None), padded()
    assert_same(debug(model, options=SKIPPING)(*batch), model(*batch))
    assert "skip_padding has found no output" in lazybwd.explain().details()


def test_a_row_that_one_layer_sees_is_no_padding(debug):
    model, batch = Encoder(loss=None, depth=2), padded()
    model.blocks[0].attend = ATTENTION["causal"]
    assert_same(debug(model, options=SKIPPING)(*batch), model(*batch))


@pytest.mark.usefixtures("few_rows")
def test_a_loss_in_the_region_still_reads_the_padding_and_a_slice_has_its_part_of_it(debug):
    model, (ids, mask) = Encoder(loss=None), padded()

    def outputs(ids, mask):
        hidden = model(ids, mask)
        return hidden.square().mean(), hidden[:, -7:].tanh()

    (loss, tail), (expected, expected_tail) = debug(outputs, options=SKIPPING)(ids, mask), outputs(ids, mask)
    assert_same([loss, tail], [expected, expected_tail * mask[:, -7:, None]])
    weights = list(model.parameters())
    assert_same(torch.autograd.grad(loss, weights), torch.autograd.grad(expected, weights))


@pytest.mark.usefixtures("few_rows")
@pytest.mark.parametrize("is_hooked", [False, True])
def test_a_gradient_for_padding_is_an_error_that_names_the_option(debug, is_hooked):
    model, batch = Encoder(loss=None), padded()
    fn = debug(lambda ids, mask: (hidden := model(ids, mask), masked_mean(hidden, mask)), options=SKIPPING)
    hidden, loss = fn(*batch)
    if is_hooked:
        hidden.retain_grad()
    with pytest.raises(RuntimeError, match="skip_padding"):
        (loss + 1e-30 * hidden.sum()).backward()


@pytest.mark.limit("A second derivative with `skip_padding`")
def test_a_second_derivative_is_an_error(debug):
    model, (ids, mask) = Encoder("filled by hand", None), padded()
    loss = masked_mean(debug(model, options=SKIPPING)(ids, mask), mask)
    with pytest.warns(lazybwd.FallbackWarning, match="skip_padding"):
        (gradient,) = torch.autograd.grad(loss, model.embed.weight, create_graph=True)
    assert_same(gradient, torch.autograd.grad(masked_mean(model(ids, mask), mask), model.embed.weight)[0])
    with pytest.raises(RuntimeError, match="skip_padding"):
        gradient.sum().backward()


def test_the_wrapper_takes_the_option():
    model, (ids, mask) = Encoder(loss=None), padded()
    wrapped = lazybwd.compile(model, backend="lazybwd_eager", skip_padding=True)
    assert_same(wrapped(ids, mask), model(ids, mask) * mask[..., None])


def test_it_contradicts_skip_rows_being_off():
    with pytest.raises(ValueError, match="skip_rows"):
        lazybwd.compile(Encoder(), skip_padding=True, skip_rows=False)
