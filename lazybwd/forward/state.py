"""One forward, from its call until its last backward: what it saved, and which backwards have used it up."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Generic

import torch

from lazybwd._torch.eager import engine, thread_state
from lazybwd._torch.eager.cudagraphs import Graphed
from lazybwd.compiler.backward_args import Late, now
from lazybwd.compiler.plan import Results
from lazybwd.core.layout import restrided
from lazybwd.core.signature import SavedIndex, Scope
from lazybwd.core.values import ALL, AutogradNode, SavedMask, TangentMask, Value, Values, bits, mask_of
from lazybwd.forward.parts import InputsT, NextFunctions, Start
from lazybwd.forward.region_state import Expect
from lazybwd.forward.saved_tensors import CHANGED, Held, Leftovers, Sources, check_when_read, unpacked_when_read


class ForwardState(Generic[InputsT]):
    """The node's `forward_state`. Autograd holds the checked saved tensors, their version sentinels, then inputs."""

    _has_a_derivative = False
    finished_backwards: tuple[Scope, ...] = ()
    """The backwards that ran without `retain_graph`."""
    first_came_in = 0
    """The partial step in which the first finished backward ran."""
    sources: Sources | None = None
    _leftovers: Leftovers | None = None
    _unpacked: list[torch.Tensor] | None = None
    _peeked: list[Late] | None = None
    """All that hooks hold, if `peek_at` has unpacked a part of it. Hooks need not allow unpacking a tensor twice."""

    def __init__(self, ctx: AutogradNode, start: Start[InputsT], results: Results, graphed: Graphed | None) -> None:
        self.region, self.dispatcher = region, dispatcher = start.region, start.dispatcher
        self.inputs, self.chain = start.inputs, start.chain
        outputs, saved, self.metadata = results
        self._graphed, self._in_first_step = graphed, region.history.before_first_backward
        self.streams = thread_state.streams_in_use() if thread_state.STREAMS else []
        self.outputs = list(map(weakref.ref, region.info.pick_slots(outputs)))
        """The outputs that have a tangent, by their slots."""

        plan, is_packed = dispatcher.plan, bool(engine.saved_tensor_hooks())
        self.is_packed = is_packed
        """Whether saved-tensor hooks hold what the forward has saved."""
        if plan.sources and not thread_state.is_on_fake_tensors():
            self.sources = Sources(plan, saved, region.history.expects_a_check)
        tensors, self._unchecked = saved[: plan.args.num_checked], saved[plan.args.num_checked :]
        self._aliased: Sequence[SavedIndex] = ()
        """For each version sentinel, the saved tensor that aliases it. As in eager, what a hook packs has none."""
        if not is_packed and (pairs := plan.aliases.version_sentinels(saved, start.arguments, outputs)):
            self._aliased, sentinels = zip(*pairs)
            tensors += sentinels
        self._inputs_start = len(tensors)
        ctx.to_save = (*tensors, *start.inputs_to_save)
        self._versions = () if is_packed else engine.versions(tensors)
        self._strides = [None if tensor.is_nested else tensor.stride() for tensor in ctx.to_save] if is_packed else ()

        if not dispatcher.is_measured:
            if thread_state.is_on_fake_tensors():  # DDP's splitter runs each part on fakes, which hold nothing.
                return
            dispatcher.measure(saved, start.arguments, self.metadata, region.planner.first.saved_bytes)
        region.record.count_forward(dispatcher.record, self.metadata.symbols)

    def next_functions(self, ctx: AutogradNode) -> NextFunctions:
        """The edges to the inputs' own nodes."""
        return self.chain.next_functions(ctx) if self.chain else ctx.next_functions

    def on_outputs_replaced(self, outputs: Values) -> None:
        """The user gets these outputs in place of the node's own."""
        self.outputs = list(map(weakref.ref, self.region.info.pick_slots(outputs)))

    def on_derivative_linked(self) -> None:
        """A derivative's backward will visit this node, perhaps with no tangent, and must not free what others need."""
        self._has_a_derivative = True

    def repeats(self, scope: Scope) -> bool:
        tangents, grads = scope.defined_tangents, scope.needed_grads
        return any(tangents & done.defined_tangents and grads & done.needed_grads for done in self.finished_backwards)

    @property
    def available(self) -> SavedMask:
        """A bit for each saved value that is still there."""
        if not self.finished_backwards:
            return ALL
        held = self._leftovers and self._leftovers.get()
        return held.mask if held else 0

    @property
    def _is_at_hand(self) -> bool:
        """Whether unpacking is free. Under hooks it might fetch or recompute all that was saved."""
        return bool(self.available and (not self.is_packed or self._unpacked or self.finished_backwards))

    def can_serve(self, scope: Scope) -> bool:
        """Whether the backward can run from the saved values."""
        plan, available = self.dispatcher.plan, self.available
        if scope.hooked and not plan.args.plain:
            return False
        if available == ALL or not plan.serves.covers(scope):
            return plan.serves.covers(scope)
        reads = plan.args.saved_among(plan.pruned(scope.defined_tangents, scope.needed_grads).reads)
        return all(available >> index & 1 for index in reads)

    def to_hold_after(self, scope: Scope) -> SavedMask:
        """A bit for each saved value that outlives this backward, although it has no `retain_graph`."""
        region, plan = self.region, self.dispatcher.plan
        if region.history.expects_separate_backwards:
            return self.available if region.info.leaves_work(scope, self.finished_backwards) else 0
        if not region.info.has_independent_outputs or region.info.cudagraphs or not plan.serves.covers(Scope()):
            return 0
        return self.available & plan.saved_read_for(Scope(sum(1 << n for n in self._waiting(scope))))

    def _independent_of(self, scope: Scope) -> TangentMask:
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
        self, ctx: AutogradNode, scope: Scope, reads: Sequence[SavedIndex], retained: bool, hold: SavedMask, late: bool
    ) -> list[Value]:
        """The plan's saved values, for a backward that `reads` some of them. Unless `retained`, all are released.

        `late` is for a backward in stages, and makes some of the values `Late`.
        """
        plan, is_packed = self.dispatcher.plan, self.is_packed
        count, to_check = plan.args.num_checked, self.sources and plan.sources_beyond_eager(scope)
        stays_packed = late and is_packed and not (hold or to_check or self.finished_backwards or self._unpacked)
        tensors: list[Value]
        if stays_packed:
            tensors, unchecked = self._peeked or unpacked_when_read(ctx, self._strides), self._unchecked
        elif reads or hold or self._is_at_hand:
            tensors, unchecked = self._unpack(ctx, reads)
        else:
            tensors, unchecked = [], self._unchecked
        self._peeked = None
        saved = [*(tensors[:count] or [None] * count), *unchecked]
        if self._graphed:
            self.before_reading([saved[index] for index in reads])
        if self.sources and to_check:
            self._check_sources(self.sources, saved, set(reads).intersection(to_check))
        if not retained:
            self._release(ctx, scope, hold, tensors, unchecked)
        if late and not is_packed and tensors:
            check_when_read(saved, zip(self._indices(), tensors), plan.aliases.exposed)
        return saved

    def _check_sources(self, sources: Sources, saved: Values, among: Iterable[SavedIndex]) -> None:
        self.region.history.on_sources_checked()
        if not (changed := sources.changed(saved, among)):
            return
        way_out = "Make that change after the backward"
        if self.dispatcher.plan.is_bet:
            self.region.planner.stop_betting()
            way_out += ", or pass options={'repartition': False}"
        raise RuntimeError(
            f"lazybwd cannot give eager's gradients for {self.region.record.title}: {', '.join(changed)} "
            f"{CHANGED}, and this backward recomputes from it what eager would have saved. {way_out}."
        )

    def release_unread(self, ctx: AutogradNode, scope: Scope) -> None:
        """Ends a backward that has read no saved tensor."""
        if not (engine.graph_is_retained() or (scope.hooked and scope.hooked.asked)):
            is_at_hand = self._is_at_hand
            tensors, unchecked = self._unpack(ctx, ()) if is_at_hand else ([], [])
            self._release(ctx, scope, self.to_hold_after(scope) if is_at_hand else 0, tensors, unchecked)

    @contextlib.contextmanager
    def unpacking_once(self, ctx: AutogradNode) -> Iterator[None]:
        """For a backward that may look at the saved tensors several times, which a checkpoint does not allow."""
        before = self._unpacked
        if self.is_packed and not self.finished_backwards:
            self._unpacked = self._unpack(ctx, ())[0]
        try:
            yield
        finally:
            self._unpacked = before

    def peek(self, ctx: AutogradNode) -> tuple[list[Value] | None, list[Value]]:
        """The plan's saved values if they are all still there, and the inputs that autograd holds. It frees nothing."""
        available = self.available
        tensors, unchecked = self._unpack(ctx, ()) if available else ([], [])
        saved = [*tensors[: self.dispatcher.plan.args.num_checked], *unchecked] if available == ALL else None
        return saved, tensors[self._inputs_start :]

    def peek_at(self, ctx: AutogradNode, indices: Sequence[SavedIndex]) -> list[Value]:
        """Some of the plan's saved values, for a backward that will call `take_saved` next."""
        if indices and self.is_packed and not (self.finished_backwards or self._unpacked):
            self._peeked = unpacked_when_read(ctx, self._strides)
        tensors, unchecked = (
            (self._peeked, self._unchecked) if self._peeked or not indices else self._unpack(ctx, indices)
        )
        saved = [*(tensors or ())[: self.dispatcher.plan.args.num_checked], *unchecked]
        return [now(saved[index]) for index in indices]

    def before_reading(self, values: Iterable[Value]) -> None:
        """Tells CUDA graphs that a backward begins, and raises if they have overwritten any of `values`."""
        if self._graphed and not self.is_packed:  # What a hook has packed is no longer in their pool.
            self._graphed.check_memory(values)
        if self._graphed and not torch.is_grad_enabled():  # After `create_graph`, the step's real backward is to come.
            self._graphed.begin_backward()

    def _unpack(self, ctx: AutogradNode, reads: Sequence[SavedIndex]) -> tuple[list[Value], list[Value]]:
        """All that autograd holds, and the unchecked values. As in eager, only a change to what is read is an error."""
        unchecked = self._unchecked
        if self._unpacked is not None:
            return list(self._unpacked), unchecked
        if self._peeked is not None:
            return list(map(now, self._peeked)), unchecked
        if held := self._leftovers and self._leftovers.get():
            tensors, unchecked = list(held.tensors), held.unchecked
        else:
            try:
                tensors = list(ctx.saved_tensors)
            except RuntimeError as error:
                if self.is_packed or engine.CHANGED not in str(error):
                    raise
                tensors = engine.unpack_unchecked(ctx)
            else:
                if self.is_packed:
                    pairs = zip(tensors, self._strides)
                    tensors = [tensor if stride is None else restrided(tensor, stride) for tensor, stride in pairs]
                return tensors, unchecked
        read = set(reads)
        for tensor, version, index in zip(tensors, self._versions, self._indices()):
            if index in read:
                engine.check_version(tensor, version, "a tensor that the backward reads")
        return tensors, unchecked

    def _indices(self) -> list[int]:
        """For each checked tensor and each sentinel, the saved value that it stands for."""
        return [*range(self.dispatcher.plan.args.num_checked), *self._aliased]

    def _release(
        self, ctx: AutogradNode, scope: Scope, hold: SavedMask, tensors: list[Value], unchecked: list[Value]
    ) -> None:
        """Frees what a backward without `retain_graph` frees, except what may be needed if it was only a part."""
        info = self.region.info
        if scope is not info.full_scope and info.leaves_work(scope, self.finished_backwards):
            self._end_partial_backward(scope, Held(hold, tensors, unchecked))
        elif self.finished_backwards or self.sources or self.inputs.holds_memory:
            self.let_go()
        if self._unchecked:
            self._unchecked = [None] * len(self._unchecked)
        self.finished_backwards += (scope,)
        engine.free_saved_tensors(ctx)

    def _end_partial_backward(self, scope: Scope, held: Held) -> None:
        history, plan, (hold, tensors, unchecked) = self.region.history, self.dispatcher.plan, held
        independent = self._independent_of(scope)
        expectation = self.region.retention.on_partial_backward(self, self._in_first_step, bool(independent))
        if not self.finished_backwards:
            self.first_came_in = history.partial_steps
        if expectation is Expect.NOTHING:
            return self.let_go()
        holds_inputs = expectation is Expect.ANY_BACKWARD
        self.inputs.on_partial_backward(tensors[self._inputs_start :] if holds_inputs else None)
        if tensors and hold != ALL and not self.finished_backwards:
            # Unless a replay is expected, only what eager could still read is worth a pass over it.
            wanted = ALL if holds_inputs else plan.saved_read_for(Scope(independent))
            wanted &= ~mask_of(index for index, _ in plan.aliases.inputs)
            self.inputs.before_saved_are_freed([*tensors[: plan.args.num_checked], *unchecked], wanted)
        self._leftovers = None
        if hold:
            # Detached, because a saved output would hold this forward in a cycle that Python cannot see.
            tensors = [tensor.detach() if hold >> i & 1 else None for i, tensor in zip(self._indices(), tensors)]
            unchecked = [value if hold >> i & 1 else None for i, value in enumerate(unchecked, plan.args.num_checked)]
            outputs = None if history.expects_separate_backwards else list(self._waiting(scope).values())
            self._leftovers = Leftovers(Held(hold, tensors, unchecked), outputs)

    def let_go(self) -> None:
        """No further backward is expected."""
        self._leftovers = self.sources = None
        self.inputs.release()
