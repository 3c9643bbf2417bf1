"""Heads whose skipped rows hold a NaN, an infinity or a huge value, for the tests on a CPU and on a GPU."""

import torch
import torch.nn.functional as F

from support.comparison import eager
from support.language_models import CLASSES, WIDTH
from support.reports import counts

ROWS = 40

LOSSES = {
    "mean": F.cross_entropy,
    "capped": lambda z, y: F.cross_entropy(z.tanh() * 3, y),
    "by token": lambda z, y: F.cross_entropy(z, y, reduction="none"),
    "masked": lambda z, y: (F.cross_entropy(z, y.clamp_min(0), reduction="none") * (y >= 0)).mean(),
    "sliced": lambda z, y: F.cross_entropy(z[1::2], y[1::2]),
    "sliced after the softmax": lambda z, y: F.nll_loss(z.log_softmax(1)[1::2], y[1::2]),
}


def assert_spoiled_as_in_eager(compile, loss, spoils, device="cpu", create_graph=False):
    """Every other row is ignored. Each of `spoils` changes the hidden state, the weight or the bias in place."""

    def region(hidden, weight, bias, labels):
        return LOSSES[loss](F.linear(hidden, weight, bias), labels)

    forwards = compile(region), eager(region)
    for spoil in spoils:
        inputs = [torch.randn(size, device=device) for size in ((ROWS, WIDTH), (CLASSES, WIDTH), (CLASSES,))]
        labels = torch.randint(1, CLASSES, (ROWS,), device=device)
        labels[::2] = -100
        spoil(*inputs)
        found = []
        for forward in forwards:
            value = forward(*(each.requires_grad_() for each in inputs), labels)
            found.append([value, *torch.autograd.grad(value.sum(), inputs, create_graph=create_graph)])
        torch.testing.assert_close(*found, equal_nan=True, rtol=1e-4, atol=1e-4)
    assert counts("chunked_forwards") == [len(spoils)]


def in_one_row(value):
    return lambda hidden, weight, bias: hidden[4, 2].fill_(value)


def in_every_ignored_row(hidden, weight, bias):
    hidden[::2, 1] = torch.nan


def overflowing(hidden, weight, bias):
    hidden[6] = 3e38


IN_THE_HIDDEN_STATE = [*map(in_one_row, (0, torch.nan, torch.inf, -torch.inf)), in_every_ignored_row]
