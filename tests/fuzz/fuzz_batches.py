"""The kinds of input that a region takes. To add one, add an entry to `BATCHES`."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from fuzz_sequences import PADDINGS

SEQUENCES = 4
"""The rows of a token model's batch are those of this many sequences."""


class BatchKind(NamedTuple):
    make: Callable
    """Takes the model and a number of rows. A mask takes the kind of padding and a number of rows."""
    entry: str = "{x}"
    """The region's code that turns it into a matrix of floats."""
    persistent: bool = False
    """Whether one tensor is refilled at each step. Any other batch dies after the forward, unless it is written to."""
    repeatable: bool = True


def floats(model, rows):
    return torch.randn(rows, model.width).to(model.tied.dtype)


def pixels(model, rows):
    return torch.randint(255, (rows, model.width), dtype=torch.uint8)


def computed(model, rows):
    return floats(model, rows) * model.stem


def mask(padding, rows):
    return PADDINGS[padding](SEQUENCES, rows // SEQUENCES)


FROM_PIXELS = "{x}.to(self.tied.dtype) / 128 - 1"

BATCHES = {
    "temporary": BatchKind(floats),
    "scaled": BatchKind(floats, "{x} * 0.5 + 0.25"),
    "refilled": BatchKind(floats, "{x}.tanh()", persistent=True),
    "pixels": BatchKind(pixels, FROM_PIXELS),
    "refilled_pixels": BatchKind(pixels, FROM_PIXELS, persistent=True),
    "tokens": BatchKind(lambda model, rows: torch.randint(model.width, (rows,)), "F.embedding({x}, self.tied) * 4"),
    "leaf": BatchKind(lambda model, rows: floats(model, rows).requires_grad_()),
    "computed": BatchKind(computed),
    "rectified": BatchKind(computed, "{x}.relu()"),
    "overwritten": BatchKind(computed, "F.leaky_relu({x}, 0.2, inplace=True)", repeatable=False),
}
MASKS = {"mask": BatchKind(mask), "refilled_mask": BatchKind(mask, persistent=True)}
"""A token model has one of these as its second batch."""
