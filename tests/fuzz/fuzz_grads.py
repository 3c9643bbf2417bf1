"""What a loop does to `.grad` between steps. To add a way, write a function under `@treatment`.

A treatment gets some of the parameters. It may return the buffer that it made, which is then compared whole.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch


class GradKind(NamedTuple):
    function: Callable
    share: int
    """How often it is drawn, relative to the others."""
    overlaps: bool
    """Whether two parameters share a `.grad`. What a hook sees there depends on an order that nobody promises."""
    as_tangent: bool
    """Whether the first parameter's `.grad` is every output's tangent."""


GRADS = {}


def treatment(share=1, overlaps=False, as_tangent=False):
    def register(function):
        GRADS[function.__name__] = GradKind(function, share, overlaps, as_tangent)
        return function

    return register


def made_up(like, *shape):
    """About as large as a gradient, so that neither hides the loss of the other."""
    return 4 * torch.randn(shape or like.shape, dtype=like.dtype)


@treatment(share=4)
def set_to_none(parameters):
    for parameter in parameters:
        parameter.grad = None


@treatment(share=2)
def kept(parameters):
    pass


@treatment(share=2)
def zeroed(parameters):
    for parameter in parameters:
        if parameter.grad is not None:
            parameter.grad.detach().zero_()


@treatment()
def replaced(parameters):
    for parameter in parameters:
        parameter.grad = made_up(parameter)


@treatment()
def given_other_memory(parameters):
    """The object stays and its address changes."""
    for parameter in parameters:
        if parameter.grad is not None and not parameter.grad.is_sparse:
            parameter.grad.data = made_up(parameter)


def views_of_a_buffer(parameters, gap):
    sizes = [gap + parameter.numel() for parameter in parameters]
    buffer = made_up(parameters[0], sum(sizes))
    for parameter, part in zip(parameters, buffer.split(sizes)):
        parameter.grad = part[gap:].view_as(parameter)
    return buffer


@treatment()
def flat_buffer(parameters):
    return views_of_a_buffer(parameters, gap=0)


@treatment()
def flat_buffer_at_odd_offsets(parameters):
    return views_of_a_buffer(parameters, gap=1)


@treatment(share=2, overlaps=True)
def shared(parameters):
    """One tensor for all parameters of a shape."""
    by_shape = {parameter.shape: made_up(parameter) for parameter in parameters}
    for parameter in parameters:
        parameter.grad = by_shape[parameter.shape]


@treatment(overlaps=True)
def overlapping(parameters):
    """Other objects at other addresses, which still share most of their elements."""
    buffer = made_up(parameters[0], len(parameters) + max(parameter.numel() for parameter in parameters))
    for start, parameter in enumerate(parameters):
        parameter.grad = buffer[start : start + parameter.numel()].view_as(parameter)
    return buffer


@treatment()
def transposed(parameters):
    for parameter in parameters:
        parameter.grad = made_up(parameter).transpose(0, -1).contiguous().transpose(0, -1)


@treatment()
def with_gaps(parameters):
    sizes = [parameter.numel() for parameter in parameters]
    buffer = made_up(parameters[0], sum(sizes), 2)
    for parameter, part in zip(parameters, buffer[:, 0].split(sizes)):
        parameter.grad = part.view_as(parameter)
    return buffer


@treatment()
def sparse(parameters):
    for parameter in parameters:
        parameter.grad = made_up(parameter).relu().to_sparse()


@treatment(share=2, as_tangent=True)
def used_as_tangent(parameters):
    replaced(parameters)


class GradAsTangent(torch.autograd.Function):
    """A loss whose gradient is a view of a parameter's `.grad`, or a copy of that view.

    `parameter` is a function that returns it, so that it is no input of this node.
    """

    @staticmethod
    def forward(ctx, output, parameter, copied):
        ctx.shape, ctx.parameter, ctx.copied = output.shape, parameter, copied
        return output.sum()

    @staticmethod
    def backward(ctx, _):
        elements, shape = ctx.parameter().grad.view(-1), ctx.shape
        while shape.numel() > len(elements):
            shape = shape[1:]
        view = elements[: shape.numel()].view(shape)
        return (view.clone() if ctx.copied else view).expand(ctx.shape), None, None


class Former:
    """A `.grad` as it was before a backward."""

    def __init__(self, parameter):
        self.parameter, self.grad = parameter, parameter.grad
        self.place, self.version = place(self.grad), self.grad._version

    def is_kept(self):
        return self.parameter.grad is self.grad

    def fate(self):
        words = ["kept" if self.is_kept() else "let go"]
        words += ["moved or restrided"] * (place(self.grad) != self.place)
        words += ["written"] * (self.grad._version > self.version)
        return " and ".join(words)


def place(grad):
    return None if grad.is_sparse else (grad.data_ptr(), grad.stride())
