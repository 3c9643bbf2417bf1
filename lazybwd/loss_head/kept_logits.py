"""The chunks of logits that a forward keeps for a backward which would otherwise compute them again.

Computing them again is a fourth matmul, which only the ignored rows can pay for. How many there are is known only when
the head runs, so these are no saved tensors. Each lot lives as long as the memory of one that is, its key. A backward
that does not find it, as after saved-tensor hooks or a first backward, computes them all again.

A key must be a result of the call that keeps the logits. The compilers merge calls that have the same arguments, so
any tensor that is made beforehand may be another head's key too.
"""

import math
import weakref

import torch
from torch import Tensor

_kept: "weakref.WeakKeyDictionary[torch.UntypedStorage, dict[int, Tensor]]" = weakref.WeakKeyDictionary()


def chunks_to_keep(chunks: int, labelled: int, rows: int) -> int:
    """The fewest with which the head multiplies no more than stock does, which is three times `rows`."""
    return math.ceil(chunks * max(0, 4 * labelled - 3 * rows) / labelled)


def new(key: Tensor) -> dict[int, Tensor]:
    """To be filled, by the chunks' numbers."""
    kept = _kept[key.untyped_storage()] = {}
    return kept


def take(key: Tensor) -> dict[int, Tensor]:
    return _kept.pop(key.untyped_storage(), {})
