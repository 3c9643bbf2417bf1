"""Whether a compiler is at work in this thread.

Private APIs:
- `_get_dispatch_mode`: a compiler runs code on fake tensors.
"""

import torch


def is_on_fake_tensors() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
