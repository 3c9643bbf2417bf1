"""The kinds of loss and of backward. To add one, add an entry to `LOSSES` or write a function under `@backward`.

A backward gets `losses`, which has a list for each forward in flight with a scalar for each used output, and `wanted`,
some of the leaves by name. It may return gradients by name. Every leaf's `.grad` is compared as well.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch


def weighted(output):
    return (output * torch.randn(output.shape)).sum()


LOSSES = {
    "weighted": weighted,
    "transposed": lambda output: weighted(output.transpose(0, -1)),
    "expanded": lambda output: weighted(output.sum(0)),
    "sliced": lambda output: weighted(torch.stack([output, output.detach()], -1)),
    "squared": lambda output: weighted(output.square()),
}
"""They differ in the layout of the tangent, and in whether it depends on the output."""


class BackwardKind(NamedTuple):
    function: Callable
    share: int
    """How often it is drawn, relative to the others. One with no share is drawn only as a habit."""
    forwards: int
    independent_outputs: bool
    """Whether the used outputs must share no work."""
    chooses: bool
    """Whether it reads `wanted`."""
    second_order: bool


BACKWARDS = {}


def backward(share=1, forwards=1, independent_outputs=False, chooses=False, second_order=False):
    def register(function):
        BACKWARDS[function.__name__] = BackwardKind(
            function, share, forwards, independent_outputs, chooses, second_order
        )
        return function

    return register


def total(losses):
    return sum(map(sum, losses))


def gradients(loss, wanted, **options):
    return dict(zip(wanted, torch.autograd.grad(loss, list(wanted.values()), allow_unused=True, **options)))


@backward(share=8)
def plain(losses, wanted):
    total(losses).backward()


@backward(share=2, chooses=True)
def some_inputs(losses, wanted):
    total(losses).backward(inputs=list(wanted.values()))


@backward(share=2, chooses=True)
def autograd_grad(losses, wanted):
    return gradients(total(losses), wanted)


@backward(chooses=True)
def retained_twice(losses, wanted):
    first = gradients(losses[0][0], wanted, retain_graph=True)
    total(losses).backward(retain_graph=True)
    total(losses).backward()
    return first


@backward(independent_outputs=True)
def separate(losses, wanted):
    for loss in losses[0]:
        loss.backward()


@backward(share=2, chooses=True, second_order=True)
def penalty(losses, wanted):
    slopes = gradients(total(losses), wanted, create_graph=True)
    norms = [(1 + slope.square().sum()).sqrt() for slope in slopes.values() if slope is not None]
    (total(losses) + sum(norms)).backward()
    return slopes


@backward(chooses=True, second_order=True)
def retained_then_penalty(losses, wanted):
    losses[0][-1].backward(retain_graph=True)
    return penalty(losses, wanted)


@backward(chooses=True)
def create_graph_only(losses, wanted):
    """Stock can do this, since nothing differentiates the result."""
    return gradients(total(losses), wanted, create_graph=True)


@backward(share=0)
def accumulated_with_a_graph(losses, wanted):
    """This adds to `.grad` out of place."""
    total(losses).backward(create_graph=True)


@backward(chooses=True)
def batched(losses, wanted):
    vector = torch.stack(losses[0])
    return gradients(vector, wanted, grad_outputs=torch.randn(3, len(vector)).to(vector), is_grads_batched=True)


@backward()
def under_autocast(losses, wanted):
    with torch.autocast("cpu", torch.bfloat16):
        total(losses).backward()


@backward()
def skipped(losses, wanted):
    """As when a loop drops a batch whose loss is not finite."""


@backward(forwards=2)
def two_forwards_together(losses, wanted):
    total(losses).backward()


@backward(forwards=3)
def three_forwards_in_turn(losses, wanted):
    for index in (1, 0, 2):
        sum(losses[index]).backward()
