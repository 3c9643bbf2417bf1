"""The peak memory of a training job, beyond weights and optimiser state."""

import gc

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from models.peaks import CpuPeaks, CudaPeaks, optimiser_state


def parameters(optimiser: Optimizer) -> list[Tensor]:
    return [parameter for group in optimiser.param_groups for parameter in group["params"]]


def every_weight() -> list[Tensor]:
    """Frozen weights are known only to the garbage collector."""
    return [each for each in gc.get_objects() if type(each) is nn.Parameter]


class JobPeaks:
    """Runs from when it is made until `stop`."""

    def __init__(self, device_type: str) -> None:
        self._meter = CudaPeaks(torch.device(device_type)) if device_type == "cuda" else CpuPeaks()
        self._weights: list[Tensor] = []
        self._optimisers: list[Optimizer] = []
        self._highest = 0

    def follow(self, optimiser: Optimizer) -> None:
        """Called just before its first step, so that the state that it then makes is not taken off an earlier peak."""
        # A CPU's meter has not seen the frozen weights, which were loaded before it started.
        self._weights = every_weight() if isinstance(self._meter, CudaPeaks) else parameters(optimiser)
        self._optimisers = [optimiser]
        self.lap()

    def lap(self) -> int:
        """The peak since the lap before."""
        peak = self._meter.lap([*self._weights, *optimiser_state(self._optimisers)])
        self._highest = max(self._highest, peak)
        return peak

    def stop(self) -> int:
        """The peak of the whole run."""
        self.lap()
        self._meter.stop()
        return self._highest
