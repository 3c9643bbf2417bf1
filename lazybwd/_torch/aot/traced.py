"""What one AOTAutograd run leaves behind: facts about its forward, its backward as a graph, and its tangents.

Private APIs:
- `CompiledFunction.metadata`, `.maybe_subclass_metadata`: its inputs, outputs and tangents.
- what `AOTAutogradCache` asks of a stored backward, which `UncompiledBackward` stands in for; `bundled_autograd_cache`.
- Inductor's `boxed_forward_device_index`, and the `val` and `unbacked_bindings` entries of `Node.meta`.
- `Tensor._base`, `make_output_handler`: outputs that are views share the tangent of their base.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import torch
import torch._dynamo
from torch._functorch import config as functorch_config
from torch._functorch._aot_autograd.runtime_wrappers import make_output_handler
from torch._functorch._aot_autograd.schemas import OutputType, ViewAndMutationMeta
from torch.fx import GraphModule, Node

from lazybwd._torch.aot.forward import runner
from lazybwd._torch.dynamo.probe import tensors_in
from lazybwd._torch.eager import subclasses
from lazybwd._torch.fx.nodes import describe, home_of, is_inductor_rng
from lazybwd.core.values import Expr, InputMask, Value, Values
from lazybwd.graph import operators
from lazybwd.graph.specs import SpecGraph, spec_of

_META = torch.device("meta")


@dataclass(frozen=True)
class ForwardFacts:
    """Positions are those of the flat graph, in which a tensor subclass is several inputs."""

    inputs: list[Any]
    depends_on: list[InputMask]
    """For each output, a bit for each input that it was computed from."""
    bases: list[int]
    """For each output, a number for its memory: the position of the input that it views, or else a higher number."""
    rng_ops: list[tuple[str, tuple[int | None, ...]]]
    """Each random operator, with its static sizes. Two forwards that agree on these draw the same numbers."""
    rng_matches_eager: bool
    generators: list[torch.device]
    """The devices whose generator the forward may advance. A custom operator may do so without saying."""
    effects: bool
    opaque_ops: list[str]

    @staticmethod
    def of(module: GraphModule) -> "ForwardFacts":
        inputs, children = module.graph.find_nodes(op="placeholder"), dict(module.named_children())
        depends_on = {node: 1 << index for index, node in enumerate(inputs)}
        bases = {node: index for index, node in enumerate(inputs)}
        calls = module.graph.find_nodes(op="get_attr") + [n for n in module.graph.nodes if n.op == "call_function"]
        for node in calls:
            depends_on[node] = 0
            if not isinstance(node.meta.get("val"), torch.SymInt) or "unbacked_bindings" in node.meta:
                for source in node.all_input_nodes:
                    depends_on[node] |= depends_on[source]
            bases[node] = bases[node.args[0]] if operators.shares_memory(node) else len(bases)
        outputs: Any = module.graph.output_node().args[0]
        rng_ops = [rng_op for node in calls for rng_op in operators.rng_ops(node, children)]
        suspects = [*rng_ops, *filter(operators.is_opaque, calls)]
        return ForwardFacts(
            inputs=[spec_of(node.meta.get("val")) for node in inputs],
            depends_on=[depends_on.get(node, 0) for node in outputs],
            bases=[bases.get(node, len(bases) + index) for index, node in enumerate(outputs)],
            rng_ops=[(str(node.target), _static_sizes(node)) for node in rng_ops],
            rng_matches_eager=not any(map(is_inductor_rng, rng_ops)),
            generators=sorted({device for node in suspects for device in _devices(node)} - {_META}, key=str),
            effects=any(operators.has_effect(node, children) for node in calls),
            opaque_ops=sorted({describe(node) for node in calls if _is_foreign(node)}),
        )

    def same_rng_ops(self, other: "ForwardFacts") -> bool:
        """Either forward may have more at its end: the seeds for the random operators of its backward."""
        both_or_neither = bool(self.rng_ops) <= bool(other.rng_ops)
        return both_or_neither and all(mine == theirs for mine, theirs in zip(self.rng_ops, other.rng_ops))


def _is_foreign(node: Node) -> bool:
    return operators.is_opaque(node) and home_of(node.target) != "torch.ops.lazybwd"


def _results(node: Node) -> list[torch.Tensor]:
    return tensors_in(node.meta.get("val"))


def _devices(node: Node) -> set[torch.device]:
    """A checkpoint's `run_and_save_rng_state` has no example of its own. Its users pick its results."""
    return {tensor.device for source in ([node] if _results(node) else node.users) for tensor in _results(source)}


