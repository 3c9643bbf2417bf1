"""Splits a region at its heads' inputs. The body is compiled once, and each forward decides what its logits will be."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch.fx import GraphModule, Node

from lazybwd._torch.dynamo import frame
from lazybwd._torch.dynamo.probe import autocast_states, example, tensors_in
from lazybwd._torch.dynamo.settings import Settings
from lazybwd._torch.eager import engine, hooks, lazy_tensor, thread_state
from lazybwd.core.activity import EventKind
from lazybwd.core.records import RegionRecord
from lazybwd.core.values import Value, Values
from lazybwd.graph.walks import ancestors
from lazybwd.logits.analysis.examples import has_history, is_exposed, is_tensor
from lazybwd.logits.analysis.finding import Logits, Room
from lazybwd.logits.chunked import chunks
from lazybwd.logits.lazy.layer import Layer
from lazybwd.logits.lazy.shortcut import LongWay, with_a_shortcut
from lazybwd.logits.lazy.tail import ByNode, Operands, Part


class _Head(NamedTuple):
    layer: Layer
    product: Node
    finishing: Part
    logits: Node
    sources: list[Node]
    """The inputs and the values of the body that the logits' gradient goes to."""
    long_way: LongWay | None


def operands_of(module: GraphModule, found: Sequence[Logits]) -> Operands:
    """May raise Unsupported."""
    losses = {logits.reducing[-1] for logits in found if logits.reducing}
    nodes = {node for logits in found for node in (*logits.chain, *logits.reducing, *logits.after_the_loss)}
    return Operands(module, nodes, losses, [example(logits.linear.node).shape for logits in found])


