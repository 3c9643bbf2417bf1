"""Traces AOTAutograd's joint graph for one scope, and marks where data flow and autograd's reachability part.

A built-in derivative is linear in its tangent, so what depends only on undefined tangents is zero, and unreached. Three
sorts of autograd node break that: a custom Function, which may turn zeros into anything; a node whose gradient ignores
its tangent, like floor's; and a node with several outputs that fills in zeros by itself. Their values pass through
`gate`, whose other inputs are the tangents that reach the node. `whole` marks the complete gradient of an output that
feeds another output. Pruning reads both markers and removes them.

Private APIs:
- `graph_capture.create_joint`: wrapped, to see the primals and tangents and to take over its one `autograd.grad` call.
- `graph_compile.aot_dispatch_autograd_graph`, `ViewAndMutationMeta.traced_tangents`, `create_subclass_meta`: choose the
  tangents to trace with.
- `graph_capture.create_functionalized_fn`, `OutputType`: avoid that function's mix-up of outputs.
- `Node._input_metadata`, `Tensor._base`, `Tensor.output_nr`: a node's tangents, and where an output's gradient arrives.
- `get_proxy_mode`, a fake object's `real_obj`: the graph that is being traced, and its opaque inputs.
"""

import contextlib
import copy
import functools
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._functorch._aot_autograd import graph_capture, graph_compile
from torch._functorch._aot_autograd.schemas import OutputType, ViewAndMutationMeta
from torch._functorch._aot_autograd.subclass_utils import create_subclass_meta
from torch._ops import OpOverload
from torch.autograd.function import BackwardCFunction
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from lazybwd._torch.eager import engine, subclasses, thread_state
from lazybwd._torch.fx.nodes import traced_node
from lazybwd.core.signature import Scope
from lazybwd.core.values import AutogradNode, Gradient, Gradients, Value, Values, bits
from lazybwd.graph.specs import TensorSpec, spec_of


def _define_marker(name: str, schema: str) -> OpOverload:
    """An operator that returns a copy of its first argument, and is there only to be found in the graph."""
    marker = torch.library.custom_op(f"lazybwd::{name}", lambda value, _: value.clone(), mutates_args=(), schema=schema)
    marker.register_fake(lambda value, _: value.new_empty_strided(value.shape, value.stride()))
    return getattr(torch.ops.lazybwd, name).default


GATE = _define_marker("gate", "(Tensor value, Tensor[] tangents) -> Tensor")
WHOLE = _define_marker("whole", "(Tensor value, SymInt[] slots) -> Tensor")
"""There are several slots if the output is returned more than once."""


class UntraceableBackward(Exception):
    """The forward traced, and its derivative did not. The cause is the error that eager would raise."""


@dataclass
class Notes:
    """What is seen while the joint graph is traced, and cannot be read from it later."""

    is_ours: bool = False
    """Whether AOTAutograd has traced through our `create_joint`."""
    gradient_order: list[int] = field(default_factory=list)
    """The inputs, in the order in which the engine finished their gradients."""
    findings: Any = None
    """What `on_traced` has returned."""


