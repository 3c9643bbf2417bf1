"""One AOTAutograd run that compiles the forward, and hands over the backward as a graph.

AOTAutograd is asked for its backward at once, and gets a `Handover` in place of compiled code. So its disk cache stores
the entry straight away, with our graph in it, and a warm start traces nothing.

Private APIs:
- `RuntimeWrapper.post_compile`: receives stock's `CompiledFunction.apply`, cold or warm, and is given ours instead.
- `CompiledFunction.forward`, `.metadata`, `.maybe_subclass_metadata`, `.compiled_bw`, and what it leaves on `ctx`.
- `Tensor._base`: outputs that are views share the tangent of their base.
- `AOTAutogradCache.make_entry`: the entry's backward is replaced with the `Handover`.
- `compile_fx(inner_compile=...)`, `aot_autograd`, `min_cut_rematerialization_partition`, `torch._functorch.config`.
"""

import contextlib
import inspect
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock

import torch
import torch._dynamo
from torch._dynamo import graph_bytecode_inputs
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch._functorch import config as functorch_config
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
from torch._functorch._aot_autograd.runtime_wrappers import RuntimeWrapper
from torch._functorch._aot_autograd.schemas import OutputType
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from lazybwd._torch import joint, operators
from lazybwd._torch.graphs import SpecGraph, spec
from lazybwd._torch.settings import Settings, cached_apart, code_version
from lazybwd._torch.shapes import TensorSpec, spec_of
from lazybwd.signature import Scope

_META = torch.device("meta")


class StockOnly(Exception):
    """The region needs a part of stock's backward that lazybwd does not replace."""


@dataclass(frozen=True)
class ForwardFacts:
    """Positions are those of the flat graph, in which a tensor subclass is several inputs."""

    inputs: list[Any]
    depends_on: list[int]
    """For each output, a bit for each input that it was computed from."""
    aliases: list[int | None]
    """For each output, the input that it is a view of."""
    draws: list[tuple[str, tuple[int | None, ...]]]
    """Each random operator, with its static sizes. Two forwards that agree on these draw the same numbers."""
    draws_like_eager: bool
    generators: list[torch.device]
    """The devices whose generator it may advance. A custom operator may, without saying so."""
    effects: bool

    @staticmethod
    def of(module: GraphModule) -> "ForwardFacts":
        inputs, children = module.graph.find_nodes(op="placeholder"), dict(module.named_children())
        depends_on = {node: 1 << index for index, node in enumerate(inputs)}
        aliases = {node: index for index, node in enumerate(inputs)}
        calls = module.graph.find_nodes(op="get_attr") + [n for n in module.graph.nodes if n.op == "call_function"]
        for node in calls:
            depends_on[node] = 0
            if not isinstance(node.meta.get("val"), torch.SymInt) or "unbacked_bindings" in node.meta:
                for source in node.all_input_nodes:
                    depends_on[node] |= depends_on[source]
            if operators.is_view(node) and node.args[0] in aliases:
                aliases[node] = aliases[node.args[0]]
        outputs: Any = module.graph.output_node().args[0]
        draws = [draw for node in calls for draw in operators.draws(node, children)]
        suspects = [*draws, *filter(operators.is_opaque, calls)]
        return ForwardFacts(
            inputs=[spec_of(node.meta.get("val")) for node in inputs],
            depends_on=[depends_on.get(node, 0) for node in outputs],
            aliases=[aliases.get(node) for node in outputs],
            draws=[(str(node.target), _static_sizes(node)) for node in draws],
            draws_like_eager=not any(map(operators.draws_from_seed, draws)),
            generators=sorted({tensor.device for node in suspects for tensor in _results(node)} - {_META}, key=str),
            effects=any(operators.has_effect(node, children) for node in calls),
        )

    def draws_like(self, other: "ForwardFacts") -> bool:
        """One may draw more at its end, for a backward that draws."""
        both_or_neither = bool(self.draws) <= bool(other.draws)
        return both_or_neither and all(mine == theirs for mine, theirs in zip(self.draws, other.draws))


def _results(node: Node) -> list[torch.Tensor]:
    return [value for value in tree_leaves(node.meta.get("val")) if isinstance(value, torch.Tensor)]


def _static_sizes(node: Node) -> tuple[int | None, ...]:
    return tuple(n if isinstance(n, int) else None for tensor in _results(node)[:1] for n in tensor.shape)


@dataclass
class Handover:
    """Stands where AOTAutograd expects a compiled backward, in memory and in its cache entry."""

    forward: ForwardFacts
    backward: SpecGraph
    static_inputs: frozenset[int]
    """The backward's inputs whose address CUDA graphs may take as fixed."""
    inductor_arguments: dict[str, Any] = field(default_factory=dict)
    backward_state_indices: Sequence[int] = ()
    num_symints_saved_for_bw_: int = 0

    def __post_init__(self) -> None:
        if self.backward.portable and not functorch_config.bundled_autograd_cache:
            self._fx_graph_cache_key = "lazybwd"  # AOTAutograd stores an entry only if its backward has one.

    def __call__(self, *_: Any) -> Any:
        raise AssertionError("lazybwd runs variants of this backward, never the backward itself")

    def pre_save(self) -> None:
        pass

    def load(self, _: Any) -> "Handover":
        return self

    def post_compile(self, _: Any, arguments: dict[str, Any]) -> "Handover":
        self.inductor_arguments = dict(arguments)
        return self


