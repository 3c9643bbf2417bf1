"""A buffer that is cloned and then overwritten, as MoCo's queue is. Stock Inductor gets the gradient wrong."""

import pytest
import torch
from support import check, leaf
from torch.testing._internal.two_tensor import TwoTensor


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
@pytest.mark.parametrize("wrapped", ["another input", "the buffer"])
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
