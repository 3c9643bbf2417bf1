"""The accuracy check can fail, and real models pass it."""

import pytest
import runner_workloads
import torch

from models import accuracy, suites
from models.rows import Row
from models.settings import Settings

QUICK = ["small_llama_hidden_states", "small_clip_penultimate", "small_resnet_features"]
EVERY = [name for name, workload in suites.WORKLOADS.items() if workload.group == "accuracy"]


def verdict(name, **settings):
    settings = Settings(**settings)
    (row,) = accuracy.check(suites.find(name).prepare(settings), settings, Row("cpu", name))
    return row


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
