"""Under compiled autograd a region leaves eager's own nodes, so an unused output gets no zeros."""

import contextlib

import pytest
import torch
from support import check, eager, leaf
from torch._dynamo import compiled_autograd


def switched_on(compile):
    if compile is eager:
        return contextlib.nullcontext()
    return compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True))


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.limit("Compiled autograd")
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

    check(program, debug, reaches_backward=False)


def test_an_output_that_feeds_another_has_its_hook_called(debug):
    def program(compile):
        x = leaf(3)
        with switched_on(compile):
            features, scores = compile(lambda x: ((features := x.sin()), features.exp()))(x)
            features.register_hook(lambda gradient: 2 * gradient)
            scores.sum().backward()
        return x.grad

    check(program, debug, reaches_backward=False)
