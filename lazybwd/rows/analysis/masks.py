"""What attention's masks hide. Only `False`, minus infinity and the least float hide a key."""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from lazybwd._torch.fx.nodes import argument, aten, pytorch_name
from lazybwd.graph import operators
from lazybwd.graph.specs import spec
from lazybwd.rows.analysis import formulas
from lazybwd.rows.analysis.facts import Facts, constant_of, hint_of, is_float
from lazybwd.rows.analysis.formulas import EVERY, NOTHING, ORDINARY, Formula, both, either, moved, negated
from lazybwd.rows.analysis.links import Link, Window
from lazybwd.rows.analysis.table import Rule

_LARGE = 1e4
"""A smaller factor or addend cannot make a score into a mask."""
_SCALINGS = {"add", "sub", "mul", "div", "neg", "tanh", "clamp", "clamp_min", "clamp_max"}


class Scores(NamedTuple):
    """Three sets of a tensor's elements. Each holds only elements that are certain to be as it says."""

    minus_infinity: Formula = NOTHING
    least: Formula = NOTHING
    """The least float, or minus infinity."""
    ordinary: Formula = NOTHING
    """So far above the least float that a softmax gives all its weight to them."""

    def hidden(self, some_is_ordinary: Formula) -> Formula:
        """If every score of a query is the least float, its softmax is uniform, and it sees them all."""
        return either(self.minus_infinity, both(self.least, some_is_ordinary))

    def hidden_along(self, dim: int) -> Formula:
        return self.hidden(formulas.exactly_some(self.ordinary, [dim]) or NOTHING)

    def through(self, link: Link) -> "Scores":
        found = (moved(part, link.forwards) for part in self)
        return Scores(*(part or NOTHING for part in found))


_ORDINARY = Scores(ordinary=EVERY)


class Softmax(NamedTuple):
    """As a graph spells it: `exp(scores - amax(scores))`, over its sum."""

    scores: Node
    maximum: Node
    exponent: Node
    dim: int


def softmax_at(exponent: Any) -> Softmax | None:
    difference = exponent.args[0] if exponent.target is aten.exp.default else None
    if not difference or difference.target is not aten.sub.Tensor or len(difference.all_input_nodes) != 2:
        return None
    scores, maximum = difference.args
    if difference.kwargs or maximum.target is not aten.amax.default or maximum.args[0] is not scores:
        return None
    dims = argument(maximum, "dim")
    is_plain = len(dims) == 1 and argument(maximum, "keepdim") and spec(scores).size
    return Softmax(scores, maximum, exponent, dims[0] % len(spec(scores).size)) if is_plain else None


