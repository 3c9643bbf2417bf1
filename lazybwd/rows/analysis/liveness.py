"""The two readings of the table: which elements of each value may be nonzero, and which are needed.

An element that is not needed may hold any finite number. The zeros stay zeros even then, because they follow from masks
and tangents alone, and those are never packed. So each factor of a product is needed only where the others are nonzero.
"""

from collections.abc import Collection, Iterator

from torch.fx import Node, map_arg

from lazybwd._torch.aot.joint import GATE, WHOLE
from lazybwd._torch.fx.nodes import aten, is_assertion, pytorch_name
from lazybwd.graph import operators
from lazybwd.graph.specs import ROW_HINT
from lazybwd.graph.walks import ancestors
from lazybwd.rows.analysis import formulas
from lazybwd.rows.analysis.facts import Facts, Hint, constant_of, hint_of, is_float
from lazybwd.rows.analysis.formulas import EVERY, NOTHING, Formula, both, either, negated
from lazybwd.rows.analysis.kernels import Kernels
from lazybwd.rows.analysis.masks import Masks, softmax_at
from lazybwd.rows.analysis.table import Rule, call_of, rule_of

Needs = dict[Node, Formula]


class Liveness:
    def __init__(self, facts: Facts) -> None:
        self.facts, nodes = facts, list(facts.graph.nodes)
        self.rules = {node: rule for node in nodes if (rule := rule_of(node, facts))}
        self.masks = Masks(facts, self.rules)
        self.kernels = Kernels(facts, self.masks, lambda node: self.nonzero[node])
        self.softmaxes = [found for node in self.rules if (found := softmax_at(node))]
        self._overridden = {edge: f for found in self.softmaxes for edge, f in self.masks.overridden(found).items()}
        self.nonzero: dict[Node, Formula] = {}
        for node in nodes:
            its = EVERY if facts.shape(node) is None else self._nonzero(node)
            # It is not worth a test that tells only whether a whole tensor is zero.
            self.nonzero[node] = its if its == NOTHING or formulas.dims_of(its) else EVERY

    def _nonzero(self, node: Node) -> Formula:
        facts, rule = self.facts, self.rules.get(node)
        if (value := constant_of(node)) is not None:
            return EVERY if value else NOTHING
        if found := self.kernels.nonzero(node):
            return found
        if node.op == "placeholder":
            return self._of_an_input(node)
        if rule and node.target is aten.exp.default:
            return negated(self.masks.zeros_of(node))
        if rule and rule.terms is not None and (rule.is_a_view or is_float(node)):
            found = either(*self._terms(node, rule))
            return rule.result.up(found) if rule.result else found
        return (facts.is_small(node) and self.masks.truth(node)) or EVERY

    def _of_an_input(self, node: Node) -> Formula:
        facts, hint = self.facts, hint_of(node)
        if node not in facts.known:
            return EVERY
        if facts.is_small(node) and (node in facts.tangents or node in facts.from_the_batch):
            return facts.nonzero(node)
        if node in facts.tangents:
            return facts.nonzero(node, range(len(facts.shape(node)) - 1))
        return facts.nonzero(node, hint.zeros_along) if hint and hint.zeros_along else EVERY

    def _terms(self, node: Node, rule: Rule, without: int | None = None) -> Iterator[Formula]:
        """Where each term may be nonzero. With `without`, only the terms with that operand, but for that factor."""
        truth = rule.condition and self.masks.truth(rule.condition)
        truth = truth and formulas.moved(truth, rule.links[0].forwards)
        for number, term in enumerate(rule.terms or ()):
            if without is None or without in term:
                links = [rule.links[place] for place in term if place != without]
                chosen = [negated(truth) if number else truth] if truth else []
                yield both(*chosen, *(link.down(self.nonzero[link.source]) for link in links))

    def needed(self, in_full: Collection[Node]) -> Needs:
        """What the graph's results need of each value. The nodes `in_full` get all of their operands."""
        needs: Needs = dict.fromkeys(self.facts.graph.nodes, NOTHING)
        for node in reversed(self.facts.graph.nodes):
            if _is_seen(node) or node in in_full:
                needs[node] = EVERY
            for source, formula in self.reads(node, needs[node], node in in_full):
                needs[source] = either(needs[source], formula)
        return needs

    def reads(self, node: Node, needed: Formula, in_full: bool = False) -> list[tuple[Node, Formula]]:
        """What the node reads of its operands to give the `needed` part of its result."""
        if needed == NOTHING or self.facts.is_a_size(node) or _reads_only_a_shape(node):
            return []
        rule, call = self.rules.get(node), call_of(node)
        if in_full or not (rule or (by_kernel := self.kernels.reads(node, needed)) is not None):
            # A view's strides may lead `as_strided` to any element of its base.
            bases = map(operators.base_of, node.all_input_nodes) if operators.reads_storage(node) else ()
            return [(source, EVERY) for source in (*node.all_input_nodes, *bases)]
        found = list(self._by_rule(node, rule, needed) if rule else by_kernel.items())  # type: ignore[union-attr]
        linked = {source for source, _ in found}
        others = [] if node.target is GATE else [source for source in call.all_input_nodes if source not in linked]
        return [*found, *((source, EVERY) for source in others)]

    def _by_rule(self, node: Node, rule: Rule, needed: Formula) -> Iterator[tuple[Node, Formula]]:
        sources = [link.source for link in rule.links]
        for place, link in enumerate(rule.links):
            hidden = self._overridden.get((node, link.source), NOTHING)
            wanted = both(needed, negated(hidden))
            wanted = rule.result.down(wanted) if rule.result else wanted
            if any(place in term for term in rule.terms or ()):
                wanted = both(wanted, either(*self._terms(node, rule, place)))
            elif rule.terms and node in self.facts.in_backward and not rule.result:
                wanted = both(wanted, either(*self._terms(node, rule)))
            yield link.source, link.up(wanted)
        arguments: list[Node] = []  # An index that is also the indexed tensor is read in full.
        map_arg(call_of(node).args[: 1 if node.target is GATE else None], arguments.append)
        yield from ((source, EVERY) for source in sources if arguments.count(source) > sources.count(source))

    @property
    def never_packed(self) -> set[Node]:
        """The masks, and all that a formula's test relies on."""
        return {*self.facts.from_the_batch, *self.masks.masked, *ancestors(self.facts.tested)}

    def leave_hints(self) -> None:
        """For the analysis of the backward that is cut from this graph."""
        for node, formula in self.nonzero.items():
            along = tuple(sorted(formulas.dims_of(formula))) or None
            node.meta[ROW_HINT] = Hint(node in self.facts.from_the_batch, node in self.masks.ordinary, along)


def _is_seen(node: Node) -> bool:
    """A user may read an output's whole gradient, even where nothing before that output does."""
    tests_values = is_assertion(node) and pytorch_name(node) != "_assert_tensor_metadata"
    return node.op == "output" or node.target is WHOLE or tests_values or operators.must_run(node, {})


def _reads_only_a_shape(node: Node) -> bool:
    is_a_dropout_mask = call_of(node).target is aten.native_dropout.default and node.args[1:] == (1,)
    return is_a_dropout_mask or pytorch_name(node) == "empty_like" or node.target is aten.bernoulli.p
