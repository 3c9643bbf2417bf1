"""An output that the forward has computed, in a wrapper that notes whether anybody reads it."""

import contextlib
from typing import Any

import torch

from lazybwd._torch.eager import storages
from lazybwd._torch.eager.announcements import ANNOUNCER
from lazybwd._torch.eager.lazy_tensor import LazyTensor
from lazybwd._torch.fx.shapes import spec_of
from lazybwd.compiler.region_graph import duplicate
from lazybwd.deferral.history import Moment


class _Watched:
    """Its values are a copy on write. So a change never reaches what the backward has saved, and native code that
    takes their address leaves a trace, although it does not go through the wrapper."""

    def __init__(self, values: torch.Tensor, output: int, moment: Moment) -> None:
        self.values, self._output, self._moment, self._is_read = storages.copy_on_write(values), output, moment, False
        moment.look_later(self)
        ANNOUNCER.listen(self)

    def read(self) -> torch.Tensor:
        self._is_read = True
        self._moment.on_read(1 << self._output)
        return self.values

    def unread_copy(self, dtype: torch.dtype) -> "_Watched | None":
        return None if self._is_read else _Watched(self.values.to(dtype), self._output, self._moment)

    def before_a_change(self, memo: dict[Any, Any]) -> None:
        """It has its values, and listens only so that PyTorch goes on handling its wrappers."""

    def is_read(self) -> bool:
        if not (self._is_read or storages.is_untouched(self.values)):
            self.read()
        return self._is_read

    def __del__(self) -> None:
        with contextlib.suppress(AttributeError, TypeError):  # At exit, the modules may be gone.
            self.is_read()


def watched(moment: Moment, in_a_pool: bool, output: int, values: torch.Tensor) -> torch.Tensor:
    """Memory `in_a_pool` of CUDA graphs cannot be shared on write."""
    values = duplicate(values.detach()) if in_a_pool else values.detach()
    return LazyTensor.of(_Watched(values, output, moment), spec_of(values))  # type: ignore[arg-type]
