"""What the tests share: the comparison with eager, a two-headed model, and a memory meter."""

import itertools
from typing import NamedTuple

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.utils import _pytree as pytree

from lazybwd.planning.policy import HORIZON

SETTLING_STEPS = HORIZON + 2


def eager(fn, **_):
    return fn


def assert_same(actual, expected, tol=1e-5):
    """Leaf by leaf. None is not zeros, and NaN matches nothing."""
    actual, expected = pytree.tree_leaves(actual), pytree.tree_leaves(expected)
    assert [leaf is None for leaf in actual] == [leaf is None for leaf in expected]
    for got, want in zip(actual, expected):
        if isinstance(want, torch.Tensor):
            torch.testing.assert_close(got, want, rtol=tol, atol=tol)
        else:
            assert got == want


def check(program, compile, tol=1e-5):
    """Runs `program(compile)` from one seed, eagerly and compiled, and compares what it returns."""
    results = []
    for how in (eager, compile):
        torch.manual_seed(0)
        results.append(program(how))
    assert_same(results[1], results[0], tol)


def leaf(*size, **keywords):
    return torch.randn(size, requires_grad=True, **keywords)


def grads(module):
    return [None if parameter.grad is None else parameter.grad.clone() for parameter in module.parameters()]


class Heads(nn.Module):
    """A cheap main head and a deep side head on one trunk. On 256 rows the side head is worth a plan."""

    def __init__(self, *side_layers, width=32):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(width, width), nn.Tanh())
        self.main = nn.Linear(width, 4)
        layers = [layer for _ in range(3) for layer in (nn.Linear(width, width), nn.GELU())]
        self.side = nn.Sequential(*layers, *side_layers)

    def forward(self, x):
        hidden = self.trunk(x)
        return self.main(hidden), self.side(hidden)


def settle(forward, head=0):
    """Trains through one output of `forward()` until the policy has acted on it."""
    for _ in range(SETTLING_STEPS):
        forward()[head].square().mean().backward()


class Memory(NamedTuple):
    allocated: int
    peak: int
    held: int


def memory(fn):
    """CPU bytes during `fn()`: all that it allocated, the most at once, and what its result still holds."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        result = fn()
    del result
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = [event.nbytes() for event in events if event.name() == "[memory]"]
    return Memory(sum(max(change, 0) for change in changes), max(itertools.accumulate([0, *changes])), sum(changes))


def operators_run(fn):
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        fn()
    return [event.name for event in profiler.events()]
