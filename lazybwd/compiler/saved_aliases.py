"""Saved tensors that share memory with an input or an output, which the user may change before the backward.

Inductor drops the user's `clone`, and its views do not share their base's version. So stock raises or, worse, reads the
new values. Where the change can be foreseen, as with MoCo's queue, the saved tensor views a copy of the old values.
Elsewhere autograd also saves the user's tensor, as a witness: that costs no memory, and its version tells of a change.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch

from lazybwd._torch.aot.traced import Traced
from lazybwd.core.restride import copied


class SavedViews:
    """A place is an index among the saved tensors."""

    def __init__(self, traced: Traced, num_saved: int, cloned: Collection[int]) -> None:
        """`cloned` are the inputs that the user's code clones. An activation is cloned for other reasons."""
        self._traced, forward = traced, traced.forward
        foreseen = {*traced.mutated, *(i for i in cloned if i in traced.parameters or i not in traced.requires_grad)}
        self._copied: dict[int, int] = {}
        """By place, the flat input whose copy it views."""
        self._inputs: list[tuple[int, int]] = []
        self._outputs: list[tuple[int, int]] = []
        """Places, each with the input or the output whose memory it shares."""
        returned: dict[int, set[int]] = {}
        for flat, index in traced.output_owners.items():
            returned.setdefault(forward.bases[flat], set()).add(index)
        for position in sorted(set(range(traced.num_scalars, num_saved)) - traced.backward.mutated_inputs):
            place, result = position - traced.num_scalars, traced.saved_as_output(position, num_saved)
            base = forward.bases[result]
            if base not in traced.input_owners:
                self._outputs += [(place, index) for index in sorted(returned.get(base, ()))]
            elif traced.input_owners[base] in foreseen:
                self._copied[place] = base
            else:
                self._inputs.append((place, traced.input_owners[base]))
        self.static = traced.handover.static_inputs - {place + traced.num_scalars for place in self._copied}
        """The backward's inputs whose address CUDA graphs may take as fixed. A copy's is new each time."""
        self.run_forward = self._run_on_copies if self._copied else traced.run_forward

    def witnesses(self, saved: Sequence[Any], inputs: Sequence[Any], outputs: Sequence[Any]) -> list[tuple[int, Any]]:
        """Places, each with its witness. A tensor that was itself saved needs none."""
        return [
            (place, tensor)
            for values, pairs in ((inputs, self._inputs), (outputs, self._outputs))
            for place, index in pairs
            if isinstance(tensor := values[index], torch.Tensor)
            and place < len(saved)
            and saved[place] is not tensor
            and not tensor.is_inference()
        ]

    def _run_on_copies(self, ctx: Any, inputs: Sequence[Any]) -> Any:
        parts = self._traced.flat_inputs(inputs)
        old = {flat: copied(parts[flat], parts[flat].stride()) for flat in set(self._copied.values())}
        outputs, scalars, unchecked = self._traced.run_forward(ctx, inputs)
        values, count = [*ctx.to_save, *unchecked], len(ctx.to_save)
        for place, flat in self._copied.items():
            values[place] = _same_view_of(old[flat], values[place], parts[flat])
        ctx.save_for_backward(*values[:count])
        return outputs, scalars, values[count:]


def _same_view_of(copy: torch.Tensor, view: torch.Tensor, original: torch.Tensor) -> torch.Tensor:
    """What `view` is to `original`, of a copy with the same strides. A `view` with its own memory stays."""
    if view.untyped_storage().data_ptr() != original.untyped_storage().data_ptr():
        return view
    offset = view.storage_offset() - original.storage_offset() * original.itemsize // view.itemsize
    same = view.new_empty(0).set_(copy.untyped_storage(), offset, view.shape, view.stride())
    return same.conj() if view.is_conj() else same
