"""What the wrapper's tests share: a tiny model, its training loop, and a clean slate for each test."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn

import lazybwd

DEBUG = "lazybwd_eager"


@pytest.fixture(autouse=True)
def clean_slate():
    yield
    lazybwd.disable()


def record_backend_calls(monkeypatch):
    """The backend's name and keywords for each region that reaches either of our backends, which then run it as is."""
    from torch._dynamo.backends import registry

    calls = []
    for backend in ("lazybwd", DEBUG):

        def record(graph, example_inputs, *, backend=backend, **keywords):
            calls.append((backend, keywords))
            return graph.forward

        registry.lookup_backend(backend)
        monkeypatch.setitem(registry._COMPILER_FNS, backend, record)
    return calls


class Net(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first = nn.Linear(4, 6)
        self.norm = nn.BatchNorm1d(6)
        self.last = nn.Linear(6, 2)

    def forward(self, x):
        return self.last(self.norm(self.first(x).tanh()))


def batches(count=3):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(5, 4, generator=generator) for _ in range(count)]


def train(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for batch in batches():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return model


def assert_same_weights(model, expected):
    torch.testing.assert_close(dict(model.state_dict()), dict(expected.state_dict()))


def assert_lazybwd_ran():
    stats = lazybwd.stats()
    assert stats["variants"] > 0
    assert stats["fallbacks"] == 0


def python(*arguments, cwd, env=None, **keywords):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        timeout=600,
        **keywords,
    )
