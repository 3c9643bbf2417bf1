"""Losses that differentiate the network. Only the network is compiled, and stock refuses them all."""

import itertools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.settings import Settings
from models.task import Batch, Task, Workload

POINTS = 32_768
WIDTH = 64


def slope(y: Tensor, x: Tensor) -> Tensor:
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def five_layers(inputs: int, activation: Callable[[], nn.Module]) -> nn.Module:
    widths = [inputs, WIDTH, WIDTH, WIDTH, WIDTH]
    hidden = [layer for a, b in itertools.pairwise(widths) for layer in (nn.Linear(a, b), activation())]
    return nn.Sequential(*hidden, nn.Linear(WIDTH, 1))


def burgers_pinn(settings: Settings) -> Task:
    def residual(u: Tensor, batch: Batch) -> Tensor:
        (points,) = batch.args
        u_x, u_t = slope(u, points).unbind(1)
        u_xx = slope(u_x, points)[:, 0]
        return (u_t + u[:, 0] * u_x - 0.01 / math.pi * u_xx).square().mean()

    points = (2 * torch.rand(settings.batch_size or POINTS, 2) - 1).requires_grad_()
    return Task(five_layers(2, nn.Tanh), [Batch((points,))], residual, higher_order=True)


def force_matching(settings: Settings) -> Task:
    def force_error(energy: Tensor, batch: Batch) -> Tensor:
        assert batch.target is not None
        return F.mse_loss(-slope(energy, batch.args[0]), batch.target)

    positions = torch.randn(settings.batch_size or POINTS, 3, requires_grad=True)
    batch = Batch((positions,), target=torch.randn_like(positions))
    return Task(five_layers(3, nn.SiLU), [batch], force_error, higher_order=True)


def r1_penalty(settings: Settings) -> Task:
    """It peaks above eager, because Inductor's channels_last residuals are held beside the tensors that they copy."""

    def penalised(scores: Tensor, batch: Batch) -> Tensor:
        return F.softplus(-scores).mean() + 5 * slope(scores, batch.args[0]).square().sum((1, 2, 3)).mean()

    stages = [
        layer
        for a, b in itertools.pairwise([3, 16, 32, 64])
        for layer in (nn.Conv2d(a, b, 3, padding=1), nn.LeakyReLU(0.2), nn.AvgPool2d(2))
    ]
    discriminator = nn.Sequential(*stages, nn.Flatten(), nn.Linear(64 * 8 * 8, 1))
    images = torch.randn(settings.batch_size or 32, 3, 64, 64, requires_grad=True)
    return Task(discriminator, [Batch((images,))], penalised, higher_order=True)


WORKLOADS = [
    Workload(build.__name__, "higher_order", "higher_order", build)
    for build in (burgers_pinn, force_matching, r1_penalty)
]
