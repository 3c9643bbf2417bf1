"""How many bytes lazy logits may own, so that a step stays under stock's peak. It is an estimate from the graph.

Stock's backward begins with the activations, the logits, their gradient and the weight's. It ends with the logits and
every gradient. Lazy logits hold the weight's copy until then, and beside their values if they are read after an update.
"""

from typing import NamedTuple

from torch.fx import GraphModule, Node

from lazybwd._torch.dynamo import frame
from lazybwd._torch.dynamo.probe import example
from lazybwd.graph.kinds import Kind, kind_of
from lazybwd.graph.walks import ancestors
from lazybwd.logits.analysis.examples import elements, has_history, is_tensor
from lazybwd.logits.analysis.finding import Logits


class Room(NamedTuple):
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
