"""Shows eager's strides to the operators that address memory themselves, where Inductor would not.

Inductor's forward may pad a saved tensor or make it channels_last, and its rewrite of a matmul may pad the result.
Compiling the backward undoes that for custom operators and kernels. Nothing does for `as_strided`, for an operator with
an ordered effect, or for a backward that runs uncompiled.
"""

from collections.abc import Sequence

from torch.fx import Node

from lazybwd._torch.fx.nodes import mutates
from lazybwd._torch.fx.symbols import symbols_in
from lazybwd.core.layout import restrided
from lazybwd.graph import operators
from lazybwd.graph.specs import SpecGraph, TensorSpec, spec
from lazybwd.graph.walks import ancestors
from lazybwd.passes import build
from lazybwd.passes.build import Draft


def restore(draft: Draft) -> None:
    backward, readers = draft.backward, draft.backward.stride_sensitive
    _restore_saved(backward, readers)
    for reader in filter(operators.is_opaque, readers):  # Inductor would pad their inputs again.
        for argument in reader.all_input_nodes:
            eager = spec(argument)
            if isinstance(eager, TensorSpec) and len(eager.size) > 1 and not eager.dynamic and eager.dense_order():
                with backward.graph.inserting_before(reader):
                    reader.replace_input_with(argument, build.in_memory_as(backward.graph, argument, eager))


def for_running_uncompiled(backward: SpecGraph) -> None:
    """Does after `restore` what compiling would have done for custom operators and kernels."""
    graph, symbols = backward.graph, set(backward.symbols)
    _restore_saved(backward, [node for node in graph.nodes if operators.is_opaque(node)])
    for node in list(graph.nodes):
        for argument, eager in dict(_pairs((node.args, node.kwargs), node.meta.get("traced_inputs"))).items():
            if symbols_in(eager.stride) <= symbols:
                with graph.inserting_before(node):
                    stride = tuple(build.scalars(graph, eager.stride))
                    node.replace_input_with(argument, graph.call_function(restrided, (argument, stride)))


def _restore_saved(backward: SpecGraph, readers: Sequence[Node]) -> None:
    """Copies the saved tensors whose strides could reach `readers`. Generated kernels fuse such a copy."""
    read = (source for reader in readers for source in reader.all_input_nodes)
    sources = ancestors(read, through=lambda node: operators.is_inlined(node) or operators.shares_memory(node))
    for node in sorted(sources):
        eager, users = node.meta.get("eager_spec"), list(node.users)
        if eager and users and eager.dense_order() is not None and not any(map(mutates, users)):
            with backward.graph.inserting_before(min(users)):
                copy = build.laid_out_as(backward.graph, node, eager)
            for user in users:
                user.replace_input_with(node, copy)


def _pairs(arguments: object, specs: object) -> list[tuple[Node, TensorSpec]]:
    """Each tensor among the nested `arguments`, with the spec at the same place in `specs`."""
    if isinstance(arguments, Node) and isinstance(specs, TensorSpec):
        return [(arguments, specs)]
    if isinstance(arguments, dict) and isinstance(specs, dict):
        return [pair for key in arguments for pair in _pairs(arguments[key], specs.get(key))]
    if isinstance(arguments, (list, tuple)) and isinstance(specs, (list, tuple)):
        return [pair for both in zip(arguments, specs) for pair in _pairs(*both)]
    return []
