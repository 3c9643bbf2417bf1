"""Rows that cannot reach the loss cost no matmul, whatever the mask and the loss look like."""

import copy

import pytest
import torch
import torch.nn.functional as F
from rows_support import places_of_the_loss, share_of_matmuls
from support import assert_same, check, counts, grads, memory, reasons, step_in_hooks
from support.cases import on_both
from support.encoders import ATTENTION, LOSSES, WIDTH, WORDS, Encoder, masked_mean, padded, step, unpadded
from support.profiling import products
from torch import nn
from torch.utils.checkpoint import checkpoint

import lazybwd

pytestmark = pytest.mark.usefixtures("few_rows")


@on_both("attention", ATTENTION, inductor=["added by hand"])
def test_a_forward_and_its_backward_skip_padding_from_the_first_step(both, attention):
    model = Encoder(attention)
    fn = both(model)
    step(fn, *padded())
    assert counts("rows_skipped", "plans", "variants") == [int((padded()[1] == 0).sum()), 1, 1]
    assert share_of_matmuls(model, fn, warm=False) < 0.55


@on_both("attention", ATTENTION, inductor=["boolean"])
def test_a_backward_skips_the_rows_whose_tangent_is_zero(both, attention):
    model = Encoder(attention, None)
    assert share_of_matmuls(model, both(model)) < 0.7
    assert counts("plans", "variants") == [1, 1]


@pytest.mark.parametrize("loss", ["first token", "last token", "tags"])
def test_rows_die_at_a_slice_an_index_and_an_ignored_label(debug, loss):
    model = Encoder(loss=LOSSES[loss])
    assert share_of_matmuls(model, debug(model)) < (0.55 if loss == "tags" else 0.25)


def test_the_last_layer_has_a_smaller_set_of_rows_than_the_others(debug):
    """No padding. Past its attention, the last of two blocks is 4/11 of the matmuls."""
    model = Encoder(loss=LOSSES["first token"], depth=2)
    assert share_of_matmuls(model, debug(model), unpadded()) < 0.68


def test_a_layer_that_always_needs_every_row_is_not_packed(debug):
    model = Encoder(lambda q, k, v, _: F.scaled_dot_product_attention(q, k, v), LOSSES["first token"], depth=2)
    share_of_matmuls(model, debug(model))
    assert lazybwd.explain().regions[0]["rows_skipped_share"] == 19 / 20


@places_of_the_loss
def test_a_checkpoint_recomputes_only_the_live_rows(debug, loss):
    model = Encoder(loss=loss, checkpointed=True)
    assert share_of_matmuls(model, debug(model)) < (0.55 if loss else 0.68)


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_blocks_that_are_compiled_one_by_one_skip_rows_in_their_backward(debug, is_checkpointed):
    model = Encoder("added", depth=2, checkpointed=is_checkpointed)
    reference = copy.deepcopy(model)
    model.blocks = nn.ModuleList(map(debug, model.blocks))
    assert share_of_matmuls(model, model, reference=reference) < (0.8 if is_checkpointed else 0.7)


class BuiltIn(nn.Module):
    """Its attention takes the rows with the sequences innermost, and the rest of it with the tokens innermost."""

    def __init__(self, loss):
        super().__init__()
        self.embed, self.loss = nn.Embedding(WORDS, WIDTH), loss
        self.layer = nn.TransformerDecoderLayer(WIDTH, 2, 2 * WIDTH, dropout=0, batch_first=True)

    def forward(self, ids, mask):
        x = self.layer(x := self.embed(ids), x, tgt_key_padding_mask=mask == 0, memory_key_padding_mask=mask == 0)
        return self.loss(x, mask) if self.loss else x


@places_of_the_loss
def test_pytorchs_own_layers_skip_rows_in_attention_and_cross_attention(debug, loss):
    model = BuiltIn(loss)
    assert share_of_matmuls(model, debug(model)) < (0.55 if loss else 0.7)


def test_only_live_rows_are_saved(debug):
    model, batch = Encoder(depth=2), padded()
    held = {}
    for skip_rows in True, False:
        fn = debug(model, options={"skip_rows": skip_rows})
        step(fn, *batch)
        held[skip_rows] = memory(lambda fn=fn: fn(*batch)).held
    assert held[True] < 0.8 * held[False]


def test_a_forward_without_a_backward_skips_rows(debug):
    model, batch = Encoder(), padded()
    fn = debug(model)
    with torch.no_grad():
        assert_same(fn(*batch), model(*batch))
        assert products(lambda: fn(*batch)) < 0.55 * products(lambda: model(*batch))


@places_of_the_loss
def test_no_length_and_no_share_of_padding_compiles_again(debug, loss):
    model = Encoder(loss=loss)
    fn = debug(model, dynamic=True)
    step(fn, *padded())
    one_row = padded()[0], F.pad(torch.ones(1, 1, dtype=torch.long), (0, 19, 0, 5))
    for batch in padded(11), padded(17, 9), unpadded(7), padded(9, 0), one_row, [0 * each for each in padded()]:
        live = max(batch[1].float().mean(), 0.05)
        assert share_of_matmuls(model, fn, batch, warm=False) < 1e-6 + (live if loss else (1 + 2 * live) / 3)
    assert counts("regions", "plans", "variants") == [1, 1, 1]


@places_of_the_loss
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_skips_the_same_rows(debug, dtype, loss):
    model, batch = Encoder("added", loss), padded()
    exact, found = copy.deepcopy(model).double(), []
    step(exact, *batch)
    for fn in debug(model), model:
        model.zero_grad()
        step(torch.autocast("cpu", dtype)(fn), *batch)
        found.append(sum((mine - true).norm() / true.norm() for mine, true in zip(grads(model), grads(exact))))
    assert found[0] < 1.5 * found[1]
    assert counts("rows_skipped")[0]


