"""How much memory lazy logits may own, so that a step stays under stock's peak.

Stock's backward begins with the activations, the logits, their gradient and the weight's. It ends with the logits and
every gradient. Lazy logits hold the weight's copy until then, and beside their values if they are read after an update.
"""

from typing import NamedTuple

from torch.fx import GraphModule, Node

from lazybwd._torch.dynamo import frame
from lazybwd._torch.dynamo.probe import example
from lazybwd.graph.operators import Kind, kind_of
from lazybwd.graph.walks import ancestors
from lazybwd.logits.analysis.examples import elements, has_history, is_tensor
from lazybwd.logits.analysis.finding import Logits
from lazybwd.logits.analysis.layers import TOO_SMALL, Linear, are_too_small


class Room(NamedTuple):
    """It is an estimate from the graph."""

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
    def of(linear: Linear, logits: Logits, module: GraphModule) -> "Room":
        if not logits.flow.outputs:  # Nobody can read them later, and the copy is freed when the backward begins.
            return Room(has_history(linear.node), has_a_spare_gradient=True)
        graph = module.graph
        others = [node for node in frame.outputs_of(module) if is_tensor(node) and node not in logits.flow.lazy]
        if not (has_history(linear.node) and any(map(has_history, others))):
            return Room()
        inputs = filter(is_tensor, graph.find_nodes(op="placeholder"))
        trained = {node for node in inputs if example(node).requires_grad}
        own = trained & ancestors([linear.weight])
        is_tied = not own.isdisjoint(ancestors([linear.hidden]))
        is_spare = bool(own) and (not logits.has_loss or (bool(logits.head) and is_tied))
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


def why_not_lazy(linear: Linear, room: Room, rows: int, classes: int, is_accumulating: bool = False) -> str | None:
    """Why logits of these sizes are computed at once."""
    value = example(linear.node)
    if are_too_small(rows * classes, value):
        return TOO_SMALL
    if (rows + classes) * linear.width * value.itemsize > room.beside(rows * classes * value.itemsize, is_accumulating):
        return "a copy of its weight would take more memory than stock does"
    return None
