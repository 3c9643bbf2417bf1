"""A critic trained with a gradient penalty (WGAN-GP). Stock torch.compile refuses its double backward."""

import sys

import torch
from torch import nn


def train(backend: str = "lazybwd", steps: int = 30) -> list[float]:
    torch.manual_seed(0)
    critic = nn.Sequential(nn.Linear(2, 64), nn.Softplus(), nn.Linear(64, 1))
    optimizer = torch.optim.Adam(critic.parameters(), 1e-2)
    score = torch.compile(critic, backend=backend)
    losses = []
    for _ in range(steps):
        real, fake = torch.randn(256, 2) + 2, torch.randn(256, 2)
        between = torch.lerp(real, fake, torch.rand(256, 1)).requires_grad_()
        (slope,) = torch.autograd.grad(score(between).sum(), between, create_graph=True)
        loss = score(fake).mean() - score(real).mean() + 10 * (slope.norm(dim=1) - 1).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    losses = train(*sys.argv[1:2])
    print(f"loss: {losses[0]:.4f} -> {losses[-1]:.4f}")
