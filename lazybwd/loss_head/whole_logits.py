"""Lets a forward that will return plain logits have them from the head's operator, so that they are computed once.

That is decided anew for each forward and must compile nothing, so it is no argument or result of the graph.
"""

import contextlib
import threading
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor


class _Requests(threading.local):
    def __init__(self) -> None:
        self.by_head: dict[int, Tensor | None] = {}


_requests = _Requests()


@contextlib.contextmanager
def requested(heads: Iterable[int]) -> Iterator[dict[int, Tensor | None]]:
    """Heads are told by `Job.number`. Each that runs in the block leaves its product there, without its bias."""
    outer, _requests.by_head = _requests.by_head, dict.fromkeys(heads)
    try:
        yield _requests.by_head
    finally:
        _requests.by_head = outer


def if_requested(head: int, hidden: Tensor, weight: Tensor) -> Tensor | None:
    if head not in _requests.by_head:
        return None
    whole = _requests.by_head[head] = torch.mm(hidden, weight.t())
    return whole
