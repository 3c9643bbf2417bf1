"""One AOTAutograd run that compiles the forward, and leaves the backward as a graph. Also stock's whole compile.

AOTAutograd is asked for its backward at once, and gets an `UncompiledBackward` in place of compiled code. So its disk
cache stores the entry straight away, with our graph in it, and a warm start traces nothing.

Private APIs:
- `RuntimeWrapper.post_compile`: receives stock's `CompiledFunction.apply`, cold or warm, and is given ours instead.
- that wrapper's `indices_of_inps_to_detach` and `trace_joint`, and `_boxed_call`: what it does around that call.
- `CompiledFunction.compiled_bw`: where the `UncompiledBackward` is found again.
- `AOTAutogradCache.make_entry`: the entry's backward is replaced with the `UncompiledBackward`.
- `has_recomputable_rng_ops`, `must_recompute`: whether a checkpoint must save a generator's state.
- `CppScheduling.can_fuse_vertical_outer_loop`: switched off for a kernel of our own.
- `compile_fx(inner_compile=...)`, `aot_autograd`, `boxed_nop`, `min_cut_rematerialization_partition`,
  `select_decomp_table`, `torch._functorch.config`: compile with Inductor or without.
"""

import contextlib
import inspect
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from unittest import mock

from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch._functorch import config as functorch_config
from torch._functorch import partitioners
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
from torch._functorch._aot_autograd.runtime_wrappers import RuntimeWrapper
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor import config as inductor_config
from torch._inductor.codegen.cpp import CppScheduling
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.decomposition import select_decomp_table
from torch.fx import GraphModule

from lazybwd._torch.aot import cutting, forward, joint, rewriting
from lazybwd._torch.aot.cutting import Chooser
from lazybwd._torch.aot.rewriting import Rewrite
from lazybwd._torch.aot.traced import ForwardFacts, Traced, UncompiledBackward
from lazybwd._torch.dynamo import frame
from lazybwd._torch.dynamo.fresh_shapes import FreshShapes
from lazybwd._torch.dynamo.settings import Settings, cacheable, cached_apart, code_version
from lazybwd._torch.eager import thread_state
from lazybwd._torch.fx.symbols import known_facts, size_hints
from lazybwd.core.signature import Scope
from lazybwd.core.values import Run, Value, Values
from lazybwd.graph import operators
from lazybwd.graph.specs import SpecGraph, TensorSpec, spec, spec_of


class StockOnly(Exception):
    """The region needs a part of stock's backward that lazybwd does not replace."""


Apply = Callable[[list[Value]], Any]
"""What stands in place of stock's `CompiledFunction.apply`."""


@dataclass(frozen=True)
class CompiledForward:
    traced: Traced
    compile_seconds: float
    _run: Run
    _node: list[Apply]

    def bind(self, node: Apply) -> Run:
        """The whole region: stock's handling of mutations and aliases, around `node`."""
        self._node[:] = [node]
        return self._run


class Inference(NamedTuple):
    """A region that needs no backward."""

    run: Run
    findings: Any = None
    """Of its rewrite, unless it comes from the disk cache."""


def compile_stock(module: GraphModule, inputs: Values, settings: Settings, is_rewritten: bool = False) -> Run:
    with cacheable(module):
        if settings.inductor:
            return compile_fx(module, inputs, config_patches=settings.inductor_options)  # type: ignore[return-value]
        return _without_inductor(module, inputs, None, is_rewritten)


def compile_without_a_backward(module: GraphModule, inputs: Values, settings: Settings, rewrite: Rewrite) -> Inference:
    with cached_apart(f"{code_version()} {rewrite!r}"), rewriting.without_a_backward(rewrite) as found:
        return Inference(compile_stock(module, inputs, settings, is_rewritten=True), *found)


