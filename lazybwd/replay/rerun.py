"""Runs a backward from the region's inputs: by a plan, or by the region's derivative. Both may raise CannotReplay.

Every replay first runs the forward's own plan again, and refuses unless that gives the same values. They may differ
with no version having moved: after a write through `.data` or NumPy, another thread's use of the generator, or an
operator with a generator of its own.
"""

import torch

from lazybwd._torch.aot.forward import StandInContext
from lazybwd._torch.eager import cudagraphs, subclasses, thread_state
from lazybwd.compiler.backward_args import SavedMetadata
from lazybwd.compiler.plan import Results
from lazybwd.compiler.region_graph import CannotTrace, with_mutated_copied
from lazybwd.core.signature import Scope
from lazybwd.core.values import AutogradNode, Gradients, InputMask, Tangents, Value, Values, bits
from lazybwd.dispatch import Dispatcher
from lazybwd.forward.saved_tensors import CHANGED
from lazybwd.higher_order.derivatives import Derivatives
from lazybwd.higher_order.recomputed import RecomputedForm
from lazybwd.output_hooks import hooked_outputs
from lazybwd.replay import evidence
from lazybwd.replay.kept_inputs import FREED, CannotReplay, Forward, InputLost

_NAMES_SHOWN = 6
_BETWEEN_COMPILES = 1e-3
"""How far two differently fused forwards may lie apart, at least. Other random numbers move them much further."""
_REPEATABLE = 256 * torch.finfo(torch.float32).eps
"""How far two runs without atomic adds may lie apart, in any precision. A matmul may still depend on an alignment."""


def first_order(ctx: AutogradNode, forward: Forward, scope: Scope, tangents: Tangents) -> Gradients:
    """Runs the forward of a plan that serves `scope`, and then its backward."""
    if forward.region.info.first.traced.forward.effects:
        raise CannotReplay("its forward has collectives or side effects, which must not run twice")
    rerun = Rerun(ctx, forward, scope)
    try:
        dispatcher = rerun.serving or forward.region.planner.for_replay(scope, rerun.inputs, tangents)
    except CannotTrace as cause:
        return rerun.uncompiled(tangents, cause)
    saved, metadata = rerun.saved_by(dispatcher)
    if not dispatcher.saved_bytes:
        dispatcher.measure(saved, rerun.inputs, metadata, stock_saves=None)
    dispatcher = dispatcher.with_hooked(scope.hooked) if scope.hooked else dispatcher
    call = dispatcher.prepare(scope, metadata, tangents, kept=0)
    rerun.finish()
    del rerun
    return dispatcher.run(call, metadata, saved, tangents)


def through_autograd(
    ctx: AutogradNode, forward: Forward, scope: Scope, tangents: Tangents, derivatives: Derivatives
) -> Gradients:
    """Runs the region's derivative as a region of its own, as `create_graph=True` needs."""
    if reason := forward.region.info.graph.why_only_first_order:
        raise CannotReplay(reason)
    rerun = Rerun(ctx, forward, scope)
    try:
        derivative = derivatives.recomputed_for(scope, rerun.inputs, tangents)
    except CannotTrace as cause:
        return rerun.uncompiled(tangents, cause)
    with forward.inputs.rng_rewound():
        gradients, outputs, passed = derivative(rerun.inputs, tangents)
    rerun.check_outputs(outputs)
    rerun.finish()
    if torch.is_grad_enabled():
        return hooked_outputs.refusing_to_miss(ctx, gradients, passed) if passed else gradients
    return [None if gradient is None else gradient.detach() for gradient in gradients]


