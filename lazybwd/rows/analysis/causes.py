"""Names the operator that keeps a graph's rows alive, for the report."""

import re
from collections.abc import Iterable
from typing import Any

from torch.fx import Node

from lazybwd._torch.fx.nodes import source_of
from lazybwd.rows.analysis import formulas, streams
from lazybwd.rows.analysis.formulas import EVERY, Formula
from lazybwd.rows.analysis.layout import Layout, has_rows, wide_matmuls
from lazybwd.rows.analysis.liveness import Liveness
from lazybwd.rows.analysis.table import call_of

RETURNED = "it returns every row"
_FRAME = re.compile(r'File "(.+)", line (\d+)')
_LEAST_SHARE = 0.1
"""If less of the work than this runs on every row, no cause is worth telling."""


def why_dense(liveness: Liveness, layout: Layout) -> str | None:
    """Why the matmul nearest to the loss that runs on all its rows does so. None if there is no such matmul."""
    facts = liveness.facts
    work = {node: n for node, n in wide_matmuls(liveness).items() if (node in facts.in_backward) == facts.at_hand}
    dense = [node for node in work if node not in layout.packed and node not in layout.sums]
    if not dense or sum(map(work.__getitem__, dense)) < _LEAST_SHARE * sum(work.values()):
        return None
    rows = {node: facts.usual(facts.shape(node)[0]) for node in dense if has_rows(node)}
    if not (dense := [node for node in rows if rows[node] == max(rows.values())]):
        return None
    if facts.at_hand:
        return _from_the_tangents(liveness, dense[0])
    return _from_the_results(liveness, layout, dense[-1])


def _from_the_results(liveness: Liveness, layout: Layout, start: Node) -> str | None:
    """Follows the readers that need every row, for as long as they work row by row."""
    edges: dict[tuple[Node, Node], list[formulas.Move]] = {
        (source, reader): down for source, reader, down, _ in streams.edges_of(liveness, lambda *_: True)
    }
    marker: Any = formulas.over(None, liveness.facts.shape(start), [0])
    node = start

    def order(reader: Node) -> tuple[bool, bool, Node]:
        return reader.op != "output", reader in liveness.facts.in_backward, reader

    while True:
        readers = (
            part
            for user in sorted(node.users, key=order)
            for part in (user, *(p for p in user.users if call_of(p) is user))
        )
        for reader in readers:
            read = [formula for source, formula in liveness.reads(reader, layout.needs[reader]) if source is node]
            if _spans(read, marker):
                break
        else:
            return f"{_named(node)} might make a NaN of rows that are skipped"
        if reader.op == "output":
            return RETURNED
        marker = streams.through(marker, edges[node, reader]) if (node, reader) in edges else None
        if not marker:
            return f"{_named(reader)} reads every row"
        node = reader


def _from_the_tangents(liveness: Liveness, start: Node) -> str | None:
    edges = {(source, reader): up for source, reader, _, up in streams.edges_of(liveness, lambda *_: True)}
    node, marker = start, formulas.over(None, liveness.facts.shape(start), [0])
    while True:
        for source in liveness.facts.in_backward.intersection(call_of(node).all_input_nodes):
            moved = (source, node) in edges and streams.through(marker, edges[source, node])
            if moved and _spans([liveness.nonzero[source]], moved):
                node, marker = source, moved
                break
        else:
            return f"the backward of {_named(node)} gives every row a gradient" if node.op != "placeholder" else None


def _spans(sets: Iterable[Formula], marker: formulas.Atom) -> bool:
    """Whether one of the sets has a part of every row."""
    dims = formulas.dims_of(marker)
    return any(formulas.some(found, formulas.dims_of(found) - dims) == EVERY for found in sets)


def _named(node: Node) -> str:
    name, trace = source_of(call_of(node))
    frames = _FRAME.findall(trace)
    return f"{name} at {frames[-1][0]}:{frames[-1][1]}" if frames else name
