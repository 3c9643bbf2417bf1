"""What a forward records so that it can be replayed: its inputs, their versions, and the generators' states.

Long-lived inputs are simply held. Every other one is held weakly, and kept in the way that `Retention` says.
"""

import contextlib
import enum
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from lazybwd._torch.eager import aliases, cudagraphs, engine, hooks, subclasses, thread_state
from lazybwd.compiler.region_graph import duplicate
from lazybwd.core.signature import mask_of
from lazybwd.cut.exposure import SMALL_BYTES
from lazybwd.runtime.evidence import Fingerprints, fingerprints, has_fingerprints
from lazybwd.runtime.region_info import RegionInfo
from lazybwd.runtime.sources import CHANGED

CHEAP_BYTES, CHEAP_SHARE = 256 * 1024, 0.05
"""Inputs up to this size, or up to this share of what the plan saves, are kept although no replay is expected."""
FREED = (
    "an earlier backward has freed what it takes to repeat the forward exactly. Pass retain_graph=True to that one, or "
    "options={'keep_inputs': True}"
)
_GONE = weakref.ref(torch.empty(0))
_ALWAYS_COPIED_BYTES = 64 * 1024
"""A mutated buffer up to this size, such as spectral norm's vector, is always copied."""


class CannotReplay(Exception):
    """The message says why."""

    way_out = " Keep that code out of the region with torch.compiler.disable."


class InputLost(CannotReplay):
    """Its message has the way out."""

    way_out = ""


class Keep(enum.Enum):
    NOTHING = enum.auto()
    IF_CHEAP = enum.auto()
    INPUTS = enum.auto()
    """Autograd saves them, so that they go through the user's saved-tensor hooks."""
    COPIES = enum.auto()
    """As INPUTS, with copies of small ones, and of those that the first plan does not save."""


