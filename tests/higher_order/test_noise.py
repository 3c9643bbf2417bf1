"""A derivative runs the forward again, and either draws the same random numbers or is refused."""

import contextlib
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from support import assert_same
from torch.utils.checkpoint import checkpoint

import lazybwd
from lazybwd.replay.rerun import Rerun


def drop_path(w):
    return w * w.new_empty(len(w), 1).bernoulli_(0.5)


def ones():
    return torch.ones(64, 8, requires_grad=True)


def test_create_graph_sees_the_noise_of_checkpointed_operators(both):
    """The output is its noise times ones, so its gradient is itself."""
    w = ones()
    y = both(lambda w: checkpoint(lambda w: drop_path(F.dropout(w)), w, use_reentrant=False))(w)
    assert_same(torch.autograd.grad(y.sum(), w, create_graph=True)[0], y.detach())


class RunsUncompiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, tangent):
        return RunsUncompiled.apply(tangent)


def noise_in_its_input(h):
    h.mul_(torch.rand_like(h))
    return h.new_zeros(3)


NOISY = {
    "output": lambda compile, h: compile(lambda h: F.dropout(h))(h),
    "input": lambda compile, h: (compile(noise_in_its_input)(h), h)[1],
    "views": lambda compile, h: torch.cat(compile(lambda h: F.dropout(h).chunk(2))(h)),
    "after_an_input": lambda compile, h: compile(lambda h: (h.relu_().sum(), F.dropout(h)))(h)[1],
    "uncompiled": lambda compile, h: compile(lambda h: RunsUncompiled.apply(F.dropout(h)))(h),
}


@pytest.fixture
def a_thread_draws(monkeypatch):
    """Once the replay has been checked against its forward, another thread draws whenever the generator is rewound."""
    start = Rerun.__init__

    def start_and_disturb(self, ctx, forward, scope):
        start(self, ctx, forward, scope)
        rewound = type(forward.inputs).rng_rewound

        @contextlib.contextmanager
        def disturbed(inputs):
            with rewound(inputs):
                thread = threading.Thread(target=torch.rand, args=(1,))
                thread.start()
                thread.join()
                yield

        monkeypatch.setattr(type(forward.inputs), "rng_rewound", disturbed)

    monkeypatch.setattr(Rerun, "__init__", start_and_disturb)


@pytest.mark.parametrize("case", NOISY)
def test_a_derivative_that_draws_the_same_numbers_is_not_refused(debug, case):
    w = ones()
    y = NOISY[case](debug, w * 1)
    with pytest.warns(match="uncompiled") if case == "uncompiled" else contextlib.nullcontext():
        (slope,) = torch.autograd.grad(y.square().sum() / 2, w, create_graph=True)
    assert_same([slope, *torch.autograd.grad(slope.sum(), w)], [y.square()] * 2)


@pytest.mark.parametrize("case", NOISY)
def test_a_derivative_during_which_another_thread_draws_is_refused(debug, a_thread_draws, case):
    w = ones()
    y = NOISY[case](debug, w * 1)
    with pytest.raises(RuntimeError, match="another thread draws"), warnings.catch_warnings():
        warnings.simplefilter("ignore", lazybwd.FallbackWarning)
        (slope,) = torch.autograd.grad(y.square().sum() / 2, w, create_graph=True)
        assert_same(slope, y.square())
        torch.autograd.grad(slope.sum(), w)
