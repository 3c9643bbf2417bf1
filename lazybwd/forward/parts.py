"""The parts of a `ForwardState` that features give it, as far as the engine knows them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import torch

from lazybwd.core.signature import Staging
from lazybwd.core.values import AutogradNode, SavedMask, Value, Values
from lazybwd.dispatch import Dispatcher
from lazybwd.forward.region_state import RegionState

NextFunctions = Sequence[tuple[AutogradNode, int]]


class InputsPart(Protocol):
    """What a forward keeps of its inputs."""

    holds_memory: bool
    """Whether there is anything to `release` after the first backward."""

    def alive(self, index: int) -> Value:
        """That input, or None if it has died."""

    def on_partial_backward(self, unpacked: Values | None) -> None:
        """`unpacked` is what autograd gave back of `Start.inputs_to_save`, or None if the inputs must not be held."""

    def before_saved_are_freed(self, saved: Values, among: SavedMask) -> None:
        """A later backward may need the saved values in `among` again."""

    def release(self) -> None:
        """No further backward is expected."""


class ChainPart(Protocol):
    """Autograd nodes that stand between the region's node and the nodes of its inputs."""

    @property
    def staging(self) -> Staging: ...

    def next_functions(self, ctx: AutogradNode) -> NextFunctions:
        """As the region's node would have them without the chain."""


InputsT = TypeVar("InputsT", bound=InputsPart, covariant=True)


@dataclass(slots=True)
class Start(Generic[InputsT]):
    """What is settled before a forward runs."""

    region: RegionState
    dispatcher: Dispatcher
    arguments: Values
    inputs: InputsT
    inputs_to_save: Sequence[torch.Tensor]
    """Autograd holds them, after the plan's own saved tensors."""
    chain: ChainPart | None
