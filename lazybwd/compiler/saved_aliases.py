"""Saved tensors that share memory with an input or an output, which the user may change before the backward.

Inductor's views do not share their base's version, so stock silently reads the new values. Here autograd also saves the
user's own tensor, as a version sentinel: it costs no memory, and shows a change.
"""

from collections.abc import Sequence
from typing import Any

import torch

from lazybwd._torch.aot.traced import Traced
from lazybwd.compiler.backward_args import BackwardArgs
from lazybwd.core.signature import SavedIndex


class SavedAliases:
    def __init__(self, traced: Traced, args: BackwardArgs) -> None:
        forward = traced.forward
        self.inputs: list[tuple[SavedIndex, int]] = []
        self._outputs: list[tuple[SavedIndex, int]] = []
        """Saved tensors, each with the input or the output whose memory it shares."""
        returned: dict[int, set[int]] = {}
        for flat, index in traced.output_owners.items():
            returned.setdefault(forward.bases[flat], set()).add(index)
        for saved in args.saved_among(sorted(set(args.saved[: args.num_checked]) - traced.backward.mutated_inputs)):
            base = forward.bases[args.forward_outputs[args.saved[saved]]]
            if base in traced.input_owners:
                self.inputs.append((saved, traced.input_owners[base]))
            else:
                self._outputs += [(saved, index) for index in sorted(returned.get(base, ()))]
        self.static = traced.uncompiled.static_inputs
        self.exposed = sorted({saved for saved, _ in (*self.inputs, *self._outputs)})

    def version_sentinels(self, saved: Sequence[Any], inputs: Any, outputs: Any) -> list[tuple[SavedIndex, Any]]:
        """The user's tensors to save too, each with the saved tensor that aliases it. A saved one needs none."""
        return [
            (alias, tensor)
            for values, pairs in ((inputs, self.inputs), (outputs, self._outputs))
            for alias, index in pairs
            if (tensor := values[index]) is not saved[alias] and isinstance(tensor, torch.Tensor)
            if not tensor.is_inference()
        ]
