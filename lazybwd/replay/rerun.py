"""The start of every replay: it runs the forward's own plan again, and refuses unless that gives the same values."""

from collections.abc import Sequence
from typing import Any

import torch

from lazybwd._torch.aot.forward import StandInContext
from lazybwd._torch.eager import cudagraphs, streams, vmap
from lazybwd.compiler.backward_args import SavedMetadata
from lazybwd.compiler.plan import Results
from lazybwd.compiler.region_graph import CannotTrace, with_mutated_copied
from lazybwd.core.signature import InputMask, Scope, bits
from lazybwd.dispatch import Dispatcher
from lazybwd.forward.sources import CHANGED
from lazybwd.forward.state import ForwardState
from lazybwd.replay import evidence
from lazybwd.replay.kept_inputs import FREED, CannotReplay, InputLost, KeptInputs

_NAMES_SHOWN = 6
_BETWEEN_COMPILES = 1e-3
"""How far two differently fused forwards may lie apart, at least. Other random numbers move them much further."""
_REPEATABLE = 256 * torch.finfo(torch.float32).eps
"""The most for a forward without atomic adds, whatever its precision. A matmul may still depend on an alignment."""


class Rerun:
    def __init__(self, ctx: Any, forward: ForwardState[KeptInputs], scope: Scope) -> None:
        """May raise CannotReplay."""
        self._forward, info = forward, forward.region.info
        if not info.first.has_own_inputs:
            raise CannotReplay("it changes an input's metadata, or an input that shares memory with another")
        forward.region.history.on_replay()
        saved, saved_inputs = forward.peek(ctx)
        streams.restore(forward.streams)
        self.inputs = forward.inputs.restore(saved_inputs, info.inputs_read_for(scope))
        forward.before_reading([*self.inputs, *(saved or ())])
        self._outputs: Sequence[Any] = ()
        self._served: tuple[Dispatcher, Results] | None = None
        if cudagraphs.is_capturing():  # A comparison would have to wait for the device.
            return
        try:  # A CUDA graph's forward cannot run inside a backward.
            own = forward.region.planner.for_replay(info.first.serves, self.inputs, ()) if info.cudagraphs else None
        except CannotTrace as cause:
            raise CannotReplay(f"it could not be checked against its forward: {cause}") from cause
        own = own or forward.dispatcher
        results = self._run(own)
        self._check(scope, saved, own, results)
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

    def _check(self, scope: Scope, before: Sequence[Any] | None, dispatcher: Dispatcher, results: Results) -> None:
        """`before` is all that the forward saved, unless a backward has freed it. Hooks may have compressed it."""
        (outputs, saved, _), forward, plan = results, self._forward, self._forward.dispatcher.plan
        read = list(bits(plan.saved_read_for(scope), len(saved)))
        for slot in bits(scope.defined_tangents, len(plan.traced.slots)):
            position = plan.traced.slots[slot].position
            if not evidence.has_fingerprints(
                outputs[position], (forward.inputs.output_fingerprints or {}).get(position, [])
            ):
                raise self._differs(0)
        # The sources are the replay's own inputs, so they would agree with it whatever has happened to them.
        if forward.sources and (changed := forward.sources.changed(saved, filter(read.__contains__, plan.sources))):
            raise InputLost(f"{', '.join(changed)} {CHANGED}")
        known = forward.inputs.saved_fingerprints or {}
        same = {index for index in read if index in known and evidence.has_fingerprints(saved[index], known[index])}
        if before is not None:
            same |= self._within_rounding(before, dispatcher, results, set(read) - same)
        else:
            same |= dict(plan.aliases.inputs).keys() - known.keys()  # Eager reads them as they are now, too.
            if not set(read) <= same | known.keys() and not self._forward.inputs.serve_any_backward:
                raise InputLost(FREED)
            read = [index for index in read if index in known or index in same]
        if differing := [plan.args.saved[index] for index in read if index not in same]:
            suspects, agreeing = plan.inputs_behind(differing), (plan.args.saved[i] for i in read if i in same)
            cleared = plan.inputs_behind(arg for arg in agreeing if plan.input_aliased_by(arg) is None)
            raise self._differs(suspects & ~cleared or suspects, forward.is_packed)

    def _within_rounding(
        self, before: Sequence[Any], dispatcher: Dispatcher, results: Results, among: set[int]
    ) -> set[int]:
        """The saved values that agree. Half precision would hide a real change, so it counts only if runs vary."""
        outputs, saved, _ = results
        rounding = evidence.rounding([*outputs, *saved])
        same = {index for index in among if evidence.agree(before[index], saved[index], min(rounding, _REPEATABLE))}
        close = {index for index in among - same if evidence.agree(before[index], saved[index], rounding)}
        if close and dispatcher is self._forward.dispatcher:
            again = self._run(dispatcher)[1]
            if all(evidence.agree(again[index], saved[index], 0) for index in close):
                return same
        return same | close

    def _differs(self, suspects: InputMask, through_hooks: bool = False) -> CannotReplay:
        """`suspects` has a bit for each input that may have changed."""
        info, causes = self._forward.region.info, []
        if names := [info.first.input_names[index] for index in info.unmutated if suspects >> index & 1]:
            listed = ", ".join(names[:_NAMES_SHOWN]) + (" or another" if len(names) > _NAMES_SHOWN else "")
            causes.append(f"an input ({listed}) {CHANGED}")
        if operators := info.first.traced.forward.opaque_ops:
            causes.append(f"an operator ({', '.join(operators)}) has a generator or a state of its own")
        if info.first.traced.forward.rng_ops:
            causes.append("another thread draws from the same generator, and needs one of its own")
        if through_hooks:
            causes.append("saved-tensor hooks have compressed what it saved. If so, pass options={'keep_inputs': True}")
        return InputLost(f"run again, it gives other values: {'; or '.join(causes or ['it is not deterministic'])}")
