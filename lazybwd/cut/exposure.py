"""The memory that the user can change between a forward and its backward, and the copies that make that harmless.

Inputs and outputs are exposed. A write through `.data`, NumPy or a fused optimiser moves no version, so no check would
notice it. The backward of a tangent may therefore read exposed memory only where eager's would, and reads a copy
elsewhere. The copy is made inside the forward, where Inductor fuses it.

From a large tensor that eager reads, the backward may also recompute values that eager has saved. Such a tensor is
marked as a source, so that a backward for which eager would not have read it can check it.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from lazybwd._torch.aot import cutting
from lazybwd._torch.aot.cutting import Inputs
from lazybwd._torch.dynamo.settings import Private
from lazybwd._torch.fx.nodes import aten
from lazybwd.cut.joint_graph import JointGraph, Uses
from lazybwd.graph import operators
from lazybwd.graph.specs import RECOMPUTED_FROM

SMALL_BYTES = 32 * 1024
"""A bias, a gain or a statistic. Copying one costs next to nothing, so the backward recomputes from a copy."""


class Source(NamedTuple):
    """The mark of a large input or output that is saved where it lies, and from which the backward recomputes."""

    read_by_eager: tuple[int, ...]
    """For each of the joint graph's tangents, a bit for each gradient for which eager's backward reads it."""
    for_a_lost_bet: bool
    """Whether more is recomputed from it than stock would."""


def _exposed(joint: JointGraph, outputs: Sequence[object]) -> dict[Hashable, Node]:
    """The exposed bases, under keys that Inductor's passes do not change."""
    found: dict[Hashable, object] = {("input", index): node for index, node in enumerate(joint.inputs)}
    found |= {("output", index): node for index, node in enumerate(outputs) if isinstance(node, Node)}
    # Inductor may compute a mutated input's new value in the input's own memory.
    for write in joint.graph.find_nodes(op="call_function", target=aten.copy_.default):
        if write.args[0] in joint.inputs and write not in joint.backward_only:
            found["new value", joint.inputs.index(write.args[0])] = write.args[1]
    return {key: operators.base_of(node) for key, node in found.items()}


def _reads_values(node: Node) -> bool:
    return not (operators.shares_memory(node) or cutting.is_size(node))


def eager_reads(traced: Graph) -> dict[Hashable, Uses]:
    """What eager's backward reads, by `_exposed`'s keys. Call this before any pass has merged or dropped a node."""
    joint = JointGraph(traced, 0)  # Which results are gradients is not known yet. No tangent reaches the others.
    late = [node for node in traced.nodes if cutting.is_from_backward(node) or _stays_in_its_checkpoint(node)]
    reads: dict[Node, Uses] = defaultdict(int)
    for reader, uses in joint.readers({*late, *filter(operators.shares_memory, traced.nodes)}).items():
        if _reads_values(reader):
            for source in reader.all_input_nodes:
                reads[operators.base_of(source)] |= uses
    return {key: reads[base] for key, base in _exposed(joint, joint.gradients).items()}


def _stays_in_its_checkpoint(node: Node) -> bool:
    """Eager recomputes such a value. What leaves a checkpoint is saved by its readers."""
    users = (user for user in node.users if user.op != "output" and not cutting.is_from_backward(user))
    return cutting.is_checkpointed(node) and all(map(cutting.is_checkpointed, users))


