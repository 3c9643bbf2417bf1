"""A model with its data and its loss: what every contender is given."""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.settings import Settings

BY_HAND = "by hand"
"""The contender that runs a model as its user could edit it. A task's rewrite may take this name."""


@dataclass(frozen=True)
class Batch:
    args: tuple[Tensor, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    target: Tensor | None = None
    """Seen by the loss, and not by the model."""

    def inputs(self) -> list[Tensor]:
        return [value for value in (*self.args, *self.kwargs.values()) if isinstance(value, Tensor)]

    def map_inputs(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        kwargs = {name: change(value) if isinstance(value, Tensor) else value for name, value in self.kwargs.items()}
        return Batch(tuple(map(change, self.args)), kwargs, self.target)


def everything(outputs: Any) -> Any:
    return outputs


class ByHand(nn.Module):
    """The model, edited to return only what the loss reads."""

    def __init__(self, model: nn.Module, read: Callable[[Any], Any]) -> None:
        super().__init__()
        self.model, self.read = model, read

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.read(self.model(*args, **kwargs))


Compile = Callable[[Callable[..., Any]], Callable[..., Any]]
Rewrite = Callable[["Task", Compile], Callable[..., Any]]
"""From a contender's own task and stock's `torch.compile`, makes a forward that returns what `Task.read` would pick."""


@dataclass(frozen=True)
class Task:
    model: nn.Module
    batches: list[Batch]
    """Forwards take these in turn."""
    loss: Callable[[Any, Batch], Tensor]
    """Of what `read` gives. It always runs outside the compiled model."""
    read: Callable[[Any], Any] = everything
    """Picks, from the model's outputs, what the loss reads."""
    by_hand: bool = False
    """The model returns more than `read` picks, so editing it by hand would gain something."""
    edited: Callable[[Any], nn.Module] | None = None
    """Makes that edit, for a model that has `blocks`."""
    rewrites: Mapping[str, Rewrite] = field(default_factory=dict)
    """Further contenders, by name."""
    unread_outputs: bool = False
    """Some outputs are there to be left unread, though the task has no contender by hand."""
    reduces_logits: bool = False
    """The loss is taken on logits, which nothing else reads. The rewrites then return the loss itself."""
    blocks: Callable[[Any], Iterable[nn.Module]] | None = None
    """Compile these parts of the model one by one, instead of the whole."""
    before_step: Callable[[Any], None] | None = None
    input_gradients_only: bool = False
    higher_order: bool = False
    """The loss differentiates the model, which stock refuses."""
    micro_batches: int = 1
    """The forwards of one step. Each is followed by its backward, and their gradients add up in `.grad`."""
    optimizer_in_hooks: Callable[[list[Tensor]], torch.optim.Optimizer] | None = None
    """Makes an optimiser for each parameter, which a hook steps during the backward."""
    opening_batches: list[Batch] = field(default_factory=list)
    """The first forwards take these, once each, and later ones take `batches`. No timed step takes one."""
    lazybwd_options: Mapping[str, Any] = field(default_factory=dict)
    """Entries of torch.compile's options. Only lazybwd is given them, and `--option` overrides them."""

    def __post_init__(self) -> None:
        for count in (len(self.batches), len(self.opening_batches)):
            if self.micro_batches < 1 or count % self.micro_batches:
                raise ValueError(f"{count} batches do not make steps of {self.micro_batches} micro-batches")
        if self.higher_order and (self.micro_batches > 1 or self.optimizer_in_hooks):
            raise ValueError("a higher-order step is traced whole, so it can have neither micro-batches nor hooks")

    @property
    def cycle(self) -> int:
        """The steps after which the batches repeat."""
        return len(self.batches) // self.micro_batches

    @property
    def opening_steps(self) -> int:
        return len(self.opening_batches) // self.micro_batches

    def batch(self, forward: int) -> Batch:
        """The batch that the forward with this number takes, counting from zero."""
        opening = len(self.opening_batches)
        if forward < opening:
            return self.opening_batches[forward]
        return self.batches[(forward - opening) % len(self.batches)]

    @property
    def batch_size(self) -> int:
        return len(self.batches[0].inputs()[0])

    def call_once(self) -> None:
        """transformers installs its hooks for hidden states on the first call, under a lock that breaks the graph."""
        with torch.no_grad():
            self.model(*self.batches[0].args, **self.batches[0].kwargs)

    def to(self, device: str, dtype: torch.dtype | None = None, channels_last: bool = False) -> "Task":
        """A copy whose model, floating-point data and gradients are its own."""

        def move(tensor: Tensor) -> Tensor:
            return tensor.detach().to(device, dtype if tensor.is_floating_point() else None)

        def move_input(tensor: Tensor) -> Tensor:
            return relayout(move(tensor)).requires_grad_(tensor.requires_grad)

        def relayout(tensor: Tensor) -> Tensor:
            return tensor.to(memory_format=torch.channels_last) if channels_last and tensor.dim() == 4 else tensor

        def move_batch(batch: Batch) -> Batch:
            return replace(batch.map_inputs(move_input), target=None if batch.target is None else move(batch.target))

        model = copy.deepcopy(self.model).to(device=device, dtype=dtype)
        for parameter in model.parameters():
            parameter.data = relayout(parameter.data)
        batches, opening = (list(map(move_batch, each)) for each in (self.batches, self.opening_batches))
        return replace(self, model=model, batches=batches, opening_batches=opening)


@dataclass(frozen=True)
class Workload:
    name: str
    suite: str
    group: str
    """Why it is here: target, control, overhead, layouts, higher_order, accuracy, gpu or extra."""
    build: Callable[[Settings], Task]

    def prepare(self, settings: Settings) -> Task:
        torch.manual_seed(0)
        task = self.build(settings)
        task.model.train()
        return task.to(settings.device, torch.bfloat16 if settings.bfloat16 else None, settings.channels_last)


def classification(logits: Tensor, batch: Batch) -> Tensor:
    assert batch.target is not None
    return F.cross_entropy(logits.flatten(0, -2), batch.target.flatten())


def regression(features: Tensor, batch: Batch) -> Tensor:
    assert batch.target is not None
    return F.mse_loss(features, batch.target)


def regression_task(model: nn.Module, batch: Batch, read: Callable[[Any], Tensor], by_hand: bool = False) -> Task:
    """Fit what `read` picks to a random target of its shape."""
    with torch.no_grad():
        shape = read(copy.deepcopy(model)(*batch.args, **batch.kwargs)).shape
    return Task(model, [replace(batch, target=torch.randn(shape))], regression, read, by_hand)
