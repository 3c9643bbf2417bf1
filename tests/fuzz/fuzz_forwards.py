"""The ways that a loop calls its compiled function. To add one, add an entry to `FORWARDS`."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.utils.checkpoint import checkpoint


class ForwardKind(NamedTuple):
    call: Callable
    """Takes the function and its batches."""
    share: int = 1
    """How often it is drawn, relative to the others. One with no share is drawn only as a habit."""
    runs_twice: bool = False


def direct(function, *batches):
    return function(*batches)


def checkpointed(function, *batches):
    return checkpoint(function, *batches, use_reentrant=False)


def offloaded(function, *batches):
    """Eager's backward then reads only copies, so the loop may write to anything."""
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda copy: copy):
        return function(*batches)


def fetched(function, *batches):
    """As `offloaded`, but each read makes another copy, as one from another device does."""
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().clone(), torch.clone):
        return function(*batches)


def under(context):
    return lambda function, *batches: context()(function)(*batches)


FORWARDS = {
    "direct": ForwardKind(direct, share=13),
    "checkpointed": ForwardKind(checkpointed, runs_twice=True),
    "offloaded": ForwardKind(offloaded),
    "fetched": ForwardKind(fetched, share=0),
    "no_grad": ForwardKind(under(torch.no_grad), share=0),
    "inference_mode": ForwardKind(under(torch.inference_mode), share=0),
}
