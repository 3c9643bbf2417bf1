"""Notices that an output goes on into another region, before it is ever wrapped.

Dynamo would compile that region again for a wrapper, only for the wrapper to show that it is read.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from lazybwd._torch.eager import subclasses
from lazybwd._torch.eager.lazy_tensor import LazyTensor
from lazybwd.core.signature import bits
from lazybwd.deferral.history import Moment

_recent: "weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[Moment, int]]" = weakref.WeakKeyDictionary()
"""By their memory, so that a view counts too."""


def note_outputs(outputs: Sequence[Any], candidates: int, moment: Moment) -> None:
    for index in bits(candidates, len(outputs)):
        if subclasses.is_plain(outputs[index]):
            _recent[outputs[index].untyped_storage()] = moment, index


def may_go_unread(value: Any) -> bool:
    return type(value) is LazyTensor or (subclasses.is_plain(value) and value.untyped_storage() in _recent)


def note_inputs(inputs: Sequence[Any]) -> None:
    for value in inputs if len(_recent) else ():
        if subclasses.is_plain(value) and (found := _recent.pop(value.untyped_storage(), None)):
            found[0].on_consumed(1 << found[1])
