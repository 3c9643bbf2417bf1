"""Programs that fail with other backends, and that lazybwd mends."""

import pytest
import torch
from support import check, leaf
from torch import nn
from torch.utils.checkpoint import CheckpointError, checkpoint

import lazybwd


def micro_batches(compile, shapes):
    """Every forward comes before the first backward, as in a pipeline."""
    w = leaf(4, 4)
    fn = compile(lambda x: (x @ w).sin().mean(0).cos())
    for loss in [checkpoint(fn, leaf(*shape), use_reentrant=False).sum() for shape in shapes]:
        loss.backward()
    return w.grad


@pytest.mark.parametrize(
    ("shapes", "graphs"),
    [([(3, 4), (5, 4), (3, 4), (6, 4)], 2), ([(3, 2, 4), (5, 2, 4), (5, 6, 4), (3, 6, 4), (7, 2, 4)], 3)],
    ids=["batch", "batch_and_then_length"],
)
def test_a_checkpoint_is_recomputed_by_its_own_graph_after_a_recompile_for_a_new_size(debug, shapes, graphs):
    check(lambda compile: micro_batches(compile, shapes), debug, 1e-4)
    assert lazybwd.stats()["regions"] == graphs


def test_stock_is_left_to_recompute_a_checkpoint_with_its_newest_graph():
    with pytest.raises(CheckpointError):
        micro_batches(lambda fn: torch.compile(fn, backend="aot_eager"), [(3, 2, 4), (5, 2, 4)])


@pytest.mark.parametrize("numbers", [(3, 5, 3, 6), (2.0, 4.0, 2.0, 8.0)], ids=["integer", "float"])
def test_a_checkpoint_is_recomputed_by_its_own_graph_after_a_recompile_for_a_new_number(debug, numbers):
    def region(x, w, number):
        y = (x @ w).sin()
        return (y[:number] if isinstance(number, int) else y * number).mean(0).cos()

    def program(compile):
        x, w, fn = leaf(8, 4), leaf(4, 4), compile(region)
        sum(checkpoint(fn, x, w, number, use_reentrant=False).sum() for number in numbers).backward()
        return x.grad

    check(program, debug)
    assert lazybwd.stats()["regions"] == 2


@pytest.mark.parametrize("backend", ["debug", "inductor"])
def test_an_lstm_whose_input_needs_no_gradient(request, backend):
    def program(compile):
        lstm, x = nn.LSTM(3, 4), torch.randn(2, 2, 3)
        y = compile(lstm)(x)[0]
        assert not x.requires_grad
        return y, torch.autograd.grad(y.square().sum(), list(lstm.parameters()))

    with torch._dynamo.config.patch(allow_rnn=True):
        check(program, request.getfixturevalue(backend))
