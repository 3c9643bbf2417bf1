"""Compiles a backward graph with Inductor, waits for the kernels of several at once, and times them.

Private APIs:
- `compile_fx_inner`, `user_visible_output_idxs`: Inductor's entry for one graph, and its promise of output strides.
- `BoxedBool`, `get_cpp_wrapper_config`, `V.set_fake_mode`: what `compile_fx` sets up around that entry.
- `_BoxedCodeGen`: an uncompiled graph that takes its arguments as Inductor's do.
- `TracingContext.fw_metadata.bw_donated_idxs`: where Inductor looks for the inputs that it may overwrite.
- `GraphLowering._compile_to_module_lines`, `AsyncCompile.wait`, `PyCodeCache`: when a graph waits for its kernels.
- `FxGraphCachePickler.debug_lines`: describes a cache key for the logs.
- `config.reorder_for_peak_memory`: whether Inductor may change the order of a graph's kernels.
- `benchmarker`: how Inductor times its own choices.
"""

import contextlib
import copy
import threading
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch._guards import TracingContext
from torch._inductor import config
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import FxGraphCachePickler, PyCodeCache
from torch._inductor.compile_fx import compile_fx_inner, get_cpp_wrapper_config
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.benchmarking import benchmarker
from torch._inductor.utils import BoxedBool
from torch._inductor.virtualized import V
from torch.fx import GraphModule, Node

from lazybwd._torch.aot import calls, retrace
from lazybwd._torch.aot.traced import Traced
from lazybwd._torch.dynamo import logs
from lazybwd._torch.dynamo.fresh_shapes import FreshShapes
from lazybwd._torch.dynamo.settings import cached_apart
from lazybwd._torch.eager import thread_state
from lazybwd._torch.fx.symbols import Bindings
from lazybwd.core.values import Value
from lazybwd.graph.spec_graph import SpecGraph, spec

Boxed = Callable[[list[Value]], Sequence[Value]]
"""Takes its arguments as one list, and empties it so that each is freed after its last use."""


def uncompiled(module: GraphModule) -> Boxed:
    module.graph.set_codegen(torch.fx.graph._BoxedCodeGen())
    module.recompile()
    return module.forward


def compile_backward(
    graph: SpecGraph, shapes: FreshShapes, bindings: Bindings, traced: Traced, *, fixed: Container[int], donates: bool
) -> Boxed:
    """Call this within `Settings.compiling`."""
    # Inductor finds static and donated inputs by position, and the passes have moved them.
    args = [node.meta["arg"] for node in graph.inputs]
    last_read = [i for i, node in enumerate(graph.inputs) if not node.meta.get("is_read_later")]
    donated = [i for i in last_read if donates and args[i] in traced.donated]
    static = [i for i, arg in enumerate(args) if arg is None or arg in fixed]
    # These go into Inductor's cache key, so pass only those that are the same for a traced plan and a cached one.
    given = traced.uncompiled.inductor_arguments
    arguments: dict[str, Any] = {
        "is_backward": True,
        "static_input_idxs": static,
        "cudagraphs": BoxedBool(bool(given.get("cudagraphs")) and config.triton.cudagraphs),
        "boxed_forward_device_index": given.get("boxed_forward_device_index"),
    }
    shapes.assume(traced.uncompiled.size_facts, bindings)
    examples = [shapes.example(spec(node), bindings) if spec(node) else node.meta["opaque"] for node in graph.inputs]
    context = TracingContext.get()
    # Inductor takes an addition into `.grad` for an allocation. It would put that off, hold the gradient meanwhile,
    # and group the kernels anew, so that none of the C++ that was compiled for the plain variant would serve.
    order = {"reorder_for_peak_memory": False} if any("grad_of" in node.meta for node in graph.inputs) else {}
    with torch.no_grad(), thread_state.autocast_off():
        module = retrace.with_examples(graph.module(), examples, shapes, bindings)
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
            config.patch(order | (get_cpp_wrapper_config() if config.cpp_wrapper else {})),
            V.set_fake_mode(shapes.fake_mode),
            _without_describing_keys(),
        ):
            run = calls.unwrapped(compile_fx_inner(module, examples, **arguments))
    return _holding_inputs(run) if arguments["cudagraphs"] and not donates else run


def _without_describing_keys() -> contextlib.AbstractContextManager[object]:
    """Inductor hashes each part of a key again for its logs, which is a quarter of the time to load a variant."""
    if logs.shows_cache_keys():
        return contextlib.nullcontext()
    return mock.patch.object(FxGraphCachePickler, "debug_lines", lambda *_: [])


@contextlib.contextmanager
def waiting_once_for_kernels() -> Iterator[None]:
    """The graphs compiled in the block build their C++ side by side. None of them may run before it ends.

    Triton's kernels are awaited one graph at a time, because Inductor then stores them in that graph's cache entry.
    """
    load, waits, thread = GraphLowering._compile_to_module_lines, list[Any](), threading.get_ident()
    wait = AsyncCompile.wait

    def wait_later(*arguments: Any) -> None:
        if threading.get_ident() == thread:
            waits.append(arguments)
        else:
            wait(*arguments)

    def load_without_waiting(graph: GraphLowering, code: Any) -> Any:
        must_wait = "async_compile.triton" in code.value or config.profile_bandwidth_output
        with mock.patch.object(AsyncCompile, "wait", wait if must_wait else wait_later):
            return load(graph, code)

    try:
        with mock.patch.object(GraphLowering, "_compile_to_module_lines", load_without_waiting):
            yield
        for arguments in waits:
            wait(*arguments)
    except BaseException:
        PyCodeCache.cache_clear()  # The cache would hand out the modules that never got their kernels.
        raise


def _holding_inputs(run: Boxed) -> Boxed:
    """A CUDA graph that was recorded while its inputs died refuses a call in which they live on."""

    def run_and_then_free(inputs: list[Value]) -> Sequence[Value]:
        outputs = run(list(inputs))
        inputs.clear()
        return outputs

    return run_and_then_free


def milliseconds(run: Callable[[], object], device: torch.device) -> float:
    """Timed as Inductor times its own choices."""
    return benchmarker.benchmark_cpu(run) if device.type == "cpu" else benchmarker.benchmark_gpu(run)  # type: ignore[return-value]
