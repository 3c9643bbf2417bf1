"""The rules of the operators that are whole kernels: fused attention, and those of lazybwd's own.

None of them runs on packed rows, and all of them give finite results for rows of zeros.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch.fx import Node

from lazybwd._torch.fx.nodes import ATTENTION, KERNELS_WITH_A_FINITE_FALSE, argument, overload_of, pytorch_name
from lazybwd.graph import operators
from lazybwd.logits.chunked import chunks, counting, silent_writes
from lazybwd.rows import calls
from lazybwd.rows.analysis import formulas, links
from lazybwd.rows.analysis.facts import Facts
from lazybwd.rows.analysis.formulas import EVERY, NOTHING, Formula, both, negated
from lazybwd.rows.analysis.links import Link
from lazybwd.rows.analysis.masks import Masks, Scores
from lazybwd.rows.analysis.table import call_of, places_of

Nonzero = Callable[[Node], Formula]
Reads = Mapping[Any, Formula]
"""What a node reads of some operands. It reads all of the others."""
_QUERIES, _KEYS = 2, 3
_HEAD_ARGUMENTS, _HEAD_RESULTS = list(chunks.Job.__annotations__), list(chunks.Results.__annotations__)


class Attention(NamedTuple):
    """A call of fused attention or of its backward. Its scores have the dimensions batch, head, query and key."""

    call: Node
    shape: formulas.Shape
    query: Link
    keys: list[Link]
    """The keys and the values."""
    scores: Scores

    @staticmethod
    def of(node: Node, facts: Facts, masks: Masks) -> "Attention | None":
        call = call_of(node)
        if not overload_of(call) or pytorch_name(call) not in ATTENTION:
            return None
        query, *keys = (argument(call, name) for name in ("query", "key", "value"))
        bias = argument(call, "attn_mask") or argument(call, "attn_bias")
        shapes = [facts.shape(operand) for operand in (query, *keys)]
        if any(shape is None or len(shape) != 4 for shape in shapes) or (bias and facts.shape(bias) is None):
            return None
        shape, scores = (*shapes[0][:3], shapes[1][2]), Scores(ordinary=EVERY)
        if bias:
            is_finite = pytorch_name(call) in KERNELS_WITH_A_FINITE_FALSE
            scores = masks.scores_with_a_finite_false(bias) if is_finite else masks.scores(bias)
            scores = scores.through(links.broadcast(bias, facts.shape(bias), shape))

        def of_keys(source: Node) -> Link:
            shared = (dim if facts.shape(source)[dim] == shape[dim] else None for dim in range(2))
            return Link(source, (*shared, _KEYS, None), 4)

        return Attention(call, shape, Link(query, (0, 1, _QUERIES, None), 4), list(map(of_keys, keys)), scores)

    @property
    def is_backward(self) -> bool:
        return ATTENTION[pytorch_name(self.call)]

    def seen_by(self, rows: Formula) -> list[Formula]:
        """The keys and the values that those rows of the result are computed from."""
        queries, scores, length = self.query.down(rows), self.scores, self.shape[_KEYS]
        # Kernels differ in where they put the triangle if it is not square.
        is_causal = argument(self.call, "is_causal")
        if is_causal and self.shape[_QUERIES] != length:
            seen = both(queries, negated(scores.minus_infinity))
        elif is_causal and scores.least == NOTHING:
            if _QUERIES in formulas.dims_of(queries):
                queries = formulas.along(queries, _QUERIES, length, length, "earlier")
            seen = formulas.moved(queries, formulas.Permuted((0, 1, _KEYS, None)))
        else:
            square = formulas.array("triangle", formulas.Block(EVERY, (length, length)), ())
            allowed = formulas.over(square, self.shape, (_QUERIES, _KEYS)) if is_causal else EVERY
            hidden = scores._replace(ordinary=both(scores.ordinary, allowed)).hidden_along(_KEYS)
            seen = both(queries, allowed, negated(hidden))
        return [link.up(seen) for link in self.keys]

    def reads(self, rows: Formula) -> dict[Any, Formula]:
        found = {self.query.source: self.query.up(self.query.down(rows))}
        for link, seen in zip(self.keys, self.seen_by(rows)):
            found[link.source] = formulas.either(found.get(link.source, NOTHING), seen)
        return found


class Kernels:
    def __init__(self, facts: Facts, masks: Masks, nonzero: Nonzero) -> None:
        self._facts, self._masks, self._nonzero = facts, masks, nonzero
        parts = (node for node in facts.graph.nodes if node.op == "call_function" and call_of(node) is not node)
        self.attention = {node: found for node in parts if (found := Attention.of(node, facts, masks))}
        """By each part of the kernel's result."""

    def nonzero(self, node: Any) -> Formula | None:
        call = call_of(node)
        if (attention := self.attention.get(node)) and attention.is_backward and node.args[1] < 3:
            rows = self._nonzero(call.args[0])
            return [attention.query.up(attention.query.down(rows)), *attention.seen_by(rows)][node.args[1]]
        if call.target is chunks.HEAD and _HEAD_RESULTS[node.args[1]] == "for_hidden":
            return self._labelled(call) if self._facts.shape(node) else None
        if node.target is silent_writes.CHECK:
            return self._nonzero(node.args[0])
        if node.target is calls.REFUSE and (shape := self._facts.shape(node)):
            keep = node.args[1]
            return links.broadcast(keep, self._facts.shape(keep), shape).down(self._masks.truth(keep) or EVERY)
        return None

    def reads(self, node: Any, needed: Formula) -> Reads | None:
        """`needed` is what is read of the node itself. None for a node that has no rule here."""
        call = call_of(node)
        if attention := self.attention.get(node):
            if attention.is_backward:
                return self._read_by_a_backward(attention)
            return attention.reads(needed) if node.args[1] == 0 else None
        if call.target is chunks.HEAD and call is not node:
            job = dict(zip(_HEAD_ARGUMENTS, call.args))
            return None if job.get("fingerprinted", 0) & chunks.HIDDEN else {job["hidden"]: self._labelled(call)}
        if call.target is counting.CHOOSE and call is not node:
            return {call.args[0]: NOTHING}  # It only decides which ignored rows the head takes all the same.
        return None

    def _read_by_a_backward(self, attention: Attention) -> Reads | None:
        call = attention.call
        rows, result = self._nonzero(call.all_input_nodes[0]), argument(call, "out")
        forward = call_of(operators.base_of(result))
        same_run = [source for source in call.all_input_nodes if call_of(operators.base_of(source)) is forward]
        if argument(call, "logsumexp") not in same_run:
            return None  # Its saved sums would not fit other queries and keys, and the weights might overflow.
        found = dict.fromkeys(same_run, NOTHING) | attention.reads(rows)
        return found | {result: attention.query.up(attention.query.down(rows))}

    def _labelled(self, head: Node) -> Formula:
        job: Any = dict(zip(_HEAD_ARGUMENTS, head.args))
        if any(self._facts.shape(job[name]) is None for name in ("hidden", "rows", "weights")):
            return EVERY
        return places_of(self._facts, [job["rows"]], self._facts.shape(job["hidden"]), self._nonzero(job["weights"]))
