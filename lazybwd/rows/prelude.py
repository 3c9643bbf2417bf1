"""Computes sets of rows before a graph's work begins: at the top of that graph, or in a small graph of their own."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from lazybwd._torch.eager import thread_state
from lazybwd._torch.fx.nodes import aten
from lazybwd.core.values import Expr, Run, Values
from lazybwd.graph.specs import SpecGraph, TensorSpec, spec
from lazybwd.graph.walks import ancestors
from lazybwd.passes import build
from lazybwd.rows import calls, program
from lazybwd.rows.analysis import formulas
from lazybwd.rows.analysis.facts import Facts
from lazybwd.rows.analysis.formulas import Block
from lazybwd.rows.emitter import Emitter


def emit_masks(
    emit: Emitter, facts: Facts, blocks: Sequence[Block], device: torch.device, input_for: Callable[[Node], Node]
) -> list[Node]:
    """A flat mask for each block. The facts are computed anew, since the graph may compute its own much later."""
    written, copies = program.program_for(blocks), dict[Node, Any]()
    tested = [facts.tested[number] for number in written.facts]
    for node in sorted(ancestors(tested, through=lambda node: not facts.is_a_size(node))):
        if facts.is_a_size(node):
            copies[node] = emit.size(spec(node).expr)
        elif node.op == "placeholder":
            copies[node] = input_for(node)
        else:
            target = aten.reshape.default if node.target is aten.view.default else node.target
            copies[node] = emit.graph.create_node(node.op, target, *map_arg((node.args, node.kwargs), copies.get))  # type: ignore[arg-type,misc]
            copies[node].meta = {
                key: node.meta[key] for key in ("spec", "val") if key in node.meta and node.op == "get_attr"
            }
            copies[node].meta["spec"] = spec(node)
    lengths, like = (
        [formulas.product(block.shape) for block in blocks],
        build.constant(emit.graph, 0, torch.bool, device),
    )
    arguments = written.text, [copies[node] for node in tested], emit.sizes(written.sizes), emit.sizes(lengths), like
    results = [TensorSpec((length,), (1,), 0, torch.bool, device) for length in lengths]
    return emit.parts(emit.call(calls.FIND, arguments, None), results)


@dataclass(frozen=True)
class Probe:
    """A graph that gives the masks from the symbols' values and a few of another graph's inputs. It runs uncompiled."""

    graph: SpecGraph
    reads: list[int]
    """The positions of those inputs."""

    @staticmethod
    def of(facts: Facts, blocks: Sequence[Block], device: torch.device, attributes: Mapping[str, Any]) -> "Probe":
        graph, inputs, reads = Graph(), facts.graph.find_nodes(op="placeholder"), list[int]()
        symbols = {symbol: build.symbol_input(graph, f"symbol_{n}", symbol) for n, symbol in enumerate(facts.sizes)}

        def input_for(node: Node) -> Node:
            reads.append(inputs.index(node))
            return graph.placeholder(f"input_{len(reads)}")

        graph.output(emit_masks(Emitter(graph, symbols), facts, blocks, device, input_for))
        names = [str(node.target) for node in graph.find_nodes(op="get_attr")]
        return Probe(SpecGraph(graph, {name: attributes[name] for name in names}), reads)

    def __getstate__(self) -> dict[str, object]:
        return {"graph": self.graph, "reads": self.reads}

    @functools.cached_property
    def _run(self) -> Run:
        return self.graph.copy().module().forward

    def masks(self, symbols: Sequence[Expr], read: Values) -> list[torch.Tensor]:
        with torch.no_grad(), thread_state.autocast_off():
            return list(self._run(*symbols, *read))
