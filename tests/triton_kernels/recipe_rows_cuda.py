"""Packs the rows around each of CUDA's kernels of attention on fake tensors, and lowers the result to PTX for sm_90.

Needs `no_streams.cpp` preloaded.
"""

import contextlib
import ctypes
import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import padded_encoder
import torch
import torch.nn.functional as F
import triton_stubs
import whole_graphs
from padded_encoder import BATCH, WEIGHTS, WIDTH, hidden_states, loss, mask_of, masked, summary_of
from torch.nn.attention import SDPBackend
from triton_harness import write_report
from whole_graphs import CUDA

from lazybwd import partition
from lazybwd._torch.dynamo.fresh_shapes import FreshShapes
from lazybwd._torch.dynamo.settings import Settings
from lazybwd._torch.fx.nodes import ATTENTION, CUDNN_FALSE, KERNELS_WITH_A_FINITE_FALSE, pytorch_name
from lazybwd._torch.fx.symbols import new_symbol
from lazybwd.compiler.backward_args import SavedMetadata
from lazybwd.compiler.region_graph import Captured, RegionGraph
from lazybwd.compiler.variant import cost_of_plan
from lazybwd.core.options import Options
from lazybwd.core.records import RegionRecord
from lazybwd.dispatch import Dispatcher, LiveRows
from lazybwd.graph import operators
from lazybwd.graph.specs import TensorSpec, module_calling, spec
from lazybwd.planning.region_info import RegionInfo
from lazybwd.region.features import PIPELINE
from lazybwd.rows.backward import BackwardRows
from lazybwd.rows.joint import Packer

LENGTH = 21
"""It is no multiple of 8, so PyTorch pads the bias of efficient attention and gives the kernel a slice."""
LENGTHS = (21, 3, 8)
MASK, LIVE = mask_of(LENGTHS, LENGTH), sum(LENGTHS)


def causal(query, key, value, _):
    return F.scaled_dot_product_attention(query, key, value, is_causal=True)


def square_with_dropout(query, key, value, mask):
    """Hugging Face's models give such a mask."""
    square = mask[:, None, None].expand(-1, 1, mask.shape[1], -1).contiguous()
    return F.scaled_dot_product_attention(query, key, value, square, dropout_p=0.1)


class Attention(NamedTuple):
    backend: SDPBackend
    attend: Callable
    dtype: torch.dtype
    is_dynamic: bool = False


KERNELS = {
    "flash": Attention(SDPBackend.FLASH_ATTENTION, causal, torch.bfloat16),
    "efficient": Attention(SDPBackend.EFFICIENT_ATTENTION, masked, torch.float32),
    "cudnn": Attention(SDPBackend.CUDNN_ATTENTION, masked, torch.bfloat16),
    "flash at any length": Attention(SDPBackend.FLASH_ATTENTION, causal, torch.float16, True),
    "efficient at any length": Attention(SDPBackend.EFFICIENT_ATTENTION, square_with_dropout, torch.bfloat16, True),
    "cudnn at any length": Attention(SDPBackend.CUDNN_ATTENTION, square_with_dropout, torch.float16, True),
}


@contextlib.contextmanager
def choosing(backend):
    """Only the choice of a kernel needs a driver. PyTorch's own code still converts, pads and expands the mask."""
    library = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"))
    # A dispatch stub begins with the address of the CPU's function, and then that of CUDA's.
    stub = (ctypes.c_void_p * 2).in_dll(library, "_ZN2at6native22_fused_sdp_choice_stubE")
    choose, original = ctypes.CFUNCTYPE(ctypes.c_int64)(lambda: backend.value), stub[1]
    stub[1] = ctypes.cast(choose, ctypes.c_void_p)
    try:
        yield
    finally:
        stub[1] = original


def _is_a_count(size):
    return bool(re.fullmatch(r"u\d+|rows_\d+", str(size)))


