"""Splits a region at its heads' inputs. The body is compiled once, and each forward decides what its logits will be."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch.fx import GraphModule, Node

from lazybwd._torch.dynamo import frame
from lazybwd._torch.dynamo.probe import example, tensors_in
from lazybwd._torch.eager import engine, hooks, lazy_tensor, thread_state
from lazybwd.compiler.region_graph import Captured
from lazybwd.core.values import Value, Values
from lazybwd.graph.walks import ancestors
from lazybwd.logits.analysis.examples import has_history, is_exposed, is_tensor
from lazybwd.logits.analysis.finding import Logits
from lazybwd.logits.analysis.layers import Linear
from lazybwd.logits.analysis.room import Room
from lazybwd.logits.chunked import chunks
from lazybwd.logits.lazy.layer import Counting, Layer
from lazybwd.logits.lazy.long_way import Route, with_both_ways
from lazybwd.logits.lazy.recipe import Factors
from lazybwd.logits.lazy.tail import ByNode, Operands, Part, modes_in
from lazybwd.logits.reducing.heads import Head, Passes


class _Product(NamedTuple):
    node: Node
    layer: Layer
    shows_its_chunks: bool
    """Whether the body passes over its chunks for a loss, and adds no bias to them but the layer's own."""


class _Returned(NamedTuple):
    """Logits that the user gets."""

    node: Node
    product: _Product
    finishing: Part | None
    """The way there from the layers, unless it runs with the reductions."""
    sources: list[Node]
    """The inputs and the values of the body that their gradient goes to."""
    route: Route | None


def operands_of(module: GraphModule, found: Sequence[Logits]) -> Operands:
    """May raise Unsupported."""
    losses = {logits.reducing[-1] for logits in found if logits.reducing}
    products = [linear.node for logits in found for linear in logits.flow.linears]
    nodes = {node for logits in found for node in (*logits.nodes, *logits.reducing, *logits.after_the_loss)}
    lazy_inputs = {node for logits in found for node in logits.flow.inputs}
    return Operands(module, nodes | {*products}, losses | lazy_inputs, [example(node).shape for node in products])


class Split:
    def __init__(self, module: GraphModule, found: Sequence[Logits], captured: Captured) -> None:
        self._module, self._found, self._captured = module, found, captured
        self.device = example(next(iter(found[0].flow.lazy))).device
        self._operands, self._modes = operands_of(module, found), modes_in(module, captured.settings)
        self._views = Part(self._operands.repeated, self._modes)
        products = {linear.node: self._product(linear, logits) for logits in found for linear in logits.flow.linears}
        self._products = list(products.values())
        self.costs = [product.layer.head.cost for product in self._products]
        self.numbers = {logits.head: [*products].index(logits.head.linear.node) for logits in found if logits.head}
        """For `chunks.requesting`."""
        with_layers = [logits for logits in found if logits.flow.linears]
        self._returned = [
            self._returned_at(node, logits, products[logits.flow.linears[0].node])
            for logits in with_layers
            for node in dict.fromkeys(logits.flow.outputs.values())
        ]
        after = {node for logits in found for node in logits.after_the_loss}
        self._moved = after.union(products, *(logits.nodes for logits in found))
        self._rest = Part(
            after.union(*(logits.nodes for logits in found if not _is_finished_first(logits))), self._modes
        )

        returned = frame.outputs_of(module)
        lazy_inputs = {node for logits in found for node in logits.flow.inputs}
        self.lazy_inputs = [
            i for i, node in enumerate(module.graph.find_nodes(op="placeholder")) if node in lazy_inputs
        ]
        outside = self._moved | lazy_inputs
        self._moved_outputs = [(i, node) for i, node in enumerate(returned) if node in outside]
        self._count, self.outputs = len(returned), [None if node in outside else node for node in returned]
        """The body's outputs. A head's input takes the place of its logits, and so their name in the report."""
        taken = sorted(node for node in self._operands.taken if node.op != "placeholder")
        for node in sorted(taken, key=has_history)[::-1]:
            self._make_an_output(node)
        self._places = [(node, self.outputs.index(node)) for node in taken]
        losses = {logits.route.loss for logits in self._returned if logits.route}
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
        own = {node for logits in self._found if logits.head for node in logits.head.sources}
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
        return is_tensor(node) and (self._captured.settings.cudagraphs or is_exposed(node))

    def _product(self, linear: Linear, logits: Logits) -> _Product:
        _, _, _, settings, options, record, _ = self._captured
        place, outputs = logits.flow.linears.index(linear), list(logits.flow.outputs)
        cost = linear.cost(has_history(linear.node), has_loss=logits.has_loss, is_returned=bool(outputs) and not place)
        head = Head(logits.names[place], settings, options, record, cost)
        counting = Counting(f"output {outputs[0]}" if outputs and not place else None, not (place or logits.head))
        layer = Layer(
            linear, head, linear.exposed(settings.cudagraphs), Room.of(linear, logits, self._module), counting
        )
        has_its_own_bias = logits.head is not None and len(logits.head.biases) == bool(linear.bias)
        return _Product(linear.node, layer, has_its_own_bias)

    def _returned_at(self, node: Node, logits: Logits, product: _Product) -> _Returned:
        finishing, route = Part(logits.nodes, self._modes) if _is_finished_first(logits) else None, None
        if finishing and logits.reducing:
            alias, *nodes = logits.reducing
            operands = {operand for user in (*logits.nodes, *nodes) for operand in user.all_input_nodes}
            own = {product.node, *logits.nodes, *logits.reducing}
            exposure = {operand: self._is_exposed(operand) for operand in operands - own}
            on_taken = functools.partial(product.layer.on_whole, None, None)
            route = Route(product.node, finishing, node, alias, Part(nodes, self._modes), nodes[-1], exposure, on_taken)
        between = ancestors([node], self._operands.taken)
        sources = self._operands.taken.intersection(operand for user in between for operand in user.all_input_nodes)
        return _Returned(node, product, finishing, sorted(filter(is_tensor, sources)), route)

    def around(self, body: Callable[..., Values]) -> Callable[..., list[Value]]:
        """What runs the whole region."""
        first = [logits for logits in self._returned if logits.finishing]
        last = [logits for logits in self._returned if not logits.finishing]

        def run(*inputs: Value) -> list[Value]:
            values, shapes = self._operands.read(inputs)
            turns = {product.node: _Turn(product, shape, values) for product, shape in zip(self._products, shapes)}
            with chunks.requesting(dict(enumerate(map(_Turn.request, turns.values())))):
                results = body(*inputs)
            for node, place in self._places:
                values[node] = results[place]
            self._views.run(values)
            factors = {node: turn.finish(values) for node, turn in turns.items()}
            for logits in first:
                _finish(logits, turns[logits.product.node].is_lazy, factors[logits.product.node], values)
            self._rest.run(values)
            for logits in last:
                _call_hooks_as_eager_would(logits, values)
            outputs = list(results[: self._count])
            for index, node in (*self._moved_outputs, *self._losses):
                outputs[index] = values[node]
            return outputs

        return run