class Rerun:
    """One replay. Constructing it restores the inputs, and checks that the forward gives the same values again."""

    serving: Dispatcher | None = None
    """The plan that has just run again, if its `_results` are all that the backward needs."""
    _results: Results | None = None

    def __init__(self, ctx: AutogradNode, forward: Forward, scope: Scope) -> None:
        self._ctx, self._forward, self._scope, info = ctx, forward, scope, forward.region.info
        if not info.first.has_own_inputs:
            raise CannotReplay("it changes an input's metadata, or an input that shares memory with another")
        forward.region.history.on_replay()
        saved, saved_inputs = forward.peek(ctx)
        thread_state.restore_streams(forward.streams)
        self.inputs = forward.inputs.restore(saved_inputs, info.inputs_read_for(scope))
        forward.before_reading([*self.inputs, *(saved or ())])
        self._outputs: Values = ()
        if cudagraphs.is_capturing():  # A comparison would have to wait for the device.
            return
        try:  # A CUDA graph's forward cannot run inside a backward.
            own = forward.region.planner.for_replay(info.first.serves, self.inputs, ()) if info.cudagraphs else None
        except CannotTrace as cause:
            raise CannotReplay(f"it could not be checked against its forward: {cause}") from cause
        own = own or forward.dispatcher
        results = self._run(own)
        self._check(saved, own, results)
        if info.generators:
            self._outputs, _, _ = results
        if own.plan.serves.covers(scope) and not torch.is_grad_enabled():
            self.serving, self._results = own, results

    def saved_by(self, dispatcher: Dispatcher) -> tuple[list[Value], SavedMetadata]:
        outputs, saved, metadata = self._results or self._run(dispatcher)
        if not self._results:
            self.check_outputs(outputs)
        return saved, metadata

    def uncompiled(self, tangents: Tangents, cause: CannotTrace) -> Gradients:
        """Ends the replay in eager. If the cause is an output without a derivative, this raises eager's error."""
        forward, info = self._forward, self._forward.region.info
        with forward.inputs.rng_rewound():
            form = RecomputedForm(info.first, self._scope)
            gradients, outputs, passed = form.eagerly(self.inputs, tangents)
        if not info.first.traced.forward.rng_matches_eager:
            way_out = "Inductor's random numbers cannot be drawn outside it; set options={'fallback_random': True}"
            raise CannotReplay(f"{cause}. {way_out}")
        self.check_outputs(outputs)
        forward.region.record.fall_back(f"a backward replays the region uncompiled, because {cause}")
        self.finish()
        return hooked_outputs.refusing_to_miss(self._ctx, gradients, passed) if passed else gradients

    def finish(self) -> None:
        self._forward.region.record.count("replays")
        self._forward.release_unread(self._ctx, self._scope)

    def _run(self, dispatcher: Dispatcher) -> Results:
        with self._forward.inputs.rng_rewound(), subclasses.outside_transforms(), torch.no_grad():
            inputs = with_mutated_copied(self.inputs, self._forward.region.info.mutated)
            return dispatcher.plan.run_forward(StandInContext(), inputs)

    def check_outputs(self, outputs: Values) -> None:
        """For a further run of the forward, during which another thread may have drawn from the generator."""
        tolerance = max(_BETWEEN_COMPILES, 4 * evidence.rounding(self._outputs))
        if not all(evidence.agree(*pair, tolerance) for pair in zip(self._outputs, outputs)):
            raise self._differs(0)

    def _check(self, before: Values | None, dispatcher: Dispatcher, results: Results) -> None:
        """`before` is all that the forward saved, unless a backward has freed it. Hooks may have compressed it."""
        (outputs, saved, _), forward, plan = results, self._forward, self._forward.dispatcher.plan
        read = list(bits(plan.saved_read_for(self._scope), len(saved)))
        expected = forward.inputs.output_fingerprints or {}
        for slot in bits(self._scope.defined_tangents, len(plan.traced.slots)):
            position = plan.traced.slots[slot].position
            if not evidence.has_fingerprints(outputs[position], expected.get(position, [])):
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
            if not set(read) <= same | known.keys() and not forward.inputs.serve_any_backward:
                raise InputLost(FREED)
            read = [index for index in read if index in known or index in same]
        if differing := [plan.args.saved[index] for index in read if index not in same]:
            suspects, agreeing = plan.inputs_behind(differing), (plan.args.saved[i] for i in read if i in same)
            cleared = plan.inputs_behind(arg for arg in agreeing if plan.input_aliased_by(arg) is None)
            raise self._differs(suspects & ~cleared or suspects, forward.is_packed)

    def _within_rounding(self, before: Values, dispatcher: Dispatcher, results: Results, among: set[int]) -> set[int]:
        """The saved values that agree. Half precision's tolerance can hide a change, so it needs runs that vary."""
        outputs, saved, _ = results
        rounding = evidence.rounding([*outputs, *saved])
        same = {index for index in among if evidence.agree(before[index], saved[index], min(rounding, _REPEATABLE))}
        close = {index for index in among - same if evidence.agree(before[index], saved[index], rounding)}
        if close and dispatcher is self._forward.dispatcher:
            _, again, _ = self._run(dispatcher)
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
