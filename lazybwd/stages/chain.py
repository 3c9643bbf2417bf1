"""The autograd nodes that run the later stages of a backward, so that the engine calls the hooks in between.

The chain is made before the forward, and the region's own node takes its inputs through it. That node runs the first
stage. If it runs the backward in any other way, it returns every gradient, and the chain only passes them on.
"""

import contextlib
from collections.abc import Callable, Sequence

import torch

from lazybwd._torch.dynamo import frame
from lazybwd._torch.eager import engine, hooks, subclasses, thread_state
from lazybwd.accumulation.safe_grads import Additions
from lazybwd.compiler.plan import Plan
from lazybwd.core.activity import EventKind
from lazybwd.core.records import Feature, RegionRecord
from lazybwd.core.signature import Staging
from lazybwd.core.values import AutogradNode, Gradient, InputMask, Value, Values, picker
from lazybwd.dispatch import PreparedCall
from lazybwd.forward.backward import Partial
from lazybwd.forward.parts import NextFunctions
from lazybwd.forward.state import ForwardState
from lazybwd.graph.specs import TensorSpec
from lazybwd.planning.region_info import RegionInfo
from lazybwd.stages import boundaries
from lazybwd.stages.boundaries import HooksOn
from lazybwd.stages.staged import Progress, StagedBackward

_LOOKS = 8
"""A region that is never staged looks for hooks in this many forwards, so that its report can say why."""
_NODE_HOOK_PERIOD = 16
"""Hooks on a leaf's node are costly to find, so one forward of this many looks, at the first and last parameter only.
Any hook that is added after a forward is called as usual, and gets its stages from a later forward."""
_alias = torch.ops.aten.alias.default


class Stager:
    """There is one for each region. It decides whether a forward gets a chain."""

    def __init__(self, info: RegionInfo, record: RegionRecord, is_enabled: bool) -> None:
        self._info, self._record, self._is_enabled, traced = info, record, is_enabled, info.first.traced
        leaves = {index for _, index in info.edges} & traced.leaves
        self._pick_parameters = picker(sorted(leaves & traced.parameters or leaves))
        self._stagings: dict[tuple[Plan, HooksOn], Staging | str] = {}
        self._forwards, self._saw_node_hooks, self.is_active = 0, False, True
        tensors = [spec for spec in (*info.first.args.specs, *info.first.leaves.values()) if type(spec) is TensorSpec]
        is_large = sum(spec.nbytes(traced.uncompiled.size_hints) for spec in tensors) > boundaries.SMALLEST_STAGE
        self._stays_active = is_enabled and is_large

    def chain_for(self, plan: Plan, arguments: Values) -> "StageChain | None":
        parameters = self._pick_parameters(arguments)
        if self._forwards % _NODE_HOOK_PERIOD == 0:
            ends = [parameter for parameter in (*parameters[:1], *parameters[-1:]) if parameter.is_leaf]
            self._saw_node_hooks = any(map(hooks.has_accumulator_hook, filter(subclasses.is_ordinary, ends)))
        self._forwards += 1
        self.is_active = self._stays_active or self._forwards < _LOOKS
        on_parameters = self._saw_node_hooks or hooks.any_has_gradient_hook(parameters)
        # A checkpoint brings all its tensors back at once.
        on_saved = engine.saved_tensor_hooks() and not engine.is_checkpointing()
        if not (on_parameters or on_saved):
            return None
        found = self._staging(plan, HooksOn.PARAMETERS * on_parameters | HooksOn.SAVED_TENSORS * bool(on_saved))
        if isinstance(found, Staging) and _hides_a_weight(plan, arguments):
            found = "an input shares memory with a weight, which a hook might change before a later stage reads it"
        if isinstance(found, Staging) and not all(arguments[i].requires_grad for part in found.gradients for i in part):
            found = "an input was traced as needing a gradient, and needs none"
        if isinstance(found, str):
            self._record.why_not(Feature.STAGES, found)
            return None
        return StageChain(found, self._info.edges, bool(on_saved))

    def _staging(self, plan: Plan, hooks_on: int) -> Staging | str:
        key = plan, HooksOn(hooks_on)
        if key not in self._stagings:
            self._stagings[key] = boundaries.choose(*key) if self._is_enabled else "stages is off"
        return self._stagings[key]


