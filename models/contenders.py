"""The ways to run one task's step: eager, stock, the tested backend, by hand, the limit, and the task's rewrites."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch._dynamo
import torch._inductor
from torch import Tensor
from torch.func import functional_call
from torch.fx.experimental.proxy_tensor import make_fx

from models.settings import Settings
from models.task import BY_HAND, Batch, ByHand, Task, everything

EAGER, STOCK, TESTED, LIMIT = "eager", "stock", "tested", "limit"
FEWEST_EVALUATIONS = 2
"""The second forward shows what the first leaves alive."""


def roles(task: Task) -> list[str]:
    if task.higher_order:
        return [EAGER, TESTED, LIMIT]
    return [EAGER, TESTED, STOCK, *([BY_HAND] if task.by_hand else []), *task.rewrites]


def backend_of(role: str, settings: Settings) -> str:
    return {EAGER: "", TESTED: settings.backend}.get(role, settings.stock)


def with_options_of(task: Task, settings: Settings) -> Settings:
    """The settings, with the task's own options added if the tested backend is one that knows them."""
    is_lazybwd = settings.backend.startswith("lazybwd")
    return replace(settings, options={**task.lazybwd_options, **settings.options}) if is_lazybwd else settings


def compile_arguments(role: str, settings: Settings) -> dict[str, Any]:
    backend: Any = backend_of(role, settings)
    mode, options = settings.mode, settings.options if role == TESTED else {}
    if role == TESTED and backend == settings.stock:
        backend = _twin(backend)
    if mode and options:  # torch.compile takes one or the other
        mode, options = None, {**torch._inductor.list_mode_options(mode), **options}
    return {"backend": backend, "mode": mode, "options": options or None, "dynamic": settings.dynamic_shapes or None}


def _twin(name: str) -> Callable[..., Any]:
    """Stock under another identity. Dynamo would otherwise hand one contender the code that it made for the other."""

    def backend(graph: Any, inputs: Any, mode: str | None = None, options: Any = None, **_: Any) -> Any:
        patches = torch._inductor.list_mode_options(mode) if mode else options
        extra: dict[str, Any] = {"config_patches": patches} if patches else {}
        return torch._dynamo.lookup_backend(name)(graph, inputs, **extra)

    return backend


def _step_in_hook(optimizer: torch.optim.Optimizer, parameter: Tensor) -> None:
    optimizer.step()
    parameter.grad = None


