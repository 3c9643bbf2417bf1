"""Compiles a function's forward and backward for an H100 on fake CUDA tensors, with stock and with lazybwd.

Nothing runs, so the dispatcher is asked directly what it would do with a tangent. Needs `no_streams.cpp` preloaded.
"""

import math
import re
from typing import NamedTuple

import torch
import triton_stubs
from torch._functorch import config as functorch_config
from torch._inductor import compile_fx, config
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.fx_passes import joint_graph
from torch._inductor.graph import GraphLowering

from lazybwd import partition
from lazybwd._torch.dynamo.fresh_shapes import FreshShapes
from lazybwd._torch.dynamo.settings import Settings
from lazybwd.compiler.backward_args import SavedMetadata
from lazybwd.compiler.region_graph import Captured
from lazybwd.compiler.variant import cost_of_plan
from lazybwd.core.options import Options
from lazybwd.core.records import RegionRecord
from lazybwd.core.signature import Scope
from lazybwd.dispatch import Dispatcher
from lazybwd.graph.specs import module_calling
from lazybwd.planning.planner import Role
from lazybwd.region.region import compile_region

CUDA = torch.device("cuda", 0)


class Lowered(NamedTuple):
    launches: list[str]
    """In order. A generated kernel is named by its kind and its size hints."""
    bytes_moved: int
    """Inductor's own count of what each kernel reads and writes."""
    code: str


class _CudaGenerator(torch.Generator):
    device = CUDA

    def clone_state(self):
        return _CudaGenerator()


_lowered = []


def set_up():
    torch._C._ensureCUDADeviceGuardSet()
    triton_stubs.describe_an_h100()
    torch.cuda.get_device_capability = lambda *_: (9, 0)
    torch.cuda.current_device = lambda: 0
    torch.cuda.get_rng_state = lambda *_: torch.zeros(16, dtype=torch.uint8)
    torch.cuda.default_generators = (_CudaGenerator(),)
    torch._C._accelerator_getDefaultGenerator = torch.cuda.default_generators.__getitem__
    compile_fx._check_triton_bf16_support = lambda _: None
    AsyncCompile.triton = lambda *_, **__: None
    # These three run real kernels: to time a padded matmul, to fold constants, and to trace patterns.
    config.shape_padding = config.joint_graph_constant_folding = False
    joint_graph.lazy_init = lambda *_, **__: None
    generate = GraphLowering.codegen

    def generate_and_note(graph):
        result = generate(graph)
        _lowered.append(Lowered(_launches(result[0].value), _bytes_moved(graph), result[0].value))
        return result

    GraphLowering.codegen = generate_and_note


def _bytes_moved(graph):
    """Inductor counts an expanded input at its full size, though only its distinct elements are in memory."""
    total = 0
    for kernel in graph.scheduler.nodes:
        for name, count in kernel.get_read_write_buffer_accesses(True, True).items():
            value = graph.graph_inputs.get(name)
            if value is not None and 0 in value.get_stride():
                distinct = math.prod(n for n, step in zip(value.get_size(), value.get_stride()) if step)
                count = min(count, int(distinct) * value.get_dtype().itemsize)
            total += count
    return total


def _launches(code):
    hints = {name: hint for hint, name in re.findall(r"size_hints=({.*?}).*?def (triton_\w+)\(", code, re.DOTALL)}
    body = re.sub(r"#.*", "", code[code.index("def call(") :])
    calls = re.findall(r"\b(triton_\w+)\.run\(|\b(extern_kernels\.\w+|torch\.ops\.[\w.]+)\(", body)
    return [extern or f"{kernel[:10]} {hints[kernel]}" for kernel, extern in calls]


class Compiled:
    """`make_inputs(shapes)` gives the fake inputs of `function`, which returns one tensor."""

    def __init__(self, function, make_inputs, symbols=(), mode=None):
        self._symbols = tuple(symbols)

        def compile_with(compiler):
            shapes = FreshShapes(symbols)
            with shapes.fake_mode:
                inputs = make_inputs(shapes)
            with settings.compiling(shapes, "test"):
                return compiler(module_calling(lambda *values: (function(*values),), len(inputs), 1), inputs)

        settings = Settings(True, mode, {})
        compile_with(_stock_with_its_backward)
        self.stock_forward, self.stock = _lowered[-2:]
        arguments = settings, Options(100), RegionRecord("test", "")
        self._state = compile_with(
            lambda module, inputs: compile_region(
                Captured(module, inputs, ["x"] * len(inputs), *arguments), Role.REGION
            )
        )[0].state
        self.forward, self._variants = _lowered[-1], {}

    def backward(self, tangent, dispatcher=None):
        """What lazybwd runs for this tangent, and whether it first copies it."""
        dispatcher = dispatcher or self._state.planner.first
        strides = dispatcher.plan.args.dynamic_saved_strides(self._symbols)
        metadata = SavedMetadata(symbols=self._symbols, strides=strides)
        call = dispatcher.prepare(self._state.info.full_scope, metadata, [tangent], kept=0)
        return self._variants.setdefault(id(call.variant), _lowered[-1]), bool(call.traffic.copies)

    def later_plan(self, inputs):
        """The dispatcher of another plan for the same outputs and gradients, and that plan's forward."""
        info = self._state.info
        plan = partition.later_plan(info.first, Scope(), inputs, (), info.first.settings)
        record = self._state.record
        return Dispatcher(plan, record, record.add_plan("a test", 0, cost_of_plan(plan)), 100), _lowered[-1]


def _stock_with_its_backward(module, inputs):
    with functorch_config.patch(force_non_lazy_backward_lowering=True):
        compile_fx.compile_fx(module, inputs)
