"""Chooses the values that are packed, and the sets of rows that they share.

A value may be packed on any set that holds its own rows. Each stream gets two sets: that of the matmul nearest to the
loss, which is often much the smaller, and one for all its other values. The choice needs no batch.
"""

import functools
import math
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from lazybwd._torch.eager import thread_state
from lazybwd._torch.fx.nodes import argument, aten
from lazybwd.core.values import Expr
from lazybwd.graph import operators
from lazybwd.graph.specs import spec
from lazybwd.rows import program
from lazybwd.rows.analysis import formulas, streams
from lazybwd.rows.analysis.finiteness import Finiteness, risky_operands
from lazybwd.rows.analysis.formulas import EVERY, NOTHING, Atom, Block, Formula
from lazybwd.rows.analysis.links import Broadcast
from lazybwd.rows.analysis.liveness import Liveness, Needs
from lazybwd.rows.analysis.streams import Place, Rows
from lazybwd.rows.analysis.table import Packs, Rule

LEAST_WIDTH = 32
"""A narrower matmul is bound by memory, so copying its rows costs what skipping them saves."""


class RowSet(NamedTuple):
    rows: Block
    share: float
    """The part of the graph's work that runs on these rows."""
    example: Node
    """One of its values."""


class Layout(NamedTuple):
    sets: list[RowSet]
    packed: dict[Node, Place]
    """The operators that run on packed rows. None of them is a view."""
    sums: dict[Node, list[tuple[int, Place]]]
    """The matmuls and sums over the rows, each with the positions of the arguments that it takes packed."""
    needs: Needs
    wider: dict[int, int]
    """For the number of a stream's narrower set, that of its other set."""


def layout_of(liveness: Liveness) -> Layout:
    in_full: set[Node] = set()
    while True:
        layout = _Choice(liveness, liveness.needed(in_full)).layout()
        if not (unsafe := Finiteness(liveness, layout.needs, layout.packed, layout.wider).unsafe() - in_full):
            return layout
        in_full |= unsafe


def own_set(liveness: Liveness, needs: Needs, node: Node) -> Formula:
    """A gradient is zero outside its set. Any other value is not needed there."""
    return liveness.nonzero[node] if node in liveness.facts.in_backward else needs[node]


def wide_matmuls(liveness: Liveness) -> dict[Node, int]:
    """Each with its number of products, at the usual sizes."""
    found = {node: sizes for node in liveness.rules if len(sizes := _matmul_sizes(liveness, node)) == 3}
    return {
        node: math.prod(sizes) for node, sizes in found.items() if sorted(sizes)[1] >= LEAST_WIDTH <= min(sizes[1:])
    }


def has_rows(matmul: Any) -> bool:
    """One with a transposed first factor makes a weight's gradient."""
    return spec(matmul.args[-2]).stride[0] != 1


def _matmul_sizes(liveness: Liveness, node: Node) -> list[int]:
    facts = liveness.facts
    if not operators.is_matmul(node):
        return []
    return list(map(facts.usual, (*facts.shape(node), facts.shape(node.args[-2])[-1])))


def _all_work(liveness: Liveness) -> int:
    facts = liveness.facts
    work = sum(math.prod(sizes) for node in liveness.rules if (sizes := _matmul_sizes(liveness, node)))
    for attention in {found.call: found for found in liveness.kernels.attention.values()}.values():
        sizes = [*attention.shape, facts.shape(attention.query.source)[-1]]
        work += (5 if attention.is_backward else 2) * math.prod(map(facts.usual, sizes))
    for node in facts.graph.nodes:
        is_backward = node.target is aten.convolution_backward.default
        if (is_backward or node.target is aten.convolution.default) and (
            result := facts.shape(node.args[0] if is_backward else node)
        ):
            work += (1 + is_backward) * math.prod(
                map(facts.usual, (*result, *facts.shape(argument(node, "weight"))[1:]))
            )
    return work


