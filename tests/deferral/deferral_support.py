"""A model whose second output is worth deferring, and the steps after which it is."""

import torch
from support import counts, eager
from torch import nn

from lazybwd._torch.eager.lazy_tensor import LazyTensor
from lazybwd.deferral.history import QUIET_STEPS, WATCHED_STEPS

ROWS, WIDTH, CLASSES = 256, 48, 2048
LOGITS = 4 * ROWS * CLASSES
STEPS = QUIET_STEPS + WATCHED_STEPS


class Encoder(nn.Module):
    """`tail` makes the other outputs, from the model, its hidden state and its batch."""

    def __init__(self, tail=lambda model, hidden, x: model.head(hidden + x), **more):
        super().__init__()
        self.trunk, self.head, self.tail = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, CLASSES), tail
        for name, module in more.items():
            self.add_module(name, module)

    def forward(self, x):
        hidden = self.trunk(x).tanh()
        others = self.tail(self, hidden, x)
        return hidden, *(others if isinstance(others, tuple) else [others])


def batch(rows=ROWS):
    return torch.randn(rows, WIDTH)


def train(forward, steps=STEPS):
    for _ in range(steps):
        forward()[0].square().mean().backward()


def settled(compile, model=None, steps=STEPS):
    """The next forward is the first to defer, unless there are more `steps`."""
    model, x = model or Encoder(), batch()
    fn = compile(model)
    train(lambda: fn(x), steps)
    model.zero_grad()
    return model, fn, x


def deferring(compile, forward):
    """The outputs of a forward that must have left some out."""
    before = counts("deferred_forwards")
    outputs = forward()
    assert compile is eager or counts("deferred_forwards") > before
    return outputs


def is_lazy(tensor):
    return type(tensor) is LazyTensor
