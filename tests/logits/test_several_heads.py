"""Heads that share their labels, or everything, have their own gradients and their own results."""

import pytest
import torch
import torch.nn.functional as F
from support import check, counts, leaf
from support.language_models import CLASSES, WIDTH
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

from lazybwd.logits.chunked.kernel import KERNELS

pytestmark = pytest.mark.usefixtures("small_heads")

ROWS = 40


def by_token(hidden, weight, labels):
    return F.cross_entropy(F.linear(hidden, weight), labels, reduction="none")


REGIONS = {
    "two weights": lambda x, v, w, y: (by_token(x, v, y), by_token(x, w, y)),
    "two hidden states": lambda x, v, w, y: (by_token(x, v, y), by_token(x.sin(), v, y)),
    "the same head twice": lambda x, v, w, y: (by_token(x, v, y), by_token(x, v, y)),
}


def training(region, call=lambda forward, *inputs: forward(*inputs), uses=((0, 1), (0,))):
    def program(compile):
        forward, found = compile(region), []
        inputs = leaf(ROWS, WIDTH), leaf(CLASSES, WIDTH), leaf(CLASSES, WIDTH)
        for used in uses:
            losses = call(forward, *inputs, torch.randint(CLASSES, (ROWS,)))
            total = sum(losses[index] @ torch.randn(ROWS) for index in used)
            found.append(torch.autograd.grad(total, inputs, allow_unused=True))
        return found

    return program


@pytest.mark.parametrize("region", REGIONS)
def test_each_has_its_own_gradient(debug, region):
    check(training(REGIONS[region]), debug, 1e-4)
    assert counts("chunked_forwards") == [2]


def test_each_has_it_under_a_checkpoint(debug):
    check(training(REGIONS["two weights"], lambda *call: checkpoint(*call, use_reentrant=False)), debug, 1e-4)
    assert counts("chunked_forwards") == [4]


def test_each_has_it_from_the_disk_cache(inductor):
    for _ in range(2):
        torch.compiler.reset()
        KERNELS.clear()
        before = counters["aot_autograd"].copy()
        check(training(REGIONS["two weights"], uses=[(0,)]), inductor, 1e-4)
    found = counters["aot_autograd"] - before
    assert found["autograd_cache_hit"] and not found["autograd_cache_miss"] + found["autograd_cache_bypass"]


@pytest.mark.parametrize("trained", [False, True])
def test_the_losses_of_one_may_be_changed_without_the_others(debug, trained):
    def program(compile):
        x, weight = leaf(ROWS, WIDTH), torch.randn(CLASSES, WIDTH, requires_grad=trained)
        first, second = compile(REGIONS["the same head twice"])(x, weight, None, torch.randint(CLASSES, (ROWS,)))
        first.detach().zero_()
        return second, torch.autograd.grad(second.sum(), x)

    check(program, debug, 1e-4)


def test_each_head_of_one_chunk_keeps_its_own_logits(debug):
    def program(compile):
        inputs = [leaf(*size).bfloat16() for size in ((2 * WIDTH, WIDTH), (CLASSES, WIDTH), (CLASSES, WIDTH))]
        losses = compile(REGIONS["two weights"])(*inputs, torch.randint(CLASSES, (2 * WIDTH,)))
        return torch.autograd.grad(losses[0].sum(), inputs[:2])

    check(program, debug, 0.1)
    assert counts("chunked_forwards") == [1]
