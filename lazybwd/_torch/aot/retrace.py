"""Gives the nodes of a graph, and of its subgraphs, the fake tensors that Inductor needs, all of one new ShapeEnv.

Private APIs:
- `make_fx`, `preserve_node_meta`, `view_to_reshape`: trace a graph again, as it is.
- the `val` and `eager_input_vals` entries of `Node.meta`: examples, and the strides that a custom operator is given.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.traceback import preserve_node_meta
from torch.utils._pytree import tree_leaves, tree_map_only

from lazybwd._torch.dynamo.fresh_shapes import FreshShapes
from lazybwd._torch.fx.nodes import eager_inputs
from lazybwd._torch.fx.symbols import Bindings, Expr, symbols_in
from lazybwd.core.values import Value
from lazybwd.graph.specs import ScalarSpec, TensorSpec, spec_of


def with_examples(
    module: GraphModule, examples: Sequence[Value], shapes: FreshShapes, bindings: Bindings
) -> GraphModule:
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