@places_of_the_loss
def test_dropout_draws_eagers_masks(debug, loss):
    def program(compile):
        model = Encoder(
            lambda q, k, v, m: F.scaled_dot_product_attention(q, k, v, m[:, None, None] > 0, 0.3), loss, dropout=0.3
        )
        return step(compile(model), *padded()), grads(model)

    check(program, debug, 1e-4)
    assert counts("rows_skipped")[0]


@places_of_the_loss
@pytest.mark.usefixtures("at_any_size")
def test_packed_rows_are_added_into_grad(debug, loss):
    def program(compile):
        fn = compile(model := Encoder(loss=loss))
        return [step(fn, *padded()) for _ in range(3)], grads(model)

    check(program, debug, 1e-4)
    skipped, added = counts("rows_skipped", "bytes_added_in_place")
    assert skipped == 3 * int((padded()[1] == 0).sum())
    assert added


@places_of_the_loss
@pytest.mark.parametrize("hooks", ["optimiser", "offloading"])
@pytest.mark.usefixtures("at_any_size")
def test_packed_rows_run_in_stages_and_are_unpacked_once(debug, hooks, loss):
    def program(compile):
        model = Encoder(loss=loss, depth=2)
        fn = compile(step_in_hooks(model, lr=0.01) if hooks == "optimiser" else model)
        for _ in range(2):
            with (
                torch.autograd.graph.saved_tensors_hooks(lambda t: [t.clone()], list.pop)
                if hooks == "offloading"
                else torch.enable_grad()
            ):
                result = fn(*(batch := padded()))
            (masked_mean(result, batch[1]) if result.dim() else result).backward()
        return list(model.parameters()), grads(model)

    check(program, debug, 1e-4)
    assert counts("staged_backwards", "rows_skipped") == [2, 2 * int((padded()[1] == 0).sum())]


class LanguageModel(nn.Module):
    def __init__(self, bias=False):
        super().__init__()
        self.body, self.head = Encoder("causal and masked", None), nn.Linear(WIDTH, 8 * WORDS, bias=bias)

    def forward(self, ids, mask):
        logits = self.head(self.body(ids, mask))
        return F.cross_entropy(logits.flatten(0, 1), ids.masked_fill(mask == 0, -100).flatten()), logits


@pytest.mark.usefixtures("small_heads")
def test_a_loss_by_chunks_hands_its_ignored_rows_to_the_bodys_backward(debug):
    def program(compile):
        model = LanguageModel()
        loss, logits = compile(model)(*padded())
        loss.backward()
        return loss, logits + 0, grads(model)

    check(program, debug, 1e-4)
    assert counts("chunked_forwards", "deferred_forwards", "rows_skipped") == [1, 1, int((padded()[1] == 0).sum())]


@pytest.mark.usefixtures("small_heads")
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("reads", [1, 5])
def test_with_skip_padding_the_logits_of_padding_are_zeros(debug, bias, reads):
    model, (ids, mask) = LanguageModel(bias), padded()
    fn = debug(model, options={"skip_padding": True})
    for _ in range(reads):
        loss, logits = fn(ids, mask)
        expected_loss, expected = model(ids, mask)
        assert_same([loss, logits + 0], [expected_loss, expected * mask[..., None]])
    weights = list(model.parameters())
    assert_same(torch.autograd.grad(loss, weights), torch.autograd.grad(expected_loss, weights))
    assert counts("rows_skipped")[0] == reads * int((mask == 0).sum())
    assert ("a bias" in reasons("not_deferred")) == bias


@places_of_the_loss
def test_a_second_derivative_is_eagers(debug, loss):
    def program(compile):
        model, (ids, mask) = Encoder("filled by hand", loss), padded()
        result = compile(model)(ids, mask)
        total = masked_mean(result, mask) if result.dim() else result
        sum(
            part.square().sum() for part in torch.autograd.grad(total, list(model.parameters()), create_graph=True)
        ).backward()
        return grads(model)

    check(program, debug, 2e-3)


def test_an_eager_checkpoint_recomputes_with_the_form_that_ran(debug):
    def program(compile):
        fn = compile(model := Encoder())
        for _ in range(9):
            step(fn, *unpadded())
        pending = checkpoint(fn, *padded(), use_reentrant=False)
        for _ in range(9):
            step(fn, *padded())
        pending.backward()
        return grads(model)

    check(program, debug, 1e-3)
    assert lazybwd.stats()["plans"] == 2


@pytest.mark.limit("A NaN in a dead row")
def test_a_nan_that_only_padding_has_does_not_spread(debug):
    model, (ids, mask) = Encoder(), padded()
    ids = (ids.clamp(min=1)) * mask
    expected = model(ids, mask)
    model.embed.weight.data[0] = torch.nan
    assert model(ids, mask).isnan()
    assert_same(debug(model)(ids, mask), expected)


def test_a_nan_in_a_tangent_is_not_taken_for_zero(debug):
    model, (ids, mask) = Encoder(loss=None), padded()
    tangent = mask[..., None] * torch.ones(WIDTH)
    tangent[mask.sum(1).argmin(), -1, 0] = torch.nan
    debug(model)(ids, mask).backward(tangent)
    assert counts("rows_skipped") == [int((mask == 0).sum()) - 1]
    assert model.blocks[0].down.weight.grad.isnan().any()
