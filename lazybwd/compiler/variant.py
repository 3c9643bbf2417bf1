"""A plan's backward, compiled for one signature, with what the report is told of it."""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from lazybwd._torch.aot import inductor
from lazybwd._torch.dynamo import logs
from lazybwd._torch.dynamo.fresh_shapes import FreshShapes, Guard
from lazybwd._torch.dynamo.settings import Settings
from lazybwd._torch.fx.nodes import is_inductor_rng
from lazybwd.compiler.plan import Plan
from lazybwd.core.costs import Amount, BackwardCost, PlanCost
from lazybwd.core.layout import Layout
from lazybwd.core.records import VariantRecord
from lazybwd.core.signature import ArgIndex, Signature
from lazybwd.core.values import ALL, InputMask, TangentMask, bits
from lazybwd.graph import operators
from lazybwd.graph.specs import SpecGraph
from lazybwd.graph.work import bytes_of, work_of
from lazybwd.passes import eager_strides
from lazybwd.passes.build import Draft
from lazybwd.passes.prune import Pruned

Ints = tuple[int, ...]
Shapes = Mapping[ArgIndex, tuple[Ints, Ints]]
"""The sizes and strides of a call's tangents, and of its saved tensors whose strides are not the traced ones."""


@dataclass(frozen=True)
class Call:
    """The numbers of one backward call, which a signature leaves out."""

    pruned: Pruned
    symbols: Sequence[int]
    shapes: Shapes
    counts: Ints = ()
    """The sizes of its sets of live rows."""

    def stride(self, arg: ArgIndex) -> Ints:
        _, stride = self.shapes[arg]
        return stride

    def symbols_for(self, signature: Signature) -> list[int]:
        free = [n for arg, layout in signature.layouts for n in layout.free_strides(self.stride(arg))]
        return [*self.symbols, *(self.counts if signature.rows else ()), *free]


@dataclass(frozen=True)
class Variant:
    run: inductor.Boxed
    """Takes the values of `Call.symbols_for`, the arguments that the pruned graph reads, any indices of live rows, and
    the `.grad`s."""
    accepts: Guard
    signature: Signature
    shapes: Shapes
    """Of the call that it was built for, to explain a later miss."""
    record: VariantRecord


def build(plan: Plan, signature: Signature, call: Call, settings: Settings) -> Variant:
    start = time.perf_counter()
    draft = _rewritten(plan, signature, call)
    backward = draft.backward
    shapes = FreshShapes(call.symbols_for(signature))
    with settings.compiling(shapes, "variant"):
        logs.log_artifact("variant", lambda: f"# {signature}\n{backward.graph.python_code('self').src}")
        bindings = dict(zip(backward.symbols, shapes.symints))

        def compile_graph(graph: SpecGraph) -> inductor.Boxed:
            if not (settings.inductor and graph.computes):
                return inductor.uncompiled(graph.module())
            fixed, donates = plan.traced.uncompiled.static_inputs, signature.donates
            return inductor.compile_backward(graph, shapes, bindings, plan.traced, fixed=fixed, donates=donates)

        run = plan.pipeline.lower(draft, compile_graph, settings)
        accepts = shapes.guard() if settings.inductor and backward.computes else lambda _: True
    return Variant(run, accepts, signature, call.shapes, _record(plan, signature, call, time.perf_counter() - start))


def uncompiled(plan: Plan, signature: Signature, call: Call) -> Variant:
    signature = replace(signature, staging=None)
    backward = _rewritten(plan, signature, call).backward
    eager_strides.for_running_uncompiled(backward)
    run = inductor.uncompiled(backward.module())
    return Variant(run, lambda _: True, signature, call.shapes, _record(plan, signature, call, 0))


def _rewritten(plan: Plan, signature: Signature, call: Call) -> Draft:
    args, graph = plan.args, call.pruned.graph.copy()
    sizes, strides = args.symbols.bind(call.symbols), {arg: call.stride(arg) for arg in call.shapes}
    draft = Draft(graph, signature, plan.leaves, len(args.specs), args.saved, plan.inputs_by_arg, sizes, strides)
    for rewrite in plan.pipeline.passes:
        rewrite(draft)
    return draft


