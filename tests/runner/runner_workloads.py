"""Workloads for the runner's own tests, named to it as MODULE:FUNCTION."""

import os
import time

import torch
from support import Heads

from models.task import Batch, regression_task


def two_heads(settings):
    return regression_task(Heads(), Batch((torch.randn(256, 32),)), lambda outputs: outputs[0], by_hand=True)


def crashes(settings):
    os.abort()


def hangs(settings):
    time.sleep(600)
