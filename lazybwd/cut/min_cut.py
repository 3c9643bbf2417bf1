"""The cheapest values to save, from which some others can be computed."""

from collections.abc import Callable, Container, Iterable

import networkx
from torch.fx import Node


def cheapest_sources(
    needed: Iterable[Node], free: Container[Node], must_be_saved: Container[Node], cost: Callable[[Node], int | None]
) -> set[Node]:
    """With `free`, they give `needed` without computing any of `must_be_saved`. Of equal choices, the latest wins.

    A node whose `cost` is None cannot be saved.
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
