"""Runs a program on one chunk of logits, which it may replace with their gradient. Inductor generates its code."""

import contextlib
import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lazybwd._torch.aot import capture
from lazybwd._torch.dynamo.fresh_shapes import FreshShapes, Guard
from lazybwd._torch.dynamo.settings import Settings, stateless
from lazybwd._torch.eager import thread_state
from lazybwd.core.values import Value
from lazybwd.graph.specs import TensorSpec, module_calling
from lazybwd.logits.chunked.program import Program

_ALIGNMENT = 64
_CPU_BLOCK = 32
"""A CPU's kernel has a temporary of its input's size, and passes over both. This many rows stay in the cache."""
_DEVICE_BLOCK = 512
"""A device's kernel has a few such temporaries in float32, unless it is a cross-entropy's. These rows fill an H100."""

Tensors = Sequence[Tensor]
_Sizes = tuple[int, int, int]


def row_stride(classes: int) -> int:
    """cuBLAS has its fast kernels only for aligned rows. An odd multiple keeps rows apart in a CPU's cache.

    The stride always leaves a gap, since rows without a gap would need a kernel of their own.
    """
    return (classes + _ALIGNMENT) // (2 * _ALIGNMENT) * (2 * _ALIGNMENT) + _ALIGNMENT


def new_chunk(like: Tensor, rows: int, classes: int) -> Tensor:
    return like.new_empty(rows, row_stride(classes))[:, :classes]


def _sizes(rows: int, classes: int) -> _Sizes:
    """A chunk's sizes. Its stride is in units of `_ALIGNMENT`, so that a dynamic stride is known to be aligned."""
    return rows, classes, row_stride(classes) // _ALIGNMENT


class Kernel:
    """The operator that runs a head takes no Python object, so it finds a kernel by its `name`."""

    def __init__(self, name: str, program: Program, settings: Settings | None) -> None:
        """Without `settings` it is not compiled."""
        self.name, self.program = name, program
        self._settings = settings and settings.for_a_kernel()
        self._compiled: dict[bool, list[tuple[Guard, Callable[..., Tensors]]]] = {}
        self._dynamic = next((place for place, chunk in enumerate(program.chunks) if chunk.width is None), None)

    def __call__(self, by_row: Tensors, shared: Tensors, tangent: Tensor | None = None) -> list[Tensor]:
        """As `Program.run`, for two rows or more. `by_row` begins with the chunks, from `new_chunk`."""
        count, classes = self._blocks(len(by_row[0])), by_row[self._dynamic or 0].shape[1]
        split, found, sizes = [*by_row, *([] if tangent is None else [tangent])], [], (0, 0, 0)
        # Inside an operator, autograd is switched off. A compiled kernel needs none.
        with contextlib.nullcontext() if self._settings else thread_state.as_at_the_top(), torch.no_grad():
            for block in zip(*[tensor.tensor_split(count) for tensor in split]):
                if sizes[0] != len(block[0]):
                    function = self._function(sizes := _sizes(len(block[0]), classes), tangent is not None)
                found.append(function(*sizes, *block[: len(by_row)], *shared, *block[len(by_row) :]))
        # The gradient of a vector is summed over the rows.
        return [torch.cat(parts) if parts[0].dim() > 1 else torch.stack(parts).sum(0) for parts in zip(*found)]

    def is_ready(self, rows: int, classes: int, with_gradient: bool) -> bool:
        sizes = _sizes(rows // self._blocks(rows), classes)
        return not self._settings or any(accepts(sizes) for accepts, _ in self._compiled.get(with_gradient, ()))

    def prepare(self, rows: int, classes: int, with_gradient: bool) -> None:
        self._function(_sizes(rows // self._blocks(rows), classes), with_gradient)

    def _blocks(self, rows: int) -> int:
        if self.program.device.type == "cpu":
            return -(-rows // _CPU_BLOCK)
        return 1 if self.program.is_a_cross_entropy else -(-rows // _DEVICE_BLOCK)

    def _function(self, sizes: _Sizes, with_gradient: bool) -> Callable[..., Tensors]:
        """One compile serves every number of rows from two up, unless Inductor has assumed something of that number."""
        if not self._settings:
            return functools.partial(results_of, self.name, with_gradient)
        known = self._compiled.setdefault(with_gradient, [])
        for accepts, function in known:
            if accepts(sizes):
                return function
        dynamic = 1 if self._dynamic is None else len(sizes)
        shapes = FreshShapes(sizes[:dynamic])
        symbols = [*shapes.symints, *sizes[dynamic:]]
        examples = [*symbols, *(shapes.example(spec, {}) for spec in self._specs(symbols, with_gradient))]
        results, gradients = self.program.outputs
        module = module_calling(
            results_of, len(examples), results + gradients * with_gradient, self.name, with_gradient
        )
        function = capture.compile_apart(module, examples, shapes, self._settings, "loss head")
        guard = shapes.guard()
        known.append((lambda sizes: guard(sizes[:dynamic]), function))
        return function

    def _specs(self, sizes: Sequence[Value], with_gradient: bool) -> list[TensorSpec]:
        program, (rows, classes, stride) = self.program, sizes

        def matrix(dtype: torch.dtype, width: Value, step: Value) -> TensorSpec:
            return TensorSpec((rows, width), (step, 1), 0, dtype, program.device)

        steps = [row_stride(chunk.width) if chunk.width else stride * _ALIGNMENT for chunk in program.chunks]
        specs = [matrix(dtype, width or classes, step) for (dtype, width, _), step in zip(program.chunks, steps)]
        specs += [matrix(dtype, width or classes, width or classes) for dtype, width, _ in program.by_row]
        specs += [TensorSpec((width or classes,), (1,), 0, dtype, program.device) for dtype, width, _ in program.shared]
        return specs + [matrix(program.precision, program.picked, program.picked)] * with_gradient


KERNELS: dict[str, Kernel] = {}


@stateless
def results_of(name: str, with_gradient: bool, rows: int, classes: int, stride: int, *tensors: Tensor) -> Tensors:
    """A graph that calls this can be cached. The caches keep guards only on sizes that are inputs, as these are."""
    inputs, tangent = (tensors[:-1], tensors[-1]) if with_gradient else (tensors, None)
    return KERNELS[name].program.run(inputs, tangent)


def kernel_for(program: Program, settings: Settings | None) -> Kernel:
    """Its name is the same in every process, since it goes into cached graphs."""
    settings = settings if settings and settings.inductor else None
    name = f"{program}{'' if settings else ', uncompiled'}"
    if name not in KERNELS:
        KERNELS[name] = Kernel(name, program, settings)
    return KERNELS[name]
