"""A plan: one compiled forward, and its backward as a graph that variants are made from."""

import functools
from collections.abc import Iterable

from lazybwd._torch.aot.capture import CompiledForward
from lazybwd._torch.dynamo.settings import Settings
from lazybwd._torch.eager import subclasses, thread_state
from lazybwd.compiler.backward_args import BackwardArgs, SavedAliases, SavedMetadata
from lazybwd.compiler.region_graph import Check, RegionGraph
from lazybwd.core.signature import ArgIndex, HookedOutputs, SavedIndex, Scope
from lazybwd.core.values import ALL, AutogradNode, InputMask, SavedMask, TangentMask, Value, Values, bits, mask_of
from lazybwd.cut.exposure import Source
from lazybwd.graph.specs import RECOMPUTED_FROM, TensorSpec
from lazybwd.passes.prune import Pruned, Reach, Slots, prune

Results = tuple[Values, list[Value], SavedMetadata]
"""A forward's outputs, its saved values, and the rest of what its backward needs."""

_PRUNED_GRAPHS = 8
_NO_METADATA = SavedMetadata()


class Plan:
    def __init__(
        self,
        graph: RegionGraph,
        scope: Scope,
        serves: Scope,
        settings: Settings,
        forward: CompiledForward,
        accepts: Check | None,
        hooked: HookedOutputs | None = None,
    ) -> None:
        """`accepts` is for a plan that may assume more of the region's inputs than Dynamo's guards do."""
        self.scope, self.settings, self.forward, self.accepts = scope, settings, forward, accepts
        self.graph, self.pipeline, self.hooked, self.serves = graph, graph.pipeline, hooked, serves
        """The backward can serve all of `serves`. For more than `scope`, it recomputes a part of the forward."""
        self.is_bet = scope != serves
        self.traced = traced = forward.traced
        self.has_backward = bool(serves.defined_tangents)
        """A first plan has none if its joint graph could not be traced whole. Every backward then replays."""
        self.has_own_inputs = traced.num_inputs == len(graph) and not traced.mutates_metadata
        """Whether the node's inputs are the graph's. AOTAutograd merges mutated inputs that share memory."""
        numbered = [f"input {index}" for index in range(traced.num_inputs)]
        self.input_names = graph.input_names if self.has_own_inputs else numbered
        self.args = BackwardArgs(traced, scope)
        self.aliases = SavedAliases(traced, self.args)
        self.saved_inputs = frozenset(index for _, index in self.aliases.inputs)
        """The inputs that are saved in place, and not as copies."""
        self.donated: SavedMask = mask_of(self.args.saved_among(traced.donated))
        """The saved values that a donating variant may overwrite."""
        self.tangent_slots: Slots = {
            arg: slot
            for slot, parts in enumerate(self.args.parts)
            for arg in parts
            if isinstance(self.args.specs[arg], TensorSpec) and self.args.specs[arg].differentiable
        }
        self.backward = traced.backward
        if hooked:
            self.backward = self.pipeline.cut_at_outputs(traced.backward, hooked, self.args.tangents)
        self.gives_inputs_gradients = not (hooked and hooked.asked)
        self.subclass_gradients = self.gives_inputs_gradients and traced.gradients
        count = hooked.asked.bit_length() if hooked and hooked.asked else traced.num_inputs
        ranges = map(subclasses.flat_range, self.subclass_gradients) if self.subclass_gradients else None
        self.gradient_outputs = dict(enumerate(ranges or (range(i, i + 1) for i in range(count))))
        """For each input, the backward's outputs that make up its gradient."""
        placeholders = traced.backward.inputs
        marks = (placeholders[arg].meta.get(RECOMPUTED_FROM) for arg in self.args.saved)
        self.sources: dict[SavedIndex, Source] = {SavedIndex(i): mark for i, mark in enumerate(marks) if mark}
        """The saved inputs and outputs from which the backward runs a part of the forward again."""
        self.sources_beyond_eager = functools.lru_cache(_PRUNED_GRAPHS)(self._sources_beyond_eager)
        self.pruned = functools.lru_cache(_PRUNED_GRAPHS)(self._pruned)

    def with_hooked(self, hooked: HookedOutputs) -> "Plan":
        """The same forward, with a backward that begins or ends at those outputs. Its tangents must be plain."""
        return Plan(self.graph, self.scope, self.serves, self.settings, self.forward, self.accepts, hooked)

    @functools.cached_property
    def leaves(self) -> dict[int, TensorSpec]:
        """The inputs that were traced as leaves, if each has one plain gradient of its own shape."""
        traced = self.traced
        if traced.gradients or self.scope.tangent_types or not traced.flat or not self.gives_inputs_gradients:
            return {}
        return {index: traced.forward.inputs[index] for index in sorted(traced.leaves) if traced.forward.inputs[index]}

    @functools.cached_property
    def inputs_by_arg(self) -> dict[int, int]:
        """The backward's arguments that share memory with an input, each with that input."""
        return {arg: index for arg in self.args.saved if (index := self.input_aliased_by(arg)) is not None}

    def _pruned(self, defined_tangents: TangentMask, needed_grads: InputMask) -> Pruned:
        wanted = {index: outputs for index, outputs in self.gradient_outputs.items() if needed_grads >> index & 1}
        return prune(self.backward, self.args.symbols.symbols, self.tangent_slots, defined_tangents, wanted)

    @functools.cached_property
    def reach(self) -> Reach:
        return Reach(self.backward, self.args.symbols.symbols, self.tangent_slots, self.gradient_outputs)

    def in_joint_graph(self, scope: Scope) -> tuple[int, int]:
        """The scope's tangents and gradients, as masks over the joint graph's, in which a subclass is several."""
        defined = [arg for arg, slot in self.tangent_slots.items() if scope.defined_tangents >> slot & 1]
        needed = [outputs for index, outputs in self.gradient_outputs.items() if scope.needed_grads >> index & 1]
        return mask_of(map(self.args.tangents.index, defined)), mask_of(part for parts in needed for part in parts)

    def _sources_beyond_eager(self, scope: Scope) -> list[SavedIndex]:
        """The `sources` that the backward for `scope` must check, since a write to them may not affect eager's."""
        (tangents, gradients), read = self.in_joint_graph(scope), self.saved_read_for(scope)
        is_lost, stops_early = not self.scope.covers(scope), bool(scope.hooked and scope.hooked.asked)

        def is_beyond(source: Source) -> bool:
            by_eager = (source.read_by_eager[tangent] for tangent in bits(tangents, len(source.read_by_eager)))
            return stops_early or (is_lost and source.for_a_lost_bet) or not any(mask & gradients for mask in by_eager)

        return [index for index, source in self.sources.items() if read >> index & 1 and is_beyond(source)]

    def run_forward(self, ctx: AutogradNode, inputs: Values) -> Results:
        outputs, scalars, saved = self.traced.run_forward(ctx, inputs)
        metadata = self.args.read_metadata(scalars, saved, outputs) if self.args.need_metadata else _NO_METADATA
        return outputs, saved, metadata

    def check_determinism(self) -> None:
        if self.traced.nondeterministic and thread_state.is_deterministic():
            raise RuntimeError(
                "This backward was traced without torch.use_deterministic_algorithms(True), and cannot run with it. "
                "Turn it on before the forward."
            )

    def bytes_held(self, saved: Values, inputs: Values) -> int:
        """How much memory `saved` holds, beyond the inputs that live on anyway."""
        sizes: dict[int, int] = {}
        for part in subclasses.plain_parts(saved):
            storage = part.untyped_storage()
            sizes[storage.data_ptr()] = max(sizes.get(storage.data_ptr(), 0), min(storage.nbytes(), part.nbytes))
        static = [inputs[index] for index in self.traced.parameters | self.traced.leaves if index < len(inputs)]
        for part in subclasses.plain_parts(static):
            sizes.pop(part.untyped_storage().data_ptr(), None)
        return sum(sizes.values())

    def saved_read_for(self, scope: Scope) -> SavedMask:
        return self.reach.reads_for(scope.defined_tangents, scope.needed_grads) >> len(self.args.scalars)

    def input_aliased_by(self, arg: ArgIndex) -> int | None:
        return self.traced.input_owners.get(self.traced.forward.bases[self.args.forward_outputs[arg]])

    def inputs_behind(self, args: Iterable[ArgIndex]) -> InputMask:
        """The inputs that the scalars and saved values among `args` may have been computed from."""
        if not self.traced.flat or not self.has_backward:
            return ALL
        mask = 0
        for arg in self.args.forward_outputs.keys() & args:
            mask |= self.traced.forward.depends_on[self.args.forward_outputs[arg]]
        return mask