def compile_apart(module: GraphModule, inputs: Values, shapes: FreshShapes, settings: Settings, what: str) -> Run:
    """Compiles a graph of ours that has no backward. This may be called inside another compile, or an operator."""
    with (
        thread_state.as_at_the_top(),
        settings.compiling(shapes, what),
        settings.as_in_the_forward(),
        cached_apart(what),
        # Inductor fails on a fused outer loop that also overwrites an input.
        mock.patch.object(CppScheduling, "can_fuse_vertical_outer_loop", lambda *_: False),
    ):
        return frame.unwrap_disabled(compile_stock(module, inputs, settings))


def _uncompiled(graph: GraphModule, examples: Any) -> Run:
    """The `forward` of a lazy module calls the module, which would run the user's global hooks on this graph."""
    return boxed_nop(GraphModule(graph, graph.graph), examples)


def _without_inductor(module: GraphModule, inputs: Values, compiler: Run | None, is_rewritten: bool) -> Run:
    """A rewrite knows the operators that Inductor's decompositions leave. Random ones stay eager's."""
    with inductor_config.patch(fallback_random=True):
        decompositions: Any = select_decomp_table() if is_rewritten else None
    with functorch_config.patch(unlift_effect_tokens=True):
        return aot_autograd(
            fw_compiler=compiler or _uncompiled,
            bw_compiler=(lambda *args: compiler(*args, is_backward=True)) if compiler else _uncompiled,
            inference_compiler=_uncompiled,
            partition_fn=min_cut_rematerialization_partition,
            keep_inference_input_mutations=True,
            decompositions=decompositions,
        )(module, inputs)


def compile_forward(
    module: GraphModule,
    inputs: Values,
    settings: Settings,
    scope: Scope,
    tangents: dict[int, Value],
    chooser: Chooser,
    rewrite: Rewrite | None,
) -> CompiledForward | Inference:
    """`tangents` are examples for `scope.tangent_types`. The `repr` of the last two goes into the cache key."""
    start, forwards, node = time.perf_counter(), list[ForwardFacts](), list[Apply]()

    def compile_unless_backward(graph: GraphModule, examples: Values, **arguments: Any) -> Any:
        if arguments.get("is_backward"):
            if not notes.is_ours:
                raise RuntimeError("AOTAutograd traced its joint graph somewhere else")
            return _as_graph(forwards[-1], notes, graph, examples, arguments)
        if not arguments.get("is_inference"):
            forwards.append(ForwardFacts.of(graph))
            cutting.pin_strides_saved_in_place(graph.graph)
        return compile_fx_inner(graph, examples, **arguments) if settings.inductor else _uncompiled(graph, examples)  # type: ignore[arg-type]

    def on_traced(traced: GraphModule, metadata: Any) -> Any:
        show_to_the_chooser(traced.graph, metadata)  # It asks what eager reads, so it sees the graph as it was traced.
        return rewrite and rewriting.apply(rewrite, traced, metadata)

    # Graph-safe generators need stock's backward; they only matter to CUDA graphs.
    graphsafe = functorch_config.graphsafe_rng_functionalization and settings.cudagraphs
    with (
        cacheable(module),
        cached_apart(f"{code_version()} {scope!r} {chooser!r} {rewrite!r}"),
        functorch_config.patch(force_non_lazy_backward_lowering=True, graphsafe_rng_functionalization=graphsafe),
        cutting.choosing(chooser) as show_to_the_chooser,
        rewriting.without_a_backward(rewrite) as found,
        joint.traced_for(scope, tangents, on_traced) as notes,
        mock.patch.object(partitioners, "has_recomputable_rng_ops", _recomputes_random_numbers),
        _replacing_apply(node) as traces,
        _storing_uncompiled(),
    ):
        if settings.inductor:
            run: Any = compile_fx(module, inputs, compile_unless_backward, settings.inductor_options)
        else:
            run = _without_inductor(module, inputs, compile_unless_backward, bool(rewrite))
    run = frame.unwrap_disabled(run)
    return CompiledForward(traces[-1], time.perf_counter() - start, run, node) if traces else Inference(run, *found)


