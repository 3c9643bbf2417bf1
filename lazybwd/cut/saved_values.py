"""What a plan saves: stock's choice, moved for the backward that the plan bets on, and made safe.

The whole backward always stays. What only a lost bet needs is recomputed, and the forward saves its frontier.
"""

import operator
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import networkx
from torch.fx import Graph, Node

from lazybwd._torch.aot import cutting
from lazybwd._torch.aot.cutting import Inputs
from lazybwd._torch.dynamo.settings import Private
from lazybwd._torch.fx.nodes import aten, decides_a_size, is_inductor_rng, mutates
from lazybwd.cut.exposure import Exposure, eager_reads
from lazybwd.cut.joint_graph import JointGraph
from lazybwd.graph import operators
from lazybwd.graph.walks import ancestors


class Bet(NamedTuple):
    """The backward that is expected, with a bit for each of the joint graph's own tangents and gradients."""

    tangents: int
    gradients: int


@dataclass(frozen=True)
class Chooser:
    bet: Bet | None
    private: Private

    def __call__(self, traced: Graph, metadata: Any) -> cutting.Choose:
        inputs, eager = Inputs.of(metadata), eager_reads(traced)

        def choose(graph: Graph, num_outputs: int, stock: list[Node]) -> list[Node]:
            joint = JointGraph(graph, num_outputs)
            saved = _running_nothing_twice(joint, _without_constants(stock))
            exposed = Exposure(joint, inputs, eager, saved, self.private)
            saved = _past_unsafe_values(joint, exposed, saved)
            if self.bet:
                moved = _running_nothing_twice(joint, _MovedCut(joint, exposed, saved, self.bet).saved())
                # Without a gain the cut stays. Raising would leave nothing in the disk cache for the next process.
                saved = min(saved, moved, key=lambda choice: exposed.bytes_held(choice) + exposed.bytes_copied(choice))
            saved = exposed.with_copies(saved)
            # Two saved tensors that share memory could each be overwritten as if it were the only one.
            saved = {node for node in saved if saved.isdisjoint(_viewed_by(node))}
            exposed.mark_sources(saved)
            return sorted(saved)

        return choose


def _without_constants(stock: list[Node]) -> set[Node]:
    """Stock saves a filled tensor that several checkpoints share. The backward could then not tell that it is zeros."""
    filled = {
        node for node in stock if node.target is aten.full.default and any(map(cutting.is_checkpointed, node.users))
    }
    return set(stock) - filled | {size for node in filled for size in node.all_input_nodes}


def _past_unsafe_values(joint: JointGraph, exposed: Exposure, stock: set[Node]) -> set[Node]:
    """Saves values that are computed from a large tensor in place of its copy, if they are no larger."""
    if not (unsafe := exposed.large_and_unsafe(stock)):
        return stock

    def cost(node: Node) -> int | None:
        is_copied = not unsafe.isdisjoint([node, *_viewed_by(node)])
        is_computed = operators.fuses(node) and not (operators.shares_memory(node) or cutting.is_checkpointed(node))
        return cutting.nbytes(node) if is_copied or (is_computed and cutting.nbytes(node)) else None

    safe = stock - unsafe
    return safe | cheapest_sources(joint.needed(), safe, unsafe, cost)


def _viewed_by(node: Node) -> list[Node]:
    """Every tensor on the way from a view to its base, and the base."""
    if not operators.shares_memory(node):
        return []
    source = node.all_input_nodes[0]
    return [source, *_viewed_by(source)]


def _runs_once(node: Node) -> bool:
    """Run again, it might give another result, or repeat an effect."""
    random = operators.uses_generator(node) or is_inductor_rng(node)
    return random or operators.is_opaque(node) or mutates(node) or decides_a_size(node)


def _running_nothing_twice(joint: JointGraph, saved: set[Node]) -> set[Node]:
    """Also saves the results of what must run only once, which stock recomputes under a memory budget.

    A checkpoint still recomputes, as its user asked, unless it draws from a generator that other threads may share.
    """
    in_forward = ancestors([*saved, *(node for node in joint.outputs if isinstance(node, Node))])
    for node in filter(_runs_once, joint.recomputed(saved)):
        if is_inductor_rng(node) or decides_a_size(node):
            continue  # Both follow from their inputs.
        if cutting.is_checkpointed(node) and not _draws_on_the_cpu(node):
            continue
        if node in in_forward:
            cutting.stop_checkpointing(node)
            saved = saved | {result for result in cutting.results(node) if cutting.example(result) is not None}
    return saved


def _draws_on_the_cpu(node: Node) -> bool:
    """A data loader's thread may draw from that generator too, at any moment."""
    examples = map(cutting.example, cutting.results(node))
    return operators.uses_generator(node) and any(example is not None and example.is_cpu for example in examples)


