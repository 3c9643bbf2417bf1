"""The hooks on parameters, and the watchers of an output that feeds another. To add one, add an entry to a table.

Each takes a tensor, and a function `see` that counts a call and records the gradient that it is given.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.autograd.graph import get_gradient_edge


def recording(tensor, see):
    return tensor.register_hook(see)


def changed(gradient):
    return None if gradient is None else gradient * -0.5


def changing(tensor, see):
    return tensor.register_hook(lambda gradient: see(gradient) or changed(gradient))


def after_accumulation(parameter, see):
    return parameter.register_post_accumulate_grad_hook(lambda parameter: see(parameter.grad))


def optimiser(parameter, see, alias):
    """It steps `alias(parameter)`. Its weight decay moves a parameter whose gradient is zeros."""

    def step(parameter):
        see(parameter.grad)
        if parameter.grad is not None:
            weight, gradient = alias(parameter), parameter.grad.detach().to_dense()
            weight.sub_(gradient / (1 + gradient.abs().max()) + weight, alpha=0.05)
            parameter.grad = None

    return parameter.register_post_accumulate_grad_hook(step)


class NodeHandle(NamedTuple):
    node: torch.autograd.graph.Node
    """A parameter holds its accumulator weakly, so the hook lasts only as long as this does."""
    remove: Callable


def before_the_accumulator(parameter, see, change=lambda gradient: gradient):
    node = get_gradient_edge(parameter).node
    return NodeHandle(node, node.register_prehook(lambda given: see(given[0]) or (change(given[0]),)).remove)


def after_the_accumulator(parameter, see):
    """As DDP's, it reads `.grad` and not its arguments."""
    node = get_gradient_edge(parameter).node
    return NodeHandle(node, node.register_hook(lambda *_: see(parameter.grad)).remove)


class HookKind(NamedTuple):
    register: Callable
    """Returns something with a `remove`."""
    share: int = 1
    """How often it is drawn, relative to the others."""
    reads_grad: bool = False
    alias: Callable | None = None
    """For an optimiser, how it reaches the parameter's memory."""


HOOKS = {
    "recording": HookKind(recording),
    "changing": HookKind(changing),
    "after_accumulation": HookKind(after_accumulation, share=2, reads_grad=True),
    "optimiser_in_place": HookKind(optimiser, share=2, reads_grad=True, alias=torch.Tensor.detach),
    "optimiser_through_data": HookKind(optimiser, share=2, reads_grad=True, alias=lambda parameter: parameter.data),
    "before_the_accumulator": HookKind(before_the_accumulator),
    "changing_before_the_accumulator": HookKind(functools.partial(before_the_accumulator, change=changed)),
    "after_the_accumulator": HookKind(after_the_accumulator, share=2, reads_grad=True),
}


class WatcherKind(NamedTuple):
    register: Callable = lambda output, see: None
    holds: bool = True
    """Whether the output lives until the backward."""
    asked: bool = False
    """Whether it is among the inputs of `autograd.grad` or `backward`."""
    alone: bool = False
    """Whether no leaf is."""


WATCHERS = {
    "retained": WatcherKind(lambda output, see: output.retain_grad()),
    "recording": WatcherKind(recording),
    "changing": WatcherKind(changing),
    "recording_after_its_death": WatcherKind(recording, holds=False),
    "changing_after_its_death": WatcherKind(changing, holds=False),
    "removed": WatcherKind(lambda output, see: changing(output, see).remove()),
    "asked_alone": WatcherKind(asked=True, alone=True),
    "asked_with_leaves": WatcherKind(asked=True),
}