def _is_finished_first(logits: Logits) -> bool:
    """Whether the one output of its layers can be computed before all else, as a loss in the body needs."""
    flow = logits.flow
    return len({*flow.outputs.values()}) == 1 and not flow.inputs and (bool(logits.head) or not logits.has_loss)


class _Turn:
    """One forward of one layer."""

    def __init__(self, product: _Product, shape: tuple[int, ...], values: ByNode) -> None:
        self._product, self._whole = product, list[torch.Tensor]()
        self._passes: Passes | None = product.layer.head.new_forward() if product.layer.choose(shape, values) else None
        self.is_lazy = self._passes is not None

    def request(self) -> chunks.Request:
        if self._passes is None:
            return chunks.Request(on_whole=self._whole.append)
        return chunks.Request(on_chunk=self._passes.begin() if self._product.shows_its_chunks else None)

    def finish(self, values: ByNode) -> Factors:
        """Adds the logits to `values`."""
        node, layer = self._product.node, self._product.layer
        factors, whole = layer.factors(values), self._whole.pop() if self._whole else None
        values[node] = layer.lazy(factors, self._passes) if self._passes else layer.plain(factors, whole)
        return factors


def _finish(logits: _Returned, is_lazy: bool, factors: Factors, values: ByNode) -> None:
    node, layer, route = logits.node, logits.product.layer, logits.route
    assert logits.finishing
    logits.finishing.run(values)
    if not is_lazy:
        values[node] = layer.of_the_usual_type(values[node])
    with lazy_tensor.unrecorded():
        if _call_hooks_as_eager_would(logits, values) and route:
            values[route.loss] = with_both_ways(route, values[route.loss], values[node], factors, layer.exposed, values)


def _call_hooks_as_eager_would(returned: _Returned, values: ByNode) -> bool:
    """The body is one node, so the engine visits the logits for the gradient of any of its inputs.

    Returns whether they have a real history.
    """
    logits = values[returned.node]
    if not isinstance(logits, torch.Tensor) or logits.grad_fn is None or thread_state.is_on_fake_tensors():
        return False
    sources = [values[node] for node in returned.sources if values[node].requires_grad]
    edge, source_tests = engine.edge_of(logits), list(map(hooks.is_reached_for, sources))

    def is_reached() -> bool:
        edges = None if engine.all_grads_are_needed() else engine.requested_edges()
        return edges is None or edge in edges or any(test() for test in source_tests)

    hooks.quiet_unless(is_reached, logits)
    return True


def _passes_no_gradient(node: Node) -> bool:
    tensors = tensors_in(example(node))
    return bool(tensors) and not any(tensor.requires_grad for tensor in tensors)