class ReplayInputs:
    expect_a_replay = serve_any_backward = False
    """The second says that even an ordinary backward may have to replay."""
    _fingerprints: Fingerprints | None = None

    def __init__(
        self,
        info: RegionInfo,
        inputs: Sequence[Any],
        keep: Keep,
        saved_bytes: int,
        saved_by_plan: frozenset[int],
        to_save: list[Any],
    ) -> None:
        """Call this before the forward runs. What autograd should save is added to `to_save`."""
        self._info = info
        self._values = values = list(inputs)
        self._versions = engine.versions(info.pick_unmutated(values))
        self._rng_states: Any = info.generators and list(map(thread_state.generator_state, info.generators))
        self._stand_ins: dict[int, torch.Tensor] = {}
        """What takes the place of an input that has died. Their versions say nothing."""
        self._copies: dict[int, torch.Tensor] = {}
        """What takes the place of an input in any case."""
        self.saved: list[int] = []
        """The inputs in `to_save`."""
        transient, non_leaves = info.transient, info.non_leaves
        if computed := info.traced_as_leaves and [i for i in info.traced_as_leaves if not values[i].is_leaf]:
            transient, non_leaves = transient + computed, non_leaves + computed
        self._transient = transient
        self.hooks = hooks.of_tensors(values, non_leaves) if non_leaves else {}
        """Those that the inputs which are not leaves had. A hook outlives its tensor."""

        if keep is Keep.IF_CHEAP:
            if info.overwritten or not saved_by_plan.issuperset(transient):
                self._keep_if_cheap([i for i in (*transient, *info.overwritten) if i not in saved_by_plan], saved_bytes)
        elif keep is not Keep.NOTHING:
            self._keep(keep, to_save)
        for index in transient:
            values[index] = weakref.ref(values[index])
        for index in info.overwritten:
            tensor = values[index]
            if index not in self._copies and index not in self.saved and self._is_small_buffer(index):
                self._copies[index] = duplicate(tensor)
            values[index] = _GONE if info.affect_gradients >> index & 1 else weakref.ref(tensor)
        self.holds_memory = bool(self._stand_ins or self._copies or self._rng_states or self._fingerprints)
        """Whether there is anything to `release` after the first backward."""

    def _is_small_buffer(self, index: int) -> bool:
        return index in self._info.long_lived and _nbytes(self._values[index]) <= _ALWAYS_COPIED_BYTES

    def _old_value(self, index: int) -> torch.Tensor:
        # `.data` has no history, which would lead back to this forward once the mutation is recorded.
        tensor = self._values[index]
        return duplicate(tensor) if self._info.affect_gradients >> index & 1 else tensor.data

    def _keep_if_cheap(self, indices: list[int], saved_bytes: int) -> None:
        tensors, cheap_bytes = [self._values[index] for index in indices], max(CHEAP_BYTES, CHEAP_SHARE * saved_bytes)
        if all(map(subclasses.is_ordinary, tensors)) and sum(map(_nbytes, tensors)) <= cheap_bytes:
            for index, tensor in zip(indices, tensors):
                if index in self._info.mutated:
                    self._copies[index] = self._old_value(index)
                else:
                    self._stand_ins[index] = aliases.with_todays_history(tensor)

    def _keep(self, keep: Keep, to_save: list[Any]) -> None:
        info, values = self._info, self._values
        self.expect_a_replay, self.serve_any_backward = True, keep is Keep.COPIES or not info.first.has_backward
        if keep is Keep.COPIES:
            large = {index for index in info.first.saved_inputs if _nbytes(values[index]) > SMALL_BYTES}
            copied = [index for index in info.unmutated if info.affect_gradients >> index & 1 and index not in large]
            self._copies = {index: duplicate(values[index]) for index in copied}
        if self.serve_any_backward:  # Then too little is saved to show a change.
            self._fingerprints = fingerprints(values, mask_of(info.unmutated) & ~mask_of(self._copies))
        hooks_may_compress = engine.saved_tensor_hooks() and not engine.is_checkpointing()
        for index in (*self._transient, *info.overwritten):
            if index in self._copies or (index in info.mutated and self._is_small_buffer(index)):
                continue
            tensor = self._old_value(index) if index in info.mutated else values[index]
            if tensor.is_inference():  # Autograd refuses to save it.
                self._stand_ins[index] = tensor
            elif hooks_may_compress and self.serve_any_backward:
                self._stand_ins[index] = aliases.with_todays_history(tensor)
            else:
                to_save.append(tensor)
                self.saved.append(index)

    def alive(self, index: int) -> Any:
        value = self._values[index]
        if type(value) is not weakref.ref:
            return value
        tensor = value()
        return None if tensor is None or cudagraphs.outlives_its_memory(tensor) else tensor

    def hold(self, unpacked: Sequence[torch.Tensor]) -> None:
        """Holds every input that is still there. `unpacked` is `to_save` as autograd gave it back, if it did."""
        self._stand_ins |= dict(zip(self.saved, unpacked))
        self._stand_ins |= {index: tensor for index in self._transient if (tensor := self.alive(index)) is not None}

    def release(self, may_replay: bool = False) -> None:
        """A loss may live for the whole run, and its node with it."""
        self._stand_ins = self._copies = {}
        if not may_replay and (self._rng_states or self._fingerprints):
            self._rng_states = self._fingerprints = None

    def restore(self, unpacked: Sequence[torch.Tensor], read: int) -> list[Any]:
        """The inputs as the forward got them. Only those with a bit in `read` must be unchanged."""
        info, names = self._info, self._info.first.input_names
        if self._rng_states is None:
            raise InputLost(FREED)
        if any(state is None for state in self._rng_states):
            raise CannotReplay("it may draw random numbers, and its forward was captured in a CUDA graph")
        values = [self.alive(index) for index in range(len(self._values))]
        for index, before in zip(info.unmutated, self._versions):
            tensor = None if index in self._copies else values[index]
            if read >> index & 1 and tensor is not None and engine.version(tensor) != before:
                raise InputLost(f"{engine.CHANGED}: {names[index]}. Change it after the backward, or change a copy")
        stand_ins = self._stand_ins | dict(zip(self.saved, unpacked))
        for index in {*self._transient, *info.overwritten, *self._copies}:
            if index in self._copies or values[index] is None:
                values[index] = self._copies.get(index, stand_ins.get(index))
            if values[index] is None:
                raise InputLost(
                    f"its input {names[index]} has been freed. lazybwd keeps the inputs of later forwards if "
                    "keep_inputs is 'auto'; pass options={'keep_inputs': True} to keep them from the start"
                )
        for index, expected in (self._fingerprints or {}).items() if not cudagraphs.is_capturing() else ():
            if read >> index & 1 and not has_fingerprints(values[index], expected):
                raise InputLost(f"an input ({names[index]}) {CHANGED}")
        return values

    @contextlib.contextmanager
    def rng_rewound(self) -> Iterator[None]:
        """The generators are as the forward found them, and afterwards as this block found them."""
        with contextlib.ExitStack() as stack:
            for device, state in zip(self._info.generators, self._rng_states):
                stack.callback(thread_state.set_generator_state, device, thread_state.generator_state(device))
                thread_state.set_generator_state(device, state)
            yield


def _nbytes(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()
