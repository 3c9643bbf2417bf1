"""Lets a feature rewrite a region's joint graph, or its only graph if it has no backward, before anything compiles it.

Private APIs:
- `graph_compile.aot_dispatch_base_graph`: wrapped, to see a graph that has no backward.
- `AOTAutogradCache.save`: skipped for such a graph if a batch has decided how it was rewritten.
- `ViewAndMutationMeta`: which inputs are weights, and which results are outputs.
- `detect_fake_mode`, `enable_python_dispatcher`, `compute_unbacked_bindings`, and the `val` and `unbacked_bindings`
  entries of `Node.meta`: give the new nodes their example values.
"""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any, Protocol
from unittest import mock

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._functorch._aot_autograd import graph_compile
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
from torch._functorch._aot_autograd.schemas import ViewAndMutationMeta
from torch._guards import detect_fake_mode
from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental.symbolic_shapes import compute_unbacked_bindings

from lazybwd._torch.aot import cutting
from lazybwd._torch.aot.traced import slots_of
from lazybwd._torch.eager import thread_state
from lazybwd._torch.fx.nodes import aten
from lazybwd._torch.fx.symbols import new_symbol, size_hints
from lazybwd.core.values import Expr
from lazybwd.graph import operators
from lazybwd.graph.specs import spec_of


class RewriteFailed(Exception):
    """The region can still be compiled as it was traced."""


class Joint:
    """The graph, with a spec in each node's `meta`."""

    def __init__(self, module: GraphModule, metadata: ViewAndMutationMeta) -> None:
        self.graph = graph = module.graph
        placeholders = graph.find_nodes(op="placeholder")
        self.all_tangents = list(filter(cutting.is_tangent, placeholders))
        self.inputs = [node for node in placeholders if not cutting.is_tangent(node)]
        self.attributes = {n.target: operator.attrgetter(n.target)(module) for n in graph.find_nodes(op="get_attr")}
        self.usual_sizes = size_hints(node.meta.get("val") for node in self.inputs)
        has_effects = any(operators.has_effect(node, self.attributes) for node in graph.nodes)
        self.is_plain = len(self.inputs) == len(metadata.input_info) and not (metadata.tokens or has_effects)
        """Only then do the other attributes hold, and may the graph be rewritten."""
        fixed = {
            *metadata.static_input_indices,
            *(i for i, info in enumerate(metadata.input_info) if info.requires_grad),
        }
        floats = {i for i, node in enumerate(self.inputs) if getattr(node.meta.get("val"), "is_floating_point", bool)()}
        self.weights = {self.inputs[index] for index in fixed & floats}
        """The parameters, the buffers of floats, and the inputs that require a gradient."""
        results: Any = graph.output_node().args[0]
        own = range(metadata.num_mutated_inp_runtime_indices, min(metadata.num_forward_returns, len(results)))
        self.outputs = {position: results[position] for position in own if isinstance(results[position], Node)}
        self.tangents = {slot.position: node for slot, node in zip(slots_of(metadata), self.all_tangents)}
        """These two are by their positions among the graph's results. A mutated input is no output."""
        self._symbols = 0
        for node in graph.nodes:
            node.meta["spec"] = spec_of(node.meta.get("val"))

    def new_symbol(self) -> Expr:
        """Stands in the specs for a size that a new node takes from data."""
        self._symbols += 1
        return new_symbol(f"new_{self._symbols}")

    @contextlib.contextmanager
    def adding_nodes(self) -> Iterator[Node]:
        """Yields the first node after the inputs. A new node may call `reshape`, and needs no example value."""
        yield next(node for node in self.graph.nodes if node.op != "placeholder")
        mode: Any = detect_fake_mode([node.meta.get("val") for node in self.inputs])
        with mode, enable_python_dispatcher(), torch.no_grad(), thread_state.autocast_off():
            for node in [node for node in self.graph.nodes if node.op == "call_function" and "val" not in node.meta]:
                _run(node, mode)
                if node.target is aten.reshape.default:
                    _as_a_view(node, mode)


def _run(node: Any, mode: Any) -> None:
    args, kwargs = map_arg((node.args, node.kwargs), lambda source: source.meta["val"])  # type: ignore[misc]
    node.meta["val"] = value = node.target(*args, **kwargs)
    if bindings := compute_unbacked_bindings(mode.shape_env, value):
        node.meta["unbacked_bindings"] = bindings
    node.meta["spec"] = spec_of(value)


def _as_a_view(node: Any, mode: Any) -> None:
    """The partitioner and Inductor's patterns know a reshape as a view, of a copy if need be."""
    source, node.target = node.args[0], aten.view.default
    if node.meta["val"].untyped_storage() is not source.meta["val"].untyped_storage():
        with node.graph.inserting_before(node):
            copy = node.graph.call_function(aten.clone.default, (source,), {"memory_format": torch.contiguous_format})
        copy.meta = dict(node.meta)
        node.update_arg(0, copy)
        _run(copy, mode)
        _run(node, mode)


class Rewrite(Protocol):
    """Its `repr` goes into the cache key. What it returns is stored in the entry, and must have these attributes:

    - `again`: the `Rewrite` for any later trace of the same region.
    """

    @property
    def changes_outputs(self) -> bool: ...

    def __call__(self, joint: Joint) -> Any: ...

    def corrected(self, findings: Any) -> "Rewrite | None":
        """Another rewrite to compile with, if cached findings are not what this one would have chosen."""

    def depends_on_the_batch(self, findings: Any) -> bool: ...


def apply(rewrite: Rewrite, module: GraphModule, metadata: ViewAndMutationMeta) -> Any:
    """The findings, or None if the graph cannot be rewritten."""
    try:
        joint = Joint(module, metadata)
        if not joint.is_plain and rewrite.changes_outputs:
            raise NotImplementedError("it has collectives, side effects, or changed inputs that share memory")
        with thread_state.put_aside():
            findings = rewrite(joint) if joint.is_plain else None
        module.graph.lint()
    except Exception as error:
        raise RewriteFailed(f"{type(error).__name__}: {error}") from error
    for node in module.graph.nodes:
        node.meta.pop("spec", None)
    module.recompile()
    return findings


@contextlib.contextmanager
def without_a_backward(rewrite: Rewrite | None) -> Iterator[list[Any]]:
    """Rewrites the first graph in the block that has no backward. Yields a list that gets the findings."""
    dispatch, save, found = graph_compile.aot_dispatch_base_graph, AOTAutogradCache.save, list[Any]()

    def dispatch_once(*args: Any, fw_metadata: ViewAndMutationMeta, **kwargs: Any) -> Any:
        graph_compile.aot_dispatch_base_graph = dispatch
        result = dispatch(*args, fw_metadata=fw_metadata, **kwargs)
        found.extend(filter(None, [rewrite and apply(rewrite, result[0], fw_metadata)]))
        return result

    def save_if_it_serves_all(*args: Any, **kwargs: Any) -> None:
        if not (rewrite and found and rewrite.depends_on_the_batch(found[0])):
            save(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        if rewrite:
            stack.enter_context(mock.patch.object(graph_compile, "aot_dispatch_base_graph", dispatch_once))
            stack.enter_context(mock.patch.object(AOTAutogradCache, "save", staticmethod(save_if_it_serves_all)))
        yield found
