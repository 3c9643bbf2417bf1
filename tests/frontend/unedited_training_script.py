"""Data-parallel training that knows nothing of lazybwd: `python unedited_training_script.py WAY`.

Each of two ranks trains on the same batches, so that it ends with the weights of one process, and saves `RANK.pt`.
"""

import os
import sys

import torch
from torch import distributed, nn


class Network(nn.Sequential):
    def forward(self, x):
        """Under DDP, Dynamo skips a model that has no code but PyTorch's own."""
        return super().forward(x)


def build():
    torch.manual_seed(0)
    return Network(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))


def batches():
    return list(torch.linspace(-1, 1, 60).view(3, 5, 4))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def train(model, optimizer):
    for batch in batches():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()


def save(model, rank):
    stats = sys.modules["lazybwd"].stats() if "lazybwd" in sys.modules else None
    torch.save({"weights": model.state_dict(), "stats": stats}, f"{rank}.pt")


def with_ddp(rank):
    distributed.init_process_group("gloo", rank=rank, world_size=2)
    model = build()
    train(torch.compile(nn.parallel.DistributedDataParallel(model)), sgd(model))
    save(model, rank)
    distributed.barrier()
    distributed.destroy_process_group()


def with_accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    model = build()
    train(*accelerator.prepare(model, sgd(model)))
    save(model, accelerator.process_index)
    accelerator.wait_for_everyone()
    accelerator.end_training()


def with_lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = build()

        def training_step(self, batch):
            return self.model(batch).square().mean()

        def configure_optimizers(self):
            return sgd(self)

    module = Module()
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", use_distributed_sampler=False, max_epochs=1, barebones=True
    )
    trainer.fit(torch.compile(module), torch.utils.data.DataLoader(batches(), batch_size=None))
    save(module.model, trainer.global_rank)
    trainer.strategy.barrier()


if __name__ == "__main__":
    {
        "ddp": lambda: with_ddp(int(os.environ["RANK"])),
        "spawn": lambda: torch.multiprocessing.spawn(with_ddp, nprocs=2),
        "accelerate": with_accelerate,
        "lightning": with_lightning,
    }[sys.argv[1]]()