def _hides_a_weight(plan: Plan, arguments: Values) -> bool:
    leaves = [arguments[index] for index in plan.leaves if arguments[index].numel()]
    others = subclasses.plain_parts([arguments[index] for index in plan.saved_inputs.difference(plan.leaves)])
    storages = {leaf.untyped_storage().data_ptr() for leaf in leaves}
    is_tied = len(set(map(torch.Tensor.data_ptr, leaves))) < len(leaves)
    return is_tied or any(other.untyped_storage().data_ptr() in storages for other in others)


class StageChain:
    """The stages of one forward."""

    def __init__(self, chosen: Staging, edges: Sequence[tuple[int, int]], unpacks: bool) -> None:
        """`unpacks` says that saved-tensor hooks hold what the forward saves."""
        self.staging, self._edges, self._unpacks = chosen, edges, unpacks
        self._nodes: dict[int, AutogradNode] = {}
        """For each input that goes through the chain, the node just before its own."""

    def link(self, arguments: Values) -> list[Value]:
        """What the region's node takes in place of `arguments`, and then a token that keeps the stages in order."""
        passed, token, (_, an_input) = list(arguments), None, self._edges[0]
        for stage, indices in reversed(list(enumerate(self.staging.gradients))):
            for index in reversed(indices):  # The engine runs the newest node first, and then that leaf's hooks.
                passed[index] = _alias(passed[index])
                self._nodes[index] = passed[index].grad_fn
            if stage:
                setup = self, indices, arguments[an_input].device
                token, *results = CompiledStage.apply(setup, token, *[passed[index] for index in indices])
                for index, result in zip(indices, results):
                    passed[index] = result
        return [*passed, token]

    def next_functions(self, ctx: AutogradNode) -> NextFunctions:
        """As the region's node would have them without the chain."""
        found = list(ctx.next_functions)
        for edge, index in self._edges:
            if index in self._nodes:
                found[edge] = self._nodes[index].next_functions[0]
        return found

    def run_first_stage(
        self, forward: ForwardState, call: PreparedCall, arguments: list[Value], additions: Additions | None
    ) -> Partial:
        """What the region's node returns. Each later node runs one more stage in the backward that is in progress."""
        signature, stages = call.variant.signature, enumerate(self.staging.gradients, 1)
        assert isinstance(call.run, StagedBackward)
        progress, in_use = Progress(call.run, arguments), forward.streams
        last, note_stages = len(self.staging.gradients), self._note_for_the_report(forward, signature.needed_grads)

        def run_next() -> dict[int, Gradient]:
            thread_state.restore_streams(in_use)
            with additions.exclusively() if additions else contextlib.nullcontext():
                gradients = progress.run_next()
            number, stage = next(stages)
            if number == last:
                note_stages()
            added = [index for index in stage if signature.added >> index & 1]
            return gradients | additions.finish(added) if additions and added else gradients

        forward.region.record.count("staged_backwards")
        first = run_next()
        engine.backward_memo()[self] = run_next
        return Partial([None] * forward.dispatcher.plan.traced.num_inputs, first, signature.needed_grads)

    def _note_for_the_report(self, forward: ForwardState, needed: InputMask) -> Callable[[], None]:
        """Call the result in the last stage. Stages save no gradient's memory unless a hook has freed it by then."""
        stages, leaves, unpacks = self.staging.gradients, forward.dispatcher.plan.leaves, self._unpacks
        early = next((i for stage in stages[:-1] for i in stage if needed >> i & 1 and i in leaves), None)
        leaf = forward.inputs.alive(early) if early is not None and engine.all_grads_are_needed() else None
        note = forward.region.record.activity.note
        return lambda: note(
            EventKind.STAGED, len(stages), leaf is not None and leaf.is_leaf and leaf.grad is None, unpacks
        )


class CompiledStage(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: AutogradNode, setup: tuple[StageChain, Sequence[int], torch.device], _: Value, *inputs: Value
    ) -> Value:
        ctx.set_materialize_grads(False)
        ctx.chain, ctx.indices, device = setup
        # The token's device decides the thread and the stream that run this node.
        return torch.empty(0, device=device), *[tensor.detach() for tensor in inputs]

    @staticmethod
    @frame.untraced
    def backward(ctx: AutogradNode, _: Gradient, *passed_on: Gradient) -> tuple[Gradient, ...]:
        run_next = engine.backward_memo().get(ctx.chain)
        if run_next is None:
            return None, None, *passed_on
        with thread_state.autocast_off():
            return None, None, *map(run_next().get, ctx.indices, passed_on)
