"""Tells which flows are logits, and which of their nodes must run after the region's body."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.fx import GraphModule, Node

from lazybwd._torch.dynamo.probe import example, plain_spec, tensors_in, works_on_streams
from lazybwd._torch.eager import engine
from lazybwd._torch.fx.nodes import pytorch_name
from lazybwd._torch.fx.symbols import hint
from lazybwd.graph.walks import ancestors, descendants
from lazybwd.logits.analysis import layers
from lazybwd.logits.analysis.examples import elements, has_history, is_an_assignment, is_simple, with_its_line
from lazybwd.logits.analysis.flows import Flow
from lazybwd.logits.analysis.matching import Head
from lazybwd.logits.recording import formulas, terms
from lazybwd.logits.recording.terms import Operand, Recorded, Role, Step, Unsupported

_LOSSES = ("cross_entropy", "nll_loss", "kl_div", "log_softmax", "logsumexp")
_CASTS = ("round", "widen")


def layers_with_a_loss(module: GraphModule) -> set[Node]:
    """The wide layers behind a loss or a softmax, whether or not the way there can be recorded."""
    losses = (node for node in module.graph.nodes if pytorch_name(node) in _LOSSES)
    found = (layers.linear_behind(source) for node in losses for source in node.all_input_nodes)
    return {linear.node for linear in found if linear}


def has_a_softmax(flow: Flow) -> bool:
    """Without one, a wide layer that is reduced is more likely a pooling, which stock fuses well."""
    steps = (step for reduction in flow.reductions.values() for step in terms.terms_in(reduction.source.term))
    return any(isinstance(step, Step) and step.name in ("softmax", "log_softmax", "exp") for step in steps)


def returns_logits(flow: Flow, ends_in_a_break: bool) -> bool:
    """For a flow without a loss."""
    factor = layers.CLASSES_PER_FEATURE_AT_A_BREAK if ends_in_a_break else layers.CLASSES_PER_FEATURE_WITHOUT_A_LOSS
    if not flow.outputs or any(linear.classes <= factor * linear.width for linear in flow.linears):
        return False
    is_large = any(
        2 * elements(node) >= elements(flow.linears[0].node)
        for node in flow.outputs.values()
        if isinstance(flow.lazy[node], Recorded)
    )
    return is_large and all(_are_still_logits(flow.lazy[node]) for node in flow.outputs.values())


def _are_still_logits(recorded: object) -> bool:
    """A soft cap is followed by a scale. A `tanh` or `sigmoid` without a scale makes an image or a probability."""
    if not isinstance(recorded, Recorded):
        return False
    every = terms.terms_in(recorded.term)
    names = [step.name for step in every if isinstance(step, Step) and step.name not in _CASTS]
    if any(isinstance(leaf, Operand) and leaf.role is Role.BY_ROW for leaf in every):
        return False
    return all(name in (*formulas.AFFINE, *formulas.CAPS) for name in names) and not (
        names and names[-1] in formulas.CAPS
    )


@dataclass(frozen=True, eq=False)
class Logits:
    """A flow whose logits are lazy. They are computed, or reduced, in eager after the body."""

    flow: Flow
    names: Sequence[str]
    """Of its layers' weights."""
    head: Head | None
    """If the body reduces them."""

    @property
    def has_loss(self) -> bool:
        return bool(self.flow.reductions)

    @property
    def nodes(self) -> list[Node]:
        """All that is done to the layers' results and to the lazy inputs after the body, up to the reductions."""
        flow = self.flow
        every = (
            ancestors(flow.outputs.values()).intersection(flow.lazy) if self.head else {*flow.lazy, *flow.reductions}
        )
        return sorted(every - {*flow.inputs, *(linear.node for linear in flow.linears)})

    @property
    def reducing(self) -> list[Node]:
        """The nodes from the output's last alias to the head's loss. Empty unless its gradient passes the output."""
        if not (self.head and has_history(node := next(iter(self.flow.outputs.values())))):
            return []
        path, edge = list(self.head.path), engine.edge_of(example(node))
        same = [index for index, node in enumerate(path) if engine.edge_of(example(node)) == edge]
        return [*path[same[-1] :], self.head.loss, *self.head.summing] if same else []

    @property
    def after_the_loss(self) -> set[Node]:
        """A backward may have to go from the loss to the logits, so nothing that uses the loss stays in the body."""
        if self.head:
            return descendants(self.head.result.users) if self.reducing else set()
        return descendants(self.flow.reductions) - {*self.flow.lazy, *self.flow.reductions}

    def check(self, module: GraphModule, heads: Sequence[Head]) -> None:
        """Raises Unsupported unless its nodes can run after the body."""
        flow = self.flow
        for linear in flow.linears:
            if (spec := plain_spec(linear.node)) is None or spec.dense_order() != list(range(len(spec.size))):
                raise Unsupported("its logits are transposed")
        if any(works_on_streams(node) or node.target is torch.autograd.grad for node in module.graph.nodes):
            raise Unsupported("the region works on streams, or calls autograd.grad")
        for_the_body = {node for head in heads for node in head.sources}
        after = self.after_the_loss
        for node in sorted(after if self.head else after | flow.reductions.keys()):
            writes_its_own = is_an_assignment(node) and node.all_input_nodes[0] in after | flow.reductions.keys()
            if node in for_the_body or not (writes_its_own or self.is_light(node)):
                raise Unsupported(f"its loss goes on into {with_its_line(node)}")

    def is_light(self, node: Node) -> bool:
        """Whether eager runs the node about as fast as compiled code would."""
        flow = self.flow
        starts = [flow.lazy[start] for start in (*flow.inputs, *(linear.node for linear in flow.linears))]
        sides = [side for start in starts if isinstance(start, Recorded) for side in _rows_and_classes(start)]
        most = max(*sides, *(size for reduction in flow.reductions for size in _sizes(reduction)))
        return is_simple(node) and all(size <= most for size in _sizes(node))


def _rows_and_classes(recorded: Recorded) -> tuple[int, int]:
    classes, every = hint(recorded.shape[recorded.dim]) or 1, torch.Size(hint(size) or 0 for size in recorded.shape)
    return every.numel() // classes, classes


def _sizes(node: Node) -> list[int]:
    return [hint(tensor.numel()) or 0 for tensor in tensors_in(example(node))]
