"""Under compiled autograd a region is still lazybwd's, so an unused output gets no zeros."""

import contextlib

import pytest
import torch
from support import check, eager, grads, leaf, mlp
from torch._dynamo import compiled_autograd


def switched_on(compile):
    return contextlib.nullcontext() if compile is eager else compiled_autograd._enable(torch.compile(backend="eager"))


@pytest.mark.parametrize("hooked", [False, True])
def test_an_unused_output_gives_none_and_no_nan(debug, hooked):
    scale = torch.tensor(2.0)

    def region(x, first, second):
        hidden = x * 2
        if hooked:
            hidden.register_hook(lambda gradient: gradient * scale)
        return (hidden @ first).sin(), (hidden @ second).sqrt()

    def program(compile):
        leaves = [leaf(3, 3) for _ in range(3)]
        with switched_on(compile):
            compile(region)(*leaves[:2], leaves[2].exp() - 2)[0].sum().backward()
        return [each.grad for each in leaves]

    check(program, lambda function: debug(function, fullgraph=False))


def test_micro_batches_accumulate_and_call_their_hooks(debug, at_any_size):
    def program(compile):
        model, seen = mlp(8, 3), []
        model[0].weight.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad.clone()))
        forward = compile(model)
        with switched_on(compile):
            for _ in range(3):
                forward(torch.randn(4, 8)).square().sum().backward()
        return grads(model), seen

    check(program, debug)
