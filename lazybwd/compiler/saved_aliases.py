"""Saved tensors that share memory with an input or an output, which the user may change before the backward.

Inductor drops the user's `clone`, and its views do not share their base's version. So stock raises or, worse, reads the
new values. Where the change can be foreseen, as with MoCo's queue, the saved tensor views a copy of the old values.
Elsewhere autograd also saves the user's tensor, as a version sentinel: it costs no memory, and shows a change.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch

from lazybwd._torch.aot.traced import Traced
from lazybwd.compiler.backward_args import BackwardArgs
from lazybwd.core.restride import copied
from lazybwd.core.signature import SavedIndex


class SavedAliases:
    def __init__(self, traced: Traced, args: BackwardArgs, cloned: Collection[int]) -> None:
        """`cloned` are the inputs that the user's code clones. For a parameter or a buffer, that foretells a change."""
        self._traced, forward = traced, traced.forward
        foreseen = {*traced.mutated, *(i for i in cloned if i in traced.parameters or i not in traced.requires_grad)}
        self._copied: dict[SavedIndex, int] = {}
        """The saved tensors that view a copy, each with the flat input that is copied."""
        self._inputs: list[tuple[SavedIndex, int]] = []
        self._outputs: list[tuple[SavedIndex, int]] = []
        """The other saved tensors, each with the input or the output whose memory it shares."""
        returned: dict[int, set[int]] = {}
        for flat, index in traced.output_owners.items():
            returned.setdefault(forward.bases[flat], set()).add(index)
        for saved in args.saved_among(sorted(set(args.saved) - traced.backward.mutated_inputs)):
            base = forward.bases[args.forward_outputs[args.saved[saved]]]
            if traced.input_owners.get(base) in foreseen:
                self._copied[saved] = base
            elif saved < args.num_checked and base in traced.input_owners:
                self._inputs.append((saved, traced.input_owners[base]))
            elif saved < args.num_checked:
                self._outputs += [(saved, index) for index in sorted(returned.get(base, ()))]
        self.static = traced.uncompiled.static_inputs - {args.saved[saved] for saved in self._copied}
        """The backward's arguments whose address CUDA graphs may take as fixed. A copy's is new each time."""
        self.run_forward = self._run_on_copies if self._copied else traced.run_forward

    def version_sentinels(self, saved: Sequence[Any], inputs: Any, outputs: Any) -> list[tuple[SavedIndex, Any]]:
        """The user's tensors to save too, each with the saved tensor that aliases it. A saved one needs none."""
        return [
            (alias, tensor)
            for values, pairs in ((inputs, self._inputs), (outputs, self._outputs))
            for alias, index in pairs
            if isinstance(tensor := values[index], torch.Tensor) and saved[alias] is not tensor
            if not tensor.is_inference()
        ]

    def _run_on_copies(self, ctx: Any, inputs: Sequence[Any]) -> Any:
        parts = self._traced.flat_inputs(inputs)
        old = {flat: copied(parts[flat], parts[flat].stride()) for flat in set(self._copied.values())}
        outputs, scalars, saved = self._traced.run_forward(ctx, inputs)
        for alias, flat in self._copied.items():
            saved[alias] = _same_view_of(old[flat], saved[alias], parts[flat])
        return outputs, scalars, saved


def _same_view_of(copy: torch.Tensor, view: torch.Tensor, original: torch.Tensor) -> torch.Tensor:
    """What `view` is to `original`, of a copy with the same strides. A `view` with its own memory stays."""
    if view.untyped_storage().data_ptr() != original.untyped_storage().data_ptr():
        return view
    offset = view.storage_offset() - original.storage_offset() * original.itemsize // view.itemsize
    same = view.new_empty(0).set_(copy.untyped_storage(), offset, view.shape, view.stride())
    return same.conj() if view.is_conj() else same
