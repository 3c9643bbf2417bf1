"""One forward, from its call until its last backward: what it saved, and which backwards have used it up."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from lazybwd._torch.eager import compiling, cudagraphs, engine, streams
from lazybwd._torch.eager.cudagraphs import Graphed
from lazybwd.compiler.plan import Results
from lazybwd.compiler.staged import now
from lazybwd.core.activity import Kind
from lazybwd.core.restride import restrided
from lazybwd.core.signature import ALL, SavedIndex, Scope, bits, mask_of
from lazybwd.dispatch import Dispatcher
from lazybwd.runtime import late_saved
from lazybwd.runtime.evidence import Evidence, checksums
from lazybwd.runtime.leftovers import Held, Leftovers
from lazybwd.runtime.replay_inputs import ReplayInputs
from lazybwd.runtime.samples import Samples
from lazybwd.runtime.stage_chain import Chain
from lazybwd.runtime.state import RegionState

Start = tuple[RegionState, Dispatcher, ReplayInputs, list[torch.Tensor], Chain | None, Sequence[Any]]
"""What is settled before a forward runs. The list has the inputs to save for a replay, and the last are all inputs."""


class ForwardState:
    """It lives on `ctx`. Autograd holds the plan's checked tensors, their version sentinels, and then the inputs."""

    started = was_watched = False
    finished_backwards: tuple[Scope, ...] = ()
    """Those that ran without `retain_graph`."""
    freed_in_step = 0
    _leftovers: Leftovers | None = None
    _saved_sums: dict[int, torch.Tensor] | None = None
    _samples: Samples | None = None
    _unpacked: list[torch.Tensor] | None = None

    def __init__(self, ctx: Any, start: Start, results: Results, graphed: Graphed | None) -> None:
        self.region, self.dispatcher, self.inputs, inputs_to_save, self.chain, arguments = start
        outputs, saved, self.metadata = results
        self._graphed, info = graphed, self.region.info
        self.streams = streams.current() if streams.TABLE else []
        self._in_first_step = self.region.retention.before_first_backward
        self._outputs = info.has_independent_outputs and [weakref.ref(outputs[p]) for p in info.tangent_positions]
        plan, hooked = self.dispatcher.plan, engine.saved_tensor_hooks()
        # Other plans do not save for every output, so only the outputs themselves can show that a replay went astray.
        is_whole = info.first.has_backward and not plan.serves.tangent_types
        self._output_sums = None if is_whole else checksums(outputs, ALL)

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
        if (plan.is_bet or self.region.retention.saw_replay) and not (hooked or graphed) and plan.recomputes_from:
            self._samples = Samples(saved, plan.recomputes_from)
        self.region.record.activity.note(Kind.PLAN, self.dispatcher.record.cost, self.metadata.symbols)
        # DDP's splitter runs each part once on fake tensors, which hold nothing.
        if (record := self.dispatcher.record).forwards or not compiling.is_on_fake_tensors():
            record.count_forward()
        if record.forwards == 1:
            stock_saves = self.region.planner.stock_saves
            self.dispatcher.measure(saved[: plan.args.num_checked], arguments, self.metadata, stock_saves)

    def next_functions(self, ctx: Any) -> Sequence[Any]:
        """The edges to the inputs' own nodes."""
        return self.chain.next_functions(ctx) if self.chain else ctx.next_functions

    def on_outputs_replaced(self, outputs: Sequence[Any]) -> None:
        self._outputs = self._outputs and [weakref.ref(outputs[p]) for p in self.region.info.tangent_positions]

    def on_watched(self) -> None:
        self.was_watched = True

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
        if not self._outputs or region.info.cudagraphs or not self.dispatcher.plan.serves.covers(Scope()):
            return 0
        return self.available & self.dispatcher.plan.saved_read_for(Scope(sum(1 << s for s in self._waiting(scope))))

    def _independent_of(self, scope: Scope) -> int:
        done = scope.defined_tangents
        for earlier in self.finished_backwards:
            done |= earlier.defined_tangents
        return self.region.info.independent_of(done) if self._outputs and done else 0

    def _waiting(self, scope: Scope) -> dict[int, torch.Tensor]:
        """By their slots, the outputs that the user still has, and that eager could take a backward of next."""
        slots, references = self._independent_of(scope), self._outputs or ()
        return {slot: output for slot in bits(slots, len(references)) if (output := references[slot]()) is not None}

    def take_saved(
        self, ctx: Any, scope: Scope, reads: Sequence[SavedIndex], retained: bool, hold: int, in_stages: bool
    ) -> list[Any]:
        """The plan's saved values, for a backward that `reads` some of them. Unless `retained`, it releases them.

        For a backward `in_stages`, some of them are `Late`.
        """
        count, is_packed = self.dispatcher.plan.args.num_checked, self._versions is None
        stays_packed = in_stages and is_packed and not (hold or self.finished_backwards or self._unpacked)
        tensors: list[Any]
        if stays_packed:
            tensors, unchecked = late_saved.unpacked_when_read(ctx, self._strides, self._on_unpacked), self._unchecked
        else:
            tensors, unchecked = self._unpack(ctx, reads) if reads or hold else ([], self._unchecked)
        saved = [*(tensors[:count] or [None] * count), *unchecked]
        if self._graphed:
            self.before_reading([saved[index] for index in reads])
        is_lost_bet = self._samples and not self.dispatcher.plan.scope.covers(scope)
        if is_lost_bet and (changed := self._changed(saved, scope, mask_of(reads))):
            self.region.planner.stop_betting(changed)
        if not retained:
            self._release(ctx, scope, hold, tensors, unchecked, reads)
        if in_stages and not is_packed and tensors:
            late_saved.check_when_read(saved, zip(self._indices(), tensors), self.dispatcher.plan.aliases.exposed)
        return saved

    def _on_unpacked(self, index: int, tensor: torch.Tensor) -> None:
        """What was still packed when the backward began could not be summed then."""
        plan = self.dispatcher.plan
        is_computed = index < plan.args.num_checked and plan.args.saved[index] not in plan.inputs_by_arg
        if is_computed and self._in_first_step and self._saved_sums is not None:
            self._saved_sums.update(zip([index], checksums([tensor], 1).values()))

    def _changed(self, saved: Sequence[Any], scope: Scope, among: int = ALL) -> list[str]:
        """The names of what has silently changed, among the tensors that the backward for `scope` recomputes from."""
        if not self._samples or cudagraphs.is_capturing():
            return []
        plan = self.dispatcher.plan
        names = {alias: plan.input_names[index] for alias, index in plan.aliases.inputs}
        changed = self._samples.changed(saved, plan.saved_read_for(scope) & among)
        return [names.get(index, "an output") for index in changed]

    def release_unread(self, ctx: Any, scope: Scope) -> None:
        """Ends a backward that has read no saved tensor."""
        if not (engine.graph_is_retained() or (scope.watch and scope.watch.asked)):
            held = self._leftovers and self._leftovers.get()
            hold, tensors, unchecked = (self.to_hold_after(scope), *held[1:]) if held else (0, [], [])
            self._release(ctx, scope, hold, tensors, unchecked, ())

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
        changed = self._changed(saved, scope) if saved else []
        return inputs, Evidence(saved, self._saved_sums, self._output_sums, changed, self._versions is None)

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

    def _release(
        self, ctx: Any, scope: Scope, hold: int, tensors: list[Any], unchecked: list[Any], reads: Sequence[SavedIndex]
    ) -> None:
        """Frees what a backward without `retain_graph` frees, except what may be needed if it was only a part."""
        info = self.region.info
        if scope is not info.full_scope and info.leaves_work(scope, self.finished_backwards):
            self._leave(scope, Held(hold, tensors, unchecked), reads)
        elif self.finished_backwards or self._samples or self._output_sums or self.inputs.holds_memory:
            self.let_go()
        if self._unchecked:
            self._unchecked = [None] * len(self._unchecked)
        self.finished_backwards += (scope,)
        engine.free_saved_tensors(ctx)

    def _leave(self, scope: Scope, saved: Held, reads: Sequence[SavedIndex]) -> None:
        retention, plan, (mask, tensors, unchecked) = self.region.retention, self.dispatcher.plan, saved
        hold_inputs, prepare = retention.on_work_left(self, self._in_first_step, bool(self._independent_of(scope)))
        if hold_inputs:
            self.inputs.hold(list(map(now, tensors[self._inputs_start :])))
        else:
            self.inputs.release(keep_rng=prepare)
        if not self.finished_backwards:
            self.freed_in_step = retention.step
            if prepare and tensors and mask != ALL and not cudagraphs.is_capturing():
                # After the first step, summing what this backward reads as well would cost too much.
                skipped = {index for index, _ in plan.aliases.inputs}.union(() if self._in_first_step else reads)
                values = [*tensors[: plan.args.num_checked], *unchecked]
                self._saved_sums = checksums(values, ~sum(1 << index for index in skipped))
        self._leftovers = None
        if mask:
            # Detached, because a saved output would hold this forward in a cycle that Python cannot see.
            tensors = [each.detach() if mask >> i & 1 else None for i, each in zip(self._indices(), tensors)]
            unchecked = [each if mask >> i & 1 else None for i, each in enumerate(unchecked, plan.args.num_checked)]
            outputs = None if retention.expects_a_split else list(self._waiting(scope).values())
            self._leftovers = Leftovers(Held(mask, tensors, unchecked), outputs)
        else:
            self._samples = None

    def let_go(self) -> None:
        """No further backward is expected."""
        self._leftovers = self._saved_sums = self._output_sums = self._samples = None
        self.inputs.release()
