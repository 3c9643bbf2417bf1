"""Takes the tangents of a vmapped backward out of their vmap, and puts its gradients back in.

Private APIs:
- `torch._C._functorch`, `_add_batch_dim`, `_remove_batch_dim`, `_vmapmode_*`: unwrap and rewrap both kinds of vmap.
- `temporarily_clear_interpreter_stack`: run outside every transform.
"""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch._C import _functorch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

outside_transforms = temporarily_clear_interpreter_stack


class Batch:
    """The one vmap that a backward runs under: `torch.vmap`, or the older one behind `is_grads_batched`."""

    def __init__(self, legacy: bool, level: int, size: int) -> None:
        self._legacy, self._level, self.size = legacy, level, size

    @staticmethod
    def of(tangents: Sequence[torch.Tensor | None]) -> "Batch | None":
        for tangent in tangents:
            if tangent is None:
                continue
            if _functorch.is_legacy_batchedtensor(tangent):
                level = torch._C._vmapmode_increment_nesting() - 1
                torch._C._vmapmode_decrement_nesting()
                if level == 1:
                    return Batch(True, level, torch._remove_batch_dim(tangent, level, 1, 0).shape[0])
            elif _functorch.is_batchedtensor(tangent) and len(_functorch.get_interpreter_stack() or ()) == 1:
                size = _functorch.get_unwrapped(tangent).shape[_functorch.maybe_get_bdim(tangent)]
                return Batch(False, _functorch.maybe_get_level(tangent), size)
        return None

    def unwrap(self, tensor: torch.Tensor) -> torch.Tensor:
        remove = torch._remove_batch_dim if self._legacy else _functorch._remove_batch_dim
        return remove(tensor, self._level, self.size, 0)

    def wrap(self, tensor: torch.Tensor) -> torch.Tensor:
        return (torch._add_batch_dim if self._legacy else _functorch._add_batch_dim)(tensor, 0, self._level)

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        if not self._legacy:
            with outside_transforms():
                yield
            return
        torch._C._vmapmode_decrement_nesting()
        try:
            yield
        finally:
            torch._C._vmapmode_increment_nesting()
