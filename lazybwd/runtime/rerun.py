"""The start of every replay: it runs the forward's own plan again, and refuses unless that gives the same values."""

from collections.abc import Sequence
from typing import Any

import torch

from lazybwd._torch.aot.forward import StandInContext
from lazybwd._torch.eager import cudagraphs, vmap
from lazybwd.compiler.backward_args import SavedMetadata
from lazybwd.compiler.plan import Results
from lazybwd.compiler.region_graph import CannotTrace, with_mutated_copied
from lazybwd.core.signature import Scope, bits
from lazybwd.dispatch import Dispatcher
from lazybwd.runtime import evidence
from lazybwd.runtime.evidence import Evidence
from lazybwd.runtime.forward_state import ForwardState
from lazybwd.runtime.replay_inputs import CannotReplay, InputLost

_CHANGED = "has changed since, perhaps through .data, NumPy or a fused optimiser"
_NAMES_SHOWN = 6
_BETWEEN_COMPILES = 1e-3
"""How far two differently fused forwards may lie apart, at least. Other random numbers move them much further."""
_LOSSY = 0.1
"""How far hooks that compress to eight bits may move a saved tensor. A larger difference has another cause."""


class Rerun:
    def __init__(self, ctx: Any, forward: ForwardState, scope: Scope) -> None:
        """May raise CannotReplay."""
        self._forward, info = forward, forward.region.info
        if not info.first.has_own_inputs:
            raise CannotReplay("it changes an input's metadata, or an input that shares memory with another")
        forward.region.retention.on_replay()
        self.inputs, found = forward.for_replay(ctx, scope)
        if found.changed:
            raise InputLost(f"{', '.join(found.changed)} {_CHANGED}")
        self._outputs: Sequence[Any] = ()
        self._served: tuple[Dispatcher, Results] | None = None
        if cudagraphs.is_capturing():  # A comparison would have to wait for the device.
            return
        try:  # A CUDA graph's forward cannot run inside a backward.
            own = forward.region.planner.for_replay(info.first.serves, self.inputs, ()) if info.cudagraphs else None
        except CannotTrace as cause:
            forward.region.record.fall_back(f"a replay is not checked against its forward, because {cause}")
            return
        own = own or forward.dispatcher
        results = self._run(own)
        self._check(scope, found, results)
        self._outputs = results[0] if info.generators else ()
        if own.plan.serves.covers(scope) and not torch.is_grad_enabled():
            self._served = own, results

    def serving(self) -> Dispatcher | None:
        """The plan that has just run again, if that is all that the backward needs."""
        return self._served and self._served[0]

    def saved_by(self, dispatcher: Dispatcher) -> tuple[list[Any], SavedMetadata]:
        outputs, saved, metadata = self._served[1] if self._served else self._run(dispatcher)
        if not self._served:
            self.check_outputs(outputs)
        return saved, metadata

    def _run(self, dispatcher: Dispatcher) -> Results:
        with self._forward.inputs.rng_rewound(), vmap.outside_transforms(), torch.no_grad():
            inputs = with_mutated_copied(self.inputs, self._forward.region.info.mutated)
            return dispatcher.plan.run_forward(StandInContext(), inputs)

    def check_outputs(self, outputs: Sequence[Any]) -> None:
        """For a further run of the forward, during which another thread may have drawn from the generator."""
        tolerance = max(_BETWEEN_COMPILES, 4 * evidence.rounding(self._outputs))
        if not all(evidence.agree(*pair, tolerance) for pair in zip(self._outputs, outputs)):
            raise self._differs(0)

    def _check(self, scope: Scope, found: Evidence, results: Results) -> None:
        (outputs, saved, _), plan, record = results, self._forward.dispatcher.plan, self._forward.region.record
        tolerance, read = evidence.rounding([*outputs, *saved]), list(bits(plan.saved_read_for(scope), len(saved)))
        if found.output_sums is not None:
            used = [plan.traced.slots[slot].position for slot in bits(scope.defined_tangents, len(plan.traced.slots))]
            sums = found.output_sums
            if not all(evidence.has_sum(outputs[p], sums[p], tolerance) for p in used if p in sums):
                raise self._differs(-1)
        if not self._forward.region.info.first.has_backward:
            return
        if found.saved is not None:
            same = {index: evidence.agree(found.saved[index], saved[index], tolerance) for index in read}
        else:
            sums = found.saved_sums or {}
            same = {index: evidence.has_sum(saved[index], sums[index], tolerance) for index in read if index in sums}
            if not same and set(read) - dict(plan.aliases.inputs).keys():
                record.fall_back("a replay is not checked against its forward, whose saved tensors have been freed")
        if all(same.values()):
            return
        unpacked, differing = found.saved, [index for index in same if not same[index]]
        if found.through_hooks and unpacked and all(evidence.agree(unpacked[i], saved[i], _LOSSY) for i in differing):
            record.fall_back("a replay gives other values than the saved-tensor hooks, so it is not checked")
            return
        args = {index: plan.args.saved[index] for index in same}
        suspects = plan.inputs_behind(args[index] for index in differing)
        own = (args[index] for index in same if same[index] and plan.input_aliased_by(args[index]) is None)
        raise self._differs(suspects & ~plan.inputs_behind(own) or suspects)

    def _differs(self, suspects: int) -> CannotReplay:
        """`suspects` has a bit for each input that may have changed."""
        info, causes = self._forward.region.info, []
        if names := [info.first.input_names[index] for index in info.unmutated if suspects >> index & 1]:
            listed = ", ".join(names[:_NAMES_SHOWN]) + (" or another" if len(names) > _NAMES_SHOWN else "")
            causes.append(f"an input ({listed}) {_CHANGED}")
        if operators := info.first.traced.forward.opaque_ops:
            causes.append(f"an operator ({', '.join(operators)}) has a generator or a state of its own")
        if info.first.traced.forward.rng_ops:
            causes.append("another thread draws from the same generator, and needs one of its own")
        return InputLost(f"run again, it gives other values: {'; or '.join(causes or ['it is not deterministic'])}")
