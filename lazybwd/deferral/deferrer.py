"""Stands before a region with costly outputs. Picks, for each forward, the outputs to watch and those to leave out."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from lazybwd._torch.dynamo import frame, logs
from lazybwd._torch.dynamo.settings import Settings
from lazybwd._torch.eager import compiling, cudagraphs, engine
from lazybwd._torch.eager.announcements import ANNOUNCER
from lazybwd._torch.eager.lazy_tensor import LazyTensor
from lazybwd.compiler.region_graph import RegionGraph
from lazybwd.core.options import Options
from lazybwd.core.records import RegionRecord
from lazybwd.core.signature import bits
from lazybwd.deferral import consumers, splitting
from lazybwd.deferral.forms import Form, Forms, output_names
from lazybwd.deferral.history import Habit, History, Moment
from lazybwd.deferral.pending import deferred_outputs
from lazybwd.deferral.watched import watched
from lazybwd.loss_head.matching import Head
from lazybwd.planning.notes import Note


class Deferrer:
    def __init__(
        self,
        whole: Callable[..., Any],
        graph: RegionGraph,
        heads: Sequence[Head],
        settings: Settings,
        options: Options,
        record: RegionRecord,
        note: Note,
    ) -> None:
        self._forms, self._record = Forms(whole, graph, heads, settings, options, record, note), record
        self._note, outputs = note.on("outputs"), splitting.tensor_outputs(graph.module)
        noted = self._note.read(count=3)
        expected = Habit(*noted) if noted and Habit(*noted).fits(outputs) else None
        self._history = History(outputs, expected)
        self._forms.on_tangents(expected.with_tangents if expected else 0)
        self._unread = self._history.unread
        self._count, self._in_a_pool = len(frame.outputs_of(graph.module)), settings.cudagraphs
        self._backwards, self._latest = ANNOUNCER.backwards, self._forms.whole
        self._observers = {self._latest.observer} if self._latest.observer else set()
        self._by_checkpoint: weakref.WeakKeyDictionary[Any, tuple[Form, int]] = weakref.WeakKeyDictionary()
        self._why_off: str | None = None

    def __call__(self, *inputs: Any) -> Any:
        checkpoint, history, whole = engine.checkpoint_in_progress(), self._history, self._forms.whole
        if compiling.is_on_fake_tensors():  # DDP's splitter runs each part while it compiles the next.
            return whole.run(*inputs)
        if engine.current_backward() != -1:
            return self._inside_a_backward(checkpoint, inputs)
        had_tangents, backwards, self._backwards = self._take_tangents(), self._backwards, ANNOUNCER.backwards
        is_training = history.on_forward(had_tangents or backwards != self._backwards)
        if history.unread != self._unread:
            self._unread = history.unread
            self._note.write(history.habit)
        costly = self._forms.costly_among(history.without_tangent)
        if costly or not (is_training and history.gets_tangents):  # Otherwise its own backward tells of each step.
            ANNOUNCER.listen()
        form, to_watch = self._choose(inputs) if costly and is_training else (whole, 0)
        if checkpoint is not None:  # Its recomputation must save the same tensors.
            form, to_watch = self._by_checkpoint.setdefault(checkpoint, (form, to_watch))
        if form is not self._latest:
            self._switch_to(form)
        if form is not whole or to_watch:
            return self._run(form, to_watch, inputs, Moment(history))
        if not costly & ~history.quiet:
            return whole.run(*inputs)
        consumers.note_inputs(inputs)
        outputs = whole.run(*inputs)
        consumers.note_outputs(outputs, costly, Moment(history))
        return outputs

    def _inside_a_backward(self, checkpoint: Any, inputs: Sequence[Any]) -> Any:
        if checkpoint is None and engine.is_recomputing():
            self._why_off = "it is recomputed under saved-tensor hooks other than those of PyTorch's checkpoint"
        if checkpoint is None or checkpoint not in self._by_checkpoint:
            return self._forms.whole.run(*inputs)
        return self._run(*self._by_checkpoint[checkpoint], inputs, Moment(self._history, counts=False))

    def _take_tangents(self) -> bool:
        found = False
        for observer in self._observers:
            if (tangents := observer.take_tangents()) is not None:
                self._history.on_tangents(tangents)
                self._forms.on_tangents(tangents)
                found = True
        return found

    def _choose(self, inputs: Sequence[Any]) -> tuple[Form, int]:
        """What runs, and a bit for each output to watch."""
        history, forms = self._history, self._forms
        if not history.quiet or cudagraphs.is_capturing():
            return forms.whole, 0
        if reason := self._why_not_now():
            forms.note_not_deferred(reason, forms.costly_among(history.quiet))
            return forms.whole, 0
        form = (forms.without(history.unread, inputs) if history.unread else None) or forms.whole
        # A compiled reader would have to be compiled again for a wrapper.
        to_watch = forms.worth_deferring(history.quiet, inputs) if logs.optional_compiles_allowed() else 0
        history.on_watched(to_watch)
        return form, to_watch & ~(form.tail.outputs if form.tail else 0)

    def _why_not_now(self) -> str | None:
        if engine.is_checkpointing() and engine.checkpoint_in_progress() is None:
            return "it runs under a checkpoint other than PyTorch's"
        state = self._forms.whole.state
        if state and state.higher_order.streak.length:
            return "its backward has create_graph=True"
        return self._why_off

    def _switch_to(self, form: Form) -> None:
        if form.state and self._latest.state:
            form.state.retention.take_over_from(self._latest.state.retention)
        self._latest, self._observers = form, self._observers | ({form.observer} if form.observer else set())
        if form.tail:
            self._record.note_deferred(output_names(form.tail.outputs))

    def _run(self, form: Form, to_watch: int, inputs: Sequence[Any], moment: Moment) -> Any:
        form = form if form.accepts(inputs) else self._forms.whole
        wrap, observer = functools.partial(watched, moment, self._in_a_pool), form.observer
        results = observer.wrapping(to_watch, wrap, form.run, inputs) if observer and to_watch else form.run(*inputs)
        outputs = list(results[: self._count])
        for index in bits(to_watch, self._count):
            if type(outputs[index]) is not LazyTensor:
                if outputs[index].requires_grad:  # It has not come straight from the region's node.
                    moment.on_consumed(1 << index)
                else:
                    outputs[index] = wrap(index, outputs[index])
        if form.tail:
            for index, output in deferred_outputs(form.tail, inputs, results, self._record, moment).items():
                outputs[index] = output
        return outputs
