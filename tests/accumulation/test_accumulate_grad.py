"""Each kind of gradient is added into `.grad` where it is made."""

import pytest
import torch
import torch.nn.functional as F
from support import check, counts, eager, leaf, memory, mlp, operators_run, variants
from torch import nn

FORMS = {
    "linear": ((8, 8), lambda w, x: F.linear(x, w), "aten::addmm_"),
    "right factor": ((8, 5), lambda w, x: x @ w, "aten::addmm_"),
    "reshaped": ((2, 4, 6), lambda w, x: x @ w.view(8, 6), "aten::addmm_"),
    "batched": ((3, 5, 8), lambda w, x: torch.bmm(x.expand(3, 4, 8), w.mT), "aten::baddbmm_"),
    "rotated": ((5, 3, 8), lambda w, x: torch.bmm(x.expand(3, 4, 8), w.permute(1, 2, 0)), "aten::baddbmm_"),
    "used twice": ((8, 8), lambda w, x: (x @ w).tanh() @ w.t(), "aten::addmm_"),
    "indexed": ((6, 8), lambda w, x: w[torch.tensor([1, 1, -1, 0])] * x, "aten::index_put_"),
    "permuted, then reshaped": ((2, 6, 4), lambda w, x: x @ w.transpose(1, 2).reshape(8, 6), "aten::add_"),
    "pointwise": ((4, 8), lambda w, x: (w * x).sin(), "aten::add_"),
    "the tangent itself": ((4, 8), lambda w, x: w + x, "aten::add_"),
    "read again": ((8, 8), lambda w, x: x @ (w + (x.t() @ x).tanh()), "aten::add_"),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_eagers_sum(debug, at_any_size, form):
    size, function, operator = FORMS[form]

    def program(compile):
        w, x, fn = leaf(*size), leaf(4, 8), compile(function)
        for _ in range(2):
            fn(w, x * 1).square().sum().backward()
        assert compile is eager or operator in operators_run(lambda: fn(w, x * 1).sum().backward())
        if compile is eager:
            fn(w, x * 1).sum().backward()
        return w.grad, x.grad

    check(program, debug, 1e-4)
    assert variants()[1]["added_in_place"] == ["w"]


def test_two_leaves_with_one_gradient_each_get_it_once(debug, at_any_size):
    def program(compile):
        a, b, fn = leaf(8, 8), leaf(8, 8), compile(lambda a, b, x: x @ (a + b))
        for _ in range(3):
            fn(a, b, torch.randn(4, 8)).sum().backward()
        return a.grad, b.grad

    check(program, debug)
    assert counts("bytes_added_in_place") == [2 * 2 * 8 * 8 * 4]


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.layer = nn.Embedding(4096, 64, padding_idx=0), nn.Linear(64, 64)

    def forward(self, tokens):
        return F.linear(self.layer(self.table(tokens)), self.table.weight)


def accumulated(model, forward, batch):
    """The gradients after three steps, and the memory of the last."""
    steps = [lambda: forward(batch).float().mean().backward()] * 2
    for step in steps:
        step()
    used = memory(steps[0])
    return [parameter.grad for parameter in model.parameters()], used


def test_a_tied_table_gets_its_product_and_its_scatter_without_a_temporary(unpadded):
    def program(compile):
        model = Tied()
        found, used = accumulated(model, compile(model), torch.tensor([0, 7, 7, 4095]))
        assert compile is eager or used.allocated < model.table.weight.nbytes / 4
        return found

    check(program, unpadded)


def test_a_convolution_and_a_cast_are_added_and_freed_one_by_one(unpadded):
    def program(compile):
        convolutions = [nn.Conv2d(64, 64, 3) for _ in range(4)]
        model = nn.Sequential(*convolutions).to(memory_format=torch.channels_last)
        found, used = accumulated(model, compile(model), torch.randn(1, 64, 9, 9).to(memory_format=torch.channels_last))
        assert used.peak < 3 * convolutions[0].weight.nbytes
        return found

    check(program, unpadded)

    def under_autocast(compile):
        model = mlp(256, 4)
        found, used = accumulated(model, torch.autocast("cpu", torch.bfloat16)(compile(model)), torch.randn(2, 256))
        # Each weight's cast is saved, and one gradient in half precision exists at a time.
        assert compile is eager or used.peak < 3 * model[0].weight.nbytes
        return found

    check(under_autocast, unpadded, 1e-2)


def test_many_small_terms_do_not_vanish_in_half_precision(debug, at_any_size):
    w = torch.zeros(2, 4, dtype=torch.bfloat16, requires_grad=True)
    w.grad = torch.full_like(w, 512)
    debug(lambda w: w[torch.zeros(64, dtype=torch.long)])(w).sum().backward()
    assert (w.grad[0].tolist(), counts("bytes_added_in_place")) == ([576] * 4, [16])