class _MovedCut:
    """Moves stock's cut for a bet by small min-cuts, each of which takes what the earlier ones chose as free."""

    def __init__(self, joint: JointGraph, exposed: Exposure, stock: set[Node], bet: Bet) -> None:
        self._joint, self._exposed, self._stock = joint, exposed, stock
        unused = {node for node in joint.backward_only if (mask := joint.tangents[node]) and not mask & bet.tangents}
        used = joint.backward_only - unused
        wanted = [node for i, node in enumerate(joint.gradients) if bet.gradients >> i & 1 and isinstance(node, Node)]
        self._expected = joint.needed_by(ancestors(wanted, set(joint.graph.nodes) - used), wanted)
        self._for_unused_outputs = joint.needed_by(unused, ())
        never_recomputed = set(joint.graph.nodes) - joint.recomputed(stock)
        self._sources = {*joint.inputs, *filter(_runs_once, never_recomputed)}
        self._trunk = set(filter(_is_costly, ancestors(joint.needed_by(used, ())) & never_recomputed))

    def saved(self) -> set[Node]:
        frontier = self._frontier(self._for_the_bet(set()))
        # A mask that was cheaper than its activation is a waste if the frontier holds that activation too.
        saved = frontier | self._for_the_bet(frontier)
        saved |= self._frontier(saved)
        expected = ancestors(self._expected, saved)
        for node in saved.intersection(self._joint.inputs) - self._expected:
            if expected.isdisjoint(node.users):  # Only a lost bet reads it.
                cutting.save_in_place(node)
        return saved

    def _for_the_bet(self, free: set[Node]) -> set[Node]:
        """The cut only moves later than stock's, so the expected backward reads and computes no more than before."""

        def cost(node: Node) -> int | None:
            if node in self._stock:
                return 0 if self._exposed.lives_anyway(node) else cutting.nbytes(node)
            can_save = cutting.nbytes(node) and not (operators.shares_memory(node) or cutting.is_checkpointed(node))
            return 2 * cutting.nbytes(node) if can_save else None  # The forward did not have to write it so far.

        return cheapest_sources(self._expected, free, self._stock, cost)

    def _frontier(self, free: set[Node]) -> set[Node]:
        """An unused head starts from the trunk's results, so that it never reads the trunk's weights."""
        heads = self._cheapest(self._for_unused_outputs, free, self._sources | self._trunk)
        return heads | self._cheapest(self._joint.needed(), free | heads, self._sources)

    def _cheapest(self, needed: set[Node], free: set[Node], sources: set[Node]) -> set[Node]:
        readers, held = self._joint.readers(ancestors(needed, free)), set(map(operators.base_of, free))

        def cost(node: Node) -> int | None:
            size = cutting.nbytes(node)
            if cutting.example(node) is None:
                return 1 if node in self._stock or node.op == "placeholder" or cutting.is_integer(node) else None
            if self._exposed.needs_a_copy(node, readers[node], recomputes=True):
                return size * 3 // 2
            if operators.shares_memory(node):
                return None  # It would hold its whole base.
            if node in held or self._exposed.lives_anyway(node):
                return 0
            return size * 5 // 4 if operators.fuses(node) and node not in self._stock else size

        return cheapest_sources(needed, free, sources, cost)


def _is_costly(node: Node) -> bool:
    computes = node.op == "call_function" and node.target is not operator.getitem and not operators.shares_memory(node)
    return computes and (cutting.is_tuple(node) or cutting.example(node) is not None) and not operators.fuses(node)


def cheapest_sources(
    needed: Iterable[Node], free: Container[Node], must_be_saved: Container[Node], cost: Callable[[Node], int | None]
) -> set[Node]:
    """The cheapest values to save that, with `free`, give `needed` without computing any of `must_be_saved`.

    Of equal choices, the latest wins. A node whose `cost` is None cannot be saved.
    """
    flow, stack = networkx.DiGraph(), sorted(node for node in needed if node not in free)
    flow.add_nodes_from(["source", "sink"])
    flow.add_edges_from(((node, "out"), "sink") for node in stack)
    seen = set(stack)
    while stack:
        node = stack.pop()
        price = cost(node)
        flow.add_edge((node, "in"), (node, "out"), **({} if price is None else {"capacity": price}))
        if node in must_be_saved:
            flow.add_edge("source", (node, "in"))
            continue
        for source in node.all_input_nodes:
            if source not in free:
                flow.add_edge((source, "out"), (node, "in"))
                if source not in seen:
                    seen.add(source)
                    stack.append(source)
    _, (early, late) = networkx.minimum_cut(flow, "source", "sink")
    return {node for node in seen if (node, "in") in early and (node, "out") in late}
