"""Finds a graph's padding: the rows that a mask hides from every query, in each attention that they feed."""

from collections.abc import Iterator
from typing import NamedTuple

from torch.fx import Node

from lazybwd._torch.fx.nodes import aten
from lazybwd.graph import operators
from lazybwd.rows.analysis import formulas, streams
from lazybwd.rows.analysis.formulas import EVERY, Atom, Block, Formula, negated
from lazybwd.rows.analysis.links import Window
from lazybwd.rows.analysis.liveness import Liveness
from lazybwd.rows.analysis.streams import Rows


class _Keys(NamedTuple):
    """A value on the way from a linear layer to the scores of attention."""

    node: Node
    marker: Atom
    """Where it has the keys."""
    shown: Formula
    """The keys that some query may see."""


def shown_rows(liveness: Liveness) -> dict[Node, Formula]:
    """For each value that may have padding, exactly the elements that are not padding."""
    facts, layers = liveness.facts, [layer for keys in _attended(liveness) for layer in _layers_behind(liveness, keys)]
    edges = [*streams.edges_of(liveness, lambda node, place: not (liveness.rules[node].result and place == 1))]
    for node, attention in liveness.kernels.attention.items():
        if node.args[1] == 0 and not attention.is_backward:
            query = attention.query
            edges.append((query.source, node, [query.forwards, query.backwards], [query.forwards, query.backwards]))
    edges = [edge for edge in edges if edge[1] not in facts.in_backward]
    found = streams.streams(
        [(layer.node, formulas.over(None, facts.shape(layer.node), [0])) for layer in layers], edges
    )
    by_stream: dict[int, list[Formula]] = {}
    for node, _, keys in layers:
        if node in found and found[node].dims == (0,):
            of_rows = found[node].with_any(keys, facts.shape(node))
            by_stream.setdefault(found[node].stream, []).append(of_rows if facts.depends_on_a_batch(of_rows) else EVERY)
    shown: Formula | None
    result: dict[Node, Formula] = {}
    for node in facts.graph.nodes:
        rule = liveness.rules.get(node)
        if (rows := found.get(node)) and (
            shown := _placed(formulas.either(*by_stream.get(rows.stream, [EVERY])), rows)
        ):
            result[node] = shown
        elif rule and not rows and not rule.result and node not in facts.in_backward:
            # A slice of the rows has its part of the padding. One row that is picked, as for pooling, has none.
            for link in (link for link in rule.links if link.source in result):
                is_a_slice = isinstance(link, Window) and link.takes_a_slice and len(link.dims) == link.rank
                if (
                    shown := link.down(result[link.source])
                    if is_a_slice
                    else formulas.moved(result[link.source], link.forwards)
                ):
                    result.setdefault(node, shown)
    return {node: shown for node, shown in result.items() if shown != EVERY}


def _placed(shown: Formula, rows: Rows) -> Atom | None:
    block: Block | None = formulas.whole(shown, (rows.count,))
    return Atom(formulas.array("any", block, (), ()), rows.marker.axes) if block and shown != EVERY else None


def _attended(liveness: Liveness) -> Iterator[_Keys]:
    facts = liveness.facts
    for node, attention in liveness.kernels.attention.items():
        if node.args[1] == 0 and not attention.is_backward:
            keys = attention.keys[0]
            shown = keys.up(negated(attention.scores.least))
            yield _Keys(keys.source, formulas.over(None, facts.shape(keys.source), [2]), shown)
    for scores, _, _, dim in liveness.softmaxes:
        shape = facts.shape(scores)
        if len(shape) > 2 and dim == len(shape) - 1 and scores not in facts.in_backward:
            shown = formulas.some(negated(liveness.masks.scores(scores).least), frozenset([dim - 1]))
            yield _Keys(scores, formulas.over(None, shape, [dim]), shown)


def _layers_behind(liveness: Liveness, start: _Keys) -> Iterator[_Keys]:
    """The nearest linear layers whose rows are those keys."""
    stack, seen = [start], {start.node}
    for node, marker, shown in stack:
        rule = liveness.rules.get(node)
        if not (rule and marker.axes):
            continue
        if operators.is_matmul(node) and node.target not in (aten.bmm.default, aten.baddbmm.default):
            yield from [_Keys(node, marker, shown)] if formulas.dims_of(marker) == {0} else []
            continue
        if rule.result:
            marker, shown = formulas.moved(marker, rule.result.forwards), rule.result.down(shown)
        for link in rule.links:
            moved = formulas.moved(marker, link.backwards)
            if moved and link.source not in seen and link.source not in liveness.facts.known:
                seen.add(link.source)
                stack.append(_Keys(link.source, moved, link.up(shown)))
