"""Notices that an output goes on into another region, before it is ever wrapped.

Dynamo would compile that region again for a wrapper, only for the wrapper to show that it is read.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from lazybwd.core.signature import bits
from lazybwd.deferral.history import Moment

_recent = WeakIdKeyDictionary()


def note_outputs(outputs: Sequence[Any], candidates: int, moment: Moment) -> None:
    for index in bits(candidates, len(outputs)):
        _recent[outputs[index]] = moment, index


def note_inputs(inputs: Sequence[Any]) -> None:
    for value in inputs if len(_recent) else ():
        if isinstance(value, torch.Tensor) and (found := _recent.pop(value, None)):
            found[0].on_consumed(1 << found[1])
