"""What the programs are made of: leaves, a two-headed model, and the steps that give it a later plan."""

import torch
from torch import nn

from lazybwd.planning.history import HORIZON

SETTLING_STEPS = HORIZON + 2


def leaf(*size, **keywords):
    return torch.randn(size, requires_grad=True, **keywords)


def grads(module):
    return [None if parameter.grad is None else parameter.grad.clone() for parameter in module.parameters()]


def mlp(width, depth):
    return nn.Sequential(*(layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.Tanh())))


def step_in_hooks(model, **settings):
    """Gives each parameter an optimiser that steps as soon as its gradient is there."""
    optimisers = {parameter: torch.optim.SGD([parameter], **settings) for parameter in model.parameters()}

    def step(parameter):
        optimisers[parameter].step()
        parameter.grad = None

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(step)
    return model


class Heads(nn.Module):
    """A cheap main head and a deep side head on one trunk. On 256 rows the side head is worth a plan."""

    def __init__(self, *side_layers, width=32):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(width, width), nn.Tanh())
        self.main = nn.Linear(width, 4)
        layers = [layer for _ in range(3) for layer in (nn.Linear(width, width), nn.GELU())]
        self.side = nn.Sequential(*layers, *side_layers)

    def forward(self, x):
        hidden = self.trunk(x)
        return self.main(hidden), self.side(hidden)


def settle(forward, head=0):
    """Trains through one output of `forward()` until the policy has acted on it."""
    for _ in range(SETTLING_STEPS):
        forward()[head].square().mean().backward()


class PassesNone(torch.autograd.Function):
    """The engine still runs the node before it, with an undefined tangent."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, tangent):
        return None
