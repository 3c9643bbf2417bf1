"""Draws small token models, and runs them with their analysis checked."""

import random
from typing import NamedTuple
from unittest import mock

import torch
from fuzz.fuzz_sequences import PADDINGS, POOLINGS, Part, draw_part
from noise_graphs import Checker
from support.haste import reset_compiler
from torch import nn

import lazybwd

WIDTH = 8
SIZES = [(3, 6), (4, 7), (8, 8), (6, 6), (1, 9), (2, 8)]
"""Batch and length. Some equal each other or the width. If they are dynamic, that is so only in some batches."""


class Program(NamedTuple):
    seed: int
    parts: tuple[str, ...]
    pooling: str
    pools_outside: bool = False
    sizes: tuple[int, int] = SIZES[0]
    dynamic: bool = False


def draw(seed):
    rng = random.Random(seed)
    parts = tuple(draw_part(rng) for _ in range(rng.choice([1, 2, 2, 3])))
    return Program(seed, parts, rng.choice(list(POOLINGS)), rng.random() < 0.35, rng.choice(SIZES), rng.random() < 0.2)


class Model(nn.Module):
    def __init__(self, program):
        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH, bias=False)
        self.parts = nn.ModuleList(Part(kind, WIDTH) for kind in program.parts)
        self.pooling, self.pools_outside = Part(program.pooling, WIDTH), program.pools_outside

    def forward(self, x, mask):
        x = self.first(x)
        for part in self.parts:
            x = part(x, mask)
        return x if self.pools_outside else self.pooling(x, mask)

    def step(self, function, x, mask, seed):
        torch.manual_seed(seed)
        result = function(x, mask)
        pooled = self.pooling(result, mask) if self.pools_outside else result
        gradients = torch.autograd.grad(pooled, [x, *self.parameters()], torch.randn_like(pooled), allow_unused=True)
        return result, gradients


def check(program):
    """Compares each kind of batch with eager's too. Returns the checker, and how many rows were skipped."""
    reset_compiler()
    torch.manual_seed(program.seed)
    model, checker, skipped = Model(program).double(), Checker(), lazybwd.stats()["rows_skipped"]
    function = torch.compile(model, backend=checker.backend, fullgraph=True, dynamic=program.dynamic)
    with (
        checker.watching(),
        torch._inductor.config.patch(fallback_random=True),
        mock.patch.multiple("lazybwd.rows.joint", LEAST_SPARED=1e-9, LEAST_SPARED_BESIDE_A_BACKWARD=0.3),
        mock.patch("lazybwd.rows.backward.LEAST_SPARED", 1e-9),
    ):
        for number, padding in enumerate(PADDINGS.values()):
            batch, length = program.sizes
            length += 2 * (number % 3) * program.dynamic
            x, mask = torch.randn(batch, length, WIDTH, dtype=torch.float64, requires_grad=True), padding(batch, length)
            got, expected = (model.step(each, x, mask, program.seed + number) for each in (function, model))
            torch.testing.assert_close(got, expected)
    return checker, lazybwd.stats()["rows_skipped"] - skipped
