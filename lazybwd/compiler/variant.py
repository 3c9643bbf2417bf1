"""A plan's backward, compiled for one signature."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lazybwd._torch.aot import inductor
from lazybwd._torch.dynamo import logs
from lazybwd._torch.dynamo.settings import Settings
from lazybwd._torch.fx import operators
from lazybwd._torch.fx.graphs import SpecGraph
from lazybwd._torch.fx.shapes import Expr, FreshShapes, Guard, TensorSpec
from lazybwd.compiler.plan import Plan
from lazybwd.core.records import VariantRecord
from lazybwd.core.signature import Signature
from lazybwd.passes import column_sums, eager_strides, fuse_scatter_add, gradient_layout, tangent_layout
from lazybwd.passes.prune import Pruned


@dataclass(frozen=True)
class Call:
    """The numbers of one backward call, which a signature leaves out."""

    pruned: Pruned
    symbols: Sequence[int]
    shapes: Mapping[int, tuple[tuple[int, ...], tuple[int, ...]]]
    """By position, the sizes and strides of the tangents, and of the saved tensors that do not lie as traced."""

    def symbols_for(self, signature: Signature) -> list[int]:
        free = [n for position, layout in signature.layouts for n in layout.free_strides(self.shapes[position][1])]
        return [*self.symbols, *free]


@dataclass
class Variant:
    run: inductor.Boxed
    """Takes the values of `Call.symbols_for`, then the inputs that the pruned graph reads."""
    accepts: Guard
    signature: Signature
    shapes: Mapping[int, tuple[tuple[int, ...], tuple[int, ...]]]
    """Those of the call that it was built for."""
    record: VariantRecord


def build(plan: Plan, signature: Signature, call: Call, settings: Settings) -> Variant:
    start = time.perf_counter()
    backward, symbols = specialised(plan, signature, call)
    shapes = FreshShapes(call.symbols_for(signature))
    with settings.compiling(shapes, "variant"):
        logs.log_artifact("variant", lambda: f"# {signature}\n{backward.graph.python_code('self').src}")
        if settings.inductor and backward.computes:
            bindings = dict(zip(symbols, shapes.symints))
            run = inductor.compile_backward(
                backward, shapes, bindings, plan.traced, fixed=plan.views.static, donates=signature.donates
            )
            accepts = shapes.guard()
        else:
            run, accepts = inductor.uncompiled(backward.module()), _any_sizes
    return Variant(run, accepts, signature, call.shapes, VariantRecord(compile_seconds=time.perf_counter() - start))


def uncompiled(plan: Plan, signature: Signature, call: Call) -> Variant:
    backward, _ = specialised(plan, signature, call)
    eager_strides.for_running_uncompiled(backward)
    return Variant(inductor.uncompiled(backward.module()), _any_sizes, signature, call.shapes, VariantRecord())


def needs_inductor(backward: SpecGraph) -> bool:
    """A checkpointed dropout draws its mask again in the backward, and only Inductor's kernels draw the same one."""
    draws = (draw for node in backward.graph.nodes for draw in operators.draws(node, backward.attributes))
    return any(map(operators.draws_from_seed, draws))


def specialised(plan: Plan, signature: Signature, call: Call) -> tuple[SpecGraph, list[Expr]]:
    """The variant's graph, and the symbols that it takes."""
    backward = call.pruned.graph.copy()
    symbols, sizes = list(plan.symbols.symbols), plan.symbols.bind(call.symbols)
    eager_strides.restore(backward)
    fuse_scatter_add.scatter_into_addends(backward)
    gradient_layout.match_leaves(backward, _leaves(plan))
    for position, layout in signature.layouts:
        stride, saved = call.shapes[position][1], position < plan.num_saved
        symbols += tangent_layout.read_in_place(backward, position, layout, stride, sizes, saved=saved)
    tangent_layout.drop_unread_copies(backward)
    column_sums.sum_in_blocks(backward)
    return backward, symbols


def _leaves(plan: Plan) -> dict[int, TensorSpec]:
    traced = plan.traced
    if traced.gradients or plan.scope.kinds or not traced.flat:
        return {}
    return {index: traced.forward.inputs[index] for index in traced.leaves if traced.forward.inputs[index]}


def _any_sizes(_: Sequence[int]) -> bool:
    return True
