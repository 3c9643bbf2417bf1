"""The arguments of a plan's backward graph: their order, how their list is built, and which alias a user's tensor."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, cast

import torch

from lazybwd._torch.aot.traced import Traced
from lazybwd._torch.eager import subclasses
from lazybwd.core.signature import ArgIndex, SavedIndex, Scope
from lazybwd.core.values import Expr, Gradients, Value, Values
from lazybwd.graph.specs import SymbolTable, TensorSpec, spec


class Late(NamedTuple):
    """Stands for an argument until it is read. Each stage that reads it calls `get`."""

    get: Callable[[], Value]


def now(value: Value) -> Value:
    return value.get() if type(value) is Late else value


class SavedMetadata(NamedTuple):
    """What the backward needs of one forward besides its saved values. It is empty for static, plain tensors."""

    scalars: Values = ()
    symbols: tuple[int, ...] = ()
    """The values of the plan's symbols. They are read in the forward, because a tangent that has one may never come."""
    strides: tuple[tuple[int, ...], ...] = ()
    """The strides of the tensors in `BackwardArgs.dynamic_saved`."""
    output_parts: tuple[tuple[ArgIndex, Value], ...] = ()
    """The parts of subclass outputs that stand in when a tangent lacks them, such as jagged offsets."""


class BackwardArgs:
    """In order: the `scalars`, the `saved` values and the `tangents`, with each subclass flattened into its `parts`.

    Autograd holds the first `num_checked` saved values, and checks their versions. The rest are opaque objects, and
    tensors that a custom Function put on its `ctx`.
    """

    def __init__(self, traced: Traced, scope: Scope) -> None:
        self._traced, self._scope, nodes = traced, scope, traced.backward.inputs
        counts = [len(subclasses.flatten(None, tangent)) for tangent in traced.tangents]
        starts = list(itertools.accumulate(counts, initial=len(nodes) - sum(counts)))
        self.scalars, self.saved, self.tangents = _ranges([0, traced.num_scalars, starts[0], len(nodes)])
        if len(counts) != len(traced.slots) or not all("tangents" in nodes[arg].name for arg in self.tangents):
            raise RuntimeError(f"AOTAutograd's backward takes {nodes} for {len(traced.slots)} tangents")
        self.parts, self.num_checked = _ranges(starts), len(self.saved) - traced.num_unchecked
        self.forward_outputs = dict(zip([*self.saved, *self.scalars], range(-starts[0], 0)))
        """For each scalar and saved value, its position among the forward graph's outputs, counted from the end."""
        self.tangent_types = [subclasses.traced_type(tangent) for tangent in traced.tangents]
        self.plain = all(type_ == subclasses.PLAIN for type_ in self.tangent_types)

        self.specs = specs = [spec(node) for node in nodes]
        self.symbols = SymbolTable(specs, sizes_only=self.tangents)
        self.need_metadata = bool(self.scalars or self.symbols.symbols or not self.plain)
        self.dynamic_saved = [arg for arg in self._sized(self.saved) if specs[arg].dynamic]
        """Inductor tells their strides only for the first call's sizes, so each forward reads them again."""
        self.dynamic_saved_sizes = self.symbols.evaluator([specs[arg].size for arg in self.dynamic_saved])
        self.dynamic_saved_strides = self.symbols.evaluator([specs[arg].stride for arg in self.dynamic_saved])
        self.tangent_bytes = self.symbols.evaluator([self._dense_bytes(parts) for parts in self.parts])

    def _sized(self, args: Iterable[ArgIndex]) -> list[ArgIndex]:
        """The tensors whose sizes are known once the forward has run."""
        return [arg for arg in args if isinstance(self.specs[arg], TensorSpec) and self.symbols.knows(self.specs[arg])]

    def _dense_bytes(self, args: Iterable[ArgIndex]) -> Expr:
        return sum(math.prod(self.specs[arg].size) * self.specs[arg].dtype.itemsize for arg in self._sized(args))

    def saved_among(self, args: Iterable[ArgIndex]) -> list[SavedIndex]:
        return [SavedIndex(self.saved.index(arg)) for arg in args if arg in self.saved]

    def read_metadata(self, scalars: Values, saved: list[Value], outputs: Values) -> SavedMetadata:
        values = [*scalars, *saved, *self._shaped_like_tangents(outputs)]
        strides = tuple([values[arg].stride() for arg in self.dynamic_saved])
        parts = () if self.plain else tuple((a, values[a]) for a in self.tangents if subclasses.is_structure(values[a]))
        return SavedMetadata(scalars, self.symbols.read(values), strides, parts)

    def _shaped_like_tangents(self, outputs: Values) -> list[Value]:
        types, parts = dict(self._scope.tangent_types), []
        for index, (slot, traced) in enumerate(zip(self._traced.slots, self._traced.tangents)):
            output, type_ = outputs[slot.position], types.get(index)
            if isinstance(type_, subclasses.Batched):
                parts.append(output.expand(type_.size, *output.shape))
            elif type_ is None:
                parts += subclasses.flatten(output, traced)
            else:
                parts += [None] * len(self.parts[index])  # Traced with static sizes, so it has no symbol to read.
        return parts

    def flatten(self, tangents: Gradients, metadata: SavedMetadata) -> list[Value]:
        parts = [part for pair in zip(tangents, self._traced.tangents) for part in subclasses.flatten(*pair)]
        stand_ins = dict(metadata.output_parts)
        return [stand_ins.get(arg) if part is None else part for arg, part in zip(self.tangents, parts)]


def _ranges(bounds: Sequence[int]) -> list[Sequence[ArgIndex]]:
    return [cast(Sequence[ArgIndex], range(*ends)) for ends in itertools.pairwise(bounds)]


class SavedAliases:
    """The saved tensors that share memory with an input or an output, which the user may change before the backward.

    Inductor's views do not share their base's version, so stock silently reads the new values. Here autograd also saves
    the user's own tensor, as a version sentinel: it costs no memory, and shows a change.
    """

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
        self.exposed = sorted({saved for saved, _ in (*self.inputs, *self._outputs)})

    def version_sentinels(self, saved: Values, inputs: Values, outputs: Values) -> list[tuple[SavedIndex, Value]]:
        """The user's tensors that are not saved themselves, each with the saved tensor that aliases it."""
        found = []
        for values, pairs in (inputs, self.inputs), (outputs, self._outputs):
            for alias, index in pairs:
                tensor = values[index]
                if tensor is not saved[alias] and isinstance(tensor, torch.Tensor) and not tensor.is_inference():
                    found.append((alias, tensor))
        return found
