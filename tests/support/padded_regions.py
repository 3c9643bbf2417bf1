"""Regions whose backward reads a saved activation by its address, and whose activation Inductor pads."""

import torch

WIDTH = 2049
"""Inductor pads a row of this many elements, on a GPU by default."""


@torch.library.custom_op("lazybwd_tests::read_as_contiguous", mutates_args=())
def read_as_contiguous(x: torch.Tensor) -> torch.Tensor:
    return x.as_strided((x.numel(),), (1,)).view(x.shape).clone()


read_as_contiguous.register_fake(lambda x: x.new_empty(x.shape))


@torch.library.custom_op("lazybwd_tests::copy_as_contiguous", mutates_args=["result"])
def copy_as_contiguous(x: torch.Tensor, result: torch.Tensor) -> None:
    result.copy_(x.as_strided((x.numel(),), (1,)).view(x.shape))


@torch.library.custom_op("lazybwd_tests::read_in_order", mutates_args=())
def read_in_order(x: torch.Tensor) -> torch.Tensor:
    return x.as_strided((x.numel(),), (1,)).view(x.shape).clone()


read_in_order.register_fake(lambda x: x.new_empty(x.shape))
read_in_order.register_effect(torch.library.EffectType.ORDERED)


def by_a_mutating_operator(x):
    result = torch.empty_like(x)
    copy_as_contiguous(x, result)
    return result


def in_a_branch(read):
    return lambda x: torch.cond(x.sum() < torch.inf, read, torch.zeros_like, (x,))


READERS = {
    "custom operator": read_as_contiguous,
    "mutating operator": by_a_mutating_operator,
    "as_strided": lambda x: x.as_strided(x.shape, (WIDTH, 1)),
    "custom operator in a branch": in_a_branch(lambda x: read_as_contiguous(x)),
    "as_strided on a view": lambda x: x.t().as_strided(x.shape, (WIDTH, 1)),
    "operator with an effect": read_in_order,
    "as_strided in a branch": in_a_branch(lambda x: x.as_strided(x.shape, (WIDTH, 1)) * 1.0),
    "view in a branch": in_a_branch(lambda x: x.view(-1).sin().view(x.shape)),
}


def program_reading_by(read, device="cpu", beside_a_subgraph=True):
    """For `support.check`. The backward of the second output comes first, and takes the first variant."""

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, tangent):
            return 2 * tangent * read(*ctx.saved_tensors)

    def region(x, weight, other):
        branch = torch.cond(other.sum() > 0, torch.sin, torch.cos, (other,)) if beside_a_subgraph else other.sin()
        return Square.apply(x @ weight).sin() + branch.sum(), other * 2

    def program(compile, first=()):
        sizes = ((64, 8), (8, WIDTH), (3,))
        inputs = [torch.randn(size, device=device).mul(0.3).requires_grad_() for size in sizes]
        forward = compile(region)
        for index in (*first, 0):
            output = forward(*inputs)[index]
            output.backward(torch.ones_like(output))
        return inputs[1].grad

    return program
