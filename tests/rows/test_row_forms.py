"""When a loop gets packed code and when dense code, and what the report says of that."""

import re

import pytest
import torch
from rows_support import places_of_the_loss, share_of_matmuls
from support import SETTLING_STEPS, assert_same, check, counts, grads, reasons
from support.encoders import Encoder, keys_of, masked_mean, padded, sdpa, step, unpadded
from support.haste import reset_compiler
from support.profiling import products

import lazybwd
from lazybwd.rows.habit import PATIENCE

pytestmark = pytest.mark.usefixtures("few_rows")


@places_of_the_loss
def test_a_loop_without_padding_compiles_nothing_for_it_until_some_comes(debug, loss):
    model = Encoder(loss=loss)
    fn = debug(model)
    for _ in range(PATIENCE + 1):
        step(fn, *unpadded())
    assert counts("plans", "variants", "rows_skipped") == [1, 1, 0]
    for _ in range(PATIENCE):
        step(fn, *padded())
    assert share_of_matmuls(model, fn, warm=False) < 0.7
    assert counts("plans", "variants") == [2 if loss else 1, 2]


@places_of_the_loss
def test_a_loop_whose_padding_has_ended_gets_dense_code(debug, loss):
    model = Encoder(loss=loss)
    fn = debug(model)
    step(fn, *padded())
    for _ in range(PATIENCE - 1):
        step(fn, *unpadded())
    assert counts("variants") == [1]
    for _ in range(2):
        step(fn, *unpadded())
    seen = lazybwd.explain().regions[0]["rows_seen"]
    assert share_of_matmuls(model, fn, unpadded(), warm=False) == 1
    assert (counts("variants"), lazybwd.explain().regions[0]["rows_seen"]) == ([2], seen)


@places_of_the_loss
def test_padding_that_comes_while_recompiles_are_forbidden_runs_dense(debug, loss):
    model = Encoder(loss=loss)
    fn = debug(model)
    step(fn, *unpadded())
    with torch.compiler.set_stance("fail_on_recompile"):
        assert share_of_matmuls(model, fn) == 1


def test_a_later_plan_is_packed_too(debug):
    class TwoLosses(Encoder):
        def forward(self, ids, mask):
            first = self.blocks[0](self.embed(ids), mask)
            return masked_mean(first, mask), masked_mean(self.blocks[1](first, mask), mask)

    def program(compile):
        fn = compile(model := TwoLosses(depth=2, width=64))
        for used in [0] * SETTLING_STEPS + [1]:
            fn(*padded())[used].backward()
        return grads(model)

    check(program, debug, 1e-3)
    assert counts("plans", "rows_skipped") == [2, (SETTLING_STEPS + 1) * int((padded()[1] == 0).sum())]


@places_of_the_loss
def test_skip_rows_switches_it_all_off(debug, loss):
    model = Encoder(loss=loss)
    assert share_of_matmuls(model, debug(model, options={"skip_rows": False})) == 1


def test_a_small_region_is_left_alone(debug, monkeypatch):
    monkeypatch.undo()
    model = Encoder(width=32)
    assert share_of_matmuls(model, debug(model)) == 1


def test_a_cached_form_gives_way_to_the_one_that_this_runs_batch_calls_for(inductor):
    def first_step(batch):
        reset_compiler()
        torch.manual_seed(0)
        layer = torch.nn.Linear(8, 8)
        fn = inductor(lambda x, mask: (layer(x) * mask[..., None]).sum())
        x, mask = torch.randn(6, 20, 8), batch()[1]
        fn(x, mask)
        return products(lambda: fn(x, mask))

    whole, packed, again = first_step(unpadded), first_step(padded), first_step(unpadded)
    assert packed < 0.55 * whole
    assert (again, lazybwd.explain().regions[0]["rows_seen"]) == (whole, 0)
    assert first_step(padded) == packed


@places_of_the_loss
def test_an_analysis_that_fails_is_a_fallback(debug, monkeypatch, loss):
    monkeypatch.setattr(f"lazybwd.rows.{'joint' if loss else 'backward'}.layout_of", lambda _: 1 / 0)
    model = Encoder(loss=loss)
    with pytest.warns(lazybwd.FallbackWarning, match="analysis of its rows failed: ZeroDivisionError"):
        assert share_of_matmuls(model, debug(model)) == 1


@places_of_the_loss
def test_the_report_gives_the_share_of_rows_and_of_work_that_is_skipped(debug, loss):
    model = Encoder(loss=loss, depth=2, width=128)
    share = share_of_matmuls(model, debug(model))
    report = lazybwd.explain()
    assert "skipped 49% of the rows" in report.details()
    assert report.helped
    assert report.step["flops_spared"] / report.step["flops"] == pytest.approx(1 - share, abs=0.04)
    assert (report.step["memory_bytes_spared"] > 0) == bool(loss)


def test_the_report_says_what_skip_padding_would_add(debug):
    step(debug(Encoder(loss=None)), *padded())
    assert "in the forward, because it returns every row" in lazybwd.explain().details()
    assert "With skip_padding=True its forward would also skip the 49% of its rows" in lazybwd.explain().details()


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (
            lambda: Encoder(loss=lambda h, m: masked_mean(h - h.amax(1, keepdim=True), m)),
            r"amax at \S*test_row_forms.py:\d+",
        ),
        (
            lambda: Encoder(lambda q, k, v, m: sdpa(q, k, v), depth=2),
            r"scaled_dot_product\w+ at \S*test_row_forms.py:\d+",
        ),
    ],
    ids=["maximum", "no mask"],
)
def test_the_report_names_the_operator_that_keeps_rows_alive(debug, model, cause):

    share_of_matmuls(model := model(), debug(model))
    assert re.search(f"{cause} reads every row", reasons("not_skipped"))


def test_every_checkpointed_layer_with_dropout_in_its_attention_skips_rows(inductor):
    def attend(q, k, v, mask):
        return sdpa(q, k, v, keys_of(mask), dropout_p=0.1)

    model, batch, found = Encoder(attend, loss=None, depth=2, checkpointed=True), padded(), []
    for options in ({}, {"skip_rows": False}):  # Inductor's masks are not eager's, so the dense form is the oracle.
        torch.manual_seed(0)
        model.zero_grad()
        found.append((step(inductor(model, options=options), *batch), grads(model)))
    assert_same(*found)
    region = lazybwd.explain().regions[0]
    assert region["rows_skipped_share"] > 0.45 and not any("backward" in why for why in region["not_skipped"])
