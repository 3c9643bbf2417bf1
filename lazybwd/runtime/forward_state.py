"""One forward, from its call until its last backward: what it saved, and which backwards have used it up."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from lazybwd._torch.eager import compiling, cudagraphs, engine, streams
from lazybwd._torch.eager.cudagraphs import Graphed
from lazybwd.compiler.plan import Results
from lazybwd.compiler.staged import Late, now
from lazybwd.core.activity import Kind
from lazybwd.core.restride import restrided
from lazybwd.core.signature import ALL, SavedIndex, Scope, bits, mask_of
from lazybwd.dispatch import Dispatcher
from lazybwd.runtime import late_saved
from lazybwd.runtime.evidence import Evidence, Fingerprints, fingerprints
from lazybwd.runtime.leftovers import Held, Leftovers
from lazybwd.runtime.replay_inputs import ReplayInputs
from lazybwd.runtime.sources import CHANGED, Sources
from lazybwd.runtime.stage_chain import Chain
from lazybwd.runtime.state import RegionState

Start = tuple[RegionState, Dispatcher, ReplayInputs, list[torch.Tensor], Chain | None, Sequence[Any]]
"""What is settled before a forward runs. The list has the inputs to save for a replay, and the last are all inputs."""


class ForwardState:
    """It lives on `ctx`. Autograd holds the plan's checked tensors, their version sentinels, and then the inputs."""

    started = was_watched = _has_a_derivative = False
    finished_backwards: tuple[Scope, ...] = ()
    """Those that ran without `retain_graph`."""
    freed_in_step = 0
    light_nodes: Sequence["weakref.ref[Any]"] = ()
    """One for each later level of its outputs."""
    _leftovers: Leftovers | None = None
    _saved_fingerprints: Fingerprints | None = None
    _output_fingerprints: Fingerprints | None = None
    _sources: Sources | None = None
    _unpacked: list[torch.Tensor] | None = None

    def __init__(self, ctx: Any, start: Start, results: Results, graphed: Graphed | None) -> None:
        self.region, self.dispatcher, self.inputs, inputs_to_save, self.chain, arguments = start
        outputs, saved, self.metadata = results
        self._graphed, info = graphed, self.region.info
        self.streams = streams.current() if streams.TABLE else []
        self._in_first_step = self.region.retention.before_first_backward
        self.outputs = list(map(weakref.ref, info.pick_slots(outputs)))
        """By their slots."""
        plan, hooked = self.dispatcher.plan, engine.saved_tensor_hooks()
        if hooked or plan.sources or self.inputs.serve_any_backward:
            self._take_fingerprints(outputs, saved, bool(hooked))

        tensors, self._unchecked = saved[: plan.args.num_checked], saved[plan.args.num_checked :]
        self._aliased: Sequence[SavedIndex] = ()
        """For each version sentinel, the saved tensor that aliases it. As in eager, what a hook packs has none."""
        if not hooked and (pairs := plan.aliases.version_sentinels(saved, arguments, outputs)):
            self._aliased, sentinels = zip(*pairs)
            tensors += sentinels
        self._inputs_start = len(tensors)
        ctx.to_save = (*tensors, *inputs_to_save)
        self._versions: Any = None if hooked else engine.versions(tensors)
        self._strides = [None if t.is_nested else t.stride() for t in ctx.to_save] if hooked else None
        self.region.record.activity.note(Kind.PLAN, self.dispatcher.record.cost, self.metadata.symbols)
        # DDP's splitter runs each part once on fake tensors, which hold nothing.
        if (record := self.dispatcher.record).forwards or not compiling.is_on_fake_tensors():
            record.count_forward()
        if record.forwards == 1:
            stock_saves = self.region.planner.stock_saves
            self.dispatcher.measure(saved[: plan.args.num_checked], arguments, self.metadata, stock_saves)

    def _take_fingerprints(self, outputs: Sequence[Any], saved: Sequence[Any], is_hooked: bool) -> None:
        info, plan = self.region.info, self.dispatcher.plan
        if plan.sources and not compiling.is_on_fake_tensors():
            self._sources = Sources(plan, saved, self.region.retention.expects_a_check)
        # Such a plan does not save for every output, so only the outputs can show that a replay drew other numbers.
        if self.inputs.serve_any_backward and info.generators:
            self._output_fingerprints = fingerprints(outputs, ALL)
        may_replay = self.inputs.expect_a_replay or info.has_independent_outputs
        if is_hooked and may_replay and not engine.is_checkpointing():  # The hooks may give back other values.
            self._saved_fingerprints = fingerprints(saved, ALL)

    def next_functions(self, ctx: Any) -> Sequence[Any]:
        """The edges to the inputs' own nodes."""
        return self.chain.next_functions(ctx) if self.chain else ctx.next_functions

    def on_outputs_replaced(self, outputs: Sequence[Any], light_nodes: Sequence["weakref.ref[Any]"]) -> None:
        self.outputs, self.light_nodes = list(map(weakref.ref, self.region.info.pick_slots(outputs))), light_nodes

    def on_watched(self) -> None:
        self.was_watched = True

    def on_derivative_linked(self) -> None:
        """That derivative's backward will visit this node, perhaps with no tangent, and must leave the others' work."""
        self._has_a_derivative = True

    def on_first_backward(self, create_graph: bool) -> None:
        self.started, region = True, self.region
        if region.retention.before_first_backward:
            region.retention.on_first_backward()
        if create_graph or region.higher_order.streak.length:
            region.higher_order.streak.observe(create_graph)

    def repeats(self, scope: Scope) -> bool:
        tangents, grads = scope.defined_tangents, scope.needed_grads
        return any(tangents & each.defined_tangents and grads & each.needed_grads for each in self.finished_backwards)

    @property
    def available(self) -> int:
        """A bit for each saved value that is still there."""
        if not self.finished_backwards:
            return ALL
        held = self._leftovers and self._leftovers.get()
        return held.mask if held else 0

    @property
    def _is_at_hand(self) -> bool:
        """Whether unpacking is free. Under hooks it might fetch or recompute all that was saved."""
        return bool(self.available and (self._versions is not None or self._unpacked or self.finished_backwards))

    def can_serve(self, scope: Scope) -> bool:
        """Whether the backward can run from the saved values."""
        plan, available = self.dispatcher.plan, self.available
        if scope.watch and not plan.args.plain:
            return False
        if available == ALL or not plan.serves.covers(scope):
            return plan.serves.covers(scope)
        reads = plan.args.saved_among(plan.pruned(scope.defined_tangents, scope.needed_grads).reads)
        return all(available >> index & 1 for index in reads)

    def to_hold_after(self, scope: Scope) -> int:
        """A bit for each saved value that outlives this backward, although it has no `retain_graph`."""
        region = self.region
        if region.retention.expects_a_split:
            return self.available if region.info.leaves_work(scope, self.finished_backwards) else 0
        if not region.info.has_independent_outputs or region.info.cudagraphs:
            return 0
        if not self.dispatcher.plan.serves.covers(Scope()):
            return 0
        return self.available & self.dispatcher.plan.saved_read_for(Scope(sum(1 << s for s in self._waiting(scope))))

    def _independent_of(self, scope: Scope) -> int:
        done = scope.defined_tangents
        for earlier in self.finished_backwards:
            done |= earlier.defined_tangents
        info = self.region.info
        return info.independent_of(done) if info.has_independent_outputs and (done or self._has_a_derivative) else 0

    def _waiting(self, scope: Scope) -> dict[int, torch.Tensor]:
        """By their slots, the outputs that the user still has, and that eager could take a backward of next."""
        slots, references = self._independent_of(scope), self.outputs
        return {slot: output for slot in bits(slots, len(references)) if (output := references[slot]()) is not None}

    def take_saved(
        self, ctx: Any, scope: Scope, reads: Sequence[SavedIndex], retained: bool, hold: int, in_stages: bool
    ) -> list[Any]:
        """The plan's saved values, for a backward that `reads` some of them. Unless `retained`, it releases them.

        For a backward `in_stages`, some of them are `Late`.
        """
        count, is_packed = self.dispatcher.plan.args.num_checked, self._versions is None
        to_check = self._sources and self.dispatcher.plan.sources_beyond_eager(scope)
        stays_packed = in_stages and is_packed and not (hold or to_check or self.finished_backwards or self._unpacked)
        tensors: list[Any]
        if stays_packed:
            tensors, unchecked = late_saved.unpacked_when_read(ctx, self._strides), self._unchecked
        elif reads or hold or self._is_at_hand:
            tensors, unchecked = self._unpack(ctx, reads)
        else:
            tensors, unchecked = [], self._unchecked
        saved = [*(tensors[:count] or [None] * count), *unchecked]
        if self._graphed:
            self.before_reading([saved[index] for index in reads])
        if self._sources and to_check:
            self._check_sources(self._sources, saved, set(reads).intersection(to_check))
        if not retained:
            self._release(ctx, scope, hold, tensors, unchecked)
        if in_stages and not is_packed and tensors:
            late_saved.check_when_read(saved, zip(self._indices(), tensors), self.dispatcher.plan.aliases.exposed)
        return saved

    def _check_sources(self, sources: Sources, saved: Sequence[Any], among: Iterable[SavedIndex]) -> None:
        self.region.retention.on_sources_checked()
        if not (changed := sources.changed(saved, among)):
            return
        record, way_out = self.region.record, "Make that change after the backward"
        if self.dispatcher.plan.is_bet:
            self.region.planner.stop_betting()
            way_out += ", or pass options={'repartition': False}"
        raise RuntimeError(
            f"lazybwd cannot give eager's gradients for {record.name} ({record.source}): {', '.join(changed)} "
            f"{CHANGED}, and this backward recomputes from it what eager would have saved. {way_out}."
        )

    def release_unread(self, ctx: Any, scope: Scope) -> None:
        """Ends a backward that has read no saved tensor."""
        if not (engine.graph_is_retained() or (scope.watch and scope.watch.asked)):
            is_at_hand = self._is_at_hand
            tensors, unchecked = self._unpack(ctx, ()) if is_at_hand else ([], [])
            self._release(ctx, scope, self.to_hold_after(scope) if is_at_hand else 0, tensors, unchecked)

    @contextlib.contextmanager
    def unpacking_once(self, ctx: Any) -> Iterator[None]:
        """For a backward that may look at the saved tensors several times, which a checkpoint does not allow."""
        before = self._unpacked
        if self._versions is None and not self.finished_backwards:
            self._unpacked = self._unpack(ctx, ())[0]
        try:
            yield
        finally:
            self._unpacked = before

    def for_replay(self, ctx: Any, scope: Scope) -> tuple[list[Any], Evidence]:
        """The inputs as the forward got them, and what it made of them. May raise CannotReplay."""
        plan, available = self.dispatcher.plan, self.available
        tensors, unchecked = self._unpack(ctx, ()) if available else ([], [])
        streams.restore(self.streams)
        inputs = self.inputs.restore(tensors[self._inputs_start :], self.region.info.inputs_read_for(scope))
        saved = [*tensors[: plan.args.num_checked], *unchecked] if available == ALL else None
        self.before_reading([*inputs, *(saved or ())])
        of_saved, of_outputs = self._saved_fingerprints or {}, self._output_fingerprints or {}
        return inputs, Evidence(saved, of_saved, of_outputs, self._sources, self._versions is None)

    def before_reading(self, values: Iterable[Any]) -> None:
        """Tells CUDA graphs that a backward begins, and raises if they have overwritten any of `values`."""
        if self._graphed and self._versions is not None:  # What a hook has packed is no longer in their pool.
            self._graphed.check_memory(values)
        if self._graphed and not torch.is_grad_enabled():  # After `create_graph`, the step's real backward is to come.
            self._graphed.begin_backward()

    def _unpack(self, ctx: Any, reads: Sequence[SavedIndex]) -> tuple[list[Any], list[Any]]:
        """All that autograd holds, and the rest. As in eager, only a change to what is read is an error."""
        unchecked = self._unchecked
        if self._unpacked is not None:
            return list(self._unpacked), unchecked
        if held := self._leftovers and self._leftovers.get():
            tensors, unchecked = list(held.tensors), held.unchecked
        else:
            try:
                tensors = list(ctx.saved_tensors)
            except RuntimeError as error:
                if self._versions is None or engine.CHANGED not in str(error):
                    raise
                tensors = engine.unpack_unchecked(ctx)
            else:
                if self._strides is not None:
                    tensors = [
                        t if stride is None else restrided(t, stride) for t, stride in zip(tensors, self._strides)
                    ]
                return tensors, unchecked
        read = set(reads)
        for tensor, version, index in zip(tensors, self._versions or (), self._indices()):
            if index in read:
                engine.check_version(tensor, version, "a tensor that the backward reads")
        return tensors, unchecked

    def _indices(self) -> list[int]:
        """For each checked tensor and each sentinel, the saved value that it stands for."""
        return [*range(self.dispatcher.plan.args.num_checked), *self._aliased]

    def _release(self, ctx: Any, scope: Scope, hold: int, tensors: list[Any], unchecked: list[Any]) -> None:
        """Frees what a backward without `retain_graph` frees, except what may be needed if it was only a part."""
        info = self.region.info
        if scope is not info.full_scope and info.leaves_work(scope, self.finished_backwards):
            self._leave(scope, Held(hold, tensors, unchecked))
        elif self.finished_backwards or self._sources or self._saved_fingerprints or self.inputs.holds_memory:
            self.let_go()
        if self._unchecked:
            self._unchecked = [None] * len(self._unchecked)
        self.finished_backwards += (scope,)
        engine.free_saved_tensors(ctx)

    def _leave(self, scope: Scope, saved: Held) -> None:
        retention, plan, (mask, tensors, unchecked) = self.region.retention, self.dispatcher.plan, saved
        independent = self._independent_of(scope)
        hold_inputs, prepare = retention.on_work_left(self, self._in_first_step, bool(independent))
        if hold_inputs:
            self.inputs.hold(list(map(now, tensors[self._inputs_start :])))
        else:
            self.inputs.release(may_replay=prepare)
        if not self.finished_backwards:
            self.freed_in_step = retention.step
            if prepare and tensors and mask != ALL and not (self._saved_fingerprints or cudagraphs.is_capturing()):
                # Unless a replay is expected, only what eager could still read is worth a pass over it.
                wanted = ALL if hold_inputs else plan.saved_read_for(Scope(independent))
                wanted &= ~mask_of(index for index, _ in plan.aliases.inputs)
                values = [*tensors[: plan.args.num_checked], *unchecked]
                at_hand = mask_of(index for index, each in enumerate(values) if type(each) is not Late)
                self._saved_fingerprints = fingerprints(values, wanted & at_hand)
        self._leftovers = None
        if mask:
            # Detached, because a saved output would hold this forward in a cycle that Python cannot see.
            tensors = [each.detach() if mask >> i & 1 else None for i, each in zip(self._indices(), tensors)]
            unchecked = [each if mask >> i & 1 else None for i, each in enumerate(unchecked, plan.args.num_checked)]
            outputs = None if retention.expects_a_split else list(self._waiting(scope).values())
            self._leftovers = Leftovers(Held(mask, tensors, unchecked), outputs)
        elif not prepare:
            self._sources = self._saved_fingerprints = self._output_fingerprints = None

    def let_go(self) -> None:
        """No further backward is expected."""
        self._leftovers = self._sources = self._saved_fingerprints = self._output_fingerprints = None
        self.inputs.release()
