"""`python save.py COMMIT` writes the file for the installed torch into the folder of the release that is installed.

A saved module holds Dynamo's own objects too, so each version of torch has its file. Never write one again with a later
lazybwd: add a folder.
"""

import sys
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
    saved["debug"](torch.randn(5, 4)).sum().backward()  # Users save a module that has run.
    model.zero_grad()
    folder = Path(__file__).with_name(sys.argv[1])
    folder.mkdir(exist_ok=True)
    torch.save(saved, folder / f"torch-{torch.__version__.rpartition('.')[0]}.pt")
