"""Shows the joint graph to our choice of saved values, once as it was traced and once as the partitioner cuts it.

Private APIs:
- `partitioners.classify_nodes`, `choose_saved_values_set`: wrapped, to see stock's choice and to replace it.
- `partitioners._size_of`, `must_recompute`, `_must_be_in_backward`, `_is_tangent`, and the `val`, `recompute` and
  `partitioner_tag` entries of `Node.meta`: what the partitioner knows of a node.
- `ViewAndMutationMeta.input_info`, `.subclass_inp_meta`, `.static_input_indices`, `.tokens`: what each input is.
- the output node's `user_visible_output_idxs`: the outputs whose strides Inductor leaves alone.
- `detect_fake_mode`, `enable_python_dispatcher`: give a new node its example value.
"""

import contextlib
import operator
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._functorch import partitioners
from torch._functorch._aot_autograd.schemas import ViewAndMutationMeta
from torch._guards import detect_fake_mode
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.utils.checkpoint import CheckpointPolicy

from lazybwd._torch.eager import subclasses
from lazybwd._torch.fx.nodes import decides_a_size

_MARK = "lazybwd_joint"
"""Tells our joint graph from those of its subgraphs, which the same partitioner cuts."""
_IN_PLACE = "lazybwd_saved_in_place"
_real_size_of = partitioners._size_of
"""`tracing.free_to_save` replaces `_size_of` with one that would make every input look small enough to copy."""


@dataclass(frozen=True)
class Inputs:
    """Positions among the joint graph's inputs, in which a tensor subclass is several inputs."""

    parameters: frozenset[int]
    """Buffers count as parameters."""
    mutated: frozenset[int]

    @staticmethod
    def of(metadata: ViewAndMutationMeta) -> "Inputs":
        def flat(indices: Collection[int]) -> frozenset[int]:
            metas = metadata.subclass_inp_meta  # Empty if inputs were merged.
            parts = (part for index in indices for part in (subclasses.flat_range(metas[index]) if metas else [index]))
            return frozenset(len(metadata.tokens) + part for part in parts)

        infos = metadata.input_info
        parameters = {index for index in metadata.static_input_indices if index < len(infos)}
        mutated = [index for index, info in enumerate(infos) if info.mutates_data or info.mutates_metadata]
        return Inputs(flat(parameters), flat(mutated))


Choose = Callable[[Graph, int, list[Node]], list[Node]]
"""From the joint graph, the number of its forward outputs and what stock would save, to what is saved."""
Chooser = Callable[[Graph, ViewAndMutationMeta], Choose]
"""Takes the joint graph as it was traced, and AOTAutograd's metadata for `Inputs.of`."""


@contextlib.contextmanager
def choosing(chooser: Chooser) -> Iterator[Callable[[Graph, ViewAndMutationMeta], None]]:
    """Yields the function to call with the joint graph and its metadata, as soon as it has been traced."""
    classify, stocks_choice, state = partitioners.classify_nodes, partitioners.choose_saved_values_set, dict[str, Any]()

    def on_traced(graph: Graph, metadata: ViewAndMutationMeta) -> None:
        state["choose"] = chooser(graph, metadata)
        for node in graph.find_nodes(op="placeholder"):
            node.meta[_MARK] = True

    def count_outputs(module: GraphModule, static_inputs: list[int], num_fwd_outputs: int) -> Any:
        state["outputs"] = num_fwd_outputs
        return classify(module, static_inputs, num_fwd_outputs)

    def our_choice(graph: Graph, *args: Any, **kwargs: Any) -> list[Node]:
        saved = list(stocks_choice(graph, *args, **kwargs))
        is_ours = any(_MARK in node.meta for node in graph.find_nodes(op="placeholder"))
        return state["choose"](graph, state["outputs"], saved) if is_ours else saved

    with mock.patch.multiple(partitioners, classify_nodes=count_outputs, choose_saved_values_set=our_choice):
        yield on_traced


is_tangent: Callable[[Node], bool] = partitioners._is_tangent
is_checkpointed: Callable[[Node], bool] = partitioners.must_recompute
stays_in_backward: Callable[[Node], bool] = partitioners._must_be_in_backward


def is_from_backward(node: Node) -> bool:
    """Whether the node was traced while autograd ran, so that eager runs it in its backward too."""
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def example(node: Node) -> torch.Tensor | None:
    value = node.meta.get("val")
    return value if isinstance(value, torch.Tensor) else None


def is_integer(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt)


def is_size(node: Node) -> bool:
    """An integer that follows from sizes alone."""
    return is_integer(node) and not decides_a_size(node)


def is_tuple(node: Node) -> bool:
    return isinstance(node.meta.get("val"), (tuple, list))


def nbytes(node: Node) -> int:
    """The size of the node's result, at the sizes of this trace."""
    return 0 if example(node) is None else _real_size_of(node)


def results(node: Node) -> list[Node]:
    """The node, or the parts of its tuple."""
    parts = [user for user in node.users if user.target is operator.getitem]
    return [result for part in parts for result in results(part)] if is_tuple(node) else [node]


def stop_checkpointing(node: Node) -> None:
    for part in {node, *results(node)}:
        part.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def save_in_place(placeholder: Node) -> None:
    """Inductor would otherwise save a channels_last copy of a convolution's weight."""
    placeholder.meta[_IN_PLACE] = True


def pin_strides_saved_in_place(forward: Graph) -> None:
    output: Any = forward.output_node()
    marked = [index for index, node in enumerate(output.args[0]) if isinstance(node, Node) and _IN_PLACE in node.meta]
    output.meta["user_visible_output_idxs"] = [*output.meta.get("user_visible_output_idxs", ()), *marked]


def insert_call(after: Node, target: Any, args: Any, kwargs: Any) -> Node:
    """A new node with its example value, which either half of the graph may compute."""
    while after.next.op == "placeholder":
        after = after.next
    with after.graph.inserting_after(after):
        node = after.graph.call_function(target, args, kwargs)
    fake_args, fake_kwargs = map_arg((args, kwargs), lambda source: source.meta["val"])
    with detect_fake_mode(fake_args), enable_python_dispatcher():  # type: ignore[union-attr]
        node.meta["val"] = target(*fake_args, **fake_kwargs)
    return node
