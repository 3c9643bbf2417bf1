"""The padded workloads, and the contender that packs their rows by hand. No test here judges a time."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn

from models import accuracy, meters, performance, suites
from models.contenders import EAGER, STOCK, TESTED, Contender, roles
from models.heads.hand_tuned import IGNORED
from models.rows import Row
from models.settings import Settings
from models.suites import dead_rows, row_families
from models.suites.huggingface import Size, encoder
from models.task import BY_HAND, Batch, Task, Workload

DEBUG = Settings("lazybwd_eager")
SMALL = Size(encoder(2, 16, 2, 32, vocab_size=64, initializer_range=0.3), 20, 48)
"""Its labelled rows are a whole chunk and a shorter one. Its weights are large enough for attention to matter."""
GROUPED = replace(SMALL, config=SMALL.config | {"num_key_value_heads": 1, "tie_word_embeddings": True})
PACKED = pytest.mark.parametrize(
    ("build", "size"),
    [(dead_rows.classification, SMALL), (dead_rows.embeddings, SMALL), (dead_rows.instruction_tuning, GROUPED)],
    ids=["classification", "embeddings", "instruction_tuning"],
)


def prepared(build, size=SMALL):
    return Workload("", "", "", partial(build, size)).prepare(DEBUG)


def two_steps(role, task, settings=DEBUG):
    runner, results = Contender(role, task, settings), []
    for _ in range(2):
        runner.backward(loss := runner.forward())
        results.append({"loss": loss.detach(), **runner.gradients()})
        runner.finish()
    return results


@PACKED
def test_the_packed_form_gives_eagers_loss_and_gradients(build, size):
    task = prepared(build, size)
    assert roles(task) == [EAGER, TESTED, STOCK, BY_HAND]
    with torch.compiler.set_stance("force_eager"):
        torch.testing.assert_close(two_steps(BY_HAND, task), two_steps(EAGER, task), rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@PACKED
def test_the_packed_form_is_as_accurate_as_eager_through_inductor(build, size):
    task, settings = prepared(build, size), Settings()
    exact = two_steps(EAGER, task.to("cpu", torch.float64))
    for step in zip(two_steps(BY_HAND, task, settings), two_steps(EAGER, task), exact):
        share, words = accuracy.worst_error(*step)
        assert share <= 1, words


@pytest.mark.parametrize(
    ("name", "layers", "width", "texts", "longest"),
    [("rows_classification", 4, 384, 16, 96), ("rows_instruction_tuning", 4, 256, 8, 160)],
)
def test_the_workloads_have_their_stated_sizes_and_padding(name, layers, width, texts, longest):
    task = suites.find(name).build(DEBUG)
    config, masks = task.model.config, [batch.kwargs["attention_mask"] for batch in task.batches]
    assert (config.num_hidden_layers, config.hidden_size, config.intermediate_size) == (layers, width, 4 * width)
    assert max(mask.shape for mask in masks) == (texts, longest)
    assert len({mask.shape for mask in masks}) == len(masks) > 2
    for mask in masks:
        assert mask.float().mean() == pytest.approx(0.6, abs=0.005)
        assert (mask.sum(1).min(), mask.sum(1).max()) == (round(mask.shape[1] / 5), mask.shape[1])


def test_the_second_half_of_a_text_is_labelled_whichever_side_its_padding_is_on():
    ids = torch.tensor([[5, 6, 7, 8, 0, 0], [0, 0, 0, 5, 6, 7]])
    labels = dead_rows.second_half({"input_ids": ids, "attention_mask": (ids != 0).long()})
    assert labels.tolist() == [[IGNORED, IGNORED, 7, 8, IGNORED, IGNORED], [*[IGNORED] * 4, 6, 7]]


def test_every_contender_settles_on_padding_and_is_timed_on_the_same_full_batches(monkeypatch):
    seen = {}

    def recording(runner):
        def forward(input_ids, attention_mask):
            seen.setdefault(runner.role, []).append((attention_mask.shape[1], bool(attention_mask.all())))
            return runner.task.model(input_ids=input_ids, attention_mask=attention_mask)

        return forward

    def interleave(runners, rounds, interleave=meters.interleave):
        before.update(seen)
        seen.clear()
        samples = interleave(runners, rounds)
        timed.update({role: sorted(batches) for role, batches in seen.items()})
        return samples

    before, timed = {}, {}
    monkeypatch.setattr(Contender, "_compile", recording)
    monkeypatch.setattr(meters, "interleave", interleave)
    monkeypatch.setattr(meters, "SHORTEST_SAMPLE", 1e-9)
    monkeypatch.setattr(meters, "memory", lambda runner: meters.Memory(1, 1))
    settings = replace(DEBUG, compile_rounds=0, repeat=1)
    task = prepared(dead_rows.rarely_full_embeddings, Size(encoder(1, 8, 1, 8, vocab_size=8), 2, 20))
    performance.measure(task, settings, *performance.warmed_up(task, settings, Row("cpu", "")))
    assert timed[EAGER] == timed[TESTED] == timed[STOCK]
    assert set(timed[TESTED]) == {(length, True) for length in (17, 18, 19, 20)}
    assert [is_full for _, is_full in before[TESTED]].index(True) >= settings.warmup + task.cycle


def test_only_lazybwd_gets_a_tasks_options_and_the_command_line_overrides_them(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda model, options, **_: given.append(options))
    task, given = prepared(dead_rows.skipping_padding(dead_rows.embeddings)), []
    Contender(TESTED, task, DEBUG)
    Contender(TESTED, task, replace(DEBUG, options={"skip_padding": False}))
    Contender(STOCK, task, DEBUG)
    Contender(TESTED, task, Settings("inductor"))
    assert given == [{"skip_padding": True}, {"skip_padding": False}, None, None]


class RowByRow(nn.Linear):
    def forward(self, x, attention_mask):
        return super().forward(x)


@pytest.mark.parametrize("skip_padding", [False, True])
@pytest.mark.parametrize("returns_zeros", [False, True])
def test_the_accuracy_check_wants_zeros_for_padding_with_skip_padding_and_only_then(
    monkeypatch, skip_padding, returns_zeros
):
    mask = torch.tensor([[1, 1, 1], [1, 0, 0]])

    def stand_in(runner):
        kept = mask[..., None] if runner.role == TESTED and returns_zeros else 1
        return lambda **inputs: runner.task.model(**inputs) * kept

    monkeypatch.setattr(Contender, "_compile", stand_in)
    batch = Batch(kwargs={"x": torch.randn(2, 3, 4), "attention_mask": mask})
    task = Task(RowByRow(4, 4), [batch], lambda rows, _: (rows * mask[..., None]).sum())
    task = replace(task, lazybwd_options={"skip_padding": skip_padding})
    (row,) = accuracy.check(task, replace(DEBUG, warmup=1), Row("cpu", ""))
    assert (row.accuracy == "pass") == (skip_padding == returns_zeros), row.reason


@pytest.mark.slow
@pytest.mark.parametrize("workload", row_families.WORKLOADS, ids=lambda workload: workload.name)
def test_each_family_has_its_rows_skipped(workload):
    (row,) = accuracy.check(workload.prepare(DEBUG), DEBUG, Row("cpu", ""))
    assert (row.accuracy, row.fallbacks) == ("pass", 0), row.reason
    assert row.rows_skipped > 0
