"""What a forward records so that it can be replayed: its inputs, their versions, and the generators' states.

Long-lived inputs are simply held. Every other input is held weakly, and kept in one of the ways of `Keep`.
"""

import contextlib
import enum
import weakref
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from lazybwd._torch.eager import cudagraphs, engine, hooks, subclasses, thread_state
from lazybwd.compiler.backward_args import Late, now
from lazybwd.compiler.region_graph import duplicate
from lazybwd.core.values import ALL, InputMask, SavedMask, Value, Values, mask_of, picker
from lazybwd.cut.exposure import SMALL_BYTES
from lazybwd.dispatch import Dispatcher
from lazybwd.forward.saved_tensors import CHANGED
from lazybwd.forward.state import ForwardState
from lazybwd.planning.history import History
from lazybwd.planning.region_info import RegionInfo
from lazybwd.replay.evidence import Fingerprints, fingerprints, has_fingerprints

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
    """The message itself says what to do."""

    way_out = ""


class Keep(enum.Enum):
    NOTHING = enum.auto()
    IF_CHEAP = enum.auto()
    INPUTS = enum.auto()
    """Autograd saves them, so that they go through the user's saved-tensor hooks."""
    COPIES = enum.auto()
    """As INPUTS, with copies of the small inputs, and of the inputs that the first plan does not save."""


class InputKeeper:
    """There is one for each region. It sorts the inputs by how long they live, and decides what each forward keeps."""

    def __init__(self, info: RegionInfo, history: History, keep_inputs: bool | str) -> None:
        self.info, self._history, self._option = info, history, keep_inputs
        first, traced, mutated = info.first, info.first.traced, info.mutated
        self.long_lived = (traced.parameters - traced.requires_grad) | traced.leaves
        """Buffers, and leaves that need a gradient, which live as long as the autograd graph anyway."""
        self.pick_unmutated = picker(info.unmutated)
        self.transient = [index for index in info.unmutated if index not in self.long_lived]
        self.traced_as_leaves = sorted(traced.leaves - traced.parameters - set(mutated))
        """Dynamo has no guard on `is_leaf`, so a block that first got a leaf may get an activation at its next call."""
        self.non_leaves = [index for index in traced.requires_grad - traced.leaves if index not in mutated]
        self.affect_gradients: InputMask = first.inputs_behind(first.args.forward_outputs)
        """The inputs whose values some gradient depends on."""
        self.overwritten = [i for i in mutated if self.affect_gradients >> i & 1 or i not in self.long_lived]
        """The mutated inputs for which a replay needs the old value, or at least a tensor that may not live on."""

    def on_forward(self, dispatcher: Dispatcher, arguments: Values, to_save: list[Tensor]) -> "KeptInputs":
        """Adds to `to_save` the inputs that autograd should keep alive."""
        plan, history = dispatcher.plan, self._history
        if not plan.has_backward:
            keep = Keep.INPUTS
        elif not self._option:
            keep = Keep.NOTHING
        elif plan.serves.tangent_types:  # An ordinary backward would have to replay, and must not fail.
            keep = Keep.COPIES
        elif (
            self._option is True
            or history.before_first_backward
            or history.has_replayed
            or (engine.saved_tensor_hooks() and engine.is_checkpointing())
        ):
            keep = Keep.INPUTS
        else:  # A recorded CUDA graph expects its inputs to die when they first did.
            keep = Keep.NOTHING if self.info.cudagraphs else Keep.IF_CHEAP
        return KeptInputs(self, dispatcher, arguments, keep, to_save)


