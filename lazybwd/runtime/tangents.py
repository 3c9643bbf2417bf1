"""The rest of a scope, for the calls that are not usual: the autocast state, and each tangent's kind."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

from lazybwd._torch.eager import subclasses, thread_state, vmap
from lazybwd.core.signature import Scope

if TYPE_CHECKING:
    from lazybwd.runtime.region import Region


def serve(region: "Region", scope: Scope, tangents: list[Any], run: Callable[[Scope], Sequence[Any]]) -> Sequence[Any]:
    """Converts `tangents` in place to what a plan can take, and calls `run` outside vmap and autocast."""
    autocast = thread_state.autocast_state()
    if autocast and region.follows_autocast(autocast):
        scope = scope._replace(autocast=autocast)
    batch = vmap.Batch.of(tangents)
    if batch:
        tangents[:] = [None if tangent is None else batch.unwrap(tangent) for tangent in tangents]
    with batch.suspended() if batch else contextlib.nullcontext(), thread_state.autocast_off():
        tangents[:] = [None if tangent is None else subclasses.simplify(tangent) for tangent in tangents]
        kinds = [(slot, _kind(region, slot, tangents, batch)) for slot, t in enumerate(tangents) if t is not None]
        gradients = run(scope._replace(kinds=tuple(pair for pair in kinds if pair[1] != region.first.kinds[pair[0]])))
    return [None if gradient is None else batch.wrap(gradient) for gradient in gradients] if batch else gradients


def _kind(region: "Region", slot: int, tangents: list[Any], batch: vmap.Batch | None) -> Hashable:
    kind, first = subclasses.kind_of(tangents[slot]), region.first
    if batch:
        return subclasses.Batched(batch.size, plain=kind == subclasses.PLAIN and first.plain)
    if kind != first.kinds[slot] and not region.replays:
        # A replay would run the forward's collectives again. Stock redistributes the tangent instead.
        coerced = subclasses.coerce(tangents[slot], first.traced.tangents[slot])
        if coerced is not None:
            tangents[slot] = subclasses.simplify(coerced)
            return subclasses.kind_of(tangents[slot])
    return kind
