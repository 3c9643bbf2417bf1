"""A tiny region's step is mostly Python, so the calls are counted. Unlike a time, the count has no noise."""

import cProfile
from collections import Counter
from pathlib import Path

import torch
from support import SETTLING_STEPS
from torch import nn

import lazybwd

CALLS_ALLOWED = 41
"""`tiny_region` has no margin over its target. Run that benchmark before raising this."""


def test_a_steady_step_makes_few_calls_of_ours(monkeypatch):
    # Deferred outputs that earlier tests left alive would be told of each backward.
    monkeypatch.setattr(torch.autograd, "_engine_run_backward", torch.autograd.graph._engine_run_backward)
    model, x = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16)), torch.randn(16, 16)
    compiled = torch.compile(model, backend="lazybwd_eager")

    def step():
        model.zero_grad()
        compiled(x).square().mean().backward()

    for _ in range(SETTLING_STEPS):
        step()
    steps = 200  # A review of the plan comes now and then, and must not count in full.
    with cProfile.Profile() as profile:
        for _ in range(steps):
            step()
    package = Path(lazybwd.__file__).parent
    ours = [each for each in profile.getstats() if package in Path(getattr(each.code, "co_filename", "")).parents]
    calls = Counter({each.code: each.callcount for each in ours})
    assert 0 < calls.total() // steps <= CALLS_ALLOWED, calls.most_common(12)
