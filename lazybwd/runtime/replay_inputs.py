"""What a forward keeps so that it can be replayed: its inputs, their versions, and the generators' states.

Parameters and leaves that need a gradient live as long as the graph anyway, so they are simply held. Every other input
is held weakly and, while the region keeps inputs, saved through autograd too.
"""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from lazybwd._torch.eager import cudagraphs, engine, subclasses, thread_state
from lazybwd.compiler.plan import Plan
from lazybwd.core.restride import copied
from lazybwd.core.signature import ALL, mask_of

_SMALL_BYTES = 64 * 1024
"""A mutated buffer up to this size, such as spectral norm's vector, is snapshotted even when inputs are not kept."""


class InputGone(Exception):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"its input {name} has been freed. lazybwd keeps the inputs of later forwards if keep_inputs is 'auto'; "
            "pass options={'keep_inputs': True} to keep them from the start"
        )


class Inputs:
    """How each of a region's inputs is kept."""

    def __init__(self, first: Plan, tensors: Sequence[int], names: Sequence[str]) -> None:
        traced = first.traced
        self.names, self.mutated, self.generators = names, traced.mutated, traced.forward.generators
        self.static = traced.parameters | traced.leaves
        self.unchanged = [index for index in tensors if index not in self.mutated]
        self.transient = [index for index in self.unchanged if index not in self.static]
        self.computed = [index for index in traced.requires_grad - traced.leaves if index not in self.mutated]
        self.read = first.inputs_behind(range(first.num_saved)) if first.has_backward else ALL
        """A bit for each input whose value some gradient depends on."""
        self.overwritten = [i for i in self.mutated if self.read >> i & 1 or i not in self.static]


class Kept:
    __slots__ = ("_generators", "_inputs", "_saved", "_values", "_versions", "hooked")

    def __init__(self, inputs: Inputs, arguments: Sequence[Any], keep: bool, to_save: list[torch.Tensor]) -> None:
        """Call this before the forward runs. What autograd should save is added to `to_save`."""
        self._inputs = inputs
        self._values = values = list(arguments)
        self._versions = engine.versions([values[index] for index in inputs.unchanged])
        self._generators: Any = inputs.generators and [
            thread_state.generator_state(device) for device in inputs.generators
        ]
        self.hooked = inputs.computed and [i for i in inputs.computed if engine.has_gradient_hook(values[i])]
        """The inputs that are not leaves, and that had a gradient hook."""
        self._saved: list[int] = []
        for index in inputs.transient:
            tensor = values[index]
            if keep:
                if tensor.is_inference():  # Autograd refuses to save it.
                    continue
                to_save.append(tensor)
                self._saved.append(index)
            values[index] = weakref.ref(tensor)
        for index in inputs.overwritten:
            tensor = values[index]
            if index in inputs.static and tensor.numel() * tensor.element_size() <= _SMALL_BYTES:
                values[index] = _duplicate(tensor)
            elif keep:
                # `.data` has no history, which would lead back to this forward once the mutation is recorded.
                to_save.append(_duplicate(tensor) if inputs.read >> index & 1 else tensor.data)
                values[index] = weakref.ref(to_save[-1])
                self._saved.append(index)
            else:
                values[index] = weakref.ref(tensor) if not inputs.read >> index & 1 else _GONE

    @property
    def can_draw_again(self) -> bool:
        return all(state is not None for state in self._generators)

    @property
    def saves(self) -> bool:
        return bool(self._saved)

    def alive(self, index: int) -> Any:
        value = self._values[index]
        if type(value) is not weakref.ref:
            return value
        tensor = value()
        return None if tensor is None or cudagraphs.outlives_its_memory(tensor) else tensor

    def hold(self, saved: Sequence[torch.Tensor]) -> None:
        """Holds every input that is still there, for a backward that may come after autograd has freed `saved`."""
        copies = dict(zip(self._saved, saved))
        for index in (*self._inputs.transient, *self._inputs.overwritten):
            original = self.alive(index)
            if original is not None:
                self._values[index] = original
            elif index in copies:
                self._values[index] = _Unpacked(copies[index])

    def transients(self) -> list[Any]:
        return [self.alive(index) for index in self._inputs.transient]

    def restore(self, saved: Sequence[torch.Tensor], read: int) -> list[Any]:
        """The inputs as the forward got them. Only those with a bit in `read` must be unchanged."""
        inputs, copies = self._inputs, dict(zip(self._saved, saved))
        values = [self.alive(index) for index in range(len(self._values))]
        for index, before in zip(inputs.unchanged, self._versions):
            if read >> index & 1 and isinstance(values[index], torch.Tensor):
                engine.check_version(values[index], before, f"{inputs.names[index]}, which lazybwd must replay from,")
        for index in (*inputs.transient, *inputs.overwritten):
            if values[index] is None:
                if index not in copies:
                    raise InputGone(inputs.names[index])
                values[index] = copies[index]
            elif isinstance(values[index], _Unpacked):
                values[index] = values[index].tensor
        return values

    @contextlib.contextmanager
    def drawing_again(self) -> Iterator[None]:
        """The generators are as the forward found them, and afterwards as this block found them."""
        with contextlib.ExitStack() as stack:
            for device, state in zip(self._inputs.generators, self._generators):
                stack.callback(thread_state.set_generator_state, device, thread_state.generator_state(device))
                thread_state.set_generator_state(device, state)
            yield


class _Unpacked:
    """A tensor that came back from a saved-tensor hook, so that its version says nothing."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor


_GONE = weakref.ref(torch.empty(0))


def with_own_mutated(inputs: Sequence[Any], mutated: Sequence[int]) -> list[Any]:
    """A replay's mutations go to copies."""
    mask = mask_of(mutated)
    return [_duplicate(value) if mask >> index & 1 else value for index, value in enumerate(inputs)]


def _duplicate(tensor: torch.Tensor) -> torch.Tensor:
    return copied(tensor, tensor.stride()) if subclasses.is_ordinary(tensor) else tensor.clone()
