"""Gives the recorder each call that takes lazy logits in eager, and keeps their record beside them.

An operator that keeps the rows whole runs as it is, so autograd builds eager's own history, but its values wait. That
history is the long way back. The record serves only as long as the tensor has the values and the history that it saw.
"""

import contextlib
import inspect
import math
import os
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lazybwd._torch.eager import cudagraphs, ddp_sink, engine, hooks, lazy_tensor, subclasses, thread_state
from lazybwd._torch.eager.deferring import layout_of
from lazybwd._torch.eager.lazy_tensor import LazyTensor
from lazybwd._torch.fx.nodes import name_in_python
from lazybwd._torch.fx.trees import tree_leaves, tree_map_only
from lazybwd.core.records import Feature
from lazybwd.core.values import Value, Values
from lazybwd.graph import operators
from lazybwd.logits.analysis.layers import are_too_small
from lazybwd.logits.lazy.shortcut import Watch
from lazybwd.logits.recording import reductions, steps, terms
from lazybwd.logits.recording.calls import Call
from lazybwd.logits.recording.terms import Product, Recorded, Stacked, Unsupported
from lazybwd.logits.reducing import reduce
from lazybwd.logits.reducing.heads import Forward
from lazybwd.logits.reducing.real import RealHost, Rows

_reader: ContextVar[tuple[str, str] | None] = ContextVar("reader", default=None)
"""The name of the function that is running on lazy logits as it is, and why."""
_OURS = str(Path(inspect.getfile(torch)).parent) + os.sep, str(Path(__file__).parents[2]) + os.sep
_FOREIGN = "takes logits that have come through a custom Function"


class Track:
    """The `Recorder` of one lazy tensor."""

    def __init__(
        self, lazy: Tensor, recorded: Recorded | Stacked, watches: Sequence[Watch] | None, is_in_ddps_sink: bool = False
    ) -> None:
        """`watches` are those of its sources. None if their history is not the one that was recorded."""
        self.recorded, self._recipe = recorded, lazy_tensor.source_of(lazy).recipe
        self._sources = watches if lazy.grad_fn or is_in_ddps_sink else None
        self._own = Watch.of(lazy) if lazy.grad_fn and watches is not None else None

    def has_the_values_of(self, lazy: Tensor) -> bool:
        source = lazy_tensor.source_of(lazy)
        return source is not None and source.recipe is self._recipe and self._recipe.is_waiting

    def watches_for(self, lazy: Tensor) -> Sequence[Watch] | None:
        """For a tensor that requires a gradient."""
        if self._sources is None or lazy.grad_fn is None:
            return None
        # The sink gives its results their history only when it returns, and a watch must come before any hook.
        if self._own is None and ddp_sink.has_made(lazy.grad_fn) and not hooks.has_gradient_hook(lazy):
            self._own = Watch.of(lazy)
        return (*self._sources, self._own) if self._own and engine.edge_of(lazy) == self._own.output.edge else None

    def on_call(self, function: Callable[..., Any], args: Values, kwargs: dict[str, Any]) -> Any:
        spelling = name_in_python(function)
        name, why = operators.operator_spelled(spelling), ""
        if steps.may_know(name) or reductions.may_know(name):
            try:
                return _Calling(function, name, operators.is_spelled_in_place(spelling), args, kwargs).run()
            except Unsupported as reason:
                why = str(reason)
        token = _reader.set((name or getattr(function, "__name__", "a function"), why))
        try:
            return function(*args, **kwargs)
        finally:
            _reader.reset(token)


def begin(logits: Tensor, forward: Forward, has_dynamic_classes: bool) -> None:
    """For a head's own product."""
    assert forward.owned.factors
    dim, has_bias = logits.dim() - 1, forward.owned.factors.bias is not None
    rows, width = Rows.in_order(logits.shape, dim, logits.device), None if has_dynamic_classes else logits.shape[dim]
    product = Product(forward, rows, logits.dtype, width, has_bias, logits.grad_fn)
    lazy_tensor.give_a_recorder(logits, Track(logits, Recorded.like(logits, product, dim, width), ()))


def why_read() -> str:
    """For the report, while logits are being computed."""
    name, why = _reader.get() or ("native or compiled code", "")
    return f"{name} at {_users_line()} {why or 'needs them whole'}"


def _users_line() -> str:
    callers = (f"{frame.f_code.co_filename}:{line}" for frame, line in traceback.walk_stack(inspect.currentframe()))
    return next((caller for caller in callers if not caller.startswith(_OURS)), "an unknown line")


