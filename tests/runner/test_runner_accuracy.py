"""The accuracy check can fail, and real models pass it."""

from dataclasses import replace

import pytest
import runner_workloads
import torch
from torch import nn

import lazybwd
from models import accuracy, suites
from models.contenders import TESTED, Contender
from models.rows import Row
from models.settings import Settings
from models.task import Batch, Task, regression

QUICK = ["small_llama_hidden_states", "small_clip_penultimate", "small_resnet_features", "head_nanogpt"]
EVERY = [name for name, workload in suites.WORKLOADS.items() if workload.group == "accuracy"]


class WideSecondHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.wide = nn.Linear(32, 4), nn.Linear(32, 512)

    def forward(self, x):
        return self.main(x), self.wide(x)


def verdict(name, **settings):
    settings = Settings(**settings)
    (row,) = accuracy.check(suites.find(name).prepare(settings), settings, Row("cpu", name))
    return row


@pytest.mark.slow
@pytest.mark.parametrize("name", QUICK)
def test_real_models_pass_on_the_debug_backend(name):
    row = verdict(name, backend="lazybwd_eager")
    assert (row.accuracy, row.fallbacks) == ("pass", 0), row.reason
    assert row.variants > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", EVERY)
def test_real_models_pass_through_inductor(name):
    row = verdict(name)
    assert (row.accuracy, row.fallbacks) == ("pass", 0), row.reason


def test_stocks_zeros_fail():
    row = verdict(f"{runner_workloads.__name__}:two_heads", backend="aot_eager")
    assert row.accuracy == "fail_accuracy"
    assert "is zeros, where eager has None" in row.reason


def test_an_error_well_beyond_eagers_fails():
    exact = torch.randn(100, dtype=torch.float64)
    results = [{"gradient": tensor} for tensor in (exact.float() * 1.001, exact.float(), exact)]
    assert accuracy.worst_error(*results)[0] > 1
    assert accuracy.worst_error(results[1], *results[1:])[0] < 1


@pytest.mark.parametrize("micro_batches", [1, 2, 4])
def test_lazy_logits_are_both_left_unread_and_compared(micro_batches):
    settings = Settings("lazybwd_eager")
    batches = [Batch((torch.randn(1024, 32),), target=torch.randn(1024, 4)) for _ in range(micro_batches)]
    task = Task(WideSecondHead(), batches, regression, lambda outputs: outputs[0])
    task = replace(task, unread_outputs=True, micro_batches=micro_batches)
    (row,) = accuracy.check(task, settings, Row("cpu", ""))
    assert row.accuracy == "pass", row.reason
    assert lazybwd.stats()["deferred_forwards"] > lazybwd.stats()["deferred_computed"] > 0


def test_what_the_loss_reads_is_compared_while_the_other_outputs_are_left_unread(monkeypatch):
    def off_in_the_fifth_step(runner):
        def forward(x):
            main, other = runner.task.model(x)
            return main + (runner.role == TESTED and runner.steps == 4), other

        return forward

    monkeypatch.setattr(Contender, "_compile", off_in_the_fifth_step)
    settings = Settings("lazybwd_eager")
    # The gradients of a sum do not depend on its value.
    task = replace(runner_workloads.two_heads(settings), loss=lambda main, _: main.sum())
    (row,) = accuracy.check(task, settings, Row("cpu", ""))
    assert row.accuracy == "fail_accuracy"
    assert row.reason.startswith("step 5: output is off")
