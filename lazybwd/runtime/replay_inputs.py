"""What a forward records so that it can be replayed: its inputs, their versions, and the generators' states.

Long-lived inputs are simply held. Every other one is held weakly and, if `Retention` says so, saved by autograd too.
"""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from lazybwd._torch.eager import cudagraphs, engine, thread_state
from lazybwd.compiler.region_graph import duplicate
from lazybwd.runtime.region_info import RegionInfo

_GONE = weakref.ref(torch.empty(0))


class CannotReplay(Exception):
    """The message says why."""

    way_out = " Keep that code out of the region with torch.compiler.disable."


class InputFreed(CannotReplay):
    way_out = ""


class ReplayInputs:
    def __init__(
        self, info: RegionInfo, inputs: Sequence[Any], keep: bool, copy_up_to: int, to_save: list[Any]
    ) -> None:
        """Call this before the forward runs. What autograd should save is added to `to_save`."""
        self._info = info
        self._values = values = list(inputs)
        self._versions = engine.versions([values[index] for index in info.unmutated])
        self._rng_states: Any = info.generators and list(map(thread_state.generator_state, info.generators))
        self.hooked = info.non_leaves and [i for i in info.non_leaves if engine.has_gradient_hook(values[i])]
        """The inputs that are not leaves, and that had a gradient hook."""
        self.saved: list[int] = []
        """The inputs in `to_save`."""
        for index in info.transient:
            tensor = values[index]
            if keep:
                if tensor.is_inference():  # Autograd refuses to save it, so it stays held here.
                    continue
                to_save.append(tensor)
                self.saved.append(index)
            values[index] = weakref.ref(tensor)
        for index in info.overwritten:
            tensor, value_matters = values[index], info.affect_gradients >> index & 1
            if index in info.long_lived and tensor.numel() * tensor.element_size() <= copy_up_to:
                values[index] = duplicate(tensor)
            elif keep:
                # `.data` has no history, which would lead back to this forward once the mutation is recorded.
                to_save.append(duplicate(tensor) if value_matters else tensor.data)
                values[index] = weakref.ref(to_save[-1])
                self.saved.append(index)
            else:
                values[index] = _GONE if value_matters else weakref.ref(tensor)

    @property
    def can_rewind_rng(self) -> bool:
        return all(state is not None for state in self._rng_states)

    def alive(self, index: int) -> Any:
        value = self._values[index]
        if type(value) is not weakref.ref:
            return value
        tensor = value()
        return None if tensor is None or cudagraphs.outlives_its_memory(tensor) else tensor

    def hold(self, unpacked: Sequence[torch.Tensor]) -> None:
        """Holds every input that is still there. `unpacked` is `to_save` as autograd gave it back, if it did."""
        copies = dict(zip(self.saved, unpacked))
        for index in (*self._info.transient, *self._info.overwritten):
            if (original := self.alive(index)) is not None:
                self._values[index] = original
            elif index in copies:
                self._values[index] = _Unpacked(copies[index])

    def restore(self, unpacked: Sequence[torch.Tensor], read: int) -> list[Any]:
        """The inputs as the forward got them. Only those with a bit in `read` must be unchanged."""
        info, names, copies = self._info, self._info.first.input_names, dict(zip(self.saved, unpacked))
        values = [self.alive(index) for index in range(len(self._values))]
        for index, before in zip(info.unmutated, self._versions):
            if read >> index & 1 and isinstance(values[index], torch.Tensor):
                engine.check_version(values[index], before, f"{names[index]}, which lazybwd must replay from,")
        for index in (*info.transient, *info.overwritten):
            if isinstance(values[index], _Unpacked):
                values[index] = values[index].tensor
            elif values[index] is None and index in copies:
                values[index] = copies[index]
            elif values[index] is None:
                raise InputFreed(
                    f"its input {names[index]} has been freed. lazybwd keeps the inputs of later forwards if "
                    "keep_inputs is 'auto'; pass options={'keep_inputs': True} to keep them from the start"
                )
        return values

    @contextlib.contextmanager
    def rng_rewound(self) -> Iterator[None]:
        """The generators are as the forward found them, and afterwards as this block found them."""
        with contextlib.ExitStack() as stack:
            for device, state in zip(self._info.generators, self._rng_states):
                stack.callback(thread_state.set_generator_state, device, thread_state.generator_state(device))
                thread_state.set_generator_state(device, state)
            yield


class _Unpacked:
    """A tensor that came back from a saved-tensor hook, so that its version says nothing."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
