"""The peak of tensor memory over a stretch of a run, by means cheap enough to stay on while that stretch is timed.

A meter runs from when it is made until `stop`. `lap` gives the peak in bytes since the lap before, without the
`resident` tensors, which are weights and optimiser state. What earlier laps left alive counts.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch._C._profiler import ProfilerConfig, ProfilerState, RecordScope, _EventType, _ExperimentalConfig
from torch.autograd import _disable_profiler, _enable_profiler, _prepare_profiler
from torch.optim import Optimizer
from torch.profiler import ProfilerActivity
from torch.utils._pytree import tree_leaves


def optimiser_state(optimisers: Iterable[Optimizer]) -> list[Tensor]:
    leaves = tree_leaves([list(optimiser.state.values()) for optimiser in optimisers])
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def storage_bytes(tensors: Iterable[Tensor], device_type: str) -> dict[int, int]:
    """The size of each storage on this kind of device, by its address."""
    dense = (tensor for tensor in tensors if tensor.layout == torch.strided and tensor.device.type == device_type)
    return {storage.data_ptr(): storage.nbytes() for storage in map(Tensor.untyped_storage, dense)}


class CudaPeaks:
    def __init__(self, device: torch.device, ignored_bytes: int = 0) -> None:
        self._device, self._ignored_bytes = device, ignored_bytes
        torch.cuda.reset_peak_memory_stats(device)

    def lap(self, resident: Iterable[Tensor] = ()) -> int:
        peak = torch.cuda.max_memory_allocated(self._device)
        torch.cuda.reset_peak_memory_stats(self._device)
        return peak - self._ignored_bytes - sum(storage_bytes(resident, "cuda").values())

    def stop(self) -> None:
        """CUDA keeps its statistics whether or not they are read."""


class CpuPeaks:
    """Counts only the blocks that are allocated after it is made."""

    def __init__(self) -> None:
        self._alive: dict[int, int] = {}
        _record_allocations()

    def lap(self, resident: Iterable[Tensor] = ()) -> int:
        recording = _disable_profiler()
        _record_allocations()
        events = _allocations(recording)
        # An address may have served other tensors earlier in the lap. The resident one is the last to be given it.
        last_use = {address: index for index, (address, _) in enumerate(events)}
        left_out = {last_use.get(address) for address in storage_bytes(resident, "cpu")}
        peak = total = sum(self._alive.values())
        for index, (address, size) in enumerate(events):
            total -= self._alive.pop(address, 0)
            if size > 0 and index not in left_out:
                self._alive[address] = size
                total += size
                peak = max(peak, total)
        return peak

    def stop(self) -> None:
        _disable_profiler()


def _record_allocations() -> None:
    """`torch.profiler.profile` would also record every operator, and have Dynamo and lazybwd annotate their work.

    The profiler underneath it can be kept to one scope of operators, and nothing here runs in the one chosen.
    """
    shapes, memory, stacks, flops, modules = False, True, False, False, False
    config = ProfilerConfig(ProfilerState.KINETO, shapes, memory, stacks, flops, modules, _ExperimentalConfig())
    _prepare_profiler(config, {ProfilerActivity.CPU})
    _enable_profiler(config, {ProfilerActivity.CPU}, {RecordScope.LITE_INTERPRETER})  # type: ignore[call-arg]


def _allocations(recording: Any) -> list[tuple[int, int]]:
    """In order, the address and the size of each block. The size of a release is negative."""
    events = (event for event in recording.experimental_event_tree() if event.tag == _EventType.Allocation)
    blocks = (event.extra_fields for event in sorted(events, key=lambda event: event.start_time_ns))
    return [(block.ptr, block.alloc_size) for block in blocks if block.device.type == "cpu"]
