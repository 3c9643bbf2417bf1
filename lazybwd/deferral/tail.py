"""The work that a trunk leaves out, and whether leaving it out pays. It never changes."""

import enum
from collections.abc import Sequence
from typing import Any

import torch

from lazybwd._torch.dynamo.frame import outputs_of
from lazybwd._torch.dynamo.settings import Settings
from lazybwd._torch.eager import storages
from lazybwd._torch.fx.flops import bytes_of, work_of
from lazybwd._torch.fx.shapes import TensorSpec
from lazybwd.compiler.region_graph import RegionGraph
from lazybwd.core.costs import Amount, TailCost
from lazybwd.core.signature import mask_of
from lazybwd.cut.exposure import SMALL_BYTES
from lazybwd.deferral.dependencies import Dependencies
from lazybwd.deferral.splitting import Split
from lazybwd.planning import worth


class Keeping(enum.Enum):
    """How a value of the frontier is kept from changing."""

    PRIVATE = enum.auto()
    """Nobody else has it."""
    COPIED = enum.auto()
    WEIGHT = enum.auto()
    """It is left where it is with a checksum, and copied when a backward or an optimiser's step begins."""


def _stays_in_place(value: Any) -> bool:
    """A buffer or a batch may be refilled at any time, but a weight changes only after a backward."""
    return type(value) is torch.nn.Parameter and not storages.may_be_resharded(value)


class Tail:
    def __init__(
        self, split: Split, nodes: Dependencies, graph: RegionGraph, settings: Settings, inputs: Sequence[Any]
    ) -> None:
        """Sizes are those of `inputs`, which must be the ones that were probed."""
        self.outputs, self.shortcuts = mask_of(split.deferred) & ~split.shortcuts, split.shortcuts
        self.heads, self.settings, self._symbols = [head.name for head in split.heads], settings, graph.symbols
        self.segments, self.places, facts = split.segments(), split.places(), nodes.facts
        self.names = [graph.input_names[place] if place < len(graph) else "" for place in self.places]
        self.returned_places = [p for p in self.places if 0 <= p - len(graph) < len(outputs_of(graph.module))]
        """Those of the frontier that the user gets too."""
        self.feeding = {number for segment in self.segments for number in segment.differentiable}
        """The arguments, by number, that the gradient of some segment may reach."""
        self._evaluate = graph.symbols.evaluator(
            [(each.spec.size, each.spec.stride, each.spec.offset, each.sizes) for each in self.segments]
        )

        def written_by(node: torch.fx.Node) -> int:
            return sum(size for memory, size in facts[node].results.items() if nodes.owner[memory] is node)

        sizes = [sum(facts[node].results.values()) for node in split.frontier]
        written = sum(map(written_by, split.tail))
        is_weight = [place < len(graph) and _stays_in_place(inputs[place]) for place in self.places]
        weights = sum(size for size, is_one in zip(sizes, is_weight) if is_one)
        largest_copied = weights if weights <= min(worth.COPIED_WEIGHTS, written) else SMALL_BYTES
        self.keeping = [
            Keeping.WEIGHT if is_one and size > largest_copied
            else Keeping.COPIED if split.is_exposed(node) or settings.cudagraphs  # A later step takes their pool over.
            else Keeping.PRIVATE
            for node, size, is_one in zip(split.frontier, sizes, is_weight)
        ]  # fmt: skip
        held = {kind: sum(size for size, its in zip(sizes, self.keeping) if its is kind) for kind in Keeping}
        outputs = [node for index, node in split.deferred.items() if self.outputs >> index & 1]
        kept = [node for node, keeping in zip(split.frontier, self.keeping) if keeping is not Keeping.WEIGHT]
        self.cost = TailCost(
            work=work_of(split.tail, graph.module, outputs),
            outputs=Amount.of(bytes_of(outputs)),
            kept=Amount.of(bytes_of(kept)),
            heads=tuple(head.cost for head in split.heads),
        )

        on_cpu = all(each.spec.device.type == "cpu" for each in self.segments)
        per_byte = worth.FLOPS_PER_BYTE * (1 if on_cpu else worth.DEVICE_BYTE_FACTOR)
        # Inductor fuses the other operators, whose results then never reach memory.
        stored = {node for node in split.tail if facts[node].flops} | set(split.deferred.values())
        spared = sum(facts[node].flops + per_byte * sum(facts[node].results.values()) for node in stored)
        upkeep = per_byte * (held[Keeping.PRIVATE] + 2 * held[Keeping.COPIED] + held[Keeping.WEIGHT] / 2)
        forward = sum(its.flops + per_byte * written_by(n) for n, its in facts.items() if n.op != "placeholder")
        least = worth.LEAST_FLOPS_DEFERRED * (1 if on_cpu else worth.DEVICE_FLOPS_FACTOR)
        self.why_not: str | None = None
        """Why deferring would not pay."""
        # A head has been weighed by itself.
        if not self.heads and spared - upkeep < max(least, worth.LEAST_SHARE * forward):
            self.why_not = "it takes too little work that can wait"
        elif not self.heads and held[Keeping.PRIVATE] + held[Keeping.COPIED] > worth.HELD_MARGIN * written:
            self.why_not = "what it is computed from takes more memory than computing it does"
        self.prefers_copies = (
            sum(held.values()) <= worth.HELD_MARGIN * written and per_byte * 2 * held[Keeping.WEIGHT] < spared
        )
        """Whether it is cheaper to copy the weights before they change than to compute the outputs."""

    def sized(self, inputs: Sequence[Any]) -> list[tuple[TensorSpec, Sequence[Any]]]:
        """For each segment, its output's spec and the sizes that it takes, for these inputs of the region."""
        return [
            (TensorSpec(size, stride, offset, each.spec.dtype, each.spec.device), sizes)
            for each, (size, stride, offset, sizes) in zip(self.segments, self._evaluate(self._symbols.read(inputs)))
        ]
