"""How many bytes lazy logits may own, so that a step stays under stock's peak. It is an estimate from the graph."""

from typing import NamedTuple

from torch.fx import GraphModule

from lazybwd._torch.dynamo import frame, probe
from lazybwd._torch.dynamo.probe import example
from lazybwd._torch.fx.shapes import hint
from lazybwd.cut.joint_graph import ancestors
from lazybwd.logits.finding import Logits
from lazybwd.loss_head.steps import is_tensor


class Room(NamedTuple):
    has_a_tangent: bool
    """Whether stock holds a gradient of the logits beside them, be it of zeros."""
    other_gradients: int
    """The bytes that stock's backward allocates only after it has freed that."""

    @staticmethod
    def of(logits: Logits, module: GraphModule) -> "Room":
        others = [each for each in frame.outputs_of(module) if is_tensor(each) and each is not logits.node]
        has_a_tangent = probe.has_history(logits.linear.node) and any(map(probe.has_history, others))
        trained = [each for each in module.graph.find_nodes(op="placeholder") if is_tensor(each)]
        trained = [each for each in trained if example(each).requires_grad]
        own = ancestors([logits.linear.weight]).intersection(trained)
        if not own.isdisjoint(ancestors([logits.linear.hidden])):  # For a tied weight, stock holds two gradients.
            return Room(has_a_tangent, 0)
        sizes = (hint(example(each).numel() * example(each).element_size()) for each in trained if each not in own)
        return Room(has_a_tangent, sum(size or 0 for size in sizes))

    def beside(self, logits: int) -> int:
        """For logits of so many bytes."""
        return logits + self.has_a_tangent * max(0, logits - self.other_gradients)
