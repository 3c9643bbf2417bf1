"""Lets a forward that will return plain logits have them from the head's operator, so that they are computed once.

That is decided anew for each forward and must compile nothing, so it is no argument or result of the graph.
"""

import contextlib
from collections.abc import Iterable, Iterator
from contextvars import ContextVar

import torch
from torch import Tensor

_requests: ContextVar[dict[int, Tensor | None] | None] = ContextVar("requests", default=None)


@contextlib.contextmanager
def requested(heads: Iterable[int]) -> Iterator[dict[int, Tensor | None]]:
    """Heads are told by `Job.number`. Each that runs in the block leaves its product there, without its bias."""
    token = _requests.set(products := dict.fromkeys(heads))
    try:
        yield products
    finally:
        _requests.reset(token)


def if_requested(head: int, hidden: Tensor, weight: Tensor) -> Tensor | None:
    if not (products := _requests.get()) or head not in products:
        return None
    whole = products[head] = torch.mm(hidden, weight.t())
    return whole
