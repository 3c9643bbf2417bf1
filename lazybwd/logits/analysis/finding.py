"""Finds the logits that a region returns, the nodes that must run after its body, and the room for lazy ones.

Stock's backward begins with the activations, the logits, their gradient and the weight's. It ends with the logits and
every gradient. Lazy logits hold the weight's copy until then, and beside their values if they are read after an update.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.fx import GraphModule, Node

from lazybwd._torch.dynamo import frame
from lazybwd._torch.dynamo.probe import example, plain_spec, shares_memory, tensors_in, works_on_streams
from lazybwd._torch.eager import engine
from lazybwd._torch.fx.nodes import pytorch_name
from lazybwd._torch.fx.symbols import hint
from lazybwd.graph.operators import SAME_VALUES, SCALINGS, VIEWS, Kind, kind_of, operator_of
from lazybwd.graph.walks import ancestors, descendants
from lazybwd.logits.analysis import examples, layers
from lazybwd.logits.analysis.examples import Unsupported, elements, has_history, is_simple, is_size, is_tensor, name_of
from lazybwd.logits.analysis.layers import Linear, from_a_linear
from lazybwd.logits.analysis.matching import Head
from lazybwd.logits.chunked.kernel import CAPS


@dataclass(frozen=True, eq=False)
class Logits:
    output: int
    linear: Linear
    finishing: list[Node]
    """The views, casts, scales and caps between the layer and the output."""
    head: Head | None
    """None unless a loss in the region reduces the logits."""

    @property
    def chain(self) -> list[Node]:
        return [self.linear.node, *self.finishing]

    @property
    def node(self) -> Node:
        return self.chain[-1]

    @property
    def reducing(self) -> list[Node]:
        """The nodes from the output's last alias to the loss. Empty unless the loss's gradient passes the output."""
        if not (self.head and has_history(self.node)):
            return []
        path, edge = self.head.path.nodes, engine.edge_of(example(self.node))
        same = [index for index, node in enumerate(path) if engine.edge_of(example(node)) == edge]
        return [*path[same[-1] :], self.head.loss, *self.head.summing] if same else []

    @property
    def after_the_loss(self) -> set[Node]:
        """A backward may have to go from the loss to the logits, so nothing that uses the loss stays in the body."""
        return descendants(self.head.result.users) if self.head and self.reducing else set()


def candidates(module: GraphModule, heads: Sequence[Head], ends_in_a_break: bool) -> list[Logits]:
    """The outputs that are a wide layer's logits, whether or not they can be lazy."""
    found, by_layer = list[Logits](), {head.linear.node: head for head in heads}
    factor = layers.CLASSES_PER_FEATURE_AT_A_BREAK if ends_in_a_break else layers.CLASSES_PER_FEATURE_WITHOUT_A_LOSS
    for index, node in enumerate(frame.outputs_of(module)):
        if reached := from_a_linear(node):
            linear, finishing = reached
            logits = Logits(index, linear, finishing, by_layer.get(linear.node))
            is_a_head = logits.head or linear.classes > factor * linear.width
            if is_a_head and 2 * elements(node) >= elements(linear.node) and _are_still_logits(logits):
                found.append(logits)
    return found


def _are_still_logits(logits: Logits) -> bool:
    """A soft cap is followed by a scale. A `tanh` or `sigmoid` without a scale makes an image or a probability."""
    classes, is_capped = logits.linear.classes, False
    for source, node in zip(logits.chain, logits.finishing):
        kind, value = kind_of(node), example(node)
        if kind in SCALINGS or kind is Kind.SUM:
            is_known = all(elements(other) <= classes for other in examples.other_tensors(node, source))
            is_capped = False
        elif operator_of(node) in CAPS or pytorch_name(node) == "log_softmax":
            is_known = is_capped = True
        else:
            is_known = kind in SAME_VALUES or pytorch_name(node) == "detach"
            is_known = is_known and (kind not in VIEWS or shares_memory(example(source), value))
        if not (is_known and node.args.count(source) == 1 and value.is_floating_point()) or "out" in node.kwargs:
            return False
        if value.device != example(source).device:
            return False
    return bool(logits.head) or not is_capped