class _Calling:
    """One call. Unsupported is raised only before the function has run."""

    def __init__(self, function: Any, name: str, is_in_place: bool, args: Values, kwargs: dict[str, Any]) -> None:
        self._args, self._kwargs, self._is_in_place = args, kwargs, is_in_place
        tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
        if not all(type(tensor) is LazyTensor or subclasses.is_ordinary(tensor) for tensor in tensors):
            raise Unsupported("takes a tensor subclass")
        if thread_state.is_transforming() or thread_state.is_on_fake_tensors() or cudagraphs.is_capturing():
            raise Unsupported("runs under a transform or a capture")
        tracks = [(tensor, lazy_tensor.recorder_of(tensor)) for tensor in tensors]
        self._tracks = {id(lazy): (lazy, track) for lazy, track in tracks if track and track.has_the_values_of(lazy)}
        if not self._tracks:
            raise Unsupported("takes logits that were changed through another view")
        self._host = RealHost(next(iter(self._tracks.values()))[0].device)
        self._records = {key: self._record_of(*both) for key, both in self._tracks.items()}
        args, kwargs = tree_map_only(LazyTensor, lambda lazy: self._records.get(id(lazy), lazy), (args, kwargs))
        self._call = Call(function, name, args, kwargs, self._host)

    def _record_of(self, lazy: Tensor, track: Track) -> Recorded | Stacked:
        recorded = track.recorded
        if isinstance(recorded, Stacked) or _takes_a_gradient(lazy):
            return recorded
        return replace(recorded, term=terms.detached(recorded.term, self._host))

    def run(self) -> Any:
        if reductions.is_known(self._call) and not self._is_in_place:
            return self._reduce()
        if not steps.is_known(self._call):
            raise Unsupported("")
        return self._step()

    def _watches(self) -> list[Watch] | None:
        found = [track.watches_for(lazy) for lazy, track in self._tracks.values() if _takes_a_gradient(lazy)]
        return None if None in found else list({id(watch): watch for its in found for watch in its}.values())

    def _step(self) -> Any:
        watches, target = self._watches(), self._args[0] if self._is_in_place else None
        with lazy_tensor.waiting(self._host.copy), _without_saved_tensor_hooks():
            result = self._call.function(*self._args, **self._kwargs)
        parts = list(result) if isinstance(result, (tuple, list)) else [result]
        is_the_same = id(result) in self._tracks and result is not target
        if is_the_same or not (parts and all(map(lazy_tensor.source_of, parts))):
            return result
        if self._is_ddps_copy():
            ((source, track),) = self._tracks.values()
            lazy_tensor.give_a_recorder(result, Track(result, track.recorded, track.watches_for(source), True))
            return result
        try:
            is_trained = target is not None and target.requires_grad
            if is_trained and (engine.base_of(target) is not None or not torch.is_grad_enabled()):
                raise Unsupported("changes a view of them, or changes them under no_grad")
            found = steps.record(self._call, result)
        except Unsupported as reason:
            self._tell(f"{self._call.name} at {_users_line()} {reason}")
            for part in parts:
                lazy_tensor.give_a_recorder(part, None)
            return result
        if isinstance(found, Recorded) and target is None and self._is_small(result, found):
            return torch.empty_like(result).copy_(reduce.whole(found, reduce.factors_of(found.term)))
        for part, recorded in zip(parts, found if isinstance(found, list) else [found]):
            if lazy_tensor.source_of(part):  # Copying a lazy operand has read it, and so this result too.
                lazy_tensor.give_a_recorder(part, Track(part, recorded, watches))
        return result

    def _is_ddps_copy(self) -> bool:
        """It has the layout of its source, and will pass on its gradient."""
        if self._call.name != "clone" or torch.is_grad_enabled() or len(self._args) != 1:
            return False
        return self._args[0].requires_grad and self._args[0].is_contiguous() and ddp_sink.is_running()

    def _is_small(self, result: Tensor, recorded: Recorded) -> bool:
        """Whether to compute it at once. A loop that keeps a few rows of each step would hold a weight for each."""
        source = lazy_tensor.source_of(result)
        if (
            result.requires_grad
            or not source
            or any(source is lazy_tensor.source_of(lazy) for lazy, _ in self._tracks.values())
        ):
            return False
        rows = math.prod(recorded.shape) // recorded.shape[recorded.dim]
        every = [product.head.owned.factors for product in terms.products_in(recorded.term)]
        return all(every) and any(rows < min(its.weight.shape[1], its.rows / 2) for its in every)

    def _forwards(self) -> list[Forward]:
        parts = [part for record in self._records.values() for part in getattr(record, "parts", [record])]
        return list(dict.fromkeys(product.head for part in parts for product in terms.products_in(part.term)))

    def _tell(self, why: str) -> None:
        for forward in self._forwards():
            forward.head.record.why_not(Feature.CHUNKED_LOSS, why, [forward.head.name])

    def _reduce(self) -> Any:
        call, watches, forwards = self._call, self._watches(), self._forwards()
        if not all(forward.head.options.chunk_loss for forward in forwards):
            raise Unsupported("needs them whole, since chunk_loss is off")
        every = [forward.owned.factors for forward in forwards]
        if all(its and are_too_small(its.rows * len(its.weight), its.weight, in_eager=True) for its in every):
            raise Unsupported("needs them whole, since they are too small for chunks to pay")
        if any(isinstance(record, Stacked) for record in self._records.values()):
            raise Unsupported("takes a stack of logits")
        if call.name not in ("argmax", "argmin"):
            _check_the_history(watches)
        plain = [value for value in tree_leaves((call.args, call.kwargs)) if isinstance(value, Tensor)]
        if any(tensor.device != self._host.device or _takes_a_gradient(tensor) for tensor in plain):
            raise Unsupported("takes a trained tensor, or one on another device")
        if not all(lazy.numel() for lazy, _ in self._tracks.values()):
            raise Unsupported("takes no rows")
        dtype = self._dtype()
        reduction = reductions.record(call, dtype)
        logits: Any = {self._records[key]: lazy for key, (lazy, _) in self._tracks.items() if _takes_a_gradient(lazy)}
        result, elements = reduce.run(reduction, dtype, list(logits.values()))
        if reduction.put_back:
            self._pin(reduction.put_back, elements)
        return reduce.with_the_long_way(result, call, logits, watches or ())

    def _dtype(self) -> torch.dtype:
        """Autocast has a say, so this calls the function on tensors of one element."""
        if self._call.name in ("getitem", "topk"):
            return next(iter(self._tracks.values()))[0].dtype

        def shrunk(tensor: Tensor) -> Tensor:
            return torch.zeros([1] * tensor.dim(), dtype=tensor.dtype, device=tensor.device)

        args, kwargs = tree_map_only(Tensor, shrunk, (self._args, self._kwargs))
        try:
            return tree_leaves(self._call.function(*args, **kwargs))[0].dtype
        except (RuntimeError, ValueError, IndexError, TypeError):  # The real call then raises eager's own error.
            raise Unsupported("has arguments that PyTorch refuses") from None

    def _pin(self, put_back: Callable[..., object], elements: Sequence[Tensor]) -> None:
        ((lazy, _),), places = self._tracks.values(), tree_map_only(Tensor, self._host.copy, self._call.args[1:])
        layout = layout_of(lazy)
        arguments = (*elements, *places) if self._call.name == "getitem" else elements
        lazy_tensor.source_of(lazy).recipe.pin(
            lambda memory: put_back(memory.as_strided(layout.size, layout.stride, layout.offset), *arguments)
        )


def _takes_a_gradient(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def _check_the_history(watches: Sequence[Watch] | None) -> None:
    """Chunks would be wasted if the backward is known to go the long way."""
    if watches is None:
        raise Unsupported(_FOREIGN)
    if any(watch.is_hooked() for watch in watches):
        raise Unsupported("takes logits that have a hook")
    if watches and engine.is_checkpointing():  # Its recomputation may get plain logits, and must save the same.
        raise Unsupported("runs under a checkpoint")


@contextlib.contextmanager
def _without_saved_tensor_hooks() -> Iterator[None]:
    """A hook that offloads lazy logits would compute them. A checkpoint's hook only counts them."""
    if (theirs := engine.saved_tensor_hooks()) is None or engine.is_checkpointing():
        yield
        return
    pack, unpack = theirs

    def packed(tensor: Tensor) -> tuple[Value, bool]:
        if lazy_tensor.source_of(tensor):
            return tensor.detach(), False
        with lazy_tensor.waiting(None):
            return pack(tensor), True

    with torch.autograd.graph.saved_tensors_hooks(packed, lambda both: unpack(both[0]) if both[1] else both[0]):
        yield