@contextlib.contextmanager
def traced_for(
    scope: Scope, examples: dict[int, Tensor], on_traced: Callable[[torch.fx.GraphModule, ViewAndMutationMeta], Any]
) -> Iterator[Notes]:
    """Applies to the first joint graph in the block only, because Inductor traces its patterns the same way later.

    `examples` has a fake tangent for each subclass in `scope`.
    """
    notes = Notes()
    dispatch, create_joint = graph_compile.aot_dispatch_autograd_graph, graph_capture.create_joint

    def dispatch_once(*args: Any, fw_metadata: ViewAndMutationMeta) -> Any:
        graph_compile.aot_dispatch_autograd_graph = dispatch
        _choose_tangents(fw_metadata, scope, examples)
        with mock.patch.object(graph_capture, "create_joint", create_joint_once), _outputs_left_in_place():
            result = dispatch(*args, fw_metadata=fw_metadata)
        _prefer_primal_objects(result[0])
        notes.findings = on_traced(result[0], fw_metadata)
        return result

    def create_joint_once(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        graph_capture.create_joint = create_joint
        notes.is_ours = True
        return _joint(scope, forward, lambda fn: create_joint(fn, *args, **kwargs), notes)

    with mock.patch.object(graph_compile, "aot_dispatch_autograd_graph", dispatch_once):
        yield notes


def _outputs_left_in_place() -> contextlib.AbstractContextManager[object]:
    """AOTAutograd replaces an output that is a mutated buffer with that input, to save a copy.

    Before torch 2.16 that overwrites another output if the graph also returns a mutated input, so this prevents it.
    """
    functionalize = graph_capture.create_functionalized_fn

    def without_replacing(*args: Any, meta: ViewAndMutationMeta, **kwargs: Any) -> Any:
        if meta.num_mutated_inp_runtime_indices:
            meta, alias = copy.copy(meta), OutputType.alias_of_input
            meta.output_info = [
                replace(info, output_type=alias) if info.output_type == OutputType.is_input else info
                for info in meta.output_info
            ]
        return functionalize(*args, meta=meta, **kwargs)

    return mock.patch.object(graph_capture, "create_functionalized_fn", without_replacing)


def _choose_tangents(metadata: Any, scope: Scope, examples: dict[int, Tensor]) -> None:
    tangents = metadata.traced_tangents = list(metadata.traced_tangents)
    for slot, tangent in enumerate(tangents):
        # Real tangents are brought to the traced layout where they must be, and only a dense layout can be written.
        traced = None if subclasses.is_wrapper(tangent) else spec_of(tangent)
        if isinstance(traced, TensorSpec) and (
            traced.dense_order() is None or traced.offset != 0 or tangent.is_conj() or tangent.is_neg()
        ):
            tangents[slot] = torch.empty_like(tangent)
    for slot, type_ in scope.tangent_types:
        if isinstance(type_, subclasses.Batched):
            tangents[slot] = tangents[slot].new_empty((type_.size, *tangents[slot].shape))
        else:
            tangents[slot] = examples[slot].detach()
    if scope.tangent_types:
        metadata.subclass_tangent_meta = create_subclass_meta(tangents, count_symints=False, with_memory_format=True)


def _prefer_primal_objects(module: torch.fx.GraphModule) -> None:
    """DTensor's caches may give an output a mesh that only equals its input's. The tracer then takes a tangent's."""
    inputs = module.graph.find_nodes(op="placeholder")
    objects = {node: node.meta["val"].real_obj for node in inputs if hasattr(node.meta.get("val"), "real_obj")}
    for node, value in objects.items():
        equal = next(other for other in objects if objects[other] is value or objects[other] == value)
        if equal is not node and "tangents" in node.name:
            node.replace_all_uses_with(equal)
            module.recompile()


def _joint(scope: Scope, forward: Callable[..., Any], create_joint: Callable[..., Any], notes: Notes) -> Any:
    """Stock's joint function, with its call of `autograd.grad` narrowed to the tangents and gradients of `scope`."""
    batched = {slot for slot, type_ in scope.tangent_types if isinstance(type_, subclasses.Batched)}
    state: dict[str, Any] = {}

    def note_finished(index: int, _: object) -> None:
        notes.gradient_order.append(index)

    def forward_then_intercept(*primals: Value) -> Any:
        result = forward(*primals)
        grad, thread, slots, tangents = torch.autograd.grad, threading.get_ident(), state["slots"], state["tangents"]

        def intercept(outputs: engine.Tensors, inputs: engine.Tensors, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != thread:
                return grad(outputs, inputs, *args, **kwargs)
            state["stack"].close()
            state["intercepted"] = True
            pairs = [(output, slots[id(tangent)]) for output, tangent in zip(outputs, kwargs["grad_outputs"])]
            used = {slot: (output, tangents[slot]) for output, slot in pairs if scope.defined_tangents >> slot & 1}
            wanted = {id(primals[i]): i for i in bits(scope.needed_grads, len(primals))}
            chosen = [tensor for tensor in inputs if id(tensor) in wanted]
            with contextlib.ExitStack() as stack:
                for tensor in chosen:
                    stack.enter_context(tensor.register_hook(functools.partial(note_finished, wanted[id(tensor)])))
                views = _views_among(result[0][0], [*outputs, *inputs], len(tangents))
                found = dict(zip(map(id, chosen), _differentiate(used, views, chosen, scope, bool(batched))))
            return tuple(found.get(id(tensor)) for tensor in inputs)

        state["stack"].enter_context(mock.patch.object(torch.autograd, "grad", intercept))
        return result

    stock = create_joint(forward_then_intercept)

    def joint(primals: list[Value], tangents: list[Value]) -> Any:
        # AOTAutograd checks each tangent against its output's shape, so it is shown one row of a batch.
        shown = [tangent[0] if slot in batched else tangent for slot, tangent in enumerate(tangents)]
        with contextlib.ExitStack() as stack:
            state.update(stack=stack, tangents=tangents, slots={id(t): slot for slot, t in enumerate(shown)})
            result = stock(primals, shown)
        (_, gradients), _ = result
        if any(gradient is not None for gradient in gradients) and not state.pop("intercepted", False):
            raise RuntimeError("AOTAutograd no longer differentiates through torch.autograd.grad")
        return result

    joint.handle = stock.handle  # type: ignore[attr-defined]
    return joint


def _views_among(results: Values, bases: Sequence[Tensor], num_slots: int) -> dict[int, Tensor]:
    """The results that have no tangent, because they are views of `bases`. See `Traced.views` for their keys."""
    known = set(map(id, bases))
    tensors = {num_slots + i: result for i, result in enumerate(results) if isinstance(result, Tensor)}
    return {key: view for key, view in tensors.items() if id(view) not in known and id(view._base) in known}


def _differentiate(
    used: dict[int, tuple[Tensor, Tensor]], views: dict[int, Tensor], inputs: list[Tensor], scope: Scope, batched: bool
) -> Gradients:
    if not used or not inputs:
        return [None] * len(inputs)
    outputs, tangents = zip(*used.values())
    if (len(used) > 1 or views) and not batched:
        reachability = _reachability(outputs)
        _mark_whole_gradients(dict(zip(used, outputs)) | views, reachability)
        if len(used) > 1:
            _install_gates(reachability, tangents)
    try:
        with thread_state.autocast_set_to(scope.autocast), warnings.catch_warnings():
            # AOTAutograd traces in anomaly mode, which would warn of a derivative that nobody may ever ask for.
            warnings.filterwarnings("ignore", r"Error detected in|\s*Previous calculation was induced")
            return engine.vjp(outputs, inputs, tangents, batched=batched)
    except RuntimeError as error:
        raise UntraceableBackward(str(error)) from error


def _mark_whole_gradients(outputs: dict[int, Tensor], nodes: Iterable[AutogradNode]) -> None:
    """`outputs` are by slot, and `nodes` are all that lie behind them."""

    def mark(slots: list[int], gradient: Tensor) -> Tensor:
        return subclasses.map_differentiable(lambda part: WHOLE(part, slots), gradient)

    read = {edge for node in nodes for edge in node.next_functions}
    by_edge: dict[tuple[AutogradNode, int], list[int]] = {}
    for slot, output in outputs.items():
        by_edge.setdefault((output.grad_fn, output.output_nr), []).append(slot)
    for edge, slots in by_edge.items():
        if edge[0] and (edge in read or len(slots) > 1):
            outputs[slots[0]].register_hook(functools.partial(mark, slots))


def _install_gates(reachability: dict[AutogradNode, int], tangents: Sequence[Tensor]) -> None:
    handles = [subclasses.differentiable_parts(tangent)[0] for tangent in tangents]
    follows_a_tangent = _DataFlow(handles)

    def gating(mask: int, needed: Callable[[Tensor], bool]) -> Callable[..., Any]:
        def gate(part: Tensor) -> Tensor:
            return GATE(part, [handles[i] for i in bits(mask, len(handles))]) if needed(part) else part

        return lambda values, *_: tuple(None if v is None else subclasses.map_differentiable(gate, v) for v in values)

    for node, mask in reachability.items():
        if isinstance(node, BackwardCFunction) or "CppNode" in node.name():
            node.register_prehook(gating(mask, lambda _: True))
            node.register_hook(gating(mask, lambda _: True))
        elif node.next_functions:
            node.register_hook(gating(mask, lambda part: not follows_a_tangent(part)))
            if len(node.next_functions) > 1 and len(node._input_metadata) > 1:
                node.register_hook(_gate_by_formula)


def _gate_by_formula(gradients: Gradients, tangents: Gradients) -> tuple[Gradient, ...] | None:
    """Given only some of its tangents, a formula may return zeros, not None, for an input that they miss."""
    node = engine.current_node()
    defined = [slot for slot, tangent in enumerate(tangents) if tangent is not None]
    if len(defined) < 2:
        return None
    sources: list[list[Tensor]] = [[] for _ in gradients]
    for slot in defined:
        try:
            alone = node(*(tangent if index == slot else None for index, tangent in enumerate(tangents)))
        except RuntimeError:  # Eager would raise too, so any answer will do.
            alone = gradients
        for found, gradient in zip(sources, alone):
            found += [] if gradient is None else subclasses.differentiable_parts(tangents[slot])[:1]
    return tuple(
        subclasses.map_differentiable(lambda part: GATE(part, found), gradient) if found else gradient  # noqa: B023
        for gradient, found in zip(gradients, sources)
    )


def _reachability(outputs: Sequence[Tensor]) -> dict[AutogradNode, int]:
    """For each autograd node, a bit for each output that leads to it."""
    masks: dict[AutogradNode, int] = {}
    for index, output in enumerate(outputs):
        if output.grad_fn is not None:
            masks[output.grad_fn] = masks.get(output.grad_fn, 0) | 1 << index
    for node in engine.topological_order(list(masks)):
        for child, _ in node.next_functions:
            if child is not None:
                masks[child] = masks.get(child, 0) | masks[node]
    return masks


class _DataFlow:
    """Whether a value in the graph being traced was computed from a tangent."""

    def __init__(self, tangents: Sequence[Tensor]) -> None:
        self._followers = {traced_node(tangent) for tangent in tangents} - {None}
        self._last = next(iter(get_proxy_mode().tracer.graph.nodes))  # type: ignore[union-attr]

    def __call__(self, tensor: Tensor) -> bool:
        while self._last.next.op != "root":
            node = self._last = self._last.next
            is_size = isinstance(node.meta.get("val"), torch.SymInt)
            if not is_size and not self._followers.isdisjoint(node.all_input_nodes):
                self._followers.add(node)
        return traced_node(tensor) in self._followers
