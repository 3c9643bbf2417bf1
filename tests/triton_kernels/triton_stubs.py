"""What stands in for a GPU when single kernels are run or lowered."""

import contextlib
import copy
import math
import types
import warnings
from typing import NamedTuple
from unittest import mock

import torch
import torch._dynamo
import triton
import triton.language as tl
from torch._dynamo.device_interface import CudaInterface
from torch._functorch import config as functorch_config
from torch._inductor import compile_fx, config, scheduler
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import PyCodeCache
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime import triton_helpers
from torch.nn.attention import flex_attention
from torch.utils import _triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction

import lazybwd
from lazybwd.graph.specs import TensorSpec

_CPU, _CUDA = torch.device("cpu"), torch.device("cuda", 0)
_inductor = compile_fx._compile_fx_inner
_SM_90 = GPUTarget("cuda", 90, 32)
_H100 = types.SimpleNamespace(
    name="NVIDIA H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 << 30,
    L2_cache_size=50 << 20,
    gcnArchName="NVIDIA H100",
)


class _Driver:
    def get_current_target(self):
        return _SM_90


def _stub_the_driver():
    warnings.simplefilter("error", lazybwd.FallbackWarning)
    config.fx_graph_cache = functorch_config.enable_autograd_cache = False
    triton.runtime.driver.set_active(_Driver())
    triton_helpers.set_driver_to_gpu = triton_helpers.set_driver_to_cpu = lambda: None
    scheduler.has_triton = _triton.has_triton = lambda **_: True


class Launch(NamedTuple):
    kernel: str
    tensors: list[torch.Tensor]


def interpret_on_the_cpu():
    """Inductor generates Triton kernels for CPU tensors, and the interpreter runs them. Needs TRITON_INTERPRET=1."""
    _stub_the_driver()
    config.cpu_backend = "triton"
    # The interpreter's own return None. Those of `tl` are patched as a kernel starts.
    libdevice.rsqrt, libdevice.exp = lambda x: tl.rsqrt(x), lambda x: tl.exp(x)
    libdevice.tanh, libdevice.log1p = lambda x: 1 - 2 / (tl.exp(2 * x) + 1), lambda x: tl.log(1 + x)
    libdevice.isnan = lambda x: x != x
    patch_tensor = interpreter._patch_lang_tensor

    def with_loop_bounds(tensor, scope):
        """Triton 3.6 turns a loop's bound into an integer in a way that NumPy no longer allows."""
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = with_loop_bounds


@contextlib.contextmanager
def launches():
    """A list that gets each kernel that the interpreter runs in the block."""
    seen, run = [], InterpretedFunction.run

    def record_and_run(kernel, *args, **kwargs):
        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor)]
        seen.append(Launch(kernel.fn.__name__, tensors))
        return run(kernel, *args, **kwargs)

    with mock.patch.object(InterpretedFunction, "run", record_and_run):
        yield seen


def traceable(kernel):
    """Dynamo cannot trace an interpreted kernel, but can trace this twin. Inductor's copy of it is interpreted."""
    twin = triton.JITFunction(kernel.fn)
    twin.run = lambda *args, **kwargs: kernel.run(*args, **kwargs)  # The debug backend launches the twin itself.
    return twin


def autotuned(kernel, configs):
    """There is no device to time on, so every configuration takes as long."""
    tuner = triton.autotune(configs, key=[])(kernel)
    tuner._bench = lambda *args, **kwargs: [1.0]
    return tuner


class Kernel(NamedTuple):
    name: str
    ptx: str


class Lowered(NamedTuple):
    code: str
    kernels: list[Kernel]


def describe_an_h100():
    _stub_the_driver()
    torch.cuda.get_device_properties = lambda device=None: _H100
    CudaInterface.get_device_properties = staticmethod(torch.cuda.get_device_properties)
    CudaInterface.Worker.get_device_properties = staticmethod(torch.cuda.get_device_properties)


def pretend_to_have_an_h100():
    """lazybwd judges alignment as it does for CUDA, and gives Inductor fake CUDA tensors for each variant.

    The autograd engine refuses CUDA tensors without a driver, even fake ones. So the real tensors stay on the CPU, and
    only lazybwd's specs name the device. Each graph that Inductor is given runs on the CPU, in place of its kernels.
    """
    describe_an_h100()
    flex_attention._validate_device = lambda *_: None
    make_spec = TensorSpec.__init__

    def make_cuda_spec(spec, *args, **kwargs):
        make_spec(spec, *args, **kwargs)
        object.__setattr__(spec, "device", _CUDA)

    TensorSpec.__init__ = make_cuda_spec
    compile_fx._compile_fx_inner = _on_the_cpu


@contextlib.contextmanager
def compiling_to_ptx():
    """Two lists. One gets the code of each graph that Inductor compiles in the block, and the other its kernels."""
    codes, kernels = [], []

    def load(_, name, source, device_str="cuda"):
        loaded = getattr(PyCodeCache.load(source), name)
        kernels.append(Kernel(name, _ptx(loaded)))
        return loaded

    with (
        mock.patch.object(AsyncCompile, "triton", load),
        mock.patch.object(GraphLowering, "save_output_code", codes.append),
    ):
        yield codes, kernels


@contextlib.contextmanager
def lowerings():
    """A list that gets each graph that is compiled in the block. Call `pretend_to_have_an_h100` first."""
    seen = []

    def lower(module, examples, **arguments):
        run = _on_the_cpu(module, examples)
        with compiling_to_ptx() as (codes, kernels):
            _inductor(_moved(module, _CUDA), examples, **arguments)
        seen.append(Lowered(codes[-1], kernels))
        return run

    with mock.patch.object(compile_fx, "_compile_fx_inner", lower):
        yield seen


def _on_the_cpu(module, examples, **_):
    module = _moved(torch.fx.GraphModule(module, copy.deepcopy(module.graph)), _CPU)

    def run(inputs):
        return module(*inputs)

    run._boxed_call = True
    return run


def _moved(module, device):
    for node in module.graph.nodes:
        if "device" in node.kwargs:
            node.update_kwarg("device", device)
    module.recompile()
    return module


def _ptx(kernel):
    """Of the configurations that Inductor would time, the one with the most elements a thread has the widest loads."""
    chosen = max(kernel.configs, key=lambda each: math.prod(each.kwargs.values()) / each.num_warps)
    meta, options = kernel.triton_meta, {"num_warps": chosen.num_warps, "num_stages": chosen.num_stages}
    source = ASTSource(kernel.fn, meta["signature"], {**meta["constants"], **chosen.kwargs}, meta["configs"][0])
    return triton.compile(source, target=_SM_90, options=options).asm["ptx"]
