"""Notices a change to the large inputs and outputs that a backward recomputes from, even if it moves no version.

Eager saves these sources too, but also the values that are recomputed here. A copy would cost the memory that the
recomputation is meant to save.
"""

import weakref
from collections.abc import Iterable, Sequence

import torch

from lazybwd._torch.eager import cudagraphs
from lazybwd.compiler.plan import Plan
from lazybwd.core.fingerprint import fingerprint, sample
from lazybwd.core.signature import SavedIndex
from lazybwd.core.values import Value

CHANGED = "has changed since the forward, perhaps through .data, NumPy or a fused optimiser"


class Sources:
    def __init__(self, plan: Plan, saved: Sequence[Value], expects_a_check: bool) -> None:
        self._plan, self._expects_a_check = plan, expects_a_check
        self._before = {
            index: (weakref.ref(saved[index].untyped_storage()), self._fingerprint(index, saved[index]))
            for index in plan.sources
        }

    def _fingerprint(self, index: SavedIndex, tensor: torch.Tensor) -> torch.Tensor:
        """What stock recomputes too is bound by memory, so a pass over its source at every step would lose to stock."""
        is_whole = self._expects_a_check or self._plan.sources[index].for_a_lost_bet
        return fingerprint(tensor) if is_whole else sample(tensor)

    def changed(self, saved: Sequence[Value], among: Iterable[SavedIndex]) -> list[str]:
        """The names of the changed sources, after a wait for the device. A saved-tensor hook's copy cannot change."""
        if cudagraphs.is_capturing():
            return []
        names = {alias: self._plan.input_names[index] for alias, index in self._plan.aliases.inputs}
        found = []
        for index in among:
            storage, before = self._before[index]
            if saved[index].untyped_storage() is storage() and not before.equal(self._fingerprint(index, saved[index])):
                found.append(names.get(index, "an output"))
        return found
