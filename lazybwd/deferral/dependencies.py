"""What each node of a probed graph depends on, through its arguments and through the memory that others write to."""

import operator
from collections import defaultdict
from collections.abc import Container, Iterable

from torch.fx import Node

from lazybwd._torch.dynamo.probe import Facts


class Dependencies:
    def __init__(self, facts: dict[Node, Facts]) -> None:
        """`facts` are in the graph's order."""
        self.facts = facts
        self.owner: dict[int, Node] = {}
        """For each piece of memory, the input or the node that brings it."""
        self.writers: dict[int, list[Node]] = defaultdict(list)
        self._by_identity: dict[int | None, list[Node]] = defaultdict(list)
        for node, its in facts.items():
            self._by_identity[its.identity].append(node)
            for memory in its.results if node.op != "output" else ():
                self.owner.setdefault(memory, node)
            for memory in its.writes:
                self.writers[memory].append(node)

    def of(self, node: Node) -> list[Node]:
        return [*node.all_input_nodes, *self.writers_before(node)]

    def writers_before(self, node: Node, except_to: Iterable[int] = ()) -> list[Node]:
        memories = self.facts[node].reads.difference(except_to)
        return [each for memory in memories for each in self.writers[memory] if each < node]

    def writers_of(self, value: Node) -> list[Node]:
        return [each for memory in self.facts[value].results for each in self.writers[memory]]

    def of_final(self, value: Node) -> list[Node]:
        """What makes a tensor as the graph leaves it."""
        return [value, *self.writers_of(value)]

    def same_tensor(self, value: Node) -> list[Node]:
        """The nodes that give this very object, as an in-place operator or a needless `contiguous` does."""
        return self._by_identity[self.facts[value].identity]

    def finisher(self, value: Node) -> Node:
        """The node after which a tensor is as the graph leaves it."""
        return max([self.same_tensor(value)[0], *self.writers_of(value)])

    def behind(self, nodes: Iterable[Node], stop: Container[Node] = ()) -> set[Node]:
        """`nodes` and all that they depend on, as far as `stop`."""
        stack = [node for node in nodes if node not in stop]
        found = set(stack)
        while stack:
            for source in self.of(stack.pop()):
                if source not in found and source not in stop:
                    found.add(source)
                    stack.append(source)
        return found

    def ahead_of(self, nodes: Iterable[Node]) -> set[Node]:
        """`nodes` and all that depends on them."""
        found = set(nodes)
        for node in self.facts if found else ():
            if not found.isdisjoint(self.of(node)):
                found.add(node)
        return found

    def is_view(self, node: Node) -> bool:
        """Of memory that nothing writes to, so that it may be taken again at any time."""
        its = self.facts[node]
        if node.target is operator.getitem and node.args[0] in self.facts and not self._is_one_tensor(node.args[0]):
            return self.is_view(node.args[0])  # type: ignore[arg-type]
        is_unwritten = not self.writers_of(node)
        return bool(its.results) and its.results.keys() <= its.reads and is_unwritten and not its.must_run

    def _is_one_tensor(self, node: object) -> bool:
        return isinstance(node, Node) and self.facts[node].is_tensor

    def must_run_with(self, kept: set[Node], needed: Iterable[Node]) -> set[Node]:
        """Grows the forward's nodes, `kept`, until the rest of what is `needed` could run after them all."""
        needed = self.behind(needed)
        while True:
            forced = {
                each for memory, nodes in self.writers.items() if self.owner.get(memory) in kept for each in nodes
            }
            for node in needed - kept:
                is_a_part = node.target is operator.getitem and self._is_tuple_in(node.args[0], kept)
                if is_a_part or any(self._is_overwritten(memory, node, kept) for memory in self.facts[node].reads):
                    forced.add(node)
            if forced <= kept:
                return kept
            kept = kept | self.behind(forced, kept)

    def _is_tuple_in(self, node: object, kept: set[Node]) -> bool:
        return (
            node in kept and isinstance(node, Node) and bool(self.facts[node].results) and not self._is_one_tensor(node)
        )

    def _is_overwritten(self, memory: int, reader: Node, kept: set[Node]) -> bool:
        """An input's history changes with it, so what reads a mutated input stays, whenever it reads."""
        owner = self.owner.get(memory)
        if owner is None or owner not in kept:
            return False
        return any(owner.op == "placeholder" or writer > reader for writer in self.writers[memory])
