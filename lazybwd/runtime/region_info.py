"""What is known of a region once its first plan has been traced. It never changes."""

import functools
from typing import Any

import torch

from lazybwd._torch.fx import operators
from lazybwd._torch.fx.graphs import spec
from lazybwd._torch.fx.shapes import TensorSpec
from lazybwd.compiler.plan import Plan
from lazybwd.compiler.region_graph import RegionGraph
from lazybwd.core.signature import Autocast, Scope, mask_of
from lazybwd.planning.policy import REMEMBERED_SCOPES


class RegionInfo:
    def __init__(self, graph: RegionGraph, first: Plan) -> None:
        self.graph, self.first, traced = graph, first, first.traced
        tensors, flat = graph.tensors, traced.forward.inputs
        if not first.has_own_inputs:
            tensors = [i for i in range(traced.num_inputs) if not traced.flat or isinstance(flat[i], TensorSpec)]
        self.detached = frozenset(traced.detached if first.has_backward else ())
        """The inputs that no output depends on differentiably. Without an edge, the engine never visits them."""
        differentiable = traced.requires_grad - self.detached
        self.edges = [(edge, index) for edge, index in enumerate(tensors) if index in differentiable]
        """For each differentiable input, its position in `ctx.next_functions` and among the inputs."""
        self.tangent_positions = [slot.position for slot in traced.slots]
        self.full_scope = Scope((1 << len(traced.slots)) - 1, mask_of(differentiable))
        self.has_effects = traced.forward.effects or traced.backward.has_effects
        self.can_replay = first.has_own_inputs and not traced.forward.effects
        self.cudagraphs = first.settings.cudagraphs

        self.mutated, self.generators = traced.mutated, traced.forward.generators
        self.long_lived = traced.parameters | traced.leaves
        """Parameters, buffers and leaves that need a gradient, which live as long as the autograd graph anyway."""
        self.unmutated = [index for index in tensors if first.has_own_inputs and index not in self.mutated]
        self.transient = [index for index in self.unmutated if index not in self.long_lived]
        self.non_leaves = [index for index in traced.requires_grad - traced.leaves if index not in self.mutated]
        self.affect_gradients = first.inputs_behind(first.args.forward_outputs)
        """A bit for each input whose value some gradient depends on."""
        self.overwritten = [i for i in self.mutated if self.affect_gradients >> i & 1 or i not in self.long_lived]
        """The mutated inputs for which a replay needs the old value, or at least a tensor that may not live on."""

        self.inputs_read_for = functools.lru_cache(REMEMBERED_SCOPES)(self._inputs_read_for)
        self.has_independent_outputs = functools.lru_cache(REMEMBERED_SCOPES)(self._has_independent_outputs)
        self.follows_autocast = functools.cache(self._follows_autocast)

    def leaves_work(self, scope: Scope, earlier: tuple[Scope, ...]) -> bool:
        """Whether, after these backwards, another might still come without repeating one."""
        done, full = functools.reduce(Scope.union, earlier, scope), self.full_scope
        return done.defined_tangents != full.defined_tangents or done.needed_grads != full.needed_grads

    def _inputs_read_for(self, scope: Scope) -> int:
        return self.first.inputs_behind(self.first.pruned(scope.defined_tangents, scope.needed_grads).reads)

    def _has_independent_outputs(self, scope: Scope) -> bool:
        """Whether the unused outputs lead to gradients, and to none of those that the used ones do."""
        defined, full = scope.defined_tangents, self.full_scope
        if defined in (0, full.defined_tangents):
            return False
        used, unused = (self.first.pruned(mask, full.needed_grads).gradients for mask in (defined, ~defined))
        return not self.first.has_backward or (bool(unused) and not used & unused)

    def _follows_autocast(self, state: Autocast) -> bool:
        """Whether eager's backward would compute anything in another precision under this state."""

        def is_cast(traced: Any) -> bool:
            if not isinstance(traced, TensorSpec):
                return True
            left_alone = (torch.float64, dict(state).get(traced.device.type, traced.dtype))
            return traced.dtype.is_floating_point and traced.dtype not in left_alone

        nodes = self.first.traced.backward.graph.nodes
        return not self.first.has_backward or any(operators.follows_autocast(n) and is_cast(spec(n)) for n in nodes)