class _Choice:
    def __init__(self, liveness: Liveness, needs: Needs) -> None:
        self._liveness, self._facts, self._needs, self._work = liveness, liveness.facts, needs, wide_matmuls(liveness)
        self._is_always_full = functools.cache(self._find_if_always_full)
        seeds = [seed for seed in self._seeds() if self._own_rows(seed[0], Rows(0, seed[1])) != EVERY]
        edges = streams.edges_of(liveness, lambda node, _: node.target not in (aten.bmm.default, aten.baddbmm.default))
        self._rows = streams.streams(seeds, edges, in_order=True)
        own = {node: self._own_rows(node, rows) for node, rows in self._rows.items()}
        self._unions: dict[int, Formula] = {}
        """For each stream, the rows of all its matmuls. A value with more rows than those stays as it is."""
        for node in (node for node, _ in seeds if own[node] != EVERY):
            stream = self._rows[node].stream
            self._unions[stream] = formulas.either(self._unions.get(stream, NOTHING), own[node])
        within = (
            node
            for node in sorted(own)
            if formulas.implies(own[node], self._unions.get(self._rows[node].stream, NOTHING))
        )
        self._own = {node: own[node] for node in within}
        self._nearest: dict[int, Formula] = {}
        """For each stream, the rows of its matmul nearest to the loss."""
        for node, _ in seeds:
            if node in self._own:
                self._nearest.setdefault(self._rows[node].stream, self._own[node])

    def _seeds(self) -> Iterator[tuple[Node, Atom]]:
        """The nearest to the loss come first."""
        gradients = [node for node in self._work if node in self._facts.in_backward]
        others = [node for node in reversed(self._work) if node not in self._facts.in_backward]
        for node in [*gradients, *others] if self._facts.at_hand else [*others, *gradients]:
            if has_rows(node):
                yield node, formulas.over(None, self._facts.shape(node), [0])
            for factor, dim in zip(node.args[-2:], (1, 0)):
                if factor in self._facts.in_backward:
                    yield factor, formulas.over(None, self._facts.shape(factor), [dim])  # type: ignore[misc]

    def _own_rows(self, node: Node, rows: Rows) -> Formula:
        shape = self._facts.shape(node)
        if not (rows.marker.axes and rows.are_whole_dims(shape)):
            return EVERY
        own = rows.with_any(own_set(self._liveness, self._needs, node), shape)
        return EVERY if own == EVERY or self._is_always_full(own, rows.count) else own

    def _find_if_always_full(self, rows: Formula, count: Expr) -> bool:
        """Slices may add up to every row in a way that their formula does not show."""
        if formulas.facts_of(rows) or not (block := formulas.whole(rows, (count,))):
            return False
        text, _, sizes = program.program_for([block])
        with thread_state.as_at_the_top():
            return bool(program.run(text, [], list(map(self._facts.usual, sizes)), torch.device("cpu"))[0].all())

    def layout(self) -> Layout:
        rules, never = self._liveness.rules, self._liveness.never_packed
        packed = [node for node in self._own if node in rules and node not in never]
        packed = [node for node in packed if _can_pack(rules[node], self._rows[node].marker)]
        sums = {node: found for node in rules if node not in packed and (found := self._summed_operands(node))}
        keys = self._keys(packed)
        work = Counter[tuple[int, bool]]()
        for node in self._work.keys() & {*packed, *sums}:
            work[keys[node.args[sums[node][0][0]] if node in sums else node]] += self._work[node]  # type: ignore[index]
        sets, numbers, total = list[RowSet](), dict[tuple[int, bool], int](), _all_work(self._liveness)
        for key in sorted(work):
            (stream, is_narrow), example = key, next(node for node in keys if keys[node] == key)
            rows = (self._nearest if is_narrow else self._unions)[stream]
            if block := formulas.whole(rows, (self._rows[example].count,)):
                numbers[key] = len(sets)
                sets.append(RowSet(block, work[key] / total, example))
        places = {node: Place(numbers[key], self._rows[node].dims) for node, key in keys.items() if key in numbers}
        taken = {
            node: [(position, Place(places[operand].number, dims)) for position, dims in found]
            for node, found in sums.items()
            if (operand := node.args[found[0][0]]) in places
        }
        wider = {numbers[s, True]: numbers[s, False] for s, _ in numbers if {(s, True), (s, False)} <= numbers.keys()}
        return Layout(sets, {node: places[node] for node in packed if node in places}, taken, self._needs, wider)

    def _keys(self, packed: Collection[Node]) -> dict[Node, tuple[int, bool]]:
        """Each value's stream, and whether it lies within the stream's narrower set."""
        streams_of = {node: self._rows[node].stream for node in self._own}
        narrow = {n for n, own in self._own.items() if formulas.implies(own, self._nearest[streams_of[n]])}
        # In the rows that only the wider set has, such an operator would meet zeros, and might divide by them.
        partial = narrow - self._facts.in_backward
        merged = {
            streams_of[node]
            for node in packed
            if node not in narrow and partial.intersection(_risky_bases(self._liveness, node))
        }
        return {node: (stream, node in narrow and stream not in merged) for node, stream in streams_of.items()}

    def _summed_operands(self, node: Any) -> list[tuple[int, tuple[int, ...]]]:
        """If the node sums over a gradient's rows, the positions and row dimensions of that and any other operand."""
        rule, last = self._liveness.rules[node], len(node.args) - 1
        if operators.is_matmul(node) and rule.packs is Packs.AS_IT_IS:
            factors: list[tuple[int, tuple[int, ...]]] = [(last - 1, (1,)), (last, (0,))]
            for found in factors, factors[::-1]:
                position, dims = found[0]
                if self._is_a_packed_gradient(node.args[position]) and self._rows[node.args[position]].dims == dims:
                    return found
        elif node.target in (aten.sum.dim_IntList, aten.sum.default) and self._is_a_packed_gradient(node.args[0]):
            dims = self._rows[node.args[0]].dims
            if all(rule.links[0].dims[dim] is None for dim in dims):
                return [(0, dims)]
        return []

    def _is_a_packed_gradient(self, node: Node) -> bool:
        return node in self._own and node in self._facts.in_backward


def _can_pack(rule: Rule, marker: Atom) -> bool:
    """An operand may lack the rows only if it is repeated along them, or is the other factor of a matmul."""
    if rule.packs is not Packs.AS_IT_IS or len({link.source for link in rule.links}) != len(set(rule.links)):
        return False
    if rule.result:  # Neither factor has rows that take up both dimensions of the product.
        return len(marker.axes) == 1
    return all(isinstance(link, Broadcast) or formulas.moved(marker, link.backwards) for link in rule.links)


def _risky_bases(liveness: Liveness, node: Node) -> Iterator[Node]:
    """The node's risky operands, past any views."""
    for source in risky_operands(node):
        while (rule := liveness.rules.get(source)) and rule.is_a_view:
            source = rule.links[0].source
        yield source