def _recomputes_random_numbers(graph: GraphModule) -> bool:
    """Torch 2.11 saves a generator for any checkpointed attention. Without dropout it needs none."""
    return any(partitioners.must_recompute(node) and operators.uses_generator(node) for node in graph.graph.nodes)


def _as_graph(
    forward: ForwardFacts, notes: joint.Notes, graph: GraphModule, examples: Values, arguments: dict[str, Any]
) -> UncompiledBackward:
    backward = SpecGraph.of(graph)
    for node, example in zip(backward.inputs, examples):
        if "rng_state" in node.name and "opaque" in node.meta:
            raise StockOnly("it recomputes random numbers inside a CUDA graph")
        if isinstance(spec(node), TensorSpec):
            # The examples have the strides that Inductor gave the saved tensors, but frozen to this call's sizes.
            actual: Any = spec(node) if spec(node).dynamic else spec_of(example)
            if actual.stride != spec(node).stride:
                node.meta["eager_spec"] = spec(node)
            node.meta["spec"] = actual if isinstance(actual.offset, int) else replace(actual, offset=1)
    static_inputs = frozenset(arguments.pop("static_input_idxs", ()))
    fakes = [node.meta.get("val") for node in graph.graph.find_nodes(op="placeholder")]
    facts, hints = known_facts(fakes), size_hints(fakes)
    return UncompiledBackward(
        forward, backward, static_inputs, facts, hints, notes.gradient_order, notes.findings, arguments
    )


def _uncompiled_behind(compiled: Any) -> UncompiledBackward | None:
    found = compiled and inspect.unwrap(compiled)
    return found if isinstance(found, UncompiledBackward) else None


@contextlib.contextmanager
def _replacing_apply(node: list[Apply]) -> Iterator[list[Traced]]:
    """AOTAutograd's wrappers will call what is put into `node` later. Yields a list that gets what is traced."""
    post_compile, wrapped, traces = RuntimeWrapper.post_compile, [], list[Traced]()

    def wrap_ours(wrapper: Any, apply: Any, *args: Any, **kwargs: Any) -> Any:
        function: Any = getattr(apply, "__self__", None)
        if uncompiled := _uncompiled_behind(getattr(function, "compiled_bw", None)):
            traces.append(Traced(function, uncompiled, wrapper.indices_of_inps_to_detach))
            apply = lambda arguments: node[0](arguments)  # noqa: E731
            apply._boxed_call = True
            # A plan that leaves gradients out must keep their edges, so our node does the detaching.
            wrapper.indices_of_inps_to_detach = []
        wrapped.append(bool(uncompiled) or not wrapper.trace_joint)
        run = post_compile(wrapper, apply, *args, **kwargs)
        is_idle = uncompiled and forward.wrapper_is_idle(wrapper, kwargs["runtime_metadata"])
        return forward.past_idle_wrapper(run, node) if is_idle else run

    with mock.patch.object(RuntimeWrapper, "post_compile", wrap_ours):
        yield traces
    if not any(wrapped):
        raise RuntimeError("AOTAutograd kept its own backward")


@contextlib.contextmanager
def _storing_uncompiled() -> Iterator[None]:
    make_entry = AOTAutogradCache.make_entry

    def make_our_entry(*args: Any, **kwargs: Any) -> Any:
        entry = make_entry(*args, **kwargs)
        if uncompiled := _uncompiled_behind(args[1] if args else kwargs["compiled_bw_func"]):
            scalars = entry.compiled_bw.num_symints_saved_for_bw_  # type: ignore[union-attr]
            entry.compiled_bw = replace(uncompiled, inductor_arguments={}, num_symints_saved_for_bw_=scalars)
            entry.serialized_bw_module = None
        return entry

    with mock.patch.object(AOTAutogradCache, "make_entry", staticmethod(make_our_entry)):
        yield
