"""What is known of a region once its first plan has been traced. It never changes."""

import functools
import operator
from collections.abc import Collection
from typing import Any

import torch

from lazybwd._torch.aot.joint import WHOLE
from lazybwd._torch.fx import operators
from lazybwd._torch.fx.graphs import spec
from lazybwd._torch.fx.shapes import TensorSpec
from lazybwd.compiler.picking import picker
from lazybwd.compiler.plan import Plan
from lazybwd.compiler.region_graph import RegionGraph
from lazybwd.core.signature import ALL, Autocast, Scope, bits, mask_of
from lazybwd.runtime.nested_views import NestedViews
from lazybwd.runtime.output_levels import OutputLevels


class RegionInfo:
    def __init__(
        self, graph: RegionGraph, first: Plan, nested: NestedViews, has_users_outputs: bool, idle: Collection[int]
    ) -> None:
        """A derivative's outputs are not the user's, so nobody can watch them."""
        self.output_levels = OutputLevels.of(first) if has_users_outputs else None
        self.nested_views = nested
        self.graph, self.first, traced = graph, first, first.traced
        tensors, flat = graph.tensors, traced.forward.inputs
        if not first.has_own_inputs:
            tensors = [i for i in range(traced.num_inputs) if not traced.flat or isinstance(flat[i], TensorSpec)]
        self.detached = frozenset(traced.detached if first.has_backward else ())
        """The inputs that no output depends on differentiably. Without an edge, the engine never visits them."""
        self.detached -= frozenset(idle)  # DDP's reducer must hear of a split head's weights, as it does in stock.
        differentiable = traced.requires_grad - self.detached
        self.edges = [(edge, index) for edge, index in enumerate(tensors) if index in differentiable]
        """For each differentiable input, its position in `ctx.next_functions` and among the inputs."""
        self.tangent_positions = [slot.position for slot in traced.slots]
        self.pick_slots = picker(self.tangent_positions)
        self.pick_differentiable = picker([index for _, index in self.edges])
        self.full_scope = Scope((1 << len(traced.slots)) - 1, mask_of(differentiable))
        unreached = self.full_scope.needed_grads & ~first.reach.gradients_for(ALL, ALL) if first.has_backward else 0
        self.has_idle_edges = bool(unreached)
        """Whether some input has an edge and never gets a gradient, as a leaf under `no_grad` or a split head does."""
        self.unused_in_stock = unreached & ~mask_of(idle)
        """A bit for each of those that stock gives no zeros either."""
        self.has_effects = traced.forward.effects or traced.backward.has_effects
        self.can_replay = first.has_own_inputs and not traced.forward.effects
        self.cudagraphs = first.settings.cudagraphs

        self.mutated, self.generators = traced.mutated, traced.forward.generators
        self.long_lived = (traced.parameters - traced.requires_grad) | traced.leaves
        """Buffers, and leaves that need a gradient, which live as long as the autograd graph anyway."""
        self.unmutated = [index for index in tensors if first.has_own_inputs and index not in self.mutated]
        self.pick_unmutated = picker(self.unmutated)
        self.transient = [index for index in self.unmutated if index not in self.long_lived]
        self.traced_as_leaves = sorted(traced.leaves - traced.parameters - set(self.mutated))
        """Dynamo does not guard that, so a block that first got a leaf may get an activation at its next call."""
        self.non_leaves = [index for index in traced.requires_grad - traced.leaves if index not in self.mutated]
        self.affect_gradients = first.inputs_behind(first.args.forward_outputs)
        """A bit for each input whose value some gradient depends on."""
        self.overwritten = [i for i in self.mutated if self.affect_gradients >> i & 1 or i not in self.long_lived]
        """The mutated inputs for which a replay needs the old value, or at least a tensor that may not live on."""

        self._shared_work = {tangents for tangents, _ in first.reach.readers if tangents}
        """For each piece of the backward that reads a saved value, the tangents that reach it."""
        self.has_independent_outputs = any(self.independent_of(1 << slot) for slot in range(len(traced.slots)))
        self.follows_autocast = functools.cache(self._follows_autocast)

    def leaves_work(self, scope: Scope, earlier: tuple[Scope, ...]) -> bool:
        """Whether, after these backwards, another might still come without repeating one."""
        done, full = functools.reduce(Scope.union, earlier, scope), self.full_scope
        return done.defined_tangents != full.defined_tangents or done.needed_grads != full.needed_grads

    def inputs_read_for(self, scope: Scope) -> int:
        saved, traced = self.first.args.saved, self.first.traced
        if traced.flat and not self.first.has_backward:
            used = (traced.slots[slot].position for slot in bits(scope.defined_tangents, len(traced.slots)))
            return functools.reduce(operator.or_, map(traced.forward.depends_on.__getitem__, used), 0)
        return self.first.inputs_behind(saved[index] for index in bits(self.first.saved_read_for(scope), len(saved)))

    def independent_of(self, defined_tangents: int) -> int:
        """The tangents that eager could still take after a backward of these, which has freed none of their work."""
        reading = freed = 0
        for tangents in self._shared_work:
            reading |= tangents
            if tangents & defined_tangents:
                freed |= tangents
        return reading & ~freed

    def _follows_autocast(self, state: Autocast) -> bool:
        """Whether eager's backward would compute anything in another precision under this state."""

        def is_cast(traced: Any) -> bool:
            if not isinstance(traced, TensorSpec):
                return True
            left_alone = (torch.float64, dict(state).get(traced.device.type, traced.dtype))
            return traced.dtype.is_floating_point and traced.dtype not in left_alone

        nodes = (node for node in self.first.backward.graph.nodes if node.target is not WHOLE)
        return not self.first.has_backward or any(operators.follows_autocast(n) and is_cast(spec(n)) for n in nodes)