class Traced:
    """The first plan of `loss`, with a packed forward, or that of `hidden_states`, with a dense one."""

    def __init__(self, region, attention, inductor):
        self.symbols, self.record = (LENGTH,) * attention.is_dynamic, RegionRecord("test", "")
        shapes, length = FreshShapes(self.symbols), new_symbol("length") if attention.is_dynamic else LENGTH

        def example(size, dtype=attention.dtype):
            traced = TensorSpec(size, size, 0, dtype, CUDA).contiguous()
            return shapes.example(traced, dict(zip([length], shapes.symints))).requires_grad_(dtype.is_floating_point)

        tensors = [example((BATCH, length, WIDTH)), example((BATCH, length), torch.bool), *map(example, WEIGHTS)]
        inputs, settings = [*shapes.symints, *tensors], Settings(inductor, None, {})
        module = module_calling(
            lambda *all_: (region(*all_[-len(tensors) :], attend=attention.attend),), len(inputs), 1
        )
        packer = Packer(skip_padding=False, may_pack=True, packs=region is loss)
        captured = Captured(module, inputs, ["x"] * len(inputs), settings, Options(100), self.record, packer)
        with choosing(attention.backend), settings.compiling(shapes, "test"):
            self.plan = partition.first_plan(RegionGraph(captured, PIPELINE), captured)
        self.scope = RegionInfo(self.plan, ()).full_scope

    def watch(self):
        return BackwardRows(self.record, is_packed=False)._watch(self.plan, self.scope, self.symbols)

    def compile_backward(self, tangent, rows=None):
        dispatcher = Dispatcher(self.plan, self.record, self.record.add_plan("a test", 0, cost_of_plan(self.plan)), 100)
        symbols = tuple(LIVE if _is_a_count(symbol) else LENGTH for symbol in self.plan.args.symbols.symbols)
        metadata = SavedMetadata(symbols=symbols, strides=self.plan.args.dynamic_saved_strides(symbols))
        dispatcher.prepare(self.scope, metadata, [tangent], kept=0, rows=rows)


def described(graph):
    matmuls = filter(operators.is_matmul, graph.nodes)
    sizes = [[size for source in node.all_input_nodes for size in spec(source).size] for node in matmuls]
    return {
        "attention": [name for name in map(pytorch_name, graph.nodes) if name in ATTENTION],
        "is packed": [any(map(_is_a_count, each)) for each in sizes],
    }


def sets_of(probe, symbols, reads):
    """The probe runs on the CPU. A set is reported as the positions that it takes of each text."""
    for node in probe.graph.graph.nodes:
        if "device" in node.kwargs:
            node.update_kwarg("device", torch.device("cpu"))
    sets = [mask.view(BATCH, LENGTH) for mask in probe.masks(symbols, reads)]
    return [[row.nonzero().flatten().tolist() for row in each] for each in sets]


def analysed_forward(attention):
    report, rewrite = {}, Packer.__call__

    def rewrite_and_describe(packer, joint):
        findings = rewrite(packer, joint)
        report.update(described(joint.graph))
        return findings

    with mock.patch.object(Packer, "__call__", rewrite_and_describe):
        traced = Traced(loss, attention, inductor=False)
    return {**report, "sets": sets_of(traced.plan.traced.uncompiled.findings.probe, traced.symbols, [MASK])}


def analysed_backward(attention):
    """Only the second token of each text has a gradient."""
    traced = Traced(hidden_states, attention, inductor=False)
    watch, tangent = traced.watch(), torch.zeros(BATCH, LENGTH, WIDTH, dtype=attention.dtype)
    tangent[:, 1] = 1
    is_finite = attention.backend == SDPBackend.CUDNN_ATTENTION and KERNELS_WITH_A_FINITE_FALSE
    bias = torch.where(MASK, 0, CUDNN_FALSE if is_finite else -torch.inf).to(attention.dtype)[:, None, None]
    bias = bias.expand(-1, 1, LENGTH, -1) if attention.attend is square_with_dropout else bias
    bias = F.pad(bias, (0, -LENGTH % 8)) if attention.backend == SDPBackend.EFFICIENT_ATTENTION else bias
    reads = [tangent if arg in traced.plan.args.tangents else bias for arg in watch.reads]
    return {**described(watch.packed.backward.graph), "sets": sets_of(watch.probe, traced.symbols, reads)}


def lowered(region, attention):
    with triton_stubs.compiling_to_ptx() as (codes, kernels):
        traced = Traced(region, attention, inductor=True)
        if region is loss:
            traced.compile_backward(torch.empty((), dtype=attention.dtype))
        else:
            watch, tangent = traced.watch(), torch.empty(BATCH, LENGTH, WIDTH, dtype=attention.dtype)
            traced.compile_backward(tangent, LiveRows(watch.packed, (LIVE,) * len(watch.shares), (), lambda: None))
    return {
        "graphs": list(map(summary_of, codes)),
        "targets": [re.search(r"\.target (\w+)", kernel.ptx)[1] for kernel in kernels],
    }


_STEPS = {
    "analysed forward": analysed_forward,
    "analysed backward": analysed_backward,
    "lowered forward": functools.partial(lowered, loss),
    "lowered backward": functools.partial(lowered, hidden_states),
}
CASES = {
    f"{step}, {name}": functools.partial(run, each) for step, run in _STEPS.items() for name, each in KERNELS.items()
}

if __name__ == "__main__":
    whole_graphs.set_up()
    with padded_encoder.few_rows():
        write_report(CASES)
