"""The recorder's host in eager, where every value is a real tensor."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lazybwd._torch.eager import lazy_tensor
from lazybwd.core.values import Value
from lazybwd.logits.recording.terms import Operand, Recorded, Role, View


class Rows:
    """For each row of some logits, its row in a head or in an operand. It has their shape, but a single class."""

    def __init__(self, numbers: Tensor) -> None:
        self._numbers, self._views = numbers, dict[str, list[Rows]]()

    @staticmethod
    def in_order(shape: Sequence[int], dim: int, device: torch.device) -> "Rows":
        shape = (*shape[:dim], 1, *shape[dim + 1 :])
        return Rows(torch.arange(math.prod(shape), device=device).view(shape))

    def flat(self) -> Tensor:
        return self._numbers.reshape(-1)

    def broadcast(self, beside: Recorded) -> "Rows":
        return Rows(self._numbers.expand(*beside.shape[: beside.dim], 1, *beside.shape[beside.dim + 1 :]))

    def viewed(self, view: View) -> list["Rows"]:
        """Taking the same view again gives the same objects, so that its rows are multiplied once."""
        if view.key in self._views:
            return self._views[view.key]
        found = list(map(Rows, view.of_numbers(self._numbers)))
        return found if view.key is None else self._views.setdefault(view.key, found)


class RealHost:
    """For one call."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._copies = device, dict[int, tuple[Tensor, Tensor]]()

    def copy(self, tensor: Tensor) -> Tensor:
        """The record and the values share one copy of each operand. What is expanded stays so."""
        if id(tensor) not in self._copies:
            distinct = lazy_tensor.plain(tensor).detach()[tuple(slice(None if step else 1) for step in tensor.stride())]
            self._copies[id(tensor)] = tensor, distinct.clone().expand(tensor.shape)
        return self._copies[id(tensor)][1]

    def example(self, value: Value) -> Value:
        return value

    def operand(self, operand: Operand, beside: Recorded) -> Operand:
        if not isinstance(tensor := operand.value, Tensor):
            return operand
        is_trained = operand.is_trained and torch.is_grad_enabled()
        owned = (lazy_tensor.plain(tensor).clone() if is_trained else self.copy(tensor)).to(self.device)
        operand = replace(operand, is_trained=is_trained)
        if operand.role is not Role.BY_ROW:
            return replace(operand, value=owned.reshape(-1 if operand.role is Role.SHARED else ()).contiguous())
        owned = owned[(None,) * (len(beside.shape) - owned.dim())]
        rows = Rows.in_order(owned.shape, beside.dim, self.device).broadcast(beside)
        return replace(operand, value=owned.movedim(beside.dim, -1).reshape(-1, owned.shape[beside.dim]), rows=rows)

    def viewed(self, rows: Rows, view: View) -> list[Rows]:
        return rows.viewed(view)

    def detached(self, value: Tensor) -> Tensor:
        return value.detach()
