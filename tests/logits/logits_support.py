"""A model with a wide head, which returns its logits last."""

import torch
import torch.nn.functional as F
from support import eager
from torch import nn

from lazybwd._torch.eager.lazy_tensor import LazyTensor

ROWS, WIDTH, CLASSES = 256, 16, 2048
LOGITS = 4 * ROWS * CLASSES
LABELS = torch.arange(ROWS).masked_fill(torch.arange(ROWS) % 3 == 0, -100)


def features_and_logits(model, hidden, x):
    return hidden, model.head(hidden + x)


def loss_and_logits(model, hidden, x):
    logits = model.head(hidden)
    return F.cross_entropy(logits, LABELS[: len(x)]), logits


class Encoder(nn.Module):
    """`outputs` makes them from the model, its hidden state and its batch."""

    def __init__(self, outputs=features_and_logits, width=WIDTH, **more):
        super().__init__()
        self.body, self.head, self.outputs = nn.Linear(width, width), nn.Linear(width, CLASSES), outputs
        for name, module in more.items():
            self.add_module(name, module)

    def forward(self, x):
        return self.outputs(self, self.body(x).tanh(), x)


def batch(rows=ROWS, width=WIDTH):
    return torch.randn(rows, width)


def is_lazy(tensor):
    return type(tensor) is LazyTensor and tensor._plain is None


def whole(logits):
    """Reads them."""
    return logits.view_as(logits)


def always_lazy(compile, model, **arguments):
    """The compiled model, whose logits must be lazy in each call, however often they are read."""
    compiled = compile(model, **arguments)

    def forward(*inputs):
        compiled(*inputs)  # Nobody reads these, so the reads are not in a row.
        outputs = compiled(*inputs)
        assert compile is eager or is_lazy(outputs[-1])
        return outputs

    return forward
