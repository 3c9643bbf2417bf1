"""Outputs and gradients of the tested backend against an fp64 eager run, with eager's own error as the yardstick."""

import itertools
import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import keystr, tree_flatten_with_path

from models import compiler
from models.contenders import EAGER, TESTED, Contender, with_options_of
from models.performance import warmup_steps
from models.rows import Row
from models.settings import Settings
from models.task import Batch, Task

Results = dict[str, Tensor | None]

ERROR_MULTIPLE = 4
"""How many times eager's error is still of its size."""
RELATIVE_FLOOR = 1e-4
"""Eager can be nearly exact by luck, or by a better order of summation. This share of a tensor's size always passes."""


def _rms(tensor: Tensor) -> float:
    """Over the finite elements: masks put infinities in outputs, and those are compared apart."""
    return tensor.nan_to_num(0, 0, 0).square().mean().sqrt().item() if tensor.numel() else 0.0


def _compare(got: Tensor | None, eager: Tensor | None, exact: Tensor | None, largest: float) -> tuple[float, str]:
    if got is None or eager is None or exact is None:
        if got is None:
            return (0.0, "") if eager is None else (math.inf, "is None, where eager has a tensor")
        return math.inf, f"is {'a tensor' if got.any() else 'zeros'}, where eager has None"
    if (got.shape, got.dtype) != (eager.shape, eager.dtype):
        return math.inf, f"is {got.dtype} {list(got.shape)}, where eager has {eager.dtype} {list(eager.shape)}"
    if not got.is_floating_point():
        return (0.0, "") if got.equal(eager) else (math.inf, "differs from eager's")
    if not (got.isfinite() & eager.isfinite() | (got == eager)).all():
        return math.inf, "has a NaN, or infinities other than eager's"
    error, own = _rms(got.double() - exact), _rms(eager.double() - exact)
    # A gradient that is zero in theory, such as a key's bias, is the rounding noise of its larger neighbours.
    allowed = ERROR_MULTIPLE * own + RELATIVE_FLOOR * _rms(exact) + torch.finfo(torch.float32).eps * largest
    return error / max(allowed, math.ulp(0)), f"is off by {error:.2e}, and eager by {own:.2e}"


def worst_error(got: Results, eager: Results, exact: Results) -> tuple[float, str]:
    """The largest error as a share of what is allowed, so that above 1 fails, and where it is."""
    largest = max((_rms(t) for t in exact.values() if t is not None and t.is_floating_point()), default=0.0)
    worst = (0.0, "")
    for name in {**eager, **got}:
        share, words = _compare(got.get(name), eager.get(name), exact.get(name), largest)
        if share > worst[0]:
            worst = (share, f"{name} {words}")
    return worst


def _without_padding(output: Tensor, batch: Batch) -> Tensor:
    """What `skip_padding` makes of an output: if it has a row for each token, the masked tokens' rows are zeros."""
    mask = batch.kwargs.get("attention_mask")
    if mask is None or output.shape[:-1] != mask.shape:
        return output
    return output.masked_fill(mask[..., None] == 0, 0)


class _Recorder:
    """A contender, and all that its steps show to the training loop."""

    def __init__(self, role: str, task: Task, settings: Settings) -> None:
        self._outputs: Results = {}
        self._in_hooks: Results = {}
        self._runner = Contender(role, task, settings, self._keep_gradient)
        # Only the references are given zeros. The tested backend has to make its own.
        self._zeroes_padding = role == EAGER and with_options_of(task, settings).options.get("skip_padding", False)

    def _keep_outputs(self, micro_batch: int, reads_all: bool, outputs: Any) -> None:
        task = self._runner.task
        tree = outputs if reads_all else () if task.reduces_logits else task.read(outputs)
        which = f" of micro-batch {micro_batch + 1}" if len(self._runner.micro_batches) > 1 else ""
        for path, leaf in tree_flatten_with_path(tree)[0]:
            if isinstance(leaf, Tensor):
                output = leaf.detach().clone()
                if self._zeroes_padding:
                    output = _without_padding(output, self._runner.batch(micro_batch))
                self._outputs[f"output{keystr(path)}{which}"] = output

    def _keep_gradient(self, name: str, parameter: Tensor) -> None:
        """Each call has its own entry, since a hook that fires twice steps its optimiser twice."""
        if parameter.grad is not None:
            keys = (f"the gradient of {name} in call {call} of its hook" for call in itertools.count(1))
            self._in_hooks[next(key for key in keys if key not in self._in_hooks)] = parameter.grad.clone()

    def step(self, reads_outputs: list[bool]) -> tuple[Results, Results]:
        """The outputs, and the gradients: as hooks saw them, and as they are left.

        `reads_outputs` says for each micro-batch whether to include the outputs that the loss ignores.
        """
        runner, self._outputs, self._in_hooks = self._runner, {}, {}
        for micro_batch in runner.micro_batches:
            observe = partial(self._keep_outputs, micro_batch, reads_outputs[micro_batch])
            runner.backward(loss := runner.forward(micro_batch, observe))
            if runner.task.reduces_logits:
                self._outputs[f"the loss of micro-batch {micro_batch + 1}"] = loss.detach()
        left = {f"the gradient of {name}": gradient for name, gradient in runner.gradients().items()}
        runner.finish()
        return self._outputs, self._in_hooks | left


def _reads_outputs(task: Task, step: int, steps: int) -> list[bool]:
    """Only the first two and last two forwards read the outputs that the loss ignores.

    Logits that are read three times in a row stop being lazy. This way lazy ones are both read and left unread.
    """
    if not (task.by_hand or task.unread_outputs or task.reduces_logits):
        return [True] * task.micro_batches
    first, total = step * task.micro_batches, steps * task.micro_batches
    return [not 2 <= forward < total - 2 for forward in range(first, first + task.micro_batches)]


def check(task: Task, settings: Settings, blank: Row) -> list[Row]:
    """Compare every step up to the steady plan, since the first and the last may run different code."""
    runners = [
        _Recorder(TESTED, task, settings),
        _Recorder(EAGER, task, settings),
        _Recorder(EAGER, task.to(settings.device, torch.float64), replace(settings, amp=False)),
    ]
    before, worst, reason = compiler.counts(), 0.0, ""
    for step in range(steps := warmup_steps(task, settings)):
        reads_outputs = _reads_outputs(task, step, steps)
        for got, eager, exact in zip(*(runner.step(reads_outputs) for runner in runners)):
            share, words = worst_error(got, eager, exact)
            if share > worst:
                worst, reason = share, f"step {step + 1}: {words}"
        if worst > 1:
            break
    counts: dict[str, Any] = compiler.counts_since(before)
    row = replace(blank, accuracy="pass", error_ratio=worst, **counts)
    return [row if worst <= 1 else replace(row, status="fail_accuracy", accuracy="fail_accuracy", reason=reason)]