class Contender:
    """One way to run a step, on its own copy of the task.

    A step is `forward` and `backward` for each of `micro_batches`, and then `finish`.
    """

    def __init__(
        self, role: str, task: Task, settings: Settings, watch: Callable[[str, Tensor], None] | None = None
    ) -> None:
        """If the task has optimisers in hooks, `watch` is given each parameter, by name, just before its own steps."""
        self.role, self.settings = role, settings
        self.task = task.to(settings.device)
        self.device = torch.device(settings.device)
        self.steps = 0
        self.micro_batches = range(task.micro_batches)
        self._read, self._loss = self.task.read, self.task.loss
        self.optimizers: list[torch.optim.Optimizer] = []
        self._install_hooks(watch)
        self._call = self._compile()

    def _install_hooks(self, watch: Callable[[str, Tensor], None] | None) -> None:
        if not (make_optimizer := self.task.optimizer_in_hooks):
            return
        for name, parameter in self.task.model.named_parameters():
            if parameter.requires_grad:
                if watch:
                    parameter.register_post_accumulate_grad_hook(partial(watch, name))
                self.optimizers.append(optimizer := make_optimizer([parameter]))
                parameter.register_post_accumulate_grad_hook(partial(_step_in_hook, optimizer))

    def _compile(self) -> Callable[..., Any]:
        model = self.task.model
        if self.role == EAGER:
            return model
        arguments = compile_arguments(self.role, with_options_of(self.task, self.settings))
        if self.role in self.task.rewrites:
            self._read = everything
            self._loss = (lambda loss, _: loss) if self.task.reduces_logits else self._loss
            return self.task.rewrites[self.role](self.task, partial(torch.compile, **arguments))
        if self.role == BY_HAND:
            self.task.call_once()  # Behind a graph break, the edit would not reach the work that it is meant to drop.
            model = self.task.edited(model) if self.task.edited else ByHand(model, self.task.read)
            self._read = everything
        if self.task.blocks:
            for block in self.task.blocks(model):
                block.compile(**arguments)
            return model
        return torch.compile(model, **arguments)

    def batch(self, micro_batch: int = 0) -> Batch:
        return self.task.batch(self.steps * self.task.micro_batches + micro_batch)

    def _autocast(self) -> contextlib.AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16) if self.settings.amp else contextlib.nullcontext()

    def forward(self, micro_batch: int = 0, observe: Callable[[Any], None] | None = None) -> Tensor:
        """This micro-batch's share of the loss. The outputs are let go, as in `loss(model(x)).backward()`."""
        batch = self.batch(micro_batch)
        if self.task.before_step and micro_batch == 0:
            self.task.before_step(self.task.model)
        with self._autocast():
            outputs = self._call(*batch.args, **batch.kwargs)
            if observe:
                observe(outputs)
            loss = self._loss(self._read(outputs), batch)
        return loss if self.task.micro_batches == 1 else loss / self.task.micro_batches

    def backward(self, loss: Tensor) -> None:
        loss.backward(inputs=self._leaves() if self.task.input_gradients_only else None)

    def _leaves(self) -> list[Tensor]:
        return [tensor for index in self.micro_batches for tensor in self.batch(index).inputs() if tensor.requires_grad]

    def gradients(self) -> dict[str, Tensor | None]:
        inputs = {f"input {index}": leaf.grad for index, leaf in enumerate(self._leaves())}
        return {name: parameter.grad for name, parameter in self.task.model.named_parameters()} | inputs

    def finish(self) -> None:
        self.task.model.zero_grad()
        for leaf in self._leaves():
            leaf.grad = None
        self.steps += 1

    def step(self) -> None:
        for micro_batch in self.micro_batches:
            self.backward(self.forward(micro_batch))
        self.finish()

    def evaluate(self) -> None:
        """Forwards under `no_grad`, on each batch. The model stays in training mode, to return the same outputs."""
        batches = self.task.batches
        with torch.no_grad(), self._autocast():
            for index in range(max(FEWEST_EVALUATIONS, len(batches))):
                self._evaluate(batches[index % len(batches)])

    def _evaluate(self, batch: Batch) -> None:
        read = self._read(self._call(*batch.args, **batch.kwargs))
        if not self.task.higher_order:  # Such a loss needs derivatives, so it has no value here.
            self._loss(read, batch)


class Limit(Contender):
    """Stock on the whole step, loss and derivatives included, traced into one graph that needs no autograd."""

    def _compile(self) -> Callable[..., Any]:
        return self._trace_and_run

    def _whole_step(self, parameters: dict[str, Tensor], args: list[Tensor], target: list[Tensor]) -> Any:
        parameters = {name: value.detach().requires_grad_() for name, value in parameters.items()}
        args = [arg.detach().requires_grad_(like.requires_grad) for arg, like in zip(args, self.batch().args)]
        batch = Batch(tuple(args), self.batch().kwargs, *target)
        with self._autocast():
            outputs = functional_call(self.task.model, parameters, batch.args, batch.kwargs)
            loss = self.task.loss(self.task.read(outputs), batch)
        return loss, torch.autograd.grad(loss, list(parameters.values()), allow_unused=True)

    def _trace_and_run(self, *inputs: Any) -> Any:
        """Tracing waits for the first step, to count as compile time."""
        graph = make_fx(lambda parameters, args, target: self._whole_step(parameters, args, target))(*inputs)
        self._call = torch.compile(graph, **compile_arguments(self.role, self.settings))
        return self._call(*inputs)

    def forward(self, micro_batch: int = 0, observe: Callable[[Any], None] | None = None) -> Tensor:
        batch, parameters = self.batch(), dict(self.task.model.named_parameters())
        loss, gradients = self._call(
            {name: value.detach() for name, value in parameters.items()},
            [arg.detach() for arg in batch.args],
            [] if batch.target is None else [batch.target],
        )
        for parameter, gradient in zip(parameters.values(), gradients):
            parameter.grad = gradient
        return loss

    def backward(self, loss: Tensor) -> None:
        """`forward` has done it."""

    def _evaluate(self, batch: Batch) -> None:
        """Its only graph is the whole step, so the model runs in eager."""
        self.task.model(*batch.args, **batch.kwargs)


def contender(role: str, task: Task, settings: Settings) -> Contender:
    return (Limit if role == LIMIT else Contender)(role, task, settings)
