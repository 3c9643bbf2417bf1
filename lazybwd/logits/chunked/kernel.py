"""The cross-entropy of one chunk of logits, which it replaces with their gradient. Inductor generates its code."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lazybwd._torch.aot import capture
from lazybwd._torch.dynamo.fresh_shapes import FreshShapes, Guard
from lazybwd._torch.dynamo.settings import Settings, stateless
from lazybwd.core.values import Value
from lazybwd.graph.specs import TensorSpec, module_calling

CAPS: dict[str, tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]] = {
    "tanh": (torch.tanh, lambda value: 1 - value * value),
    "sigmoid": (torch.sigmoid, lambda value: value * (1 - value)),
}
"""Each soft cap, with its derivative in terms of its value."""

_ALIGNMENT = 64
_CPU_BLOCK = 32
"""A CPU's kernel has a temporary of its input's size, and passes over both. This many rows stay in the cache."""


def row_stride(classes: int) -> int:
    """cuBLAS has its fast kernels only for aligned rows. An odd multiple keeps rows apart in a CPU's cache.

    The stride always leaves a gap, since rows without a gap would need a kernel of their own.
    """
    return (classes + _ALIGNMENT) // (2 * _ALIGNMENT) * (2 * _ALIGNMENT) + _ALIGNMENT


def _sizes(rows: int, classes: int) -> tuple[int, int, int]:
    """A chunk's sizes. Its stride is in units of `_ALIGNMENT`, so that a dynamic stride is known to be aligned."""
    return rows, classes, row_stride(classes) // _ALIGNMENT


@dataclass(frozen=True)
class Formula:
    """The loss sees `outer * cap(inner * (logits + bias))`."""

    dtype: torch.dtype
    """Of the matmuls, and so of a chunk."""
    precision: torch.dtype
    """Of all else."""
    device: torch.device
    has_bias: bool
    is_scaled: bool
    cap: str | None
    smoothing: float
    any_classes: bool = False
    """Whether the number of classes is dynamic, so that one kernel must serve them all."""

    def losses(self, with_gradient: bool, logits: Tensor, labels: Tensor, weights: Tensor, *more: Tensor) -> Tensor:
        """`more` has the bias and then the two factors, if the formula has them. A weight scales a row's gradient."""
        scores, slope, classes = logits.to(self.precision), weights[:, None], logits.shape[1]
        if self.has_bias:
            scores = scores + more[0]
        if self.is_scaled:
            inner, outer = more[-1].unbind()
            scores, slope = scores * inner, slope * (inner * outer)
            if self.cap:
                cap, derivative = CAPS[self.cap]
                scores = cap(scores)
                slope = slope * derivative(scores)
            scores = scores * outer
        largest = scores.amax(1, keepdim=True)
        powers = (scores - largest).exp()
        total = powers.sum(1, keepdim=True)
        target = scores.gather(1, labels[:, None])
        if self.smoothing:
            target = (1 - self.smoothing) * target + self.smoothing * scores.mean(1, keepdim=True)
        losses = (largest - target + total.log())[:, 0]
        if with_gradient:
            is_label = torch.arange(classes, dtype=torch.int32, device=logits.device) == labels.int()[:, None]
            shares = powers * total.reciprocal()
            if self.smoothing:
                shares = shares - self.smoothing / classes
            logits.copy_(torch.where(is_label, shares - (1 - self.smoothing), shares) * slope)
        return losses


class Kernel:
    """The operator that runs a head takes no Python object, so it finds a kernel by its `name`."""

    def __init__(self, name: str, formula: Formula, settings: Settings) -> None:
        self.name, self.formula, self._settings = name, formula, settings.for_a_kernel()
        self._compiled: dict[bool, list[tuple[Guard, Callable[..., Sequence[Tensor]]]]] = {}

    def __call__(self, with_gradient: bool, logits: Tensor, labels: Tensor, weights: Tensor, *more: Tensor) -> Tensor:
        """As `Formula.losses`, for two rows or more."""
        count, classes, losses = self._blocks(len(logits)), logits.shape[1], list[Tensor]()
        for block in zip(*(tensor.tensor_split(count) for tensor in (logits, labels, weights))):
            sizes = _sizes(len(block[0]), classes)
            losses += self._function(sizes, with_gradient)(*sizes, *block, *more)
        return torch.cat(losses)

    def prepare(self, rows: int, classes: int, with_gradient: bool) -> None:
        self._function(_sizes(rows // self._blocks(rows), classes), with_gradient)

    def _blocks(self, rows: int) -> int:
        return -(-rows // _CPU_BLOCK) if self.formula.device.type == "cpu" else 1

    def _function(self, sizes: Sequence[int], with_gradient: bool) -> Callable[..., Sequence[Tensor]]:
        """One compile serves every number of rows from two up, unless Inductor has assumed something of that number."""
        if not self._settings.inductor:
            return functools.partial(losses_of, self.name, with_gradient)
        known = self._compiled.setdefault(with_gradient, [])
        for accepts, function in known:
            if accepts(sizes):
                return function
        dynamic = len(sizes) if self.formula.any_classes else 1
        shapes, static = FreshShapes(sizes[:dynamic]), tuple(sizes[dynamic:])
        symbols = [*shapes.symints, *static]
        examples = [*symbols, *(shapes.example(spec, {}) for spec in self._specs(*symbols))]
        module = module_calling(losses_of, len(examples), 1, self.name, with_gradient)
        function = capture.compile_apart(module, examples, shapes, self._settings, "loss head")
        guard = shapes.guard()
        known.append((lambda sizes: tuple(sizes[dynamic:]) == static and guard(sizes[:dynamic]), function))
        return function

    def _specs(self, rows: Value, classes: Value, stride: Value) -> list[TensorSpec]:
        formula = self.formula
        vectors = [(rows, torch.int64), (rows, formula.precision)]
        vectors += [(classes, formula.precision)] * formula.has_bias + [(2, formula.precision)] * formula.is_scaled
        chunk = TensorSpec((rows, classes), (stride * _ALIGNMENT, 1), 0, formula.dtype, formula.device)
        return [chunk, *(TensorSpec((size,), (1,), 0, dtype, formula.device) for size, dtype in vectors)]


KERNELS: dict[str, Kernel] = {}


@stateless
def losses_of(name: str, with_gradient: bool, rows: int, classes: int, stride: int, *tensors: Tensor) -> tuple[Tensor]:
    """A graph that calls this can be cached. The caches keep guards only on sizes that are inputs, as these are."""
    return (KERNELS[name].formula.losses(with_gradient, *tensors),)


def register(formula: Formula, settings: Settings) -> str:
    """The name is the same in every process, since it goes into cached graphs."""
    name = f"{formula}{'' if settings.inductor else ', uncompiled'}"
    KERNELS.setdefault(name, Kernel(name, formula, settings))
    return name