def check_can_be_lazy(logits: Logits, module: GraphModule, heads: Sequence[Head]) -> None:
    """May raise Unsupported."""
    linear = logits.linear
    spec = plain_spec(linear.node)
    if spec is None or not spec.dtype.is_floating_point or spec.dense_order() != list(range(len(spec.size))):
        raise Unsupported("its logits are complex, transposed or of a subclass, or under a torch.func transform")
    linear.check()
    if any(works_on_streams(node) or node.target is torch.autograd.grad for node in module.graph.nodes):
        raise Unsupported("the region works on streams, or calls autograd.grad")
    sources = {*logits.chain, *(logits.head.path.nodes if logits.head else ())}
    own = sources | {logits.head.loss} if logits.head else sources
    for user in sorted(user for node in sources for user in node.users):
        if user not in own and user.op != "output" and not is_size(user):
            raise Unsupported(f"its logits also go into {name_of(user)}")
    if sum(isinstance(output, Node) and output in sources for output in frame.outputs_of(module)) > 1:
        raise Unsupported("its logits are returned more than once")
    rows = hint(example(linear.node).numel() // example(linear.node).shape[-1]) or 0
    for node in sorted(logits.after_the_loss):
        is_another_heads = any(node is head.loss or node in head.summing for head in heads)
        sizes = [hint(tensor.numel()) or 0 for tensor in tensors_in(example(node))]
        is_small = all(size <= max(rows, linear.classes) for size in sizes)
        if is_another_heads or not (is_small and is_simple(node)):
            raise Unsupported(f"its loss goes on into {name_of(node)}")


class Room(NamedTuple):
    """How many bytes lazy logits may own, so that a step stays under stock's peak. It is an estimate from the graph."""

    has_a_tangent: bool = False
    """Whether stock holds a gradient of the logits, even if it is all zeros."""
    weights: tuple[Node, ...] = ()
    """The trained inputs behind the layer's weight."""
    has_a_spare_gradient: bool = False
    """Whether stock holds one gradient of the weight more than lazybwd: a second for a tied weight, or zeros."""
    other_gradients: int = 0
    activations: float = 0
    """Bytes per byte of logits."""

    @staticmethod
    def of(logits: Logits, module: GraphModule) -> "Room":
        linear, graph = logits.linear, module.graph
        others = [node for node in frame.outputs_of(module) if is_tensor(node) and node is not logits.node]
        if not (has_history(linear.node) and any(map(has_history, others))):
            return Room()
        inputs = filter(is_tensor, graph.find_nodes(op="placeholder"))
        trained = {node for node in inputs if example(node).requires_grad}
        own = trained & ancestors([linear.weight])
        is_spare = bool(own) and not (logits.head and own.isdisjoint(ancestors([linear.hidden])))
        # Stock saves at least as many bytes as the matmuls' results take.
        products = [node for node in graph.nodes if kind_of(node) is Kind.MATMUL and has_history(node)]
        activations = sum(map(_bytes, products)) / max(1, _bytes(linear.node)) - 1
        return Room(True, tuple(own), is_spare, sum(map(_bytes, trained - own)), activations)

    def beside(self, logits: int, is_accumulating: bool) -> float:
        """The room beside `logits` bytes. A copy of over twice that size would take about as long as the matmul."""
        if not self.has_a_tangent:
            return logits
        if self.has_a_spare_gradient or is_accumulating:
            return 2 * logits
        spare = max(0, logits * (1 + self.activations) - self.other_gradients)
        return min(2 * logits, spare if self.weights else logits + spare)


def _bytes(node: Node) -> int:
    return elements(node) * example(node).element_size()