def _record(plan: Plan, signature: Signature, call: Call, compile_seconds: float) -> VariantRecord:
    names, slots, in_place, tangents = plan.input_names, plan.traced.slots, dict(signature.layouts), []
    for slot in bits(signature.defined_tangents, len(slots)):
        for arg in [arg for arg in plan.args.parts[slot] if arg in call.shapes][:1]:
            layout = in_place.get(arg) or Layout.of(*call.shapes[arg])
            tangents.append(f"{slots[slot].name(names)}: {layout.describe()}{', or none' if signature.masked else ''}")
    unused = [slots[slot].name(names) for slot in bits(~signature.defined_tangents, len(slots))]
    no_gradient = [names[i] for i in bits(~signature.needed_grads, len(names)) if i in plan.traced.requires_grad]
    hooked = plan.hooked.whole | plan.hooked.asked if plan.hooked else 0
    views = [f"output {view.output}" for number, view in plan.traced.views.items() if hooked >> number & 1]
    return VariantRecord(
        tangents,
        unused if plan.gives_inputs_gradients else [],
        no_gradient if plan.gives_inputs_gradients else [],
        call.pruned.operators_removed if plan.gives_inputs_gradients else 0,
        compile_seconds,
        added_in_place=[names[index] for index in bits(signature.added, len(names))],
        stages=len(signature.staging.gradients) if signature.staging else 1,
        watched_outputs=[slots[slot].name(names) for slot in bits(hooked, len(slots))] + views,
        cost=_cost_of_variant(plan, signature, call.pruned),
    )


def needs_inductor(backward: SpecGraph) -> bool:
    """A checkpointed dropout draws its mask again in the backward, and only Inductor's kernels draw the same mask."""
    rng_ops = (rng_op for node in backward.graph.nodes for rng_op in operators.rng_ops(node, backward.attributes))
    return any(map(is_inductor_rng, rng_ops))


def cost_of_plan(plan: Plan) -> PlanCost:
    traced, inputs = plan.traced, plan.traced.backward.inputs
    long_lived = traced.parameters | traced.leaves
    saved = {
        traced.forward.bases[plan.args.forward_outputs[arg]]: inputs[arg]  # Views of one tensor count once.
        for arg in plan.args.saved
        if plan.input_aliased_by(arg) not in long_lived
    }
    whole = _cost_of_backward(plan, traced.backward, ALL, 0)
    return PlanCost(bytes_of(saved.values()), whole, tuple(plan.args.symbols.symbols))


def _cost_of_variant(plan: Plan, signature: Signature, pruned: Pruned) -> BackwardCost:
    # A variant that leaves nothing out must cost exactly what the whole backward does.
    graph = pruned.graph if pruned.operators_removed or plan.hooked else plan.traced.backward
    return _cost_of_backward(plan, graph, signature.defined_tangents, signature.added)


def _cost_of_backward(plan: Plan, backward: SpecGraph, defined_tangents: TangentMask, added: InputMask) -> BackwardCost:
    inputs, outputs, parts = plan.traced.backward.inputs, backward.outputs, plan.args.parts
    leaves = plan.traced.leaves if plan.gives_inputs_gradients else set()

    def gradients(indices: Iterable[int]) -> Amount:
        positions = (position for index in indices for position in plan.gradient_outputs[index])
        return bytes_of(outputs[position] for position in positions if position < len(outputs))

    ends = [*(node for node in backward.inputs if node.users), *outputs]
    return BackwardCost(
        work=work_of(backward.graph.nodes, backward.attributes, ends),
        tangents=bytes_of(inputs[arg] for slot in bits(defined_tangents, len(parts)) for arg in parts[slot]),
        gradients=gradients(leaves),
        added=gradients(bits(added, plan.traced.num_inputs)),
    )
