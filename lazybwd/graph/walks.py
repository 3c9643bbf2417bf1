"""The two walks over an FX graph.

Each returns the nodes that it starts from too. It leaves out the nodes in `without`, and what lies only behind them. It
includes a node for which `through` is false, but goes no further from there.
"""

from collections.abc import Callable, Container, Iterable

from torch.fx import Node

Test = Callable[[Node], bool]


def ancestors(nodes: Iterable[Node], without: Container[Node] = (), *, through: Test | None = None) -> set[Node]:
    """All that `nodes` are computed from."""
    return _walk(nodes, lambda node: node.all_input_nodes, without, through)


def descendants(nodes: Iterable[Node], without: Container[Node] = (), *, through: Test | None = None) -> set[Node]:
    """All that is computed from `nodes`, except the graph's output node."""
    return {node for node in _walk(nodes, lambda node: node.users, without, through) if node.op != "output"}


def _walk(
    nodes: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]], without: Container[Node], through: Test | None
) -> set[Node]:
    found, stack = set[Node](), list(nodes)
    while stack:
        node = stack.pop()
        if node not in found and node not in without:
            found.add(node)
            if through is None or through(node):
                stack += neighbours(node)
    return found
