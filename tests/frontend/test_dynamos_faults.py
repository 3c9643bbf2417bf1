"""Programs that fail with any backend: those that lazybwd mends, and the ways out of the others."""

import pytest
import torch
from support import assert_same, check, leaf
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


def test_a_checkpoint_fails_after_a_recompile_for_a_new_integer_unless_it_was_dynamic(debug):
    def program(compile):
        x, w = leaf(8, 4), leaf(4, 4)
        fn = compile(lambda x, rows: (x @ w).sin().view(rows, -1).mean(0).cos())
        sum(checkpoint(fn, x, rows, use_reentrant=False).sum() for rows in (2, 4)).backward()
        return x.grad

    with pytest.raises(CheckpointError):
        program(debug)
    torch.compiler.reset()
    check(program, lambda fn: debug(fn, dynamic=True))


@pytest.mark.parametrize("backend", ["debug", "inductor"])
def test_an_lstm_whose_input_needs_no_gradient(request, backend):
    def program(compile):
        lstm, x = nn.LSTM(3, 4), torch.randn(2, 2, 3)
        y = compile(lstm)(x)[0]
        assert not x.requires_grad
        return y, torch.autograd.grad(y.square().sum(), list(lstm.parameters()))

    with torch._dynamo.config.patch(allow_rnn=True):
        check(program, request.getfixturevalue(backend))


@pytest.mark.parametrize("guards_hooks", [False, True])
def test_a_forward_hook_added_after_the_first_step_runs_only_if_dynamo_guards_hooks(debug, guards_hooks):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), leaf(2, 4)
    with torch._dynamo.config.patch(skip_nnmodule_hook_guards=not guards_hooks):
        compiled = debug(model)
        (before := compiled(x)).sum().backward()
        model[1].register_forward_hook(lambda module, inputs, output: 2 * output)
        assert_same(compiled(x), 2 * before if guards_hooks else before)
        torch.compiler.reset()
        assert_same(compiled(x), 2 * before)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x * 1

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, tangent):
        return -tangent


@torch.compiler.allow_in_graph
def reverse_in_graph(x):
    return Reverse.apply(x)


def test_torch_func_grad_inside_a_region_ignores_a_custom_backward_unless_it_is_allowed_in_the_graph(debug):
    def slope_of(function):
        return debug(lambda x: torch.func.grad(lambda x: function(x).sin().sum())(x))

    x = torch.randn(4)
    assert_same(slope_of(lambda x: Reverse.apply(x))(x), -x.cos() if torch.__version__ >= "2.16" else x.cos())
    assert_same(slope_of(reverse_in_graph)(x), -x.cos())