def _static_sizes(node: Node) -> tuple[int | None, ...]:
    return tuple(n if isinstance(n, int) else None for tensor in _results(node)[:1] for n in tensor.shape)


@dataclass
class UncompiledBackward:
    """Stands where AOTAutograd expects a compiled backward, in memory and in its cache entry."""

    forward: ForwardFacts
    backward: SpecGraph
    static_inputs: frozenset[int]
    """The backward's inputs whose address CUDA graphs may take as fixed."""
    size_facts: list[Expr]
    """What was known of the backward's symbols, such as their bounds."""
    size_hints: dict[Expr, int]
    gradient_order: list[int]
    """The inputs, in the order in which eager finishes their gradients."""
    findings: Any
    """What the rewrite of the joint graph has returned, if there was one."""
    inductor_arguments: dict[str, Any] = field(default_factory=dict)
    backward_state_indices: Sequence[int] = ()
    num_symints_saved_for_bw_: int = 0

    def __post_init__(self) -> None:
        if self.backward.portable and not functorch_config.bundled_autograd_cache:
            self._fx_graph_cache_key = "lazybwd"  # AOTAutograd stores an entry only if its backward has one.

    def __call__(self, *_: object) -> NoReturn:
        raise AssertionError("lazybwd runs variants of this backward, never the backward itself")

    def pre_save(self) -> None:
        pass

    def load(self, _: object) -> "UncompiledBackward":
        return self

    def post_compile(self, _: object, arguments: dict[str, Any]) -> "UncompiledBackward":
        self.inductor_arguments = dict(arguments)
        return self


@dataclass(frozen=True)
class TangentSlot:
    """One tangent: the position of its output among the autograd Function's, and that output's role in the region."""

    position: int
    role: str
    """"input" for a mutated input, "output", or "base" for the base of several outputs that are views."""
    index: int

    def name(self, inputs: Sequence[str]) -> str:
        if self.role == "input":
            return f"mutated input {inputs[self.index]}"
        return f"output {self.index}" if self.role == "output" else f"the base of output {self.index}"

    def tensor(self, inputs: Values, outputs: Values) -> torch.Tensor:
        if self.role == "input":
            return inputs[self.index]
        return outputs[self.index] if self.role == "output" else outputs[self.index]._base


class View(NamedTuple):
    """An output that is a view, and so has no tangent of its own."""

    output: int
    base: int | None
    """The slot of its base, unless the base is an input."""
    input: int | None = None


