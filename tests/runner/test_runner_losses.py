"""The workloads whose loss is outside the compiled model, and their forms by hand. No test here judges a time."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from models import accuracy, suites
from models.contenders import EAGER, Contender, roles
from models.rows import Row
from models.settings import Settings
from models.suites import losses
from models.suites.huggingface import Size, encoder
from models.task import Workload

DEBUG = Settings("lazybwd_eager")
SMALL = Size(encoder(2, 16, 2, 32, vocab_size=64, initializer_range=0.3, tie_word_embeddings=True), 20, 48)
"""Its rows are several chunks, of which the last is shorter."""


@pytest.mark.parametrize("name", ["outside", "preference", "distillation"])
def test_a_form_by_hand_gives_eagers_loss_and_gradients(name):
    def step(role):
        runner = Contender(role, task, DEBUG)
        runner.backward(loss := runner.forward())
        return loss.detach(), runner.gradients()

    task = Workload("", "", "", partial(losses.BUILDS[name], SMALL)).prepare(DEBUG)
    assert task.rewrites and roles(task)[3:] == list(task.rewrites)
    with torch.compiler.set_stance("force_eager"):
        for role in task.rewrites:
            torch.testing.assert_close(step(role), step(EAGER), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "distillation")) for name in losses.BUILDS]
)
def test_a_small_workload_is_accurate_and_goes_by_chunks(name):
    task = suites.find(f"small_loss_{name}").prepare(DEBUG)
    (row,) = accuracy.check(task, replace(DEBUG, warmup=2), Row("cpu", ""))
    assert (row.accuracy, row.fallbacks) == ("pass", 0), row.reason
    assert row.chunked_forwards > 0
