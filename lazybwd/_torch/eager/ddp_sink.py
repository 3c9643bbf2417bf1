"""With `find_unused_parameters`, DDP clones every output in a custom Function. Its backward changes no gradient.

Private APIs:
- `_DDPSink`, `Function._backward_cls`: that Function, and the class of its nodes.
"""

import sys
from types import FrameType

from torch.nn.parallel.distributed import _DDPSink

from lazybwd.core.values import AutogradNode


def is_running() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not _DDPSink.forward.__code__:
        frame = frame.f_back
    return frame is not None


def has_made(node: AutogradNode) -> bool:
    return type(node) is _DDPSink._backward_cls  # type: ignore[attr-defined]
