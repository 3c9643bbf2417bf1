"""Workloads for the runner's own tests, named to it as MODULE:FUNCTION."""

import os
import time
from dataclasses import replace
from functools import partial

import torch
from support import Heads

from models.task import Batch, regression_task


def two_heads(settings):
    return regression_task(Heads(), Batch((torch.randn(256, 32),)), lambda outputs: outputs[0], by_hand=True)


def accumulating(settings):
    batches = [Batch((torch.randn(256, 32),), target=torch.randn(256, 4)) for _ in range(4)]
    return replace(two_heads(settings), batches=batches, micro_batches=4)


def stepping_in_hooks(settings):
    """Both heads are read, since an unused parameter that has a hook gets zeros, as in stock."""
    task = regression_task(Heads(), Batch((torch.randn(256, 32),)), lambda outputs: torch.cat(outputs, 1))
    return replace(task, optimizer_in_hooks=partial(torch.optim.SGD, lr=0.1))


def crashes(settings):
    os.abort()


def hangs(settings):
    time.sleep(600)
