"""A second name for a tensor, which keeps today's history when the tensor itself is changed in place.

Private APIs:
- `aten._unsafe_view`: shares memory without being a view for autograd.
"""

import torch

_unsafe_view = torch.ops.aten._unsafe_view.default


def with_todays_history(tensor: torch.Tensor) -> torch.Tensor:
    """After `h += region(h)`, `h` itself leads to the region's node, and holding it there would be a cycle."""
    return _unsafe_view(tensor, tensor.shape) if tensor.requires_grad else tensor.detach()
