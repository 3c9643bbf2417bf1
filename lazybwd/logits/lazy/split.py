"""Splits a region at its heads' inputs, and runs in eager the nodes that follow its body.

The body is compiled once, and each forward decides what its logits will be.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch.fx import GraphModule, Node, map_arg

from lazybwd._torch.dynamo import frame
from lazybwd._torch.dynamo.probe import autocast_states, example, plain_spec, shares_memory, tensors_in
from lazybwd._torch.dynamo.settings import Settings
from lazybwd._torch.eager import engine, hooks, lazy_tensor, thread_state
from lazybwd._torch.fx.symbols import expression, symbols_in
from lazybwd.core.activity import EventKind
from lazybwd.core.records import RegionRecord
from lazybwd.core.signature import Autocast
from lazybwd.core.values import Expr, Value, Values
from lazybwd.graph.operators import SAME_VALUES, kind_of
from lazybwd.graph.specs import SymbolTable, spec_of
from lazybwd.graph.walks import ancestors
from lazybwd.logits.analysis import steps
from lazybwd.logits.analysis.examples import Unsupported, has_history, is_exposed, is_simple, is_tensor, name_of
from lazybwd.logits.analysis.finding import Logits, Room
from lazybwd.logits.chunked import chunks
from lazybwd.logits.lazy.layer import Layer
from lazybwd.logits.lazy.shortcut import LongWay, with_a_shortcut

ByNode = dict[Node, Value]


class Part:
    """Some nodes, each of which runs in the grad mode and the autocast state that it had in the graph."""

    def __init__(self, nodes: Iterable[Node], autocast: dict[Node, Autocast]) -> None:
        self._calls = [(node, has_history(node), autocast[node]) for node in sorted(nodes)]

    def run(self, values: ByNode, *, with_history: bool = True) -> None:
        """Adds the nodes' results to `values`."""
        current = thread_state.autocast_state() if self._calls else ()
        for node, had_history, autocast in self._calls:
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)  # type: ignore[misc]
            switch = contextlib.nullcontext() if autocast == current else thread_state.autocast_set_to(autocast)
            with switch, torch.set_grad_enabled(had_history and with_history):
                if node.op == "call_method":
                    values[node] = getattr(args[0], node.target)(*args[1:], **kwargs)  # type: ignore[arg-type]
                else:
                    values[node] = node.target(*args, **kwargs)  # type: ignore[operator]


class Operands:
    """All that some nodes take from the rest of the graph. Constructing it may raise Unsupported."""

    def __init__(self, module: GraphModule, nodes: set[Node], own: set[Node], shapes: Sequence[torch.Size]) -> None:
        """`own` are operands that nothing but these nodes uses. `shapes` are wanted before the body runs."""
        self._inputs, self._outputs = module.graph.find_nodes(op="placeholder"), frame.outputs_of(module)
        specs = [plain_spec(node) if is_tensor(node) else spec_of(example(node)) for node in self._inputs]
        self._symbols, self._sizes = SymbolTable(specs), dict[Node, Expr]()
        self.repeated: set[Node] = set()
        """Views and numbers, which are computed again after the body. As its outputs, views would be aliases."""
        self.taken: set[Node] = set(own)
        """The inputs and the values of the body."""
        stack = sorted(nodes)
        for user in stack:
            for operand in set(user.all_input_nodes) - nodes - own:
                if is_tensor(operand) and steps.is_written_from(user, operand):
                    raise Unsupported(f"an input of its {name_of(user)} may be changed in place")
                if operand not in self.repeated and self._is_repeated(operand):
                    self.repeated.add(operand)
                    stack.append(operand)
        self._places = [(node, self._inputs.index(node)) for node in self.taken if node.op == "placeholder"]
        wanted = [list(map(expression, shape)) for shape in shapes]
        if not symbols_in(size for shape in wanted for size in shape) <= set(self._symbols.symbols):
            raise Unsupported("its size depends on data")
        self._evaluate = self._symbols.evaluator([list(self._sizes.values()), wanted])

    def _is_repeated(self, node: Node) -> bool:
        """Whether the operand is computed again after the body. If not, this notes where its value comes from."""
        value = example(node)
        if node.op == "placeholder" or (is_tensor(node) and not self._is_a_view(node)):
            if is_tensor(node) and plain_spec(node) is None:
                raise Unsupported("it works on a tensor subclass, or under a torch.func transform")
            self.taken.add(node)
            return False
        if isinstance(value, (int, torch.SymInt, torch.Size)):
            sizes = list(map(expression, value if isinstance(value, torch.Size) else [value]))
            if symbols_in(sizes) <= set(self._symbols.symbols):
                self._sizes[node] = sizes if isinstance(value, torch.Size) else sizes[0]
                return False
        if not is_simple(node):
            raise Unsupported(f"it takes the result of {name_of(node)}")
        return True

    def _is_a_view(self, node: Node) -> bool:
        """An output does not count as a view, since a gradient must pass through what the user may have hooked."""
        tensors = list(filter(is_tensor, node.all_input_nodes))
        if node in self._outputs or kind_of(node) not in SAME_VALUES or tensors != list(node.args[:1]):
            return False
        return shares_memory(example(node), example(tensors[0]))

    def read(self, inputs: Values) -> tuple[ByNode, Sequence[tuple[int, ...]]]:
        """The operands that are known before the body runs, and the wanted shapes."""
        sizes, shapes = self._evaluate(self._symbols.read(inputs))
        return {node: inputs[place] for node, place in self._places} | dict(zip(self._sizes, sizes)), shapes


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
