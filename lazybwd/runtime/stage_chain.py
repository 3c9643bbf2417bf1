"""The autograd nodes that run the later stages of a backward, so that the engine calls the hooks in between.

They are made before the forward, and the region's own node takes its inputs through them. That node runs the first
stage. If it runs the backward in any other way, it returns every gradient, and they only pass those on.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from lazybwd._torch.dynamo import frame
from lazybwd._torch.eager import engine, hooks, subclasses, thread_state
from lazybwd._torch.fx.shapes import TensorSpec
from lazybwd.compiler.picking import picker
from lazybwd.compiler.plan import Plan
from lazybwd.core.records import RegionRecord
from lazybwd.core.signature import Staging
from lazybwd.planning import staging, worth
from lazybwd.planning.staging import Hooked
from lazybwd.runtime.region_info import RegionInfo

_LOOKS = 8
"""A region that is never staged looks for hooks in this many forwards, so that its report can say why."""
_NODE_HOOK_PERIOD = 16
"""Hooks on a leaf's node are costly to find, so they are looked for in one forward of this many."""
_alias = torch.ops.aten.alias.default


class Stager:
    """There is one for each region. It decides whether a forward gets a chain."""

    def __init__(self, info: RegionInfo, record: RegionRecord, is_enabled: bool) -> None:
        self._info, self._record, self._is_enabled, traced = info, record, is_enabled, info.first.traced
        leaves = {index for _, index in info.edges} & traced.leaves
        self._pick_parameters = picker(sorted(leaves & traced.parameters or leaves))
        self._stagings: dict[tuple[Plan, Hooked], Staging | str] = {}
        self._forwards, self._saw_node_hooks, self.is_active = 0, False, True
        tensors = [each for each in (*info.first.args.specs, *info.first.leaves.values()) if type(each) is TensorSpec]
        is_large = sum(each.nbytes(traced.uncompiled.size_hints) for each in tensors) > worth.SMALLEST_STAGE
        self._stays_active = is_enabled and is_large

    def chain_for(self, plan: Plan, arguments: Sequence[Any]) -> "Chain | None":
        parameters = self._pick_parameters(arguments)
        if self._forwards % _NODE_HOOK_PERIOD == 0:
            ends = [each for each in (*parameters[:1], *parameters[-1:]) if each.is_leaf]
            self._saw_node_hooks = any(map(hooks.has_accumulator_hook, filter(subclasses.is_ordinary, ends)))
        self._forwards += 1
        self.is_active = self._stays_active or self._forwards < _LOOKS
        on_parameters = self._saw_node_hooks or hooks.any_has_gradient_hook(parameters)
        # A checkpoint brings all its tensors back at once.
        on_saved = engine.saved_tensor_hooks() and not engine.is_checkpointing()
        if not (on_parameters or on_saved):
            return None
        found = self._staging(plan, Hooked.PARAMETERS * on_parameters | Hooked.SAVED_TENSORS * bool(on_saved))
        if isinstance(found, Staging) and _hides_a_weight(plan, arguments):
            found = "an input shares memory with a weight, which a hook might change before a later stage reads it"
        if isinstance(found, Staging) and not all(arguments[i].requires_grad for each in found.gradients for i in each):
            found = "an input was traced as needing a gradient, and needs none"
        if isinstance(found, str):
            self._record.note_not_staged(found)
            return None
        return Chain(found, self._info.edges, bool(on_saved))

    def _staging(self, plan: Plan, hooked: int) -> Staging | str:
        key = plan, Hooked(hooked)
        if key not in self._stagings:
            self._stagings[key] = staging.choose(*key) if self._is_enabled else "stages is off"
        return self._stagings[key]


def _hides_a_weight(plan: Plan, arguments: Sequence[Any]) -> bool:
    leaves = [arguments[index] for index in plan.leaves if arguments[index].numel()]
    others = subclasses.plain_parts([arguments[index] for index in plan.saved_inputs.difference(plan.leaves)])
    storages = {leaf.untyped_storage().data_ptr() for leaf in leaves}
    is_tied = len(set(map(torch.Tensor.data_ptr, leaves))) < len(leaves)
    return is_tied or any(other.untyped_storage().data_ptr() in storages for other in others)


class Chain:
    """The stages of one forward."""

    def __init__(self, chosen: Staging, edges: Sequence[tuple[int, int]], unpacks: bool) -> None:
        """`unpacks` says that saved-tensor hooks hold what the forward saves."""
        self.staging, self._edges, self.unpacks = chosen, edges, unpacks
        self._nodes: dict[int, Any] = {}
        """For each input that goes through the chain, the node just before its own."""

    def link(self, arguments: Sequence[Any]) -> list[Any]:
        """What the region's node takes in place of `arguments`, and then a token that keeps the stages in order."""
        passed, token = list(arguments), None
        for stage, indices in reversed(list(enumerate(self.staging.gradients))):
            for index in reversed(indices):  # The engine runs the newest node first, and then that leaf's hooks.
                passed[index] = _alias(passed[index])
                self._nodes[index] = passed[index].grad_fn
            if stage:
                like = passed[self._edges[0][1]]
                token, *results = CompiledStage.apply(
                    (self, indices, like.device), token, *[passed[i] for i in indices]
                )
                for index, result in zip(indices, results):
                    passed[index] = result
        return [*passed, token]

    def next_functions(self, ctx: Any) -> list[Any]:
        """As the region's node would have them without the chain."""
        found = list(ctx.next_functions)
        for edge, index in self._edges:
            if index in self._nodes:
                found[edge] = self._nodes[index].next_functions[0]
        return found

    def continue_with(self, run_next: Callable[[], dict[int, Any]]) -> None:
        """Each later node will call this once in the backward that is in progress, for its stage's gradients."""
        engine.backward_memo()[self] = run_next


class CompiledStage(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stage: tuple[Chain, Sequence[int], torch.device], _: Any, *inputs: torch.Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.chain, ctx.indices, device = stage
        # The token's device decides the thread and the stream that run this node.
        return torch.empty(0, device=device), *[each.detach() for each in inputs]

    @staticmethod
    @frame.untraced
    def backward(ctx: Any, _: Any, *passed_on: Any) -> Any:
        run_next = engine.backward_memo().get(ctx.chain)
        if run_next is None:
            return None, None, *passed_on
        with thread_state.autocast_off():
            return None, None, *map(run_next().get, ctx.indices, passed_on)
