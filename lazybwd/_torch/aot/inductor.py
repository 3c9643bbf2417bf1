"""Compiles a backward graph with Inductor, on fake tensors of a new ShapeEnv. It also awaits and times kernels.

Private APIs:
- `compile_fx_inner`, `user_visible_output_idxs`: Inductor's entry for one graph, and its promise of output strides.
- `BoxedBool`, `get_cpp_wrapper_config`, `V.set_fake_mode`: what `compile_fx` sets up around that entry.
- `_BoxedCodeGen`: an uncompiled graph that takes its arguments as Inductor's do.
- `TracingContext.fw_metadata.bw_donated_idxs`: where Inductor looks for the inputs that it may overwrite.
- `GraphLowering._compile_to_module_lines`, `AsyncCompile.wait`, `PyCodeCache`: when a graph waits for its kernels.
- `FxGraphCachePickler.debug_lines`: describes a cache key for the logs.
- `config.reorder_for_peak_memory`: whether Inductor may change the order of a graph's kernels.
- `benchmarker`: how Inductor times its own choices.
- `make_fx`, `preserve_node_meta`, `view_to_reshape`: trace a graph again, as it is.
- the `val` and `eager_input_vals` entries of `Node.meta`: examples, and the strides that a custom operator is given.
"""

import contextlib
import copy
import threading
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from typing import Any
from unittest import mock

import torch
from torch._guards import TracingContext
from torch._inductor import config
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import FxGraphCachePickler, PyCodeCache
from torch._inductor.compile_fx import compile_fx_inner, get_cpp_wrapper_config
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.benchmarking import benchmarker
from torch._inductor.utils import BoxedBool
from torch._inductor.virtualized import V
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.traceback import preserve_node_meta
from torch.utils._pytree import tree_leaves, tree_map_only

from lazybwd._torch.aot import forward
from lazybwd._torch.aot.traced import Traced
from lazybwd._torch.dynamo import logs
from lazybwd._torch.dynamo.fresh_shapes import FreshShapes
from lazybwd._torch.dynamo.settings import cached_apart
from lazybwd._torch.eager import thread_state
from lazybwd._torch.fx.nodes import eager_inputs
from lazybwd._torch.fx.symbols import Bindings, symbols_in
from lazybwd.core.values import Expr, Value, Values
from lazybwd.graph.specs import ScalarSpec, SpecGraph, TensorSpec, spec, spec_of

Boxed = Callable[[list[Value]], Values]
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
        module = with_examples(graph.module(), examples, shapes, bindings)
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
            run = forward.unwrapped(compile_fx_inner(module, examples, **arguments))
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

    def run_and_then_free(inputs: list[Value]) -> Values:
        outputs = run(list(inputs))
        inputs.clear()
        return outputs

    return run_and_then_free


def milliseconds(run: Callable[[], object], device: torch.device) -> float:
    """Timed as Inductor times its own choices."""
    return benchmarker.benchmark_cpu(run) if device.type == "cpu" else benchmarker.benchmark_gpu(run)  # type: ignore[return-value]


def with_examples(module: GraphModule, examples: Values, shapes: FreshShapes, bindings: Bindings) -> GraphModule:
    """Inductor propagates the examples through the result, if its cache misses."""
    if not _subgraphs(module):
        for node, value in zip(module.graph.find_nodes(op="placeholder"), examples):
            node.meta["val"] = value
        _restore_eager_inputs(module, module, shapes, bindings)
        return module
    # Propagation does not enter subgraphs, whose fake tensors belong to the old ShapeEnv.
    for subgraph in _subgraphs(module):
        view_to_reshape(subgraph)  # An operand may be padded, and no longer allow the view that it did in eager.
        subgraph.recompile()
    with shapes.fake_mode, preserve_node_meta():
        traced = make_fx(lambda *args: torch.fx.Interpreter(module).run(*args))(*examples)
    # Inductor tells by their names which inputs are parameters, activations and tangents.
    graph = torch.fx.Graph()
    inputs = {}
    for old, new in zip(module.graph.find_nodes(op="placeholder"), traced.graph.find_nodes(op="placeholder")):
        inputs[new] = graph.placeholder(old.name)
        inputs[new].meta = {**old.meta, **new.meta}
    graph.output(graph.graph_copy(traced.graph, inputs))
    result = GraphModule(traced, graph)
    _restore_eager_inputs(module, result, shapes, bindings)
    return result


def _subgraphs(module: GraphModule) -> list[GraphModule]:
    return [child for child in module.modules() if isinstance(child, GraphModule) and child is not module]


def _restore_eager_inputs(old: GraphModule, new: GraphModule, shapes: FreshShapes, bindings: Bindings) -> None:
    """A new trace mistakes the strides that it sees for eager's, though Inductor's forward may have padded them."""
    calls: dict[object, list[Node]] = defaultdict(list)
    for node in reversed(new.graph.nodes):
        calls[node.target].append(node)
    for node in old.graph.nodes:
        specs, subgraphs = eager_inputs(node, spec_of), _called_by(node, old)
        retraced = calls[node.target].pop() if calls[node.target] else None
        if specs is None and not subgraphs:
            continue
        if retraced is None:
            raise RuntimeError(f"traced again, the backward no longer calls {node.target}")
        # A size that depends on data has a new symbol now. Inductor does not pad such a tensor.
        if specs is not None and _symbols(specs) <= bindings.keys():
            retraced.meta["eager_input_vals"] = tree_map_only(
                (TensorSpec, ScalarSpec), lambda spec: shapes.example(spec, bindings), specs
            )
        for pair in zip(subgraphs, _called_by(retraced, new), strict=True):
            _restore_eager_inputs(*pair, shapes, bindings)


def _called_by(node: Node, module: GraphModule) -> list[GraphModule]:
    names = [arg.target for arg in tree_leaves((node.args, node.kwargs)) if getattr(arg, "op", None) == "get_attr"]
    return [value for name in names if isinstance(value := getattr(module, name, None), GraphModule)]


def _symbols(specs: object) -> set[Expr]:
    tensors = [spec for spec in tree_leaves(specs) if isinstance(spec, TensorSpec)]
    return symbols_in(expr for spec in tensors for expr in (*spec.size, *spec.stride, spec.offset))
