"""Completes the scope of a backward that runs under autocast or vmap, or whose tangents are tensor subclasses."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from lazybwd._torch.eager import subclasses, thread_state, vmap
from lazybwd.core.signature import Scope
from lazybwd.runtime.region_info import RegionInfo


def run_unwrapped(info: RegionInfo, scope: Scope, tangents: list[Any], run: Callable[[Scope], Sequence[Any]]) -> Any:
    """Converts `tangents` in place to what a plan can take, and calls `run` outside vmap and autocast."""
    autocast = thread_state.autocast_state()
    if autocast and info.follows_autocast(autocast):
        scope = scope._replace(autocast=autocast)
    batch, traced = vmap.Batch.of(tangents), info.first.args.tangent_types
    if batch:
        tangents[:] = [None if tangent is None else batch.unwrap(tangent) for tangent in tangents]
    with batch.suspended() if batch else contextlib.nullcontext(), thread_state.autocast_off():
        tangents[:] = [None if tangent is None else subclasses.simplify(tangent) for tangent in tangents]
        types = [(slot, _type_of(info, slot, tangents, batch)) for slot, t in enumerate(tangents) if t is not None]
        gradients = run(scope._replace(tangent_types=tuple(pair for pair in types if pair[1] != traced[pair[0]])))
    return [None if gradient is None else batch.wrap(gradient) for gradient in gradients] if batch else gradients


def _type_of(info: RegionInfo, slot: int, tangents: list[Any], batch: vmap.Batch | None) -> Hashable:
    type_, first = subclasses.tangent_type(tangents[slot]), info.first
    if batch:
        return subclasses.Batched(batch.size, plain=type_ == subclasses.PLAIN and first.args.plain)
    if type_ != first.args.tangent_types[slot] and not info.can_replay:
        # A replay would run the forward's collectives again. Stock redistributes the tangent instead.
        coerced = subclasses.coerce(tangents[slot], first.traced.tangents[slot])
        if coerced is not None:
            tangents[slot] = subclasses.simplify(coerced)
            return subclasses.tangent_type(tangents[slot])
    return type_
