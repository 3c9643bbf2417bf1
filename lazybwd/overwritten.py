"""Saved tensors that view an input which the forward then overwrites, as MoCo's queue is.

Inductor drops the user's `clone`, so stock raises or, worse, reads the new values. Here they view a copy of the old.
"""

from collections.abc import Sequence
from typing import Any

import torch

from lazybwd._torch.forward import Run
from lazybwd._torch.traced import Traced
from lazybwd.restride import copied


def forward_saving_old_values(traced: Traced, num_saved: int) -> Run:
    """Usually that is the traced forward as it is."""
    saved = set(range(traced.num_scalars, num_saved)) - traced.backward.mutated_inputs
    aliases = {p - traced.num_scalars: traced.forward.aliases[traced.saved_as_output(p, num_saved)] for p in saved}
    viewed = {place: flat for place, flat in aliases.items() if flat is not None and flat in traced.flat_mutated}

    def run(ctx: Any, inputs: Sequence[Any]) -> Any:
        parts = traced.flat_inputs(inputs)
        old = {flat: copied(parts[flat], parts[flat].stride()) for flat in set(viewed.values())}
        outputs, scalars, unchecked = traced.run_forward(ctx, inputs)
        values, count = [*ctx.to_save, *unchecked], len(ctx.to_save)
        for place, flat in viewed.items():
            values[place] = _same_view_of(old[flat], values[place], parts[flat])
        ctx.save_for_backward(*values[:count])
        return outputs, scalars, values[count:]

    return run if viewed else traced.run_forward


def _same_view_of(copy: torch.Tensor, view: torch.Tensor, original: torch.Tensor) -> torch.Tensor:
    """What `view` is to `original`, of a copy with the same strides. A `view` with its own memory stays."""
    if view.untyped_storage().data_ptr() != original.untyped_storage().data_ptr():
        return view
    offset = view.storage_offset() - original.storage_offset() * original.itemsize // view.itemsize
    same = view.new_empty(0).set_(copy.untyped_storage(), offset, view.shape, view.stride())
    return same.conj() if view.is_conj() else same
