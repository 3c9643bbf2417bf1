"""The values that one forward's deferred outputs will be computed from, kept as that forward left them."""

from collections.abc import Sequence
from typing import Any

import torch

from lazybwd._torch.eager import storages
from lazybwd.compiler.region_graph import duplicate
from lazybwd.deferral.tail import Keeping, Tail

_WORD, _COLUMNS, _ROWS = 8, 509, 63
"""A checksum lays the words out in blocks of this shape, and sums each column of a block. The width is prime, so that
values which change places also change columns. The height is odd, so that flipped signs do not cancel."""


class Frontier:
    def __init__(self, tail: Tail, values: Sequence[torch.Tensor]) -> None:
        self._names, self.values = tail.names, [value.detach() for value in values]
        self._checksums: dict[int, torch.Tensor] = {}
        for number, (value, keeping) in enumerate(zip(values, tail.keeping)):
            if keeping is Keeping.WEIGHT and _can_be_summed(value) and not storages.may_be_resharded(value):
                self._checksums[number] = _checksum(self.values[number])
            elif keeping is not Keeping.PRIVATE:
                self.values[number] = duplicate(self.values[number])
        self.is_exposed = bool(self._checksums)
        """Whether it still reads weights where they lie."""

    @property
    def nbytes(self) -> int:
        return sum(value.nbytes for value in self.values)

    def copy_weights(self, memo: dict[Any, Any]) -> None:
        """Forwards that share `memo` share their copies. Each checks them when it reads them."""
        for number in self._checksums if self.is_exposed else ():
            if _is_allocated(weight := self.values[number]):
                key = weight.device, weight.dtype, weight.data_ptr(), weight.shape, weight.stride()
                if key not in memo:
                    memo[key] = weight, duplicate(weight)
                self.values[number] = memo[key][1]
        self.is_exposed = False

    def changed(self) -> list[str]:
        """The names of the weights that are no longer what the forward read. This waits for the device."""
        return [
            self._names[number]
            for number, before in self._checksums.items()
            if not (_is_allocated(self.values[number]) and before.equal(_checksum(self.values[number])))
        ]


def _is_allocated(weight: torch.Tensor) -> bool:
    return weight.untyped_storage().nbytes() >= weight.storage_offset() * weight.element_size() + weight.nbytes


def _can_be_summed(weight: torch.Tensor) -> bool:
    in_memory_order = weight.detach().permute(sorted(range(weight.dim()), key=weight.stride, reverse=True))
    return in_memory_order.is_contiguous() and not weight.storage_offset() * weight.element_size() % _WORD


def _checksum(weight: torch.Tensor) -> torch.Tensor:
    """It reads every element once. Integers add up exactly in any order, and a NaN equals itself."""
    data = weight.as_strided((weight.numel(),), (1,)).view(torch.uint8)
    end = len(data) - len(data) % (_WORD * _COLUMNS)
    rows = data[:end].view(torch.int64).view(-1, _COLUMNS)
    last = len(rows) - len(rows) % _ROWS
    sums = rows[:last].view(-1, _ROWS, _COLUMNS).sum(1).flatten(), rows[last:].sum(0)
    return torch.cat([*(each.view(torch.uint8) for each in sums), data[end:]])
