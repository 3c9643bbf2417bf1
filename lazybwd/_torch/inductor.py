"""Compiles one backward graph.

Private APIs:
- `compile_fx_inner`, `user_visible_output_idxs`: Inductor's entry for one graph, and its promise of output strides.
- `TracingContext.fw_metadata.bw_donated_idxs`: where Inductor looks for the inputs that it may overwrite.
- `benchmarker`, `InductorError.inner_exception`, `cudagraph_trees`, `_is_cached_tensor`.
"""

import copy
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch._guards import TracingContext
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx_inner, get_cpp_wrapper_config
from torch._inductor.runtime.benchmarking import benchmarker
from torch._inductor.utils import BoxedBool
from torch._inductor.virtualized import V
from torch.fx import GraphModule, Node

from lazybwd._torch import thread_state
from lazybwd._torch.graphs import SpecGraph, spec
from lazybwd._torch.settings import cached_apart
from lazybwd._torch.shapes import Bindings, FreshShapes
from lazybwd._torch.traced import Traced

Boxed = Callable[[list[Any]], Sequence[Any]]
"""Takes its arguments as one list, and empties it so that each is freed after its last use."""


def uncompiled(module: GraphModule) -> Boxed:
    module.graph.set_codegen(torch.fx.graph._BoxedCodeGen())
    module.recompile()
    return module.forward


def compile_backward(
    graph: SpecGraph,
    shapes: FreshShapes,
    bindings: Bindings,
    traced: Traced,
    *,
    fixed: Collection[int],
    donates: bool,
) -> Boxed:
    """Call this within `Settings.compiling`."""
    # Inductor finds static and donated inputs by position, and the passes have moved them.
    sources = [node.meta["source"] for node in graph.inputs]
    donated = [i for i, source in enumerate(sources) if donates and source in traced.donated]
    static = [i for i, source in enumerate(sources) if source is None or source in fixed]
    # These are in Inductor's cache key, so they are only what a plan has both when traced and when loaded.
    given = traced.handover.inductor_arguments
    arguments: dict[str, Any] = {
        "is_backward": True,
        "static_input_idxs": static,
        "cudagraphs": BoxedBool(bool(given.get("cudagraphs")) and config.triton.cudagraphs),
        "boxed_forward_device_index": given.get("boxed_forward_device_index"),
    }
    examples = [shapes.example(spec(node), bindings) if spec(node) else node.meta["opaque"] for node in graph.inputs]
    context = TracingContext.get()
    with torch.no_grad(), thread_state.autocast_off():
        module = graph.module_in(shapes, bindings, examples)
        output = module.graph.output_node()
        visible = [i for i, value in enumerate(output.args[0]) if isinstance(value, Node)]  # type: ignore[arg-type]
        output.meta["user_visible_output_idxs"] = visible
        context.fw_metadata = copy.copy(traced.metadata)
        context.fw_metadata.bw_donated_idxs = donated
        if config.cpp_wrapper:
            arguments["cpp_wrapper"] = True
        with (
            # Inductor's cache key leaves donation out, and a kernel that overwrites its input must not be run twice.
            cached_apart(f"donating {donated}"),
            config.patch(get_cpp_wrapper_config() if config.cpp_wrapper else {}),
            V.set_fake_mode(shapes.fake_mode),
        ):
            return compile_fx_inner(module, examples, **arguments)


def milliseconds(run: Callable[[], Any], device: torch.device) -> float:
    """Timed as Inductor times its own choices."""
    return benchmarker.benchmark_cpu(run) if device.type == "cpu" else benchmarker.benchmark_gpu(run)  # type: ignore[return-value]


def is_transient(error: BaseException | None) -> bool:
    """Whether a compile ran out of memory, and so may well succeed next time."""
    while error is not None and not isinstance(error, (MemoryError, torch.OutOfMemoryError)):
        error = getattr(error, "inner_exception", None) or error.__cause__
    return error is not None


def end_cudagraph_step() -> None:
    """CUDA graphs reuse a forward's memory only after its backward, and notice only a backward that is one of them."""
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    if trees and torch.cuda.is_initialized():
        manager = trees.get_manager(torch.cuda.current_device(), create_if_none_exists=False)
        if manager is not None:
            manager.running_forwards_with_pending_backwards = False


def outlives_its_memory(tensor: torch.Tensor) -> bool:
    """A CUDA graph keeps its outputs' objects for ever, and gives their memory away once nobody else holds them."""
    return tensor.is_cuda and torch._C._is_cached_tensor(tensor)  # type: ignore[attr-defined]
