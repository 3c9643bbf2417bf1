"""A plan: one compiled forward, and its backward as a graph that variants are made from."""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

import torch

from lazybwd._torch.aot.traced import Traced
from lazybwd._torch.dynamo.settings import Settings
from lazybwd._torch.eager import subclasses
from lazybwd._torch.fx.graphs import spec
from lazybwd._torch.fx.shapes import Expr, SymbolTable, TensorSpec
from lazybwd.compiler.saved_aliases import SavedViews
from lazybwd.core.records import PlanRecord
from lazybwd.core.signature import ALL, Scope, bits
from lazybwd.passes.prune import Pruned, prune

if TYPE_CHECKING:
    from lazybwd.dispatch import Router

_PRUNED_GRAPHS = 8


class Saved:
    """What one forward left for its backward, other than the tensors that autograd holds."""

    __slots__ = ("output_parts", "scalars", "strides", "symbols", "unchecked")

    scalars: list[Any]
    unchecked: list[Any]
    symbols: tuple[int, ...]
    """The values of the plan's symbols. They are read now, because a tangent that has one may never come."""
    strides: tuple[tuple[int, ...], ...]
    """Those of `Plan.unsettled`."""
    output_parts: dict[int, Any]
    """By position, the parts of subclass outputs that stand in when a tangent lacks them, such as jagged offsets."""


