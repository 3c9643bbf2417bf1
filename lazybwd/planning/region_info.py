"""What is known of a region once its first plan has been traced. It never changes."""

import functools
import operator
from collections.abc import Collection

import torch

from lazybwd._torch.aot.joint import WHOLE
from lazybwd.compiler.plan import Plan
from lazybwd.core.signature import Autocast, Scope
from lazybwd.core.values import ALL, InputMask, TangentMask, bits, mask_of, picker
from lazybwd.graph import operators
from lazybwd.graph.specs import TensorSpec, spec


class RegionInfo:
    def __init__(self, first: Plan, idle: Collection[int]) -> None:
        """The `idle` inputs keep their autograd edges even if no output depends on them."""
        self.graph, self.first, traced = first.graph, first, first.traced
        tensors, flat = first.graph.tensors, traced.forward.inputs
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
        """The inputs with such an edge to which stock gives no zeros either."""
        self.has_effects = traced.forward.effects or traced.backward.has_effects
        self.can_replay = first.has_own_inputs and not traced.forward.effects
        self.cudagraphs = first.settings.cudagraphs

        self.mutated, self.generators = traced.mutated, traced.forward.generators
        self.unmutated = [index for index in tensors if first.has_own_inputs and index not in self.mutated]
        self._shared_work = {tangents for tangents, _ in first.reach.readers if tangents}
        """For each piece of the backward that reads a saved value, the tangents that reach it."""
        self.has_independent_outputs = any(self.independent_of(1 << slot) for slot in range(len(traced.slots)))
        self.follows_autocast = functools.cache(self._follows_autocast)

    def leaves_work(self, scope: Scope, earlier: tuple[Scope, ...]) -> bool:
        """Whether, after these backwards, another might still come for a tangent or a gradient that is left."""
        done, full = functools.reduce(Scope.union, earlier, scope), self.full_scope
        return done.defined_tangents != full.defined_tangents or done.needed_grads != full.needed_grads

    def inputs_read_for(self, scope: Scope) -> InputMask:
        saved, traced = self.first.args.saved, self.first.traced
        if traced.flat and not self.first.has_backward:
            used = (traced.slots[slot].position for slot in bits(scope.defined_tangents, len(traced.slots)))
            return functools.reduce(operator.or_, map(traced.forward.depends_on.__getitem__, used), 0)
        return self.first.inputs_behind(saved[index] for index in bits(self.first.saved_read_for(scope), len(saved)))

    def independent_of(self, defined_tangents: TangentMask) -> TangentMask:
        """The tangents that eager could still take after a backward of these, which has freed none of their work."""
        reading = freed = 0
        for tangents in self._shared_work:
            reading |= tangents
            if tangents & defined_tangents:
                freed |= tangents
        return reading & ~freed

    def _follows_autocast(self, state: Autocast) -> bool:
        """Whether eager's backward would compute anything in another precision under this state."""

        def is_cast(traced: object) -> bool:
            if not isinstance(traced, TensorSpec):
                return True
            left_alone = (torch.float64, dict(state).get(traced.device.type, traced.dtype))
            return traced.dtype.is_floating_point and traced.dtype not in left_alone

        nodes = (node for node in self.first.backward.graph.nodes if node.target is not WHOLE)
        return not self.first.has_backward or any(operators.follows_autocast(n) and is_cast(spec(n)) for n in nodes)
