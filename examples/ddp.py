"""Two processes train a model under DistributedDataParallel. Its second head is unused, and gets no gradient."""

import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


class TwoHeads(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.trunk, self.used, self.unused = nn.Linear(8, 32), nn.Linear(32, 1), nn.Linear(32, 100)

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        hidden = self.trunk(x).tanh()
        return self.used(hidden), self.unused(hidden)


def train(rank: int, store: str, backend: str = "lazybwd") -> None:
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    torch.manual_seed(rank)
    model = TwoHeads()
    compiled = torch.compile(DistributedDataParallel(model, find_unused_parameters=True), backend=backend)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-2)
    losses = []
    for _ in range(20):
        x = torch.randn(64, 8)
        loss = (compiled(x)[0] - x.sum(1, keepdim=True)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    if rank == 0:
        print(f"loss: {losses[0]:.4f} -> {losses[-1]:.4f}; the unused head's gradient: {model.unused.weight.grad}")
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(train, (Path(folder, "store").as_uri(), *sys.argv[1:2]), nprocs=2)