class Traced:
    """What a plan needs of stock's `CompiledFunction`."""

    def __init__(self, function: Any, uncompiled: UncompiledBackward, detached: list[int]) -> None:
        metadata, subclass_metadata = function.metadata, function.maybe_subclass_metadata
        self.run_forward = runner(function)
        self.metadata, self.uncompiled, self.detached = metadata, uncompiled, detached
        self.forward, self.backward = uncompiled.forward, uncompiled.backward
        self.slots = slots_of(metadata)
        self.views = _views(metadata, self.slots)
        """The outputs that have no tangent of their own. The key is the number of slots plus the output's position."""
        self.tangents = list(metadata.subclass_tangent_meta)
        self.gradients = subclass_metadata and list(subclass_metadata.grad_input_metas)
        self.donated = frozenset(metadata.bw_donated_idxs or ())
        self.num_scalars = metadata.num_symints_saved_for_bw
        unchecked = metadata.num_tensors_saved_with_no_vc_check, metadata.num_opaque_objects_saved_for_bw
        self.num_unchecked = sum(count or 0 for count in unchecked)
        self.nondeterministic = metadata.deterministic is False
        inputs = metadata.input_info
        self.num_inputs, self.num_outputs = len(inputs), len(metadata.output_info)
        self.num_results = metadata.num_forward_returns
        self.mutated = [i for i, info in enumerate(inputs) if info.mutates_data or info.mutates_metadata]
        self.input_owners = _owners(subclass_metadata and metadata.subclass_inp_meta, self.num_inputs)
        self.output_owners = _owners(subclass_metadata and metadata.subclass_fw_graph_out_meta, self.num_results)
        self.mutates_metadata = any(info.mutates_metadata or info.mutates_storage_metadata for info in inputs)
        self.leaves = {i for i, info in enumerate(inputs) if info.is_leaf and info.requires_grad}
        self.requires_grad = {i for i, info in enumerate(inputs) if info.requires_grad}
        self.flat = subclass_metadata is None and len(self.forward.inputs) == self.num_inputs
        """Whether the positions in `forward` are those of the region's own inputs."""
        self.is_functional = not self.mutated and all(
            info.output_type in (OutputType.non_alias, OutputType.unsafe_view_alias) for info in metadata.output_info
        )
        """The forward changes no input, and no output shares memory with an input or with another output."""
        self.parameters = frozenset(metadata.static_input_indices)

    @property
    def cudagraph_device(self) -> int | None:
        """The device's index, if Inductor has made CUDA graphs of the forward."""
        boxed = self.uncompiled.inductor_arguments.get("boxed_forward_device_index")
        return boxed and boxed.value

    def results(self, inputs: Values, outputs: Values) -> list[Value]:
        """The autograd Function's outputs, from the region's inputs and outputs after an uncompiled run."""
        bases = [slot.tensor(inputs, outputs) for slot in self.slots if slot.role == "base"]
        return [*(inputs[index] for index in self.metadata.mutated_inp_runtime_indices), *outputs, *bases]

    def tensor(self, number: int, inputs: Values, outputs: Values) -> torch.Tensor:
        """The tensor of a slot or of a view, after an uncompiled run."""
        if number in self.views:
            return outputs[self.views[number].output]
        return self.slots[number].tensor(inputs, outputs)

    def view_from(self, view: View, inputs: Values, results: Values) -> torch.Tensor:
        """The output as AOTAutograd's wrapper would make it from the autograd Function's `inputs` and `results`."""
        outputs = list(results[len(self.metadata.mutated_inp_runtime_indices) :])
        handler = make_output_handler(self.metadata.output_info[view.output], self.metadata, True)
        return handler(dict(enumerate(inputs)), outputs, outputs[view.output])


def _owners(metas: Sequence[object] | None, count: int) -> dict[int, int]:
    """For each of the flat graph's inputs or outputs, the position of the autograd Function's that it is a part of."""
    return {flat: i for i in range(count) for flat in (subclasses.flat_range(metas[i]) if metas else [i])}


def slots_of(metadata: ViewAndMutationMeta) -> list[TangentSlot]:
    mutated, outputs = metadata.mutated_inp_runtime_indices, metadata.output_info
    slots = [
        TangentSlot(position, "input", index)
        for position, index in enumerate(mutated)
        if metadata.input_info[index].mutates_data and metadata.input_info[index].requires_grad
    ]
    slots += [
        TangentSlot(len(mutated) + index, "output", index)
        for index, info in enumerate(outputs)
        if info.output_type in (OutputType.non_alias, OutputType.unsafe_view_alias, OutputType.custom_function_view)
        and issubclass(info.raw_type, torch.Tensor)
        and getattr(info, "requires_grad_for_backward", info.requires_grad)
    ]
    bases = [i for i, info in enumerate(outputs) if info.output_type == OutputType.alias_of_intermediate_save_as_output]
    return slots + [TangentSlot(len(mutated) + len(outputs) + n, "base", index) for n, index in enumerate(bases)]


def _views(metadata: Any, slots: Sequence[TangentSlot]) -> dict[int, View]:
    first, outputs = len(metadata.mutated_inp_runtime_indices), metadata.output_info
    starts = {
        OutputType.alias_of_intermediate_base_is_user_output: first,
        OutputType.alias_of_intermediate: first + len(outputs),
        OutputType.alias_of_intermediate_save_as_output: first + len(outputs),
    }
    bases = {i: starts[out.output_type] + out.base_idx for i, out in enumerate(outputs) if out.output_type in starts}
    slot_at = {tangent.position: slot for slot, tangent in enumerate(slots)}
    views = [View(i, slot_at[base]) for i, base in bases.items() if base in slot_at]
    for i, info in enumerate(outputs):
        if info.output_type == OutputType.alias_of_input:
            base = metadata.input_info[info.base_idx]
            if base.requires_grad and not (base.mutates_data or base.mutates_metadata):
                views.append(View(i, None, info.base_idx))
    return {len(slots) + first + view.output: view for view in views}
