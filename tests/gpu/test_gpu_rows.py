"""Dead rows, with a device's kernels of attention, its queue and its graphs."""

import contextlib
import copy
import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from gpu_support import BACKEND, DEVICE, MARKS, ON_CUDA, cuda_only, randn, take_gradients, waits
from support import assert_same, check, counts, eager
from support.reports import reasons
from support.stand_ins.graph_trees import graph_trees
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from lazybwd.rows import calls

pytestmark = [*MARKS, pytest.mark.usefixtures("few_rows")]

LENGTH, WIDTH, HEADS = 21, 64, 2
BATCHES = [(21, 3, 8, 12), (1, 9, 2, 5)]
"""The lengths of the texts in each."""
PADDING = [len(lengths) * LENGTH - sum(lengths) for lengths in BATCHES]


class Block(nn.Module):
    def __init__(self, is_causal=False):
        super().__init__()
        self.is_causal, self.norm = is_causal, nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, mask):
        query, key, value = self.qkv(self.norm(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        shown = None if self.is_causal else mask[:, None, None]
        attended = F.scaled_dot_product_attention(query, key, value, shown, is_causal=self.is_causal)
        return x + self.out(attended.transpose(1, 2).flatten(2))


def pooled(hidden, mask):
    return ((hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)).square().sum()


def with_its_loss(block, compile):
    return compile(lambda x, mask: pooled(block(x, mask), mask))


def without_its_loss(block, compile):
    forward = compile(block)
    return lambda x, mask: pooled(forward(x, mask), mask)


regions = pytest.mark.parametrize("region", [with_its_loss, without_its_loss], ids=["forward", "backward"])
"""The forward of the first skips rows. That of the second returns them all, so only its backward does."""


def batch(lengths):
    mask = torch.arange(LENGTH) < torch.tensor(lengths)[:, None]
    return randn(len(lengths), LENGTH, WIDTH), mask.to(DEVICE)


def step(forward, model, x, mask, autocast=None):
    x = x.detach().requires_grad_()
    with torch.autocast(DEVICE.type, autocast, enabled=autocast is not None):
        loss = forward(x, mask)
    loss.backward()
    return [loss.detach().clone(), *take_gradients([x, *model.parameters()])]


@contextlib.contextmanager
def row_waits():
    """Without a device, the CPU is taken to have a queue, and each count of rows stands for a wait."""
    if ON_CUDA:
        with waits() as found:
            yield found
        return
    with (
        mock.patch("lazybwd.logits.chunked.counting._WITH_A_QUEUE", ("cpu",)),
        mock.patch.object(calls, "count", wraps=calls.count) as count,
    ):
        yield count.call_args_list


def waits_of_a_step(forward, lengths):
    """Those of its forward, and those of its backward."""
    x, mask = batch(lengths)
    with row_waits() as in_forward:
        loss = forward(x, mask)
    with row_waits() as in_backward:
        loss.backward()
    return len(in_forward), len(in_backward)


@regions
def test_float32_gives_eagers_gradients_for_any_share_of_padding(inductor, region):
    def program(compile):
        block = Block().to(DEVICE)
        forward = region(block, compile)
        return [step(forward, block, *batch(lengths)) for lengths in BATCHES]

    check(program, inductor, 1e-4)
    assert counts("rows_skipped", "fallbacks") == [sum(PADDING), 0]


def assert_gradients_are_as_exact_as_eagers(compile, region, block, dtype, kernel=contextlib.nullcontext):
    forward, exact = region(block, compile), copy.deepcopy(block).double()
    for x, mask in map(batch, BATCHES):
        with kernel():
            ours, eagers = (step(each, block, x, mask, dtype) for each in (forward, region(block, eager)))
        expected = step(region(exact, eager), exact, x.double(), mask)
        for got, reference, want in zip(ours[1:], eagers[1:], expected[1:], strict=True):
            assert (got - want).norm() <= 2 * (reference - want).norm() + 1e-6 * want.norm()
    assert counts("rows_skipped", "fallbacks") == [sum(PADDING), 0]


@regions
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_error_under_autocast_is_of_eagers_size(inductor, region, dtype):
    assert_gradients_are_as_exact_as_eagers(inductor, region, Block().to(DEVICE), dtype)


@cuda_only
@regions
@pytest.mark.parametrize("kernel", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_each_kernel_of_attention_takes_zeros_for_its_dead_rows(inductor, region, kernel):
    if torch.cuda.get_device_capability(DEVICE) < (8, 0):
        pytest.skip("needs the kernels of attention for bfloat16")
    block = Block(is_causal=kernel == "FLASH_ATTENTION").to(DEVICE)
    chosen = functools.partial(sdpa_kernel, getattr(SDPBackend, kernel))
    assert_gradients_are_as_exact_as_eagers(inductor, region, block, torch.bfloat16, chosen)


@regions
def test_a_forward_and_a_backward_each_wait_at_most_once(inductor, region):
    forward = region(Block().to(DEVICE), inductor)
    for lengths in BATCHES * 2:  # Compiling and tuning kernels wait too.
        waits_of_a_step(forward, lengths)
    (before,) = counts("rows_skipped")
    for lengths in BATCHES:
        assert waits_of_a_step(forward, lengths) == ((1, 0) if region is with_its_loss else (0, 1))
    assert counts("rows_skipped") == [before + sum(PADDING)]


@pytest.mark.limit("Several regions on a GPU")
def test_of_blocks_that_are_compiled_one_by_one_only_the_first_of_a_backward_waits(inductor):
    blocks = [inductor(Block().to(DEVICE)) for _ in range(3)]

    def forward(x, mask):
        x = x.requires_grad_().clone()  # All the blocks then share one region.
        for block in blocks:
            x = block(x, mask)
        return pooled(x, mask)

    for lengths in BATCHES * 2:
        waits_of_a_step(forward, lengths)
    (before,) = counts("rows_skipped")
    assert [waits_of_a_step(forward, lengths) for lengths in BATCHES] == [(0, 1), (0, 1)]
    assert counts("rows_skipped") == [before + sum(PADDING)]
    assert "waits for the device only once" in reasons("not_skipped")


@pytest.fixture
def graphed(inductor):
    """The debug backend knows nothing of CUDA graphs, so `make test` has the stand-in for them instead."""
    with graph_trees() if BACKEND == "lazybwd_eager" else contextlib.nullcontext():
        yield functools.partial(inductor, backend="lazybwd")


@regions
def test_a_cuda_graph_runs_every_row_and_never_waits(graphed, region):
    block = Block().to(DEVICE)
    forward = region(block, functools.partial(graphed, mode="reduce-overhead"))
    for lengths in BATCHES * 3:  # A graph is warmed up, recorded, and only then replayed.
        x, mask = batch(lengths)
        with row_waits() as found:
            actual = step(forward, block, x, mask)
        assert_same(actual, step(region(block, eager), block, x, mask), 1e-4)
    assert not found and counts("rows_skipped", "fallbacks") == [0, 0]
    assert "it runs as a CUDA graph" in reasons("not_skipped")


def test_skip_padding_gives_zeros_in_a_cuda_graph_and_never_waits(graphed):
    block = Block().to(DEVICE)
    # These are the options of `reduce-overhead`, since `torch.compile` takes no mode beside options.
    forward = graphed(block, options={"triton.cudagraphs": True, "skip_padding": True})

    def results(forward, x, mask):
        hidden = forward(x, mask)
        pooled(hidden, mask).backward()
        return hidden.detach().clone(), take_gradients(block.parameters())

    for lengths in BATCHES * 3:
        x, mask = batch(lengths)
        with row_waits() as found:
            hidden, gradients = results(forward, x, mask)
        assert_same((hidden, gradients), results(lambda x, mask: block(x, mask) * mask[..., None], x, mask), 1e-4)
        assert not hidden[~mask].any()
    assert not found and counts("rows_skipped", "fallbacks") == [0, 0]
