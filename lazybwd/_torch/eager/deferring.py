"""Puts off one ATen operator: finds the layout of its result, and what will compute it.

Private APIs:
- `OpOverload._schema`: whether an operator writes to its first argument.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import TreeSpec, tree_flatten, tree_map_only

from lazybwd._torch.fx.nodes import UNSAFE_VIEW, aten
from lazybwd.core.layout import restrided
from lazybwd.core.values import Values
from lazybwd.graph.specs import TensorSpec

Compute = Callable[..., Tensor]
"""From the memory of some lazy tensors, which it leaves unchanged, to that of another."""


class Operation(NamedTuple):
    operator: OpOverload
    args: Values
    kwargs: dict[str, Any]

    @staticmethod
    def of(operator: OpOverload, args: Values, kwargs: Mapping[str, Any]) -> "Operation | None":
        """None if it moves a tensor to other memory, or makes integers of it."""
        kwargs = dict(kwargs)
        if operator is aten._to_copy.default:
            stays = kwargs.pop("device", None) in (None, args[0].device) and not kwargs.get("pin_memory")
            if not (stays and (kwargs.get("dtype") or torch.float32).is_floating_point):
                return None
        if operator is aten.index.Tensor:  # The size of the result depends on the values of a mask.
            args = args[0], [part for index in args[1] for part in _without_a_mask(index)]
        return Operation(operator, args, kwargs)

    @property
    def is_a_view(self) -> bool:
        return self.operator.is_view or self.operator is UNSAFE_VIEW

    @property
    def is_in_place(self) -> bool:
        return self.operator._schema.is_mutable

    def layouts(self, device: torch.device) -> Any:
        """The results, with a spec in the place of each tensor. None if it needs values, or refuses its arguments."""
        leaves, structure = tree_flatten((self.args, self.kwargs))
        if any(_lies_elsewhere(value, device) for value in leaves):
            return None
        leaves = [layout_of(value) if isinstance(value, Tensor) else value for value in leaves]
        return _layouts(self.operator, structure, device, torch.get_default_dtype(), *leaves)

    def later(self, lazy: Sequence[Tensor], result: TensorSpec, copy: Callable[[Tensor], Tensor]) -> Compute:
        """It will be given the memory of each of `lazy`, and owns a `copy` of every other tensor."""
        operator, is_in_place = self.operator, self.is_in_place
        slots = {id(tensor): _Slot(place, layout_of(tensor)) for place, tensor in enumerate(lazy)}
        arguments = tree_map_only(Tensor, lambda value: slots.get(id(value)) or copy(value), (self.args, self.kwargs))

        def compute(*memories: Tensor) -> Tensor:
            if is_in_place:
                memories = (memories[0].clone(), *memories[1:])
            args, kwargs = tree_map_only(_Slot, lambda slot: slot.view(memories), arguments)
            found = operator(*args, **kwargs)
            return memories[0] if is_in_place else restrided(found, result.stride)

        return compute


@functools.lru_cache(256, typed=True)
def _layouts(operator: OpOverload, structure: TreeSpec, device: torch.device, _: torch.dtype, *leaves: object) -> Any:
    """Many operators are written in Python for the meta device, where one call takes most of a millisecond."""
    args, kwargs = structure.unflatten([on_meta(leaf) if isinstance(leaf, TensorSpec) else leaf for leaf in leaves])
    try:
        return tree_map_only(Tensor, lambda result: layout_of(result, device), operator(*args, **kwargs))
    except (RuntimeError, IndexError, ValueError, TypeError):  # The real operator raises eager's own error.
        return None


class _Slot:
    def __init__(self, place: int, layout: TensorSpec) -> None:
        self._place, self._layout = place, layout

    def view(self, memories: Sequence[Tensor]) -> Tensor:
        return memories[self._place].as_strided(self._layout.size, self._layout.stride, self._layout.offset)


def _lies_elsewhere(value: object, device: torch.device) -> bool:
    """A number or an index may lie on the CPU."""
    if not isinstance(value, Tensor) or value.device == device:
        return False
    return not (value.is_cpu and (not value.dim() or value.dtype is torch.int64))


def _without_a_mask(index: Tensor | None) -> Sequence[Tensor | None]:
    return index.nonzero(as_tuple=True) if index is not None and index.dtype in (torch.bool, torch.uint8) else [index]


def layout_of(tensor: Tensor, device: torch.device | None = None) -> TensorSpec:
    device = device or tensor.device
    return TensorSpec(tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), tensor.dtype, device)


def on_meta(spec: TensorSpec) -> Tensor:
    end = spec.offset + 1 + sum((size - 1) * step for size, step in zip(spec.size, spec.stride))
    return torch.empty(max(0, int(end)), dtype=spec.dtype, device="meta").as_strided(
        spec.size, spec.stride, spec.offset
    )