@dataclass(frozen=True)
class Slot:
    """One tangent: which output of the autograd function it belongs to, and what that is to the region."""

    position: int
    role: str
    """"input" for a mutated input, "output", or "base" for the base of several outputs that are views."""
    index: int

    def name(self, inputs: Sequence[str]) -> str:
        if self.role == "input":
            return f"mutated input {inputs[self.index]}"
        return f"output {self.index}" if self.role == "output" else f"the base of output {self.index}"

    def tensor(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> torch.Tensor:
        if self.role == "input":
            return inputs[self.index]
        return outputs[self.index] if self.role == "output" else outputs[self.index]._base


class Traced:
    """What a plan needs of stock's `CompiledFunction`."""

    def __init__(self, function: Any, handover: Handover, detached: list[int]) -> None:
        metadata, subclass_metadata = function.metadata, function.maybe_subclass_metadata
        self.run_forward: Callable[..., tuple[Any, ...]] = function.forward
        self.metadata, self.handover, self.detached = metadata, handover, detached
        self.forward, self.backward = handover.forward, handover.backward
        self.slots = _slots(metadata)
        self.tangents = list(metadata.subclass_tangent_meta)
        self.gradients = subclass_metadata and list(subclass_metadata.grad_input_metas)
        self.donated = frozenset(metadata.bw_donated_idxs or ())
        self.num_scalars = metadata.num_symints_saved_for_bw
        self.nondeterministic = metadata.deterministic is False
        inputs = metadata.input_info
        self.num_inputs, self.num_outputs = len(inputs), len(metadata.output_info)
        self.mutated = [i for i, info in enumerate(inputs) if info.mutates_data or info.mutates_metadata]
        self.mutated_afterwards = frozenset(metadata.mutated_inp_runtime_indices)
        """The inputs that are only written once the forward has returned."""
        self.mutates_metadata = any(info.mutates_metadata or info.mutates_storage_metadata for info in inputs)
        self.leaves = {i for i, info in enumerate(inputs) if info.is_leaf and info.requires_grad}
        self.requires_grad = {i for i, info in enumerate(inputs) if info.requires_grad}
        self.flat = subclass_metadata is None and len(self.forward.inputs) == self.num_inputs
        """Whether the positions in `forward` are those of the region's own inputs."""
        self.is_function = not self.mutated and all(
            info.output_type in (OutputType.non_alias, OutputType.unsafe_view_alias) for info in metadata.output_info
        )
        """It changes no input, and no output shares memory with an input or with another output."""
        self.parameters = frozenset(metadata.static_input_indices)

    def saved_as_output(self, saved: int, num_saved: int) -> int:
        """The forward's output that is the backward's input `saved`. The scalars come last there, and first here."""
        return (saved - self.num_scalars) % num_saved - num_saved


def _slots(metadata: Any) -> list[Slot]:
    mutated, outputs = metadata.mutated_inp_runtime_indices, metadata.output_info
    slots = [
        Slot(position, "input", index)
        for position, index in enumerate(mutated)
        if metadata.input_info[index].mutates_data and metadata.input_info[index].requires_grad
    ]
    slots += [
        Slot(len(mutated) + index, "output", index)
        for index, info in enumerate(outputs)
        if info.output_type in (OutputType.non_alias, OutputType.unsafe_view_alias, OutputType.custom_function_view)
        and issubclass(info.raw_type, torch.Tensor)
        and getattr(info, "requires_grad_for_backward", info.requires_grad)
    ]
    bases = [i for i, info in enumerate(outputs) if info.output_type == OutputType.alias_of_intermediate_save_as_output]
    return slots + [Slot(len(mutated) + len(outputs) + n, "base", index) for n, index in enumerate(bases)]


class StandInContext:
    """Takes the place of `ctx` when a forward runs outside autograd."""

    to_save: tuple[torch.Tensor, ...] = ()

    def save_for_backward(self, *tensors: torch.Tensor) -> None:
        self.to_save = tensors

    def mark_non_differentiable(self, *_: torch.Tensor) -> None:
        pass


def take_unchecked(ctx: Any) -> tuple[list[Any], list[Any]]:
    """What stock's forward left on `ctx` for the backward, before and after the tensors that it saved."""
    after = ctx._tensors_no_vc_check + ctx.opaque_objects
    ctx._tensors_no_vc_check = ()
    return ctx.symints, after


def restore_streams(ctx: Any) -> None:
    """The generated code finds the forward's streams and events in a global table."""
    for index, value in getattr(ctx, "_external_objects", {}).items():
        graph_bytecode_inputs.index_to_external_object_weakref[index] = weakref.ref(value)


Adopt = Callable[[Traced], Callable[[list[Any]], Any]]
"""Given what was traced, returns what runs in place of `CompiledFunction.apply`."""


def compile_stock(module: GraphModule, inputs: Sequence[Any], settings: Settings) -> Callable[..., Any]:
    if settings.inductor:
        return compile_fx(module, inputs, config_patches=settings.inductor_options)  # type: ignore[return-value]
    return _without_inductor(module, inputs, boxed_nop, boxed_nop)


def _without_inductor(module: GraphModule, inputs: Sequence[Any], forward: Any, backward: Any) -> Callable[..., Any]:
    with functorch_config.patch(unlift_effect_tokens=True):
        return aot_autograd(
            fw_compiler=forward,
            bw_compiler=backward,
            inference_compiler=boxed_nop,
            partition_fn=min_cut_rematerialization_partition,
            keep_inference_input_mutations=True,
        )(module, inputs)


def compile_forward(
    module: GraphModule,
    inputs: Sequence[Any],
    settings: Settings,
    scope: Scope,
    adopt: Adopt,
    tangents: dict[int, torch.Tensor],
) -> Callable[..., Any]:
    """`adopt` is called unless the region needs no backward. `tangents` are examples for `scope.kinds`."""
    forwards: list[ForwardFacts] = []

    def compile_or_hand_over(graph: GraphModule, examples: Sequence[Any], **arguments: Any) -> Any:
        if arguments.get("is_backward"):
            if not joint_is_ours():
                raise RuntimeError("AOTAutograd traced its joint graph somewhere else")
            return _hand_over(forwards[-1], graph, examples, arguments)
        if not arguments.get("is_inference"):
            forwards.append(ForwardFacts.of(graph))
        return compile_fx_inner(graph, examples, **arguments) if settings.inductor else boxed_nop(graph, examples)  # type: ignore[arg-type]

    # Graph-safe generators need stock's backward; they only matter to CUDA graphs.
    graphsafe = functorch_config.graphsafe_rng_functionalization and settings.cudagraphs
    with (
        cached_apart(f"{code_version()} {scope!r}"),
        functorch_config.patch(force_non_lazy_backward_lowering=True, graphsafe_rng_functionalization=graphsafe),
        joint.traced_for(scope, tangents) as joint_is_ours,
        _adopting(adopt),
        _storing_handovers(),
    ):
        if settings.inductor:
            return compile_fx(module, inputs, compile_or_hand_over, settings.inductor_options)  # type: ignore[return-value]
        return _without_inductor(
            module, inputs, compile_or_hand_over, lambda *args: compile_or_hand_over(*args, is_backward=True)
        )


def _hand_over(forward: ForwardFacts, graph: GraphModule, examples: Sequence[Any], arguments: Any) -> Handover:
    backward = SpecGraph.of(graph)
    for node, example in zip(backward.inputs, examples):
        if "rng_state" in node.name and "opaque" in node.meta:
            raise StockOnly("it recomputes random numbers inside a CUDA graph")
        if isinstance(spec(node), TensorSpec):
            # The examples have the strides that Inductor gave the saved tensors, but frozen to this call's sizes.
            actual: Any = spec(node) if spec(node).dynamic else spec_of(example)
            node.meta["spec"] = actual if isinstance(actual.offset, int) else replace(actual, offset=1)
    static_inputs = frozenset(arguments.pop("static_input_idxs", ()))
    return Handover(forward, backward, static_inputs, arguments)


def _handover_behind(compiled: Any) -> Handover | None:
    found = compiled and inspect.unwrap(compiled)
    return found if isinstance(found, Handover) else None


@contextlib.contextmanager
def _adopting(adopt: Adopt) -> Iterator[None]:
    post_compile, wrapped = RuntimeWrapper.post_compile, []

    def adopt_ours(wrapper: Any, apply: Any, *args: Any, **kwargs: Any) -> Any:
        function: Any = getattr(apply, "__self__", None)
        if handover := _handover_behind(getattr(function, "compiled_bw", None)):
            apply = adopt(Traced(function, handover, wrapper.indices_of_inps_to_detach))
            apply._boxed_call = True
            # A plan that leaves gradients out must keep their edges, so the region does the detaching.
            wrapper.indices_of_inps_to_detach = []
        wrapped.append(bool(handover) or not wrapper.trace_joint)
        return post_compile(wrapper, apply, *args, **kwargs)

    with mock.patch.object(RuntimeWrapper, "post_compile", adopt_ours):
        yield
    if not any(wrapped):
        raise RuntimeError("AOTAutograd kept its own backward")


@contextlib.contextmanager
def _storing_handovers() -> Iterator[None]:
    make_entry = AOTAutogradCache.make_entry

    def make_our_entry(*args: Any, **kwargs: Any) -> Any:
        entry = make_entry(*args, **kwargs)
        if handover := _handover_behind(args[1] if args else kwargs["compiled_bw_func"]):
            scalars = entry.compiled_bw.num_symints_saved_for_bw_  # type: ignore[union-attr]
            entry.compiled_bw = replace(handover, inductor_arguments={}, num_symints_saved_for_bw_=scalars)
            entry.serialized_bw_module = None
        return entry

    with mock.patch.object(AOTAutogradCache, "make_entry", staticmethod(make_our_entry)):
        yield