class Split:
    def __init__(self, module: GraphModule, found: Sequence[Logits], settings: Settings, record: RegionRecord) -> None:
        self._module, self._found, self._in_a_pool = module, found, settings.cudagraphs
        self.device = example(found[0].node).device
        self._operands = operands_of(module, found)
        self._autocast = autocast_states(module, settings.autocast)
        self._views = Part(self._operands.repeated, self._autocast)
        after = {node for logits in found for node in logits.after_the_loss}
        self._after = Part(after, self._autocast)
        self._moved = after.union(*(logits.chain for logits in found))
        self._heads = [self._head(logits, record) for logits in found]
        self.costs = [head.layer.cost for head in self._heads]

        returned = frame.outputs_of(module)
        self._moved_outputs = [(i, node) for i, node in enumerate(returned) if node in self._moved]
        self._count, self.outputs = len(returned), [None if node in self._moved else node for node in returned]
        """The body's outputs. A head's input takes the place of its logits, and so their name in the report."""
        taken = sorted(node for node in self._operands.taken if node.op != "placeholder")
        for node in sorted(taken, key=has_history)[::-1]:
            self._make_an_output(node)
        self._places = [(node, self.outputs.index(node)) for node in taken]
        losses = {head.long_way.loss for head in self._heads if head.long_way}
        self._losses = [(index, node) for index, node in enumerate(returned) if node in losses]

    def _make_an_output(self, node: Node) -> None:
        if node not in self.outputs:
            free = [i for i, moved in self._moved_outputs if self.outputs[i] is None and node in ancestors([moved])]
            if free:
                self.outputs[free[0]] = node
            else:
                self.outputs.append(node)

    @property
    def body(self) -> set[Node]:
        """A loss's nodes stay, to be rewritten. So does a node whose sizes are used, until the compiler drops it."""
        own = {node for logits in self._found if logits.head for node in logits.head.path.nodes}
        nodes = set(self._module.graph.nodes)
        for node in sorted((self._moved | self._operands.repeated) - own, reverse=True):
            if not any(user in nodes and user.op != "output" for user in node.users):
                nodes.remove(node)
        return nodes

    @property
    def private_outputs(self) -> tuple[int, ...]:
        """The body's outputs that the user cannot reach."""
        return tuple(place for node, place in self._places if not is_exposed(node))

    @property
    def idle_inputs(self) -> list[int]:
        """The inputs that may get their gradients only from the logits."""
        graph = self._module.graph
        behind = ancestors(filter(has_history, self._moved), set(filter(_passes_no_gradient, graph.nodes)))
        return [index for index, node in enumerate(graph.find_nodes(op="placeholder")) if node in behind]

    def _is_exposed(self, node: Node) -> bool:
        """The next step takes over all that lies in the pool of CUDA graphs."""
        return is_tensor(node) and (self._in_a_pool or is_exposed(node))

    def _head(self, logits: Logits, record: RegionRecord) -> _Head:
        linear, finishing, way = logits.linear, Part(logits.finishing, self._autocast), None
        layer = Layer(logits, linear.exposed(self._in_a_pool), Room.of(logits, self._module), record)
        if logits.reducing:
            alias, *nodes = logits.reducing
            operands = {operand for node in (*logits.finishing, *nodes) for operand in node.all_input_nodes}
            exposure = {node: self._is_exposed(node) for node in operands - {*logits.chain, *logits.reducing}}
            reducing = Part(nodes, self._autocast)
            on_taken = functools.partial(record.activity.note, EventKind.LONG_WAY, layer.cost)
            way = LongWay(linear.node, finishing, logits.node, alias, reducing, nodes[-1], exposure, on_taken)
        between = ancestors([logits.node], self._operands.taken)
        sources = self._operands.taken.intersection(operand for node in between for operand in node.all_input_nodes)
        return _Head(layer, linear.node, finishing, logits.node, sorted(filter(is_tensor, sources)), way)

    def around(self, body: Callable[..., Values]) -> Callable[..., list[Value]]:
        """What runs the whole region."""

        def run(*inputs: Value) -> list[Value]:
            values, shapes = self._operands.read(inputs)
            are_lazy = [head.layer.choose(shape, values) for head, shape in zip(self._heads, shapes)]
            with chunks.requesting_logits(n for n, is_lazy in enumerate(are_lazy) if not is_lazy) as products:
                results = body(*inputs)
            values.update((node, results[place]) for node, place in self._places)
            self._views.run(values)
            for number, head in enumerate(self._heads):
                _run_head(head, are_lazy[number], products.pop(number, None), values)
            self._after.run(values)
            outputs = list(results[: self._count])
            for index, node in (*self._moved_outputs, *self._losses):
                outputs[index] = values[node]
            return outputs

        return run


def _run_head(head: _Head, is_lazy: bool, product: torch.Tensor | None, values: ByNode) -> None:
    layer, way = head.layer, head.long_way
    factors = layer.factors(values)
    if is_lazy:
        values[head.product] = layer.lazy(factors)
        with lazy_tensor.recording():
            head.finishing.run(values)
    else:
        values[head.product] = layer.plain(factors, product)
        head.finishing.run(values)
        values[head.logits] = layer.of_the_usual_type(values[head.logits])
    if (logits := values[head.logits]).grad_fn is None or thread_state.is_on_fake_tensors():
        return
    _call_hooks_as_eager_would(logits, [values[node] for node in head.sources if values[node].requires_grad])
    if way:
        values[way.loss] = with_a_shortcut(way, values[way.loss], logits, factors, layer.exposed, values)


def _call_hooks_as_eager_would(logits: torch.Tensor, sources: Sequence[torch.Tensor]) -> None:
    """The body is one node, so the engine visits the logits for the gradient of any of its inputs."""
    edge, source_tests = engine.edge_of(logits), list(map(hooks.is_reached_for, sources))

    def is_reached() -> bool:
        edges = None if engine.all_grads_are_needed() else engine.requested_edges()
        return edges is None or edge in edges or any(test() for test in source_tests)

    hooks.quiet_unless(is_reached, logits)


def _passes_no_gradient(node: Node) -> bool:
    tensors = tensors_in(example(node))
    return bool(tensors) and not any(tensor.requires_grad for tensor in tensors)
