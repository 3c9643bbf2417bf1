"""The values of a graph that can be known before its work begins, such as masks and labels, and the tests of them."""

import math
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node, map_arg

from lazybwd._torch.fx import nodes
from lazybwd._torch.fx.symbols import evaluate, symbols_in
from lazybwd.core.values import Expr
from lazybwd.graph import operators
from lazybwd.graph.specs import ROW_HINT, ScalarSpec, TensorSpec, spec
from lazybwd.graph.walks import ancestors, descendants
from lazybwd.logits.chunked.chunks import PRIVATE_COPY
from lazybwd.rows import calls
from lazybwd.rows.analysis import formulas
from lazybwd.rows.analysis.formulas import Atom, Formula, Shape

_LIGHT = (PRIVATE_COPY, calls.FIND)


class Hint(NamedTuple):
    """What the joint graph has shown of a value. A backward graph has lost that, and tests a saved value by its hint.

    Only `is_ordinary` is relied on. The other fields choose which tests are worth their time.
    """

    is_from_the_batch: bool
    is_ordinary: bool
    """It is a matmul's result, in which no mask has put the least float."""
    zeros_along: tuple[int, ...] | None
    """If it may be zero in places that the analysis knows, the dimensions along which those places run."""


NO_MASK = Hint(False, False, None)


def hint_of(node: Node) -> Hint | None:
    return node.meta.get(ROW_HINT)


class Facts:
    def __init__(
        self,
        graph: Graph,
        sizes: Mapping[Expr, int],
        tangents: Collection[Node],
        batch: Collection[Node],
        at_hand: bool,
    ) -> None:
        """`sizes` has the symbols that are known beforehand, with their usual values. `batch` are the inputs that may
        be masks. `at_hand` says that the `tangents` are known beforehand too, as they are in a backward graph.
        """
        self.graph, self.sizes, self.tangents, self.at_hand = graph, sizes, tangents, at_hand
        self._shapes = {node: self._shape_of(node) for node in graph.nodes}
        self.in_backward = descendants(tangents, set(filter(self.is_a_size, graph.nodes)))
        self.known: set[Node] = set()
        """What light work gives from the inputs."""
        self.from_the_batch: set[Node] = set()
        """The part of `known` that no weight goes into."""
        self.tested: list[Node] = []
        """The facts that formulas refer to, by their numbers."""
        self._numbers: dict[Node, int] = {}
        self._first_alike: dict[Node, Node] = {}
        firsts: dict[Hashable, Node] = {}
        for node in graph.nodes:
            if not self._is_known(node):
                continue
            self.known.add(node)
            sources = [] if self.is_a_size(node) else node.all_input_nodes
            if (
                node in batch
                or node.target is calls.FIND
                or (node.op != "placeholder" and self.from_the_batch.issuperset(sources))
            ):
                self.from_the_batch.add(node)
            arguments = map_arg((node.args, node.kwargs), lambda source: self._first_alike.get(source, source))
            key = spec(node) if self.is_a_size(node) else (node.target, repr(arguments))
            self._first_alike[node] = firsts.setdefault(node if node.op == "placeholder" else key, node)
        matmuls = (self.shape(node) for node in graph.nodes if operators.is_matmul(node) and node not in self.known)
        self._most_rows = max((self.usual(shape[0]) for shape in matmuls if shape and len(shape) == 2), default=0)

    def _shape_of(self, node: Node) -> Shape | None:
        traced = spec(node)
        if not isinstance(traced, TensorSpec) or traced.dtype.is_complex or 0 in traced.size:
            return None
        return tuple(map(formulas.normal, traced.size)) if symbols_in(traced.size) <= self.sizes.keys() else None

    def _is_known(self, node: Node) -> bool:
        if node.op != "call_function":
            return node.op == "get_attr" or (node.op == "placeholder" and (self.at_hand or node not in self.tangents))
        if self.is_a_size(node):
            return True
        if node in self.in_backward or not self.known.issuperset(node.all_input_nodes):
            return False
        name = nodes.pytorch_name(node)
        is_heavy = operators.follows_autocast(node) or "attention" in name or name.startswith("inductor_")
        is_fixed = operators.rng_ops(node, {}) or nodes.mutates(node) or nodes.decides_a_size(node)
        return node.target in _LIGHT or (bool(name) and not (is_heavy or is_fixed))

    def is_a_size(self, node: Node) -> bool:
        traced = spec(node)
        return isinstance(traced, ScalarSpec) and traced.type is int and symbols_in([traced.expr]) <= self.sizes.keys()

    def shape(self, node: object) -> Any:
        """None unless the node is a real tensor with some elements, whose sizes are known beforehand."""
        return self._shapes.get(node) if isinstance(node, Node) else None

    def number(self, argument: object) -> Expr | None:
        """An integer argument, which may be a symbolic size."""
        if isinstance(argument, Node):
            return formulas.normal(spec(argument).expr) if self.is_a_size(argument) else None
        return argument if isinstance(argument, int) else None

    def usual(self, size: Expr) -> int:
        return int(evaluate(size, self.sizes))

    def is_small(self, node: Node) -> bool:
        """Whether it has at most one element for each row, as labels do and activations do not."""
        return self.are_few(self.shape(node))

    def are_few(self, shape: Shape) -> bool:
        return math.prod(map(self.usual, shape)) <= self._most_rows

    def numbers_of(self, facts: Iterable[Node]) -> tuple[int, ...]:
        """Each layer of a model may compute the same mask again. It gets the number of the first."""
        firsts = [self._first_alike[fact] for fact in facts]
        for fact in firsts:
            if self._numbers.setdefault(fact, len(self.tested)) == len(self.tested):
                self.tested.append(fact)
        return tuple(map(self._numbers.__getitem__, firsts))

    def depends_on_a_batch(self, formula: Formula) -> bool:
        """A causal mask does not."""
        behind = ancestors(
            map(self.tested.__getitem__, formulas.facts_of(formula)), through=lambda n: not self.is_a_size(n)
        )
        return any(node.op == "placeholder" and self.shape(node) for node in behind & self.from_the_batch)

    def test(self, fact: Node, step: str) -> Atom:
        shape = self.shape(fact)
        return formulas.over(formulas.array(step, None, self.numbers_of([fact])), shape, range(len(shape)))

    def nonzero(self, fact: Node, along: Iterable[int] | None = None) -> Atom:
        """Where the fact is not zero. With `along`, any element in the other dimensions counts for them all."""
        shape = self.shape(fact)
        kept = range(len(shape)) if along is None else sorted(along)
        others = [dim for dim, size in enumerate(shape) if dim not in kept and size != 1]
        return formulas.over(formulas.array("nonzero", None, self.numbers_of([fact]), others), shape, kept)


def is_float(node: Node) -> bool:
    return isinstance(spec(node), TensorSpec) and spec(node).dtype.is_floating_point


def constant_of(value: object) -> float | None:
    """The number that fills the whole value, if the graph says so."""
    if isinstance(value, Node) and nodes.pytorch_name(value) in ("full", "scalar_tensor"):
        number = value.args[value.target is nodes.aten.full.default]
        # Rounding to the tensor's own type may make a number zero, or infinite.
        is_plain = isinstance(number, (int, float))
        return torch.tensor(number, dtype=torch.float64).to(spec(value).dtype).item() if is_plain else None
    return value if isinstance(value, (int, float)) else None
