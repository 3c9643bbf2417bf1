"""Who else holds a tensor's memory, whether native code has touched it, and whether it may be taken away.

Private APIs:
- `_storage_Use_Count`: how many tensors share a storage.
- `_lazy_clone`, `_is_cow_tensor`: a copy that is made only when somebody takes a writable address.
- `_module_state_mapping`, `_fsdp_flattened`: whether FSDP manages any module, or in its first version this weight.
"""

import sys
from collections.abc import Callable

import torch

copy_on_write: Callable[[torch.Tensor], torch.Tensor] = torch._lazy_clone
is_untouched: Callable[[torch.Tensor], bool] = torch._C._is_cow_tensor  # type: ignore[attr-defined]
"""For a copy on write: whether nobody has taken its address, as every reader outside PyTorch's operators must."""

_OWNERS = 2
"""The tensor, and the storage's Python object."""


def is_shared(tensor: torch.Tensor) -> bool:
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > _OWNERS


def may_be_resharded(weight: torch.Tensor) -> bool:
    """FSDP frees a weight's memory after the forward. Its second version leaves no mark on the weight itself."""
    states = getattr(sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", {})
    is_fsdps = (type(state()).__module__.startswith("torch.distributed.fsdp") for state in states.values())
    return getattr(weight, "_fsdp_flattened", False) or any(is_fsdps)
