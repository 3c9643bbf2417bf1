"""The peak memory of some training steps, beyond weights and optimiser state."""

import gc
import itertools
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.profiler import ProfilerActivity, profile
from torch.utils._pytree import tree_leaves

from models import meters


def parameters(optimiser: Optimizer) -> list[Tensor]:
    return [parameter for group in optimiser.param_groups for parameter in group["params"]]


def _bytes(tensors: Iterable[Tensor]) -> int:
    storages = (tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def resident_bytes(optimiser: Optimizer) -> int:
    """The optimiser's state and every weight on its device. Frozen weights are known only to the garbage collector."""
    device = parameters(optimiser)[0].device
    weights = [each for each in gc.get_objects() if type(each) is nn.Parameter]
    state = [each for each in tree_leaves(list(optimiser.state.values())) if isinstance(each, Tensor)]
    return _bytes(tensor for tensor in (*weights, *state) if tensor.device == device)


class CudaPeak:
    def __init__(self, optimiser: Optimizer) -> None:
        self._device, self._resident = parameters(optimiser)[0].device, resident_bytes(optimiser)
        torch.cuda.reset_peak_memory_stats(self._device)

    def stop(self) -> int:
        return torch.cuda.max_memory_allocated(self._device) - self._resident


class CpuPeak:
    """The profiler sees only what is allocated after it starts, so gradients that outlive the steps are added."""

    def __init__(self, optimiser: Optimizer) -> None:
        self._gradients = [weakref.ref(each.grad) for each in parameters(optimiser) if each.grad is not None]
        self._profiler = profile(activities=[ProfilerActivity.CPU], profile_memory=True)
        self._profiler.start()

    def stop(self) -> int:
        self._profiler.stop()
        alive = itertools.accumulate(event.nbytes() for event in meters.memory_events(self._profiler))
        kept = (gradient for reference in self._gradients if (gradient := reference()) is not None)
        return max(alive, default=0) + _bytes(kept)
