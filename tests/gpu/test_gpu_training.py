"""A Hugging Face and a timm model follow eager's losses under an optimiser, through generated kernels."""

import functools

import pytest
import torch
from gpu_support import BACKEND, DEVICE, MARKS, ON_CUDA
from support import SETTLING_STEPS
from support.cases import slow
from torch.profiler import profile

from models import suites
from models.contenders import EAGER, TESTED, Contender
from models.settings import Settings
from models.training import train

pytestmark = MARKS


@pytest.mark.parametrize(
    ("workload", "mode"), [("small_llama", None), slow("small_llama", "reduce-overhead"), ("small_cait", None)]
)
def test_training_follows_eager(workload, mode):
    settings = Settings(BACKEND, device=str(DEVICE), mode=mode)
    task = suites.find(workload).prepare(settings)
    runners = [Contender(role, task, settings) for role in (EAGER, TESTED)]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected, actual = (
            train(each, SETTLING_STEPS, functools.partial(torch.optim.SGD, lr=0.02)) for each in runners
        )
        loss = runners[1].forward()
        with profile() as profiler:
            loss.backward()
    assert expected.losses[-1] < expected.losses[0] - 0.05
    assert actual.losses == pytest.approx(expected.losses, rel=1e-4)
    assert actual.counts["variants"] >= 1
    assert not ON_CUDA or any(event.name.startswith("triton_") for event in profiler.events())
