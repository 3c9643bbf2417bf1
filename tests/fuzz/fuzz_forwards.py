"""The ways that a loop calls its compiled function. To add one, add an entry to `FORWARDS`."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.utils.checkpoint import checkpoint


class ForwardKind(NamedTuple):
    call: Callable
    """Takes the function and its batches."""
    share: int = 1
    """How often it is drawn, relative to the others."""
    runs_twice: bool = False


def direct(function, *batches):
    return function(*batches)


def checkpointed(function, *batches):
    return checkpoint(function, *batches, use_reentrant=False)


def offloaded(function, *batches):
    """Eager's backward then reads only copies, so the loop may write to anything."""
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda copy: copy):
        return function(*batches)


FORWARDS = {
    "direct": ForwardKind(direct, share=13),
    "checkpointed": ForwardKind(checkpointed, runs_twice=True),
    "offloaded": ForwardKind(offloaded),
}
