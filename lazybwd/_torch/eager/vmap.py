"""Takes the tangents of a vmapped backward out of their vmap, and puts its gradients back in.

Private APIs:
- `torch._C._functorch`, `_add_batch_dim`, `_remove_batch_dim`: unwrap and rewrap, for the legacy vmap too.
- `temporarily_clear_interpreter_stack`, `_ExcludeDispatchKeyGuard` on `VmapMode`: run outside every transform.
"""

import contextlib
from collections.abc import Iterator
from typing import TypeGuard

import torch
from torch._C import _functorch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

from lazybwd.core.values import Gradients

outside_transforms = temporarily_clear_interpreter_stack
_LEGACY_MODE = torch._C.DispatchKeySet(torch._C._parse_dispatch_key("VmapMode"))  # type: ignore[arg-type]
"""While this key is on, random operators raise. Unlike the level, it follows a backward to the device's thread."""


@contextlib.contextmanager
def outside_either_vmap() -> Iterator[None]:
    with torch._C._ExcludeDispatchKeyGuard(_LEGACY_MODE), outside_transforms():
        yield


class Batch:
    """The one vmap that a backward runs under: `torch.vmap`, or the older one behind `is_grads_batched`."""

    def __init__(self, legacy: bool, level: int, size: int) -> None:
        self._legacy, self._level, self.size = legacy, level, size

    @staticmethod
    def of(tangents: Gradients) -> "Batch | None":
        for tangent in tangents:
            if tangent is None:
                continue
            if _is_legacy(tangent):
                # The level is counted per thread, and a device's backward has its own thread. So ask the tangents.
                rows = [torch._remove_batch_dim(other, 1, 1, 0) for other in tangents if _is_legacy(other)]
                return None if any(map(_is_legacy, rows)) else Batch(True, 1, rows[0].shape[0])
            if _functorch.is_batchedtensor(tangent) and len(_functorch.get_interpreter_stack() or ()) == 1:
                size = _functorch.get_unwrapped(tangent).shape[_functorch.maybe_get_bdim(tangent)]
                return Batch(False, _functorch.maybe_get_level(tangent), size)
        return None

    def unwrap(self, tensor: torch.Tensor) -> torch.Tensor:
        remove = torch._remove_batch_dim if self._legacy else _functorch._remove_batch_dim
        return remove(tensor, self._level, self.size, 0)

    def wrap(self, tensor: torch.Tensor) -> torch.Tensor:
        return (torch._add_batch_dim if self._legacy else _functorch._add_batch_dim)(tensor, 0, self._level)

    def suspended(self) -> contextlib.AbstractContextManager[object]:
        return torch._C._ExcludeDispatchKeyGuard(_LEGACY_MODE) if self._legacy else outside_transforms()


def _is_legacy(tensor: torch.Tensor | None) -> TypeGuard[torch.Tensor]:
    return tensor is not None and _functorch.is_legacy_batchedtensor(tensor)