class Plan:
    """The backward's inputs are, in order: scalars, saved tensors, other saved values, and the tangents' parts."""

    forward: Callable[..., Any]
    """Runs the region, with stock's handling of mutations and aliases around our autograd node."""
    accepts: Callable[[Sequence[Any]], bool] | None = None
    """Checks the region's inputs, if the plan assumes more of them than Dynamo's guards do."""
    router: "Router"
    first_symbols: Sequence[int] = ()

    def __init__(self, scope: Scope, traced: Traced, settings: Settings, cloned: Collection[int]) -> None:
        self.scope, self.traced, self.settings = scope, traced, settings
        self.record = PlanRecord()
        self.has_backward = bool(scope.used)
        """A first plan has none if its joint graph could not be traced whole. Every backward then replays."""
        self.specs = specs = [spec(node) for node in traced.backward.inputs]
        self.num_saved, self.parts = _saved_and_parts(traced)
        self.kinds = [subclasses.traced_kind(tangent) for tangent in traced.tangents]
        self.plain = all(kind == subclasses.PLAIN for kind in self.kinds)
        self.symbols = SymbolTable(specs, sizes_only=range(self.num_saved, len(specs)))
        self.unsettled = [position for position in self._sized(range(self.num_saved)) if specs[position].dynamic]
        """The saved tensors of dynamic size. Inductor tells their strides only for the first call's sizes."""
        self.unsettled_sizes = self.symbols.evaluator([specs[position].size for position in self.unsettled])
        self.unsettled_strides = self.symbols.evaluator([specs[position].stride for position in self.unsettled])
        self.tangent_bytes = self.symbols.evaluator([self._dense_bytes(part) for part in self.parts])
        self.gradients = (
            [subclasses.flat_range(gradient) for gradient in traced.gradients]
            if traced.gradients
            else [range(index, index + 1) for index in range(traced.num_inputs)]
        )
        self.views = SavedViews(traced, self.num_saved, cloned)
        self.pruned = functools.lru_cache(_PRUNED_GRAPHS)(self._pruned)

    def _sized(self, positions: range) -> list[int]:
        """The tensors whose sizes are known once the forward has run."""
        return [p for p in positions if isinstance(self.specs[p], TensorSpec) and self.symbols.knows(self.specs[p])]

    def _dense_bytes(self, positions: range) -> Expr:
        return sum(math.prod(self.specs[p].size) * self.specs[p].dtype.itemsize for p in self._sized(positions))

    def _pruned(self, used: int, wanted: int) -> Pruned:
        tangents = {
            position: bool(used >> slot & 1)
            for slot, positions in enumerate(self.parts)
            for position in positions
            if isinstance(self.specs[position], TensorSpec) and self.specs[position].differentiable
        }
        gradients = {index: self.gradients[index] for index in bits(wanted, len(self.gradients))}
        return prune(self.traced.backward, self.symbols.symbols, tangents, gradients)

    def run_forward(self, ctx: Any, inputs: Sequence[Any]) -> tuple[Any, Saved]:
        """The outputs, and what the backward needs besides `ctx.to_save`."""
        saved = Saved()
        outputs, saved.scalars, saved.unchecked = self.views.run_forward(ctx, inputs)
        saved.symbols, saved.strides, saved.output_parts = (), (), {}
        if self.symbols.symbols or not self.plain:
            values = [*saved.scalars, *ctx.to_save, *saved.unchecked, *self._stand_ins(outputs)]
            saved.symbols = self.symbols.read(values)
            self.first_symbols = self.first_symbols or saved.symbols
            saved.strides = tuple([values[position].stride() for position in self.unsettled])
            if not self.plain:
                parts = enumerate(values[self.num_saved :], self.num_saved)
                saved.output_parts = {position: part for position, part in parts if subclasses.is_structure(part)}
        return outputs, saved

    def measure(self, tensors: Sequence[torch.Tensor], inputs: Sequence[Any]) -> int:
        """How much memory the saved `tensors` hold, beyond the inputs that live on anyway."""
        sizes: dict[int, int] = {}
        for part in subclasses.plain_parts(tensors):
            storage = part.untyped_storage()
            sizes[storage.data_ptr()] = max(sizes.get(storage.data_ptr(), 0), min(storage.nbytes(), part.nbytes))
        static = [inputs[index] for index in self.traced.parameters | self.traced.leaves if index < len(inputs)]
        for part in subclasses.plain_parts(static):
            sizes.pop(part.untyped_storage().data_ptr(), None)
        return sum(sizes.values())

    def _stand_ins(self, outputs: Sequence[Any]) -> list[Any]:
        """For each part of each tangent, something of its size."""
        kinds, parts = dict(self.scope.kinds), []
        for index, (slot, traced) in enumerate(zip(self.traced.slots, self.traced.tangents)):
            output, kind = outputs[slot.position], kinds.get(index)
            if isinstance(kind, subclasses.Batched):
                parts.append(output.expand(kind.size, *output.shape))
            elif kind is None:
                parts += subclasses.flatten(output, traced)
            else:
                parts += [None] * len(self.parts[index])  # Traced with static sizes.
        return parts

    def flatten(self, tangents: Sequence[Any], saved: Saved) -> list[Any]:
        parts = [part for pair in zip(tangents, self.traced.tangents) for part in subclasses.flatten(*pair)]
        return [saved.output_parts.get(i) if part is None else part for i, part in enumerate(parts, self.num_saved)]

    def unflatten(self, outputs: Sequence[Any]) -> Sequence[Any]:
        if not self.traced.gradients:
            return outputs
        return [subclasses.unflatten(outputs, gradient) for gradient in self.traced.gradients]

    def input_aliased_by(self, position: int) -> int | None:
        base = self.traced.forward.bases[self.traced.saved_as_output(position, self.num_saved)]
        return self.traced.input_owners.get(base)

    def inputs_behind(self, positions: Sequence[int]) -> int:
        """A bit for each input that these saved values may have been computed from."""
        if not self.traced.flat:
            return ALL
        mask, depends_on = 0, self.traced.forward.depends_on
        for position in positions:
            if position < self.num_saved:
                mask |= depends_on[self.traced.saved_as_output(position, self.num_saved)]
        return mask


def _saved_and_parts(traced: Traced) -> tuple[int, list[range]]:
    """How many of the backward's inputs were saved, and for each tangent the positions of the plain tensors in it."""
    names = [node.name for node in traced.backward.inputs]
    counts = [len(subclasses.flatten(None, tangent)) for tangent in traced.tangents]
    starts = list(itertools.accumulate(counts, initial=len(names) - sum(counts)))
    if len(counts) != len(traced.slots) or not all("tangents" in name for name in names[starts[0] :]):
        raise RuntimeError(f"AOTAutograd's backward takes {names} for {len(traced.slots)} tangents")
    return starts[0], [range(*ends) for ends in itertools.pairwise(starts)]
