"""A physics-informed network for u'' = -u with u(0) = 0 and u'(0) = 1, whose solution is the sine."""

import sys

import torch
from torch import nn


def slope(y: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def train(backend: str = "lazybwd", steps: int = 60) -> list[float]:
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1))
    optimizer = torch.optim.Adam(network.parameters(), 2e-2)
    solution = torch.compile(network, backend=backend)
    x = torch.linspace(0, 3, 512)[:, None].requires_grad_()
    losses = []
    for _ in range(steps):
        u = solution(x)
        du = slope(u, x)
        loss = (slope(du, x) + u).square().mean() + u[0, 0].square() + (du[0, 0] - 1).square()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    losses = train(*sys.argv[1:2])
    print(f"loss: {losses[0]:.4f} -> {losses[-1]:.4f}")
