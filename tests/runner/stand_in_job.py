"""A tiny training job. Its model has an output that nobody reads, and its optimiser fires the step hooks twice."""

import argparse
import json
import os
import time
from pathlib import Path

import torch
from torch import nn

ROWS, WIDTH, MICRO_BATCHES = 256, 64, 4


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.used = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1)
        self.drop = nn.Dropout(0.1)
        self.unread = nn.Linear(WIDTH, 64 * WIDTH)

    def forward(self, x):
        hidden = self.drop(self.body(x).tanh())
        return self.used(hidden), self.unread(hidden).tanh()


class Wrapped(torch.optim.SGD):
    def step(self):
        super().step()


def fail(how):
    """A forked worker is left behind, which holds every pipe open."""
    if worker := os.fork():
        print(f"pid {worker} is a worker")
    else:
        time.sleep(600)
        os._exit(0)
    if how == "abort":
        os.abort()
    raise ValueError("no more data")


def train(flags):
    torch.manual_seed(0)
    model = TwoHeads()
    torch.optim.SGD(model.parameters())  # PyTorch adds the hooks to a class's step when it first builds one.
    optimiser = Wrapped(model.parameters(), lr=0.01)
    forward = torch.compile(model) if flags.compile else model
    for step in range(1, flags.steps + 1):
        began = time.monotonic()
        if step == 1 and flags.fault:
            fail(flags.fault)
        for _ in range(MICRO_BATCHES):
            forward(torch.randn(ROWS, WIDTH))[0].square().mean().backward()
        print(f"pid {os.getpid()} worked from {began} to {time.monotonic()}")
        optimiser.step()
        optimiser.zero_grad()
        if step in (4, flags.steps):
            with torch.no_grad():
                forward(torch.randn(ROWS, WIDTH))
            flags.output.mkdir(parents=True, exist_ok=True)
            torch.save(model.state_dict(), flags.output / "checkpoint.pt")
    print(json.dumps({"trained": flags.steps * MICRO_BATCHES * ROWS, "padding": 0.25}))


def parse():
    parser = argparse.ArgumentParser()
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--output", type=Path)
    parser.add_argument("--device")
    parser.add_argument("--fault", choices=["abort", "raise"])
    return parser.parse_args()


if __name__ == "__main__":
    train(parse())
