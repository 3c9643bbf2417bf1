"""Writes the file for the installed torch. The files here were written with lazybwd at commit 0a1e12e.

A saved module holds Dynamo's own objects too, so each version of torch has its file. Never write one again with a later
lazybwd: add another.
"""

from pathlib import Path

import torch
from torch import nn

import lazybwd

if __name__ == "__main__":
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 2))
    saved = {
        "default": lazybwd.compile(model),
        "debug": lazybwd.compile(model, backend="lazybwd_eager", max_variants=1),
        "weights": {name: value.clone() for name, value in model.state_dict().items()},
    }
    torch.save(saved, Path(__file__).with_name(f"torch-{torch.__version__.rpartition('.')[0]}.pt"))
