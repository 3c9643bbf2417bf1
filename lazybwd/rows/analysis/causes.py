"""Names the operator that keeps a graph's rows alive, for the report."""

from collections.abc import Iterator
from typing import Any

from torch.fx import Node

from lazybwd._torch.fx.nodes import named_with_its_line, source_of
from lazybwd.rows.analysis import formulas, streams
from lazybwd.rows.analysis.formulas import Atom, Axis, Formula, Join
from lazybwd.rows.analysis.layout import Layout, has_rows, own_set, wide_matmuls
from lazybwd.rows.analysis.liveness import Liveness
from lazybwd.rows.analysis.table import call_of

RETURNED = "it returns every row"
_LEAST_SHARE = 0.1
"""If less of the work than this runs on every row, no cause is worth telling."""


def why_dense(liveness: Liveness, layout: Layout) -> str | None:
    """Why a matmul takes every row, or every row of each sequence that it takes. The nearest to the loss is told of."""
    facts = liveness.facts
    work = wide_matmuls(liveness)
    work = {node: work[node] for node in work if has_rows(node) and (node in facts.in_backward) == facts.at_hand}
    markers = {node: _unresolved(own_set(liveness, layout.needs, node), facts.shape(node)[0]) for node in work}
    rows = {node: facts.usual(facts.shape(node)[0]) for node, marker in markers.items() if marker}
    if not rows or sum(map(work.__getitem__, rows)) < _LEAST_SHARE * sum(work.values()):
        return None
    dense = [node for node in rows if rows[node] == max(rows.values())]
    if facts.at_hand:
        return _from_the_tangents(liveness, dense[0], markers[dense[0]])
    return _from_the_results(liveness, layout, dense[-1], markers[dense[-1]])


def _unresolved(formula: Formula, rows: Any) -> Atom | None:
    """A marker for the runs of a matmul's rows that the set takes all together, if there are any."""
    runs = {rows, *(axis.stride for atom in formulas.atoms(formula) for axis in atom.axes if axis.dim == 0)} - {1}
    markers = (Atom(None, (Axis(0, 1, run),)) for run in sorted(runs, key=str))
    return next((marker for marker in markers if _spans(formula, marker)), None)


def _spans(formula: Formula, marker: Atom) -> bool:
    """Whether a part of the set is the same all along the marker's axes."""

    def overlaps(axis: Axis, other: Axis) -> bool:
        pairs = (axis, other), (other, axis)
        apart = any(formulas.quotient(a.stride, formulas.product([b.stride, b.size])) is not None for a, b in pairs)
        return axis.dim == other.dim and not apart

    def axes(term: Formula) -> Iterator[Axis]:
        return (axis for atom in formulas.atoms(term) for axis in atom.axes)

    terms = formula.terms if isinstance(formula, Join) and not formula.is_and else [formula]
    return any(not any(overlaps(axis, other) for axis in axes(term) for other in marker.axes) for term in terms)


def _from_the_results(liveness: Liveness, layout: Layout, start: Node, marker: Any) -> str:
    """Follows the readers that need every row, for as long as they work row by row."""
    edges = {(source, reader): down for source, reader, down, _ in streams.edges_of(liveness, _keeps_rows(liveness))}
    queue, markers, culprits = [start], {start: marker}, list[Node]()
    for node in queue:
        for reader in (part for user in node.users for part in (user, *(p for p in user.users if call_of(p) is user))):
            reads = liveness.reads(reader, layout.needs[reader]) if reader not in markers else ()
            if not any(source is node and _spans(formula, markers[node]) for source, formula in reads):
                continue
            if reader.op == "output":
                return RETURNED
            moved = (node, reader) in edges and streams.through(markers[node], edges[node, reader])
            if moved and reader not in liveness.facts.in_backward:
                markers[reader] = moved
                queue.append(reader)
            else:
                culprits.append(reader)
    if culprits:
        return f"{_named(min(culprits))} reads every row"
    return f"{_named(queue[-1])} might make a NaN of rows that are skipped"


def _from_the_tangents(liveness: Liveness, node: Node, marker: Any) -> str | None:
    edges = {(source, reader): up for source, reader, _, up in streams.edges_of(liveness, _keeps_rows(liveness))}
    while True:
        for source in sorted(liveness.facts.in_backward.intersection(call_of(node).all_input_nodes)):
            moved = (source, node) in edges and streams.through(marker, edges[source, node])
            if moved and _spans(liveness.nonzero[source], moved):
                node, marker = source, moved
                break
        else:
            return f"the backward of {_named(node)} gives every row a gradient" if node.op != "placeholder" else None


def _keeps_rows(liveness: Liveness) -> Any:
    """A matmul mixes the rows of its second factor, as attention by hand mixes its keys."""
    return lambda node, place: not (liveness.rules[node].result and place == 1)


def _named(node: Node) -> str:
    return named_with_its_line(call_of(node), source_of(call_of(node)))
