"""Runs the recorder over Dynamo's graph, to find all that becomes of each wide layer's result and of lazy inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.fx import GraphModule, Node, map_arg

from lazybwd._torch.dynamo import frame
from lazybwd._torch.dynamo.probe import example, plain_spec, shares_memory, switches_a_mode, tensors_in
from lazybwd._torch.fx.nodes import callee, name_in_python
from lazybwd.core.values import Value
from lazybwd.graph.operators import COPIES, is_in_place, kind_of, operator_spelled
from lazybwd.logits.analysis.examples import has_history, is_size, is_tensor, with_its_line
from lazybwd.logits.analysis.layers import Linear
from lazybwd.logits.recording import reductions, steps
from lazybwd.logits.recording.calls import Call
from lazybwd.logits.recording.reductions import Reduction
from lazybwd.logits.recording.terms import Operand, Product, Recorded, Unsupported, View, Width


@dataclass(eq=False)
class Flow:
    """Some logits, with all the others that they are joined with."""

    linears: list[Linear] = field(default_factory=list)
    inputs: list[Node] = field(default_factory=list)
    """The lazy logits that the graph is given."""
    lazy: dict[Node, steps.Result] = field(default_factory=dict)
    reductions: dict[Node, Reduction] = field(default_factory=dict)
    refusals: dict[Node, str] = field(default_factory=dict)
    """Why each of these nodes needs whole logits."""

    @property
    def outputs(self) -> dict[int, Node]:
        returned = enumerate(frame.outputs_of(next(iter(self.lazy)).graph.owning_module))  # type: ignore[arg-type]
        return {index: node for index, node in returned if isinstance(node, Node) and node in self.lazy}

    def absorb(self, other: "Flow") -> None:
        self.linears, self.inputs = self.linears + other.linears, self.inputs + other.inputs
        self.lazy, self.reductions = self.lazy | other.lazy, self.reductions | other.reductions
        self.refusals |= other.refusals

    def check(self) -> None:
        """Raises Unsupported unless all of it can be recorded."""
        for linear in self.linears:
            linear.check()
        if self.refusals:
            raise Unsupported(self.refusals[min(self.refusals)])


class _GraphHost:
    """A value is a node, and rows are told apart only by identity."""

    def example(self, value: Value) -> Value:
        return example(value) if isinstance(value, Node) else value

    def operand(self, operand: Operand, beside: Recorded) -> Operand:
        if is_tensor(operand.value) and plain_spec(operand.value) is None:
            raise Unsupported("takes a tensor subclass")
        return operand

    def viewed(self, rows: Any, view: View) -> Sequence[Any]:
        return [object() for _ in view.dims]

    def detached(self, value: Value) -> Value:
        return value


def flows_in(module: GraphModule, lazy_inputs: Mapping[Node, tuple[int, Width]]) -> list[Flow]:
    """Each lazy input comes with the dimension and the number of its classes."""
    flows: dict[Node, Flow] = {}
    for node in module.graph.nodes:
        joined = list(dict.fromkeys(flows[source] for source in node.all_input_nodes if source in flows))
        if joined and node.op != "output" and not is_size(node):
            first, *others = joined
            for other in others:
                first.absorb(other)
                flows |= dict.fromkeys(other.lazy, first)
            try:
                _follow(first, node)
            except Unsupported as reason:
                first.refusals[node] = f"{with_its_line(node)} {str(reason) or 'needs its logits whole'}"
            flows |= {node: first} if node in first.lazy else {}
        if linear := Linear.of(node):
            start = _start(node, example(node).dim() - 1, linear.fixed_classes, bool(linear.bias))
            flows[node] = Flow([linear], lazy={node: start})
        elif node in lazy_inputs:
            flows[node] = Flow(inputs=[node], lazy={node: _start(node, *lazy_inputs[node], False)})
    return list(dict.fromkeys(flows.values()))


def _start(node: Node, dim: int, width: Width, has_bias: bool) -> Recorded:
    value = example(node)
    return Recorded.like(
        value, Product(node, object(), value.dtype, width, has_bias, has_history(node) or None), dim, width
    )


def _follow(flow: Flow, node: Node) -> None:
    args, kwargs = map_arg((node.args, node.kwargs), lambda source: flow.lazy.get(source, source))  # type: ignore[misc,arg-type,return-value]
    function, results = callee(node), tensors_in(example(node))
    name = name_in_python(function)
    if name == "getattr":
        name, args = str(args[1]), args[:1]
    if name == "getitem" and isinstance(args[0], list) and isinstance(args[1], int):  # One part of a split.
        flow.lazy[node] = args[0][args[1]]
        return
    source = next(source for source in node.all_input_nodes if source in flow.lazy)
    if not results or any(isinstance(flow.lazy.get(other), list) for other in node.all_input_nodes):
        raise Unsupported("")
    if any(plain_spec(other) is None for other in node.all_input_nodes if is_tensor(other)):
        raise Unsupported("takes a tensor subclass")
    if results[0].device != example(source).device:
        raise Unsupported("moves its logits to another device")
    if is_in_place(node):
        _check_nothing_sees_the_write(flow, node)
    call = Call(function, operator_spelled(name), args, kwargs, _GraphHost())
    if reductions.is_known(call):
        flow.reductions[node] = reductions.record(call, results[0].dtype)
    elif steps.is_known(call):
        flow.lazy[node] = steps.record(call, example(node))
    else:
        raise Unsupported("")


def _check_nothing_sees_the_write(flow: Flow, node: Node) -> None:
    """Then it is as good as an operator that returns new memory."""
    while (source := node.all_input_nodes[0]) in flow.lazy and source.op != "placeholder":
        is_alone = [user for user in source.users if not is_size(user)] == [node]
        if not is_alone or any(switches_a_mode(other) for other in node.graph.nodes if source < other < node):
            break
        if not any(
            shares_memory(example(source), example(other)) for other in source.all_input_nodes if is_tensor(other)
        ):
            return
        if not (is_in_place(source) or kind_of(source) in COPIES):
            break
        node = source
    raise Unsupported("changes its logits in place")
