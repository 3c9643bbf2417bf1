"""An input or an output is changed before the backward, as MoCo's queue is. Stock Inductor is silently wrong here."""

import pytest
import torch
from support import backwards_served, check, leaf
from support.cases import on_both
from torch.testing._internal.two_tensor import TwoTensor

import lazybwd


def contrast(queries, queue):
    logits = queries @ queue[1:].clone().t()
    queue.copy_(torch.cat([queries.detach(), queue])[: len(queue)])
    return logits


def test_the_backward_reads_the_old_value(both):
    def program(compile):
        fn, queries, queue = compile(contrast, options={"keep_inputs": True}), leaf(2, 4), torch.randn(7, 4)[1:]
        first = torch.autograd.grad(fn(queries, queue).square().sum(), queries)
        (second,) = torch.autograd.grad(fn(queries, queue).square().sum(), queries, create_graph=True)
        return first, torch.autograd.grad(second.sum(), queries), queue

    check(program, both, 1e-4)


@pytest.mark.filterwarnings("ignore:TwoTensor does not implement")
@pytest.mark.parametrize("dynamic", [False, True])
@on_both("wrapped", ["another input", "the buffer"], inductor=["the buffer"])
def test_it_does_so_among_tensor_subclasses(both, wrapped, dynamic):
    def two(*size):
        return TwoTensor(torch.randn(size), torch.randn(size))

    def program(compile):
        fn = compile(lambda other, queries, queue: (other * 2, contrast(queries, queue)), dynamic=dynamic)
        make = two if wrapped == "the buffer" else torch.randn
        queries, queue = make(2, 4).requires_grad_(), make(6, 4)
        (gradient,) = torch.autograd.grad(fn(two(3, 5), queries, queue)[1].square().sum(), queries)
        return [(each.a, each.b) if make is two else each for each in (gradient, queue)]

    check(program, both, 1e-4)


VIEWS = {
    "chunk": lambda queue: queue.chunk(2)[1],
    "unbind": lambda queue: queue.view(2, 4, 4).unbind()[1],
    "diagonal": lambda queue: queue.view(4, 2, 2, 2).diagonal(0, 2, 3).reshape(4, 4),
    "as_strided": lambda queue: queue.as_strided((4, 4), (1, 4), 3),
    "unfold": lambda queue: queue.view(-1).unfold(0, 4, 8),
    "another dtype": lambda queue: queue.view(torch.int32)[4:].view(torch.float32),
}


@pytest.mark.parametrize("view", VIEWS)
def test_it_does_so_through_any_view(both, view):
    def step(queries, queue):
        old = VIEWS[view](queue).clone()
        queue.add_(1)
        return queries @ old, queries * old

    def program(compile):
        queries, queue = leaf(4, 4), torch.randn(8, 4)
        return torch.autograd.grad(sum(compile(step)(queries, queue)).square().sum(), queries), queue

    check(program, both, 1e-4)


CLONES = {
    "a method": lambda queue: queue.clone(),
    "a function": lambda queue: torch.clone(queue).detach(),
    "of a view": lambda queue: queue.detach().t()[:4].clone(),
}


@on_both("clone", CLONES, inductor=["a method", "of a view"])
def test_a_cloned_buffer_may_be_overwritten_after_the_region(both, clone):
    def program(compile):
        fn = compile(lambda queries, queue: (queries @ CLONES[clone](queue)).sin() * CLONES[clone](queue))
        queries, queue = leaf(4, 4), torch.randn(4, 4)
        for _ in range(2):
            y = fn(queries, queue)
            queue.add_(1)
            y.sum().backward()
        return queries.grad

    check(program, both, 1e-4)


def test_a_cloned_weight_may_be_stepped_before_the_backward(both):
    def program(compile):
        x, weight = leaf(3, 4), torch.nn.Parameter(torch.randn(4, 4))
        y = compile(lambda x, weight: (x @ weight.clone()).sin())(x, weight)
        weight.detach().add_(1)
        return torch.autograd.grad(y.sum(), (x, weight))

    check(program, both, 1e-4)


@pytest.mark.filterwarnings("ignore:TwoTensor does not implement")
@on_both("kind", ["parameter", "data", "subclass"], inductor=["parameter", "data"])
def test_without_a_clone_the_change_is_eagers_error_if_the_backward_reads_it(both, kind):
    def make():
        return TwoTensor(torch.randn(4, 4), torch.randn(4, 4)) if kind == "subclass" else torch.randn(4, 4)

    def heads(x, matrix):
        return (x @ matrix).sin(), x.cos()

    for fn in (heads, *[both(heads)] * 2):
        x, matrix = make().requires_grad_(), torch.nn.Parameter(make()) if kind == "parameter" else make()
        reads_it, does_not = fn(x, matrix)
        with torch.no_grad():
            matrix.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            reads_it.sum().backward(retain_graph=True)
        assert torch.allclose(torch.autograd.grad(does_not.sum(), x)[0], -x.sin())
    assert backwards_served() == 2


@pytest.mark.filterwarnings("ignore:TwoTensor does not implement")
@pytest.mark.parametrize("size", [(2, 3, 4), (3, 4)])
@pytest.mark.parametrize("subclass", [False, True])
def test_changing_an_output_is_eagers_error_if_the_backward_reads_it(both, size, subclass):
    def heads(x, w):
        hidden = x @ w
        return hidden, (hidden @ w).sin()

    for fn in (heads, both(heads)):
        x = (TwoTensor(torch.randn(size), torch.randn(size)) if subclass else torch.randn(size)).requires_grad_()
        w = leaf(4, 4)
        hidden, reads_it = fn(x, w)
        hidden.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            reads_it.sum().backward(retain_graph=True)
        assert torch.allclose(torch.autograd.grad(hidden.sum(), x)[0], w.sum(1).expand(size))
    assert backwards_served() == 1


def test_a_change_between_separate_backwards_is_noticed(inductor):
    fn, a, b, w = inductor(lambda a, b, w: (a.sin(), (b @ w).sin())), leaf(3), leaf(3, 4), torch.randn(4, 4)
    for change in (False, False, True):
        first, second = fn(a, b, w)
        first.sum().backward()
        if not change:
            second.sum().backward()
    w.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        second.sum().backward()
    assert lazybwd.stats()["replays"] == 0