class Exposure:
    def __init__(
        self, joint: JointGraph, inputs: Inputs, eager: dict[Hashable, Uses], stock: set[Node], private: Private
    ) -> None:
        """`stock` is what stock would save."""
        self._joint, self._recomputed_by_stock = joint, joint.recomputed(stock)
        self._eager: dict[Node, Uses] = defaultdict(int)
        hidden = {*(("input", index) for index in private.inputs), *(("output", index) for index in private.outputs)}
        for key, base in _exposed(joint, joint.outputs).items():
            if key not in hidden:
                self._eager[base] |= eager.get(key, 0)
        self._mutated = {joint.inputs[index] for index in inputs.mutated}
        self._parameters = {joint.inputs[index] for index in inputs.parameters}
        # What the backward writes to must stay the user's own, and a GPU's kernels take a CPU's scalars by value.
        written = {node.args[0] for node in joint.backward_only if node.target is aten.copy_.default}
        values = {base: cutting.example(base) for base in self._eager}
        on_device = any(value is not None and not value.is_cpu for value in values.values())
        self._copyable = {
            base
            for base, value in values.items()
            if value is not None and value.layout is torch.strided and cutting.nbytes(base) and base not in written
            if not (on_device and value.is_cpu and not value.dim())
        }

    def lives_anyway(self, value: Node) -> bool:
        return operators.base_of(value) in self._parameters

    def bytes_held(self, saved: Collection[Node]) -> int:
        return sum(map(cutting.nbytes, set(map(operators.base_of, saved)) - self._parameters))

    def needs_a_copy(self, value: Node, uses: Uses, recomputes: bool) -> bool:
        """Whether the backward may read only a copy for `uses`. With `recomputes`, the reader is forward work."""
        base = operators.base_of(value)
        if base not in self._copyable:
            return False
        if base in self._mutated or (recomputes and (_is_small(value) or _is_small(base))):
            return True
        return bool(uses & ~self._joint.with_every_gradient(self._eager[base]))

    def _exposed_reads(self, saved: set[Node]) -> Iterator[tuple[Node, Node, Uses]]:
        """Each exposed value that the backward reads, with its reader and that reader's uses."""
        joint = self._joint
        for reader, uses in joint.readers(joint.recomputed(saved)).items():
            for value in reader.all_input_nodes if _reads_values(reader) else ():
                if value not in joint.backward_only and operators.base_of(value) in self._copyable:
                    yield value, reader, uses

    def _recomputes(self, reader: Node, value: Node, uses: Uses) -> bool:
        """Whether `reader` repeats forward work that eager does not. Eager's checkpoints recompute too."""
        if reader in self._joint.backward_only or cutting.is_from_backward(reader):
            return False
        return not cutting.is_checkpointed(reader) or bool(uses & ~self._eager[operators.base_of(value)])

    def _unsafe_reads(self, saved: set[Node]) -> dict[Node, list[tuple[Node, Node]]]:
        """For each base, its values that need a copy, each with its reader."""
        reads = defaultdict[Node, list[tuple[Node, Node]]](list)
        for value, reader, uses in self._exposed_reads(saved):
            if self.needs_a_copy(value, uses, self._recomputes(reader, value, uses)):
                reads[operators.base_of(value)].append((value, reader))
        return reads

    def large_and_unsafe(self, saved: set[Node]) -> set[Node]:
        """The values among `saved` that would take a large copy."""
        unsafe = self._unsafe_reads(saved).items()
        bases = {base for base, pairs in unsafe if not all(map(_is_small, _to_copy(base, pairs)))}
        return {node for node in saved if operators.base_of(node) in bases}

    def mark_sources(self, saved: set[Node]) -> None:
        """Marks the exposed values from which the backward recomputes. Call this once the copies are in the graph."""
        for_a_lost_bet = defaultdict[Node, bool](bool)
        for value, reader, uses in self._exposed_reads(saved):
            if self._recomputes(reader, value, uses):
                for_a_lost_bet[operators.base_of(value)] |= reader not in self._recomputed_by_stock
        for node in saved:
            if (base := operators.base_of(node)) in for_a_lost_bet:
                read_by_eager = self._joint.gradients_by_tangent(self._eager[base])
                node.meta[RECOMPUTED_FROM] = Source(read_by_eager, for_a_lost_bet[base])

    def bytes_copied(self, saved: set[Node]) -> int:
        return sum(cutting.nbytes(node) for read in self._unsafe_reads(saved).items() for node in _to_copy(*read))

    def with_copies(self, saved: set[Node]) -> set[Node]:
        """Rewrites the graph so that the backward reads copies where it must. Returns `saved` and the copies."""
        copies: set[Node] = set()
        for base, pairs in self._unsafe_reads(saved).items():
            originals = _to_copy(base, pairs)
            copy_of = {node: cutting.insert_call(node, aten.clone.default, (node,), {}) for node in originals}
            copies.update(copy_of.values())
            for value, reader in pairs:
                reader.replace_input_with(value, _same_view(value, copy_of))
        return saved | copies


def _is_small(value: Node) -> bool:
    """A batch of dynamic size never counts as small, because a later call's may be large."""
    example = cutting.example(value)
    if example is None or (example.dim() > 1 and not all(isinstance(size, int) for size in example.shape)):
        return False
    return cutting.nbytes(value) <= SMALL_BYTES


def _to_copy(base: Node, pairs: Collection[tuple[Node, Node]]) -> list[Node]:
    """The smallest view on the way to each value that is read, or the base if that is smaller than them all."""
    chosen, addresses_storage = set(), False
    for value, _ in pairs:
        views = [value]
        while views[-1] is not base and not operators.reads_storage(views[-1]):
            views.append(views[-1].all_input_nodes[0])
        addresses_storage = addresses_storage or views[-1] is not base
        chosen.add(min((view for view in reversed(views) if not cutting.is_tuple(view)), key=cutting.nbytes))
    return sorted(chosen) if addresses_storage or sum(map(cutting.nbytes, chosen)) <= cutting.nbytes(base) else [base]


def _same_view(value: Node, copy_of: dict[Node, Node]) -> Node:
    if value not in copy_of:
        source = _same_view(value.all_input_nodes[0], copy_of)
        copy_of[value] = cutting.insert_call(max(value, source), value.target, (source, *value.args[1:]), value.kwargs)
    return copy_of[value]
