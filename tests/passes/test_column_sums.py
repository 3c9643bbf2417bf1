"""Large column sums go by blocks of rows on a CPU, and give eager's gradients."""

import pytest
import torch
import torch.nn.functional as F
from support import backwards_served, check, counts, leaf, memory, operators_run
from support.views import expanded, sliced, transposed

from lazybwd.passes import column_sums


@pytest.fixture
def everything_is_large(monkeypatch):
    monkeypatch.setattr(column_sums, "_LARGE_BYTES", 0)


def sums_run(fn, *inputs):
    y = fn(*inputs)
    return operators_run(lambda: y.backward(torch.ones_like(y))).count("aten::sum")


@pytest.mark.parametrize(
    ("size", "bias", "dtype", "sums"),
    [
        ((96, 8), (8,), torch.float32, 2),
        ((3, 100, 8), (1, 1, 8), torch.float64, 2),
        ((32, 5, 8), (5, 8), torch.float32, 2),
        ((67, 8), (8,), torch.float32, 1),
        ((8, 96), (8, 1), torch.float32, 1),
        ((96, 8), (8,), torch.bfloat16, 1),
    ],
    ids=["rows", "kept dimensions", "two inner dimensions", "prime rows", "row sums", "half precision"],
)
def test_only_columns_that_divide_into_blocks_take_two_sums(debug, everything_is_large, size, bias, dtype, sums):
    def program(compile):
        fn, x, b = compile(lambda x, b: x * b), leaf(*size, dtype=dtype), leaf(*bias, dtype=dtype)
        layouts = (torch.randn, transposed, sliced, expanded)
        return [torch.autograd.grad(fn(x, b), (x, b), make(*size).to(dtype)) for make in layouts]

    check(program, debug, 1e-4)
    assert sums_run(debug(lambda x, b: x + b), leaf(*size, dtype=dtype), leaf(*bias, dtype=dtype)) == sums


def test_a_small_sum_stays_whole(debug):
    assert sums_run(debug(lambda x, b: x + b), leaf(96, 8), leaf(8)) == 1
    assert backwards_served() == 1


def test_sums_that_move_up_still_follow_what_they_read(both, everything_is_large):
    def stack(x, w, gain, bias):
        hidden = F.layer_norm(x, (8,), gain, bias) @ w + bias
        return F.layer_norm(hidden.tanh() * gain, (8,), gain, bias)

    def program(compile):
        inputs = leaf(2, 48, 8), leaf(8, 8), leaf(8), leaf(8)
        return torch.autograd.grad(compile(stack)(*inputs), inputs, transposed(2, 48, 8))

    check(program, both, 1e-4)


def test_a_gradient_takes_the_memory_of_a_gathered_tangent(inductor):
    def norm(x, gain, bias):
        return F.layer_norm(x, (256,), gain, bias)

    def note_operators(graph):
        operators[:] = [node.target for node in graph.nodes]

    fn, operators = inductor(norm, options={"post_grad_custom_post_pass": note_operators}), []
    inputs = [leaf(*size, dtype=torch.float64) for size in ((2, 32, 64, 256), (256,), (256,))]
    tangent = torch.randn_like(inputs[0], memory_format=torch.channels_last)
    torch.testing.assert_close(*(torch.autograd.grad(each(*inputs), inputs, tangent) for each in (fn, norm)))
    y = fn(*inputs)
    assert memory(lambda: torch.autograd.grad(y, inputs, tangent)).peak < 1.1 * tangent.nbytes
    assert counts("variants", "copies") == [1, 0]
    assert torch.ops.prims.inductor_force_stride_order.default in operators


def test_block_sums_move_up_past_a_matmul_that_they_do_not_read(debug, everything_is_large):
    fn, inputs = debug(lambda x, w, bias: (x + bias).sin() @ w + x.cos() @ w), (leaf(96, 8), leaf(8, 8), leaf(8))
    torch.autograd.grad(fn(*inputs), inputs, torch.ones(96, 8))
    y = fn(*inputs)
    ran = operators_run(lambda: torch.autograd.grad(y, inputs, torch.ones(96, 8)))
    assert [name for name in ran if name in ("aten::mm", "aten::sum")][-3:] == ["aten::sum", "aten::mm", "aten::sum"]
