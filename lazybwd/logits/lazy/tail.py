"""The nodes of Dynamo's graph that run in eager after the body, and what they take from it."""

import contextlib
from collections.abc import Iterable, Sequence

import torch
from torch.fx import GraphModule, Node, map_arg

from lazybwd._torch.dynamo import frame
from lazybwd._torch.dynamo.probe import autocast_states, example, grad_modes, plain_spec, shares_memory
from lazybwd._torch.dynamo.settings import Settings
from lazybwd._torch.eager import thread_state
from lazybwd._torch.fx.symbols import expression, symbols_in
from lazybwd.core.signature import Autocast
from lazybwd.core.values import Expr, Value, Values
from lazybwd.graph.operators import SAME_VALUES, kind_of
from lazybwd.graph.specs import SymbolTable, spec_of
from lazybwd.logits.analysis import writes
from lazybwd.logits.analysis.examples import has_history, is_an_assignment, is_simple, is_tensor, name_of
from lazybwd.logits.recording.terms import Unsupported

ByNode = dict[Node, Value]


Modes = dict[Node, tuple[bool, Autocast]]


def modes_in(module: GraphModule, settings: Settings) -> Modes:
    """Each node's grad mode and autocast state. A node without a history needs no grad mode, even in inference mode."""
    autocast, is_enabled = autocast_states(module, settings.autocast), grad_modes(module, settings.grad_enabled)
    results = {node: node.all_input_nodes[0] if is_an_assignment(node) else node for node in module.graph.nodes}
    return {node: (is_enabled[node] and has_history(result), autocast[node]) for node, result in results.items()}


class Part:
    """Some nodes, each of which runs in the grad mode and the autocast state that it had in the graph."""

    def __init__(self, nodes: Iterable[Node], modes: Modes) -> None:
        self._calls = [(node, *modes[node]) for node in sorted(nodes)]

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
                if is_tensor(operand) and writes.is_written_from(user, operand):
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