class Masks:
    def __init__(self, facts: Facts, rules: Mapping[Node, Rule]) -> None:
        self._facts, self._rules = facts, rules
        self.truth = functools.cache(self._truth)
        self.scores = functools.cache(self._scores)
        self.masked: set[Node] = set()
        """The values that `scores` has found a mask in."""
        self.ordinary: set[Node] = set()
        """The values that it has found to have none."""

    def _as_its_source(self, node: Node) -> Link | None:
        """The link of a view or a copy that has all its operand's elements."""
        rule = self._rules.get(node)
        return rule.links[0] if rule and rule.is_a_view and not isinstance(rule.links[0], Window) else None

    def _truth(self, node: Any) -> Formula | None:
        """Exactly where a condition holds, if it follows from the batch."""
        if node not in self._facts.from_the_batch or self._facts.shape(node) is None:
            return None
        link, name, is_bool = self._as_its_source(node), pytorch_name(node), spec(node).dtype is torch.bool
        if link and (inner := self.truth(link.source)) and (found := moved(inner, link.forwards)):
            return found
        if (
            is_bool
            and name in ("convert_element_type", "logical_not", "bitwise_not")
            and (inner := self.truth(node.args[0]))
        ):
            return inner if name == "convert_element_type" else negated(inner)
        return self._facts.nonzero(node)

    def _scores(self, node: Node) -> Scores:
        found = self._by_its_operator(node) if self._facts.shape(node) is not None else Scores()
        if found.least != NOTHING:
            self.masked.add(node)
        elif found == _ORDINARY:
            self.ordinary.add(node)
        return found

    def scores_with_a_finite_false(self, bias: Node) -> Scores:
        """That `False` is float16's least float in every type, so it hides a key as the least float does."""
        if link := self._as_its_source(bias):
            return self.scores_with_a_finite_false(link.source).through(link)
        found = self.scores(bias)
        if bias not in self._facts.known or found == _ORDINARY:
            return found
        return found._replace(least=either(found.least, self._facts.test(bias, "finite_false")))

    def _by_its_operator(self, node: Any) -> Scores:
        rule, name, hint = self._rules.get(node), pytorch_name(node), hint_of(node)
        if not is_float(node) or (node.op == "placeholder" and hint and hint.is_ordinary):
            return _ORDINARY
        if (value := constant_of(node)) is not None:
            lowest = torch.finfo(spec(node).dtype).min
            tests = value == -math.inf, value <= lowest, abs(value) <= ORDINARY
            return Scores(*(EVERY if holds else NOTHING for holds in tests))
        if link := self._as_its_source(node):
            return self.scores(link.source).through(link)
        if rule and (found := self._from_operands(node, rule, name)):
            return found
        return self._tested(node) if node in self._facts.known else Scores()

    def _from_operands(self, node: Any, rule: Rule, name: str) -> Scores | None:
        if name == "convert_element_type":  # Only float16 has another range, and so another least float.
            is_float16 = torch.float16 in (spec(node).dtype, spec(node.args[0]).dtype)
            return None if is_float16 and node in self._facts.known else self.scores(node.args[0])
        if operators.is_matmul(node) and node.kwargs.get("beta", 1) == 1:
            (found,) = self._operands(rule.links[2:]) or [_ORDINARY]
            # A linear layer's bias is not worth taking for a mask.
            return found if node.target is aten.baddbmm.default else Scores(ordinary=found.ordinary)
        if name == "add" and len(rule.links) == 2 and not node.kwargs:
            infinite, least, ordinary = zip(*self._operands(rule.links))
            return Scores(either(*infinite), either(*least), both(*ordinary))
        # A large addend might cancel a mask.
        if rule.condition and not any((constant_of(value) or 0) > ORDINARY for value in node.args):
            chosen, pairs = self.truth(rule.condition), zip(*self._operands(rule.links[1:]))
            chosen = chosen and moved(chosen, rule.links[0].forwards)
            return Scores(*(_where(chosen, *pair) for pair in pairs))
        is_moderate = not any(abs(constant_of(value) or 0) >= _LARGE for value in (*node.args, *node.kwargs.values()))
        if name in _SCALINGS and is_moderate and node not in self._facts.from_the_batch:
            return Scores(ordinary=both(*(part.ordinary for part in self._operands(rule.links))))
        return None

    def _tested(self, fact: Node) -> Scores:
        return Scores(*(self._facts.test(fact, step) for step in ("minus_infinity", "least", "ordinary")))

    def _operands(self, links: Any) -> list[Scores]:
        return [self.scores(link.source).through(link) for link in links]

    def zeros_of(self, exponent: Any) -> Formula:
        """Where the exponent of a softmax is zero. A backward may have saved the maximum."""
        if softmax := softmax_at(exponent):
            return self.scores(softmax.scores).hidden_along(softmax.dim)
        hint, (difference,) = hint_of(exponent), exponent.all_input_nodes
        rule = self._rules.get(difference) if difference.target is aten.sub.Tensor and not difference.kwargs else None
        if not (hint and hint.zeros_along and rule and len(rule.links) == 2):
            return NOTHING
        scores, maximum = self._operands(rule.links)
        return scores.hidden(maximum.ordinary)

    def overridden(self, softmax: Softmax) -> dict[tuple[Node, Node], Formula]:
        """For the operators that put masks into the scores, each with an operand, where its values do not matter."""
        (difference,) = softmax.exponent.all_input_nodes
        readers = set(softmax.scores.users) - {softmax.maximum, difference}
        if len(difference.users) > 1 or not all(map(_is_a_test_for_minus_infinity, readers)):
            return {}
        found: dict[tuple[Node, Node], Formula] = {}
        stack = [(softmax.scores, self.scores(softmax.scores).hidden_along(softmax.dim))]
        for node, hidden in stack:
            rule = self._rules.get(node)
            for link in rule.links if rule and node in self.masked and node not in self._facts.known else ():
                if link.source not in self.masked:
                    found[node, link.source] = hidden
                elif len(link.source.users) == 1 and (inner := moved(hidden, link.backwards)):
                    stack.append((link.source, inner))
        return found


def _where(chosen: Formula | None, first: Formula, second: Formula) -> Formula:
    if chosen is None or first == second:
        return both(first, second)
    return either(both(chosen, first), both(negated(chosen), second))


def _is_a_test_for_minus_infinity(node: Any) -> bool:
    """A safe softmax has one. Its result follows from the masks alone."""
    return node.target is aten.eq.Scalar and node.args[1] == -math.inf