class KeptInputs:
    """The replay's part of a `ForwardState`."""

    _expect_a_replay = False
    serve_any_backward = False
    """Whether even an ordinary backward may have to replay."""
    _fingerprints: Fingerprints | None = None
    saved_fingerprints: Fingerprints | None = None
    output_fingerprints: Fingerprints | None = None

    def __init__(
        self, keeper: InputKeeper, dispatcher: Dispatcher, inputs: Values, keep: Keep, to_save: list[Tensor]
    ) -> None:
        """Call this before the forward runs. What autograd should hold is added to `to_save`, and not held here."""
        self._keeper, self._info = keeper, keeper.info
        self._values = values = list(inputs)
        generators = keeper.info.generators
        self._versions = engine.versions(keeper.pick_unmutated(values))
        self._rng_states: Value = generators and list(map(thread_state.generator_state, generators))
        self._stand_ins: dict[int, Tensor] = {}
        """What takes the place of an input that has died. A stand-in's version says nothing."""
        self._copies: dict[int, Tensor] = {}
        """What takes the place of an input, even if that still lives."""
        self._saved: list[int] = []
        """The inputs in `to_save`."""
        transient, non_leaves = keeper.transient, keeper.non_leaves
        if computed := keeper.traced_as_leaves and [i for i in keeper.traced_as_leaves if not values[i].is_leaf]:
            transient, non_leaves = transient + computed, non_leaves + computed
        self._transient = transient
        self.hooks = hooks.of_tensors(values, non_leaves) if non_leaves else {}
        """The hooks of the inputs that are not leaves. They are noted now, since a hook outlives its tensor."""

        if keep is Keep.IF_CHEAP:
            saved_by_plan = frozenset[int]() if engine.saved_tensor_hooks() else dispatcher.plan.saved_inputs
            if keeper.overwritten or not saved_by_plan.issuperset(transient):
                unsaved = [index for index in (*transient, *keeper.overwritten) if index not in saved_by_plan]
                self._keep_if_cheap(unsaved, dispatcher.saved_bytes)
        elif keep is not Keep.NOTHING:
            self._keep(keep, to_save)
        for index in transient:
            values[index] = weakref.ref(values[index])
        for index in keeper.overwritten:
            tensor = values[index]
            if index not in self._copies and index not in self._saved and self._is_small_buffer(index):
                self._copies[index] = duplicate(tensor)
            values[index] = _GONE if keeper.affect_gradients >> index & 1 else weakref.ref(tensor)
        self.holds_memory = bool(self._stand_ins or self._copies or self._rng_states or self._fingerprints)

    def _is_small_buffer(self, index: int) -> bool:
        return index in self._keeper.long_lived and _nbytes(self._values[index]) <= _ALWAYS_COPIED_BYTES

    def _old_value(self, index: int) -> Tensor:
        # `.data` has no history, which would lead back to this forward once the mutation is recorded.
        tensor = self._values[index]
        return duplicate(tensor) if self._keeper.affect_gradients >> index & 1 else tensor.data

    def _keep_if_cheap(self, indices: list[int], saved_bytes: int) -> None:
        tensors, cheap_bytes = [self._values[index] for index in indices], max(CHEAP_BYTES, CHEAP_SHARE * saved_bytes)
        if all(map(subclasses.is_ordinary, tensors)) and sum(map(_nbytes, tensors)) <= cheap_bytes:
            for index, tensor in zip(indices, tensors):
                if index in self._info.mutated:
                    self._copies[index] = self._old_value(index)
                else:
                    self._stand_ins[index] = engine.with_todays_history(tensor)

    def _keep(self, keep: Keep, to_save: list[Tensor]) -> None:
        info, values = self._info, self._values
        self._expect_a_replay, self.serve_any_backward = True, keep is Keep.COPIES or not info.first.has_backward
        if keep is Keep.COPIES:
            large = {index for index in info.first.saved_inputs if _nbytes(values[index]) > SMALL_BYTES}
            relevant = [index for index in info.unmutated if self._keeper.affect_gradients >> index & 1]
            self._copies = {index: duplicate(values[index]) for index in relevant if index not in large}
        if self.serve_any_backward:  # Then too little is saved to show a change.
            self._fingerprints = fingerprints(values, mask_of(info.unmutated) & ~mask_of(self._copies))
        hooks_may_compress = engine.saved_tensor_hooks() and not engine.is_checkpointing()
        for index in (*self._transient, *self._keeper.overwritten):
            if index in self._copies or (index in info.mutated and self._is_small_buffer(index)):
                continue
            tensor = self._old_value(index) if index in info.mutated else values[index]
            if tensor.is_inference():  # Autograd refuses to save it.
                self._stand_ins[index] = tensor
            elif hooks_may_compress and self.serve_any_backward:
                self._stand_ins[index] = engine.with_todays_history(tensor)
            else:
                to_save.append(tensor)
                self._saved.append(index)

    def alive(self, index: int) -> Value:
        value = self._values[index]
        if type(value) is not weakref.ref:
            return value
        tensor = value()
        return None if tensor is None or cudagraphs.outlives_its_memory(tensor) else tensor

    def after_forward(self, outputs: Values, saved: Values) -> None:
        """Takes the fingerprints that a replay is checked against, where the saved tensors themselves will not do."""
        # Such a plan does not save for every output, so only the outputs can show that a replay drew other numbers.
        if self.serve_any_backward and self._info.generators:
            self.output_fingerprints, self.holds_memory = fingerprints(outputs, ALL), True
        may_replay = self._expect_a_replay or self._info.has_independent_outputs
        if may_replay and engine.saved_tensor_hooks() and not engine.is_checkpointing():  # Hooks may be lossy.
            self.saved_fingerprints, self.holds_memory = fingerprints(saved, ALL), True

    def before_saved_are_freed(self, saved: Values, among: SavedMask) -> None:
        if not (self.saved_fingerprints or cudagraphs.is_capturing()):
            at_hand = mask_of(index for index, value in enumerate(saved) if type(value) is not Late)
            self.saved_fingerprints = fingerprints(saved, among & at_hand)

    def on_partial_backward(self, unpacked: Values | None) -> None:
        if unpacked is None:
            self._stand_ins = self._copies = {}
        else:
            self._stand_ins |= dict(zip(self._saved, map(now, unpacked)))
            self._stand_ins |= {i: tensor for i in self._transient if (tensor := self.alive(i)) is not None}

    def release(self) -> None:
        """A loss may live for the whole run, and its node with it."""
        self._stand_ins = self._copies = {}
        self.saved_fingerprints = self.output_fingerprints = None
        if self._rng_states or self._fingerprints:
            self._rng_states = self._fingerprints = None

    def restore(self, unpacked: Sequence[Tensor], read: InputMask) -> list[Value]:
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
        stand_ins = self._stand_ins | dict(zip(self._saved, unpacked))
        for index in {*self._transient, *self._keeper.overwritten, *self._copies}:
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


Forward = ForwardState[KeptInputs]
"""A forward's state as the replay and the region know it."""


def _nbytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()
