"""Finds the operators that would meet rows which nobody has computed, and might make a NaN of them.

Such rows hold zeros, or whatever other operators have made of zeros. A later product with zero would not remove a NaN.
"""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.fx import Node

from lazybwd._torch.fx.nodes import aten, pytorch_name, source_of
from lazybwd.graph import operators
from lazybwd.graph.specs import spec
from lazybwd.rows.analysis.facts import constant_of, is_float
from lazybwd.rows.analysis.formulas import EVERY
from lazybwd.rows.analysis.liveness import Liveness, Needs
from lazybwd.rows.analysis.streams import Place, place_of_operand
from lazybwd.rows.analysis.table import call_of, stays_finite

Where = Place | None
"""Some rows of a value, or None for all of it."""
_INDEXING = ("gather", "scatter", "scatter_add")
_OF_POSITIVES = ("div", "reciprocal", "rsqrt", "log", "log2", "log10", "sqrt", "pow", "log1p")
"""They are finite for any positive operand, which for a quotient is its divisor."""
_EXPONENTIALS = ("exp", "expm1")
_ACTIVATIONS = ("gelu", "silu", "mish", "elu", "celu", "softplus", "log_sigmoid", "binary_cross_entropy_with_logits")
_GUARDED = (*_ACTIVATIONS, "softmax", "log_softmax", "safe_softmax")
"""Their exponentials cannot overflow, or do no harm if they do. The names of their backwards begin with these."""


def risky_operands(node: Any) -> list[Node]:
    """Those whose values decide whether the node gives a finite result, and raises no error."""
    name = pytorch_name(node)
    if name in _INDEXING:
        is_in_range = pytorch_name(call_of(operators.base_of(node.args[2]))) in ("max", "min", "argmax", "argmin")
        return [] if is_in_range else [node.args[2]]
    operands = [] if stays_finite(node) else node.args[1:2] if name == "div" else node.all_input_nodes
    return [source for source in operands if isinstance(source, Node)]


class Finiteness:
    def __init__(
        self, liveness: Liveness, needs: Needs, packed: Mapping[Node, Place], wider: Mapping[int, int]
    ) -> None:
        """`wider` has, for the number of a stream's narrower set, that of the set which holds it."""
        self._liveness, self._packed, self._wider = liveness, packed, wider
        self._softmaxes = {softmax.exponent: softmax for softmax in liveness.softmaxes}
        self._is_exact = functools.cache(self._find_if_exact)
        self._partial: set[Node] = set()
        """The values that differ from eager's somewhere."""
        for node in liveness.facts.graph.nodes:
            is_cut = node in packed and node not in liveness.facts.in_backward
            if needs[node] != EVERY and (is_cut or not self._partial.isdisjoint(call_of(node).all_input_nodes)):
                self._partial.add(node)
            self._is_exact(node, packed.get(node))  # In this order, no recursion goes deep.

    def unsafe(self) -> set[Node]:
        return {node for node in self._liveness.rules if not self._is_safe(node)}

    def _is_safe(self, node: Any) -> bool:
        place, name, risky = self._packed.get(node), pytorch_name(node), risky_operands(node)
        operands = [(source, where) for source, where in self._operands(node, place) if source in risky]
        if all(self._is_exact(*operand) for operand in operands) or node in self._softmaxes:
            return True
        if name in _EXPONENTIALS:
            return place is not None and source_of(node).startswith(_GUARDED)
        if name in ("sqrt", "log1p") or (name == "pow" and (constant_of(node.args[1]) or 0) > 0):
            return self._is_not_negative(node.args[0])
        if name == "div" and self._is_replaced_at_zero(node, place):
            return True
        return name in _OF_POSITIVES and len(operands) == 1 and self._is_positive(*operands[0])

    def _operands(self, node: Node, place: Where) -> Iterator[tuple[Node, Where]]:
        """What those rows of the node are computed from."""
        rule = self._liveness.rules[node]
        for link in rule.links:
            yield link.source, place and place_of_operand(self._liveness, node, link, place)

    def _is_computed(self, node: Node, place: Where) -> bool:
        """Whether the node's operator runs on those rows."""
        own = self._packed.get(node)
        if own is None or place is None:
            return own is None
        return own.dims == place.dims and own.number in (place.number, self._wider.get(place.number))

    def _find_if_exact(self, node: Node, place: Where) -> bool:
        """Whether those rows have eager's values, whether or not they are needed."""
        if node not in self._partial:
            return True
        if not (place and node in self._liveness.rules and self._is_computed(node, place)):
            return False
        return all(self._is_exact(*operand) for operand in self._operands(node, place))

    def _is_positive(self, node: Any, place: Where) -> bool:
        """Whether those rows stay away from zero, whatever the rows before them hold."""
        rule, name = self._liveness.rules.get(node), pytorch_name(node)
        if not (rule and is_float(node) and self._is_computed(node, place)):
            return False
        (source, where), *others = self._operands(node, place)
        if rule.is_a_view or name in ("sqrt", "rsqrt") or (name == "mul" and _has_a_floor(node) and not others):
            return self._is_positive(source, where)
        if name == "convert_element_type":
            return spec(node).dtype is not torch.float16 and self._is_positive(source, where)
        if node.target is aten.sum.dim_IntList and source in self._softmaxes:
            return self._has_a_one(source, where)
        return _has_a_floor(node) and (name == "clamp_min" or (name == "add" and self._is_not_negative(source)))

    def _has_a_one(self, exponent: Node, place: Where) -> bool:
        """A softmax has the exponent 1 at its maximum, if all its steps have run there."""
        (difference, where), *_ = self._operands(exponent, place)
        if not (self._is_computed(exponent, place) and self._is_computed(difference, where)):
            return False
        return self._is_computed(*list(self._operands(difference, where))[-1])

    def _is_not_negative(self, node: Any) -> bool:
        rule, name = self._liveness.rules.get(node), pytorch_name(call_of(node))
        if not rule:
            return False
        if rule.is_a_view or name in ("sum", "mean", "convert_element_type"):
            return self._is_not_negative(rule.links[0].source)
        if name == "pow":
            return (exponent := constant_of(node.args[1])) is not None and (exponent % 2 == 0 or exponent % 1 != 0)
        if name in ("add", "clamp_min") and _has_a_floor(node):
            return name == "clamp_min" or self._is_not_negative(node.args[0])
        is_a_square, is_a_variance = name == "mul" and node.args[0] is node.args[1], node.args[1:] == (0,)
        return is_a_square or (name == "var_mean" and is_a_variance) or name in ("var", "abs", "exp", "sqrt", "sigmoid")

    def _is_replaced_at_zero(self, quotient: Any, place: Where) -> bool:
        """The backward of a norm divides by it, and then puts zeros wherever it was zero."""
        reader, *others = quotient.users or [quotient]
        if others or reader.target is not aten.where.self or reader.args[1] is quotient:
            return False
        test, (*_, (divisor, where)) = reader.args[0], self._operands(quotient, place)
        return test.target is aten.eq.Scalar and test.args == (divisor, 0) and self._is_computed(test, where)


def _has_a_floor(node: Node) -> bool:
    """Whether its second operand is a positive number, and so large that its reciprocal can be squared."""
    number = constant_of(node.args[1]) if len(node.args) == 2 and is_float(node) and not node.kwargs else None
    return number is not None and number >= torch.finfo(spec(node).dtype).max ** -0.5
