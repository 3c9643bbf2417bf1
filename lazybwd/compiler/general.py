"""The general variant: the one that serves every subset of a plan's tangents and gradients, once there is no room left.

It does all the work of the whole backward, as stock's does. It takes dense tangents, and zeros for the undefined ones.
A call is fitted to it with bit masks alone, because there may be another subset at every step.
"""

from collections.abc import Sequence

import torch

from lazybwd._torch.aot.inductor import Boxed
from lazybwd.compiler.backward_args import SavedMetadata
from lazybwd.compiler.plan import Plan
from lazybwd.compiler.variant import Call, Ints
from lazybwd.core.signature import ArgIndex, Signature
from lazybwd.core.values import ALL, InputMask, TangentMask, Value, Values
from lazybwd.graph.specs import TensorSpec
from lazybwd.passes import masking
from lazybwd.passes.prune import prune

Restride = tuple[ArgIndex, Ints, bool]
"""An argument, the strides that it needs, and whether it is copied even if a view would have them."""


def signature_of(plan: Plan) -> Signature:
    """If all the plan's backwards have the same tangents, this is also the dense variant for every gradient."""
    tangents = plan.serves.defined_tangents & (1 << len(plan.args.parts)) - 1
    # With effects, a backward runs even if it has no tangent at all.
    varies = tangents.bit_count() > 1 or plan.traced.forward.effects or plan.backward.has_effects
    masked = bool(varies and not plan.serves.tangent_types)
    return Signature(tangents, plan.reach.gradients_for(tangents, ALL), (), donates=False, masked=masked)


class GeneralBackward:
    """The graph of the general variant, and how a call is brought to it."""

    def __init__(self, plan: Plan, signature: Signature) -> None:
        self._plan, args, graph, flags = plan, plan.args, plan.backward, list[masking.Flag]()
        symbols, slots, gradients = args.symbols.symbols, plan.tangent_slots, plan.gradient_outputs
        if signature.masked:
            graph, flags = masking.masked(graph, symbols, slots, gradients)
        self._pruned = prune(graph, symbols, slots, signature.defined_tangents, gradients)
        self.reads = [arg for arg in self._pruned.reads if arg < len(args.specs)]
        self.saved_reads = args.saved_among(self.reads)
        flags = [flags[arg - len(args.specs)] for arg in self._pruned.reads[len(self.reads) :]]
        # Made once, so that a step copies nothing to the device, and can be captured in a CUDA graph.
        constants = {device: _false_and_true(device) for device in {flag.device for flag in flags}}
        self._flags = [(flag.tangents, constants[flag.device]) for flag in flags]

        self._tangents = {
            arg: position - len(self.reads)
            for position, arg in enumerate(self.reads)
            if arg in args.tangents and isinstance(args.specs[arg], TensorSpec)
        }
        """The tangents' tensors, each with its position among a call's values, counted from the end."""
        specs = [args.specs[arg] for arg in self._tangents]
        self.can_run = all(map(args.symbols.knows, specs))
        """False if the size of an undefined tangent could not be told."""
        self._shapes = args.symbols.evaluator([(spec.size, spec.stride) for spec in specs if self.can_run])
        owners = {position: 1 << index for index, positions in gradients.items() for position in positions}
        self._owners = [owners.get(position, 0) for position in range(len(graph.outputs))]
        """For each output, the bit of the gradient that it is a part of."""

    def call(self, symbols: Sequence[int]) -> Call:
        return Call(self._pruned, symbols, dict(zip(self._tangents, self._shapes(symbols))))

    def restrides(self, call: Call, metadata: SavedMetadata, parts: Values) -> list[Restride]:
        args, found = self._plan.args, []
        for arg, part in zip(args.tangents, parts):
            if part is not None and arg in call.shapes:
                _, stride = call.shapes[arg]
                if part.stride() != stride or part.storage_offset():
                    found.append((arg, stride, True))
        if metadata.strides:
            strides = zip(args.dynamic_saved, metadata.strides, args.dynamic_saved_strides(metadata.symbols))
            found += [(arg, traced, False) for arg, real, traced in strides if real != traced and arg in self.reads]
        return found

    def run(self, run: Boxed, call: Call, defined: TangentMask, gradients: InputMask, values: list[Value]) -> Values:
        """Calls `compiled` with zeros for the tangents that are None among `values`, and returns only `gradients`."""
        for arg, position in self._tangents.items():
            if values[position] is None:
                spec = self._plan.args.specs[arg]
                values[position] = torch.empty_strided(*call.shapes[arg], dtype=spec.dtype, device=spec.device).zero_()
        values += [true if tangents & defined else false for tangents, (false, true) in self._flags]
        return [output if owner & gradients else None for output, owner in zip(run(values), self._owners)]


def _false_and_true(device: torch.device) -> list[torch.Tensor]:
    return [torch.full((), value, dtype=torch.bool, device=device) for value in (False, True)]
