"""The residual form of a region, for steady `create_graph=True`: nothing is computed twice.

The forward also returns what eager would save, and each backward is a region that takes those residuals. A higher
derivative then flows into the residuals and back through the one forward, as in eager, and all of it is compiled.
"""

from collections.abc import Callable, Sequence

import torch

from lazybwd._torch.aot import tracing
from lazybwd._torch.dynamo import frame
from lazybwd._torch.dynamo.fresh_shapes import FreshShapes
from lazybwd._torch.dynamo.settings import Private
from lazybwd._torch.eager import engine, subclasses, thread_state
from lazybwd.compiler.region_graph import CannotTrace, Check, RegionGraph
from lazybwd.core.signature import Scope, TangentMask, bits, mask_of
from lazybwd.core.values import AutogradNode, Gradient, Value
from lazybwd.forward.region_state import RunRegion
from lazybwd.graph.spec_graph import module_calling
from lazybwd.graph.specs import TensorSpec
from lazybwd.higher_order import residuals
from lazybwd.higher_order.recomputed import CompileRegion, contiguous
from lazybwd.higher_order.residuals import CannotCut, Cut
from lazybwd.planning.compile_budget import Role
from lazybwd.planning.planner import Planner

OnFirstBackward = Callable[[bool], None]
"""Is told whether a forward's first backward has `create_graph=True`."""


class ResidualForm:
    def __init__(
        self, graph: RegionGraph, planner: Planner, compile: CompileRegion, scope: Scope, inputs: Sequence[Value]
    ) -> None:
        """Raises CannotCut unless the backward for `scope` can be traced as a function of the residuals."""
        self._first = first = planner.first.plan
        self._graph, self._compile, self._budget = graph, compile, planner.budget
        self._backwards: list[tuple[tuple[Scope, TangentMask], RunRegion, Check]] = []
        shapes, _, examples = graph.examples(inputs)
        with first.settings.compiling(shapes, "derivative"), first.settings.as_in_the_forward():
            cut = residuals.cut_with_fakes(graph.run_as_eager, examples, shapes)
            self._structure, self._residuals, self._count = cut.structure, cut.residuals, first.traced.num_outputs
            self._differentiable = {i for i, value in enumerate(cut.values) if getattr(value, "requires_grad", False)}
            self._passed = sorted({*self._differentiable, *cut.residuals})
            """The positions of the forward's results that go through `_ResidualsFunction`."""
            used = [first.traced.slots[slot].index for slot in bits(scope.defined_tangents, len(first.traced.slots))]
            self._trace(Scope(mask_of(used), scope.needed_grads), 0, examples, shapes)
            module = module_calling(lambda *args: tuple(self._laid_out(self._cut(*args))), len(graph), len(cut.values))
            settings = first.settings.with_private(Private(outputs=range(self._count, len(cut.values))))
            with tracing.free_to_save():
                self._forward, _ = compile(Role.RESIDUAL_FORWARD, module, examples, settings)
        self.accepts = graph.check(shapes)
        self._edges = [(edge, i) for edge, i in enumerate(graph.tensors) if i in first.traced.requires_grad]

    def _cut(self, *inputs: Value) -> Cut:
        cut = Cut(inputs, self._graph.run_as_eager(*inputs))
        if cut.structure != self._structure:
            raise CannotCut("it saves other tensors each time that it is traced")
        return cut

    def _laid_out(self, cut: Cut) -> list[Value]:
        """Where Inductor runs convolutions in channels_last, residuals in eager's layout would be converted twice."""
        specs = [self._first.args.specs[arg] for arg in self._first.args.saved]
        if not any(isinstance(spec, TensorSpec) and spec.is_channels_last for spec in specs):
            return cut.values
        return cut.values[: self._count] + [
            value.contiguous(memory_format=torch.channels_last) if value.dim() == 4 else value
            for value in cut.values[self._count :]
        ]

    def __call__(self, inputs: Sequence[Value], on_first_backward: OnFirstBackward) -> list[Value]:
        values = list(self._forward(*inputs))
        passed = _ResidualsFunction.apply(
            (self, on_first_backward), *inputs, *[values[index] for index in self._passed]
        )
        for index, value in zip(self._passed, passed):
            values[index] = value
        return values[: self._count]

    def pass_and_save(self, ctx: AutogradNode, arguments: Sequence[Value]) -> tuple[torch.Tensor, ...]:
        count = len(self._graph)
        passed = {index: value.detach() for index, value in zip(self._passed, arguments[count:])}
        ctx.mark_non_differentiable(*[passed[index] for index in self._passed if index not in self._differentiable])
        ctx.save_for_backward(*[arguments[i] for i in self._graph.tensors], *[passed[i] for i in self._residuals])
        ctx.others = [None if isinstance(value, torch.Tensor) else value for value in arguments[:count]]
        return tuple(passed.values())

    def backward(self, ctx: AutogradNode, grads: Sequence[Gradient]) -> Sequence[Gradient]:
        """With `create_graph`, the inputs get their gradients from here. Otherwise the forward's own node does it."""
        count, tangents = len(self._graph), {i: grad for i, grad in zip(self._passed, grads) if grad is not None}
        to_forward_node = [*[None] * count, *grads]
        plain = all(map(subclasses.is_plain, tangents.values()))
        if not (torch.is_grad_enabled() and tangents and plain) or thread_state.autocast_is_on():
            return to_forward_node
        try:
            saved = iter(ctx.saved_tensors)
        except RuntimeError:  # Changed or freed. The forward's node knows whether that matters.
            return to_forward_node
        inputs = list(ctx.others)
        for index in self._graph.tensors:
            inputs[index] = next(saved)
        scope = Scope(mask_of(tangents), engine.needed_grads(ctx.next_functions, self._edges))
        try:
            run = self._backward_for(scope, mask_of(i for i, t in tangents.items() if t.requires_grad), inputs)
        except CannotTrace:
            return to_forward_node
        self._first.check_determinism()
        found = iter(run(*inputs, *saved, *map(contiguous, tangents.values())))
        return [*[next(found) if scope.needed_grads >> i & 1 else None for i in range(count)], *[None] * len(grads)]

    def _backward_for(self, scope: Scope, needs_grad: TangentMask, inputs: Sequence[Value]) -> RunRegion:
        """`needs_grad` has a bit for each tangent that itself requires a gradient."""
        key = scope, needs_grad

        def find() -> RunRegion | None:
            return next((run for known, run, accepts in self._backwards if known == key and accepts(inputs)), None)

        def build() -> RunRegion:
            shapes, _, examples = self._graph.examples(inputs)
            saved_by_eager = Private(inputs=range(len(examples) + len(self._residuals)))
            settings = self._first.settings.for_derivative().with_private(saved_by_eager)
            with settings.compiling(shapes, "derivative"):
                module, fakes = self._trace(scope, needs_grad, examples, shapes)
                with settings.as_in_the_forward(), tracing.free_to_save():
                    run, _ = self._compile(Role.RESIDUAL_DERIVATIVE, module, fakes, settings)
            self._backwards.append((key, run, self._graph.check(shapes)))
            return run

        return find() or self._budget.attempt(Role.RESIDUAL_DERIVATIVE, scope, find, build)

    def _trace(
        self, scope: Scope, needs_grad: TangentMask, examples: Sequence[Value], shapes: FreshShapes
    ) -> tuple[torch.fx.GraphModule, list[Value]]:
        def like(value: torch.Tensor, requires_grad: bool, dense: bool) -> torch.Tensor:
            fake = shapes.empty_like(value, contiguous=dense)
            return shapes.differentiable(fake, leaf=False) if requires_grad else fake

        def differentiate(cut: Cut, inputs: Sequence[Value], tangents: Sequence[Value]) -> Sequence[Gradient]:
            wanted = [inputs[index] for index in bits(scope.needed_grads, len(inputs))]
            with thread_state.autocast_set_to(()):
                return engine.vjp([cut.values[index] for index in used], wanted, tangents, create_graph=True)

        with self._first.settings.as_in_the_forward():
            cut = residuals.cut_with_fakes(self._graph.run_as_eager, examples, shapes)
            with shapes.fake_mode:
                values = self._laid_out(cut)
            used = list(bits(scope.defined_tangents, len(values)))
            given = [like(values[index], values[index].requires_grad, False) for index in self._residuals]
            tangents = [like(values[index], bool(needs_grad >> index & 1), True) for index in used]
            module = residuals.trace_backward(self._cut, differentiate, (examples, given, tangents), shapes)
        return module, [*examples, *given, *tangents]


class _ResidualsFunction(torch.autograd.Function):
    """Passes the forward's results on, and saves the residuals as its own outputs, so that they have gradients."""

    @staticmethod
    def forward(ctx: AutogradNode, setup: tuple[ResidualForm, OnFirstBackward], *arguments: Value) -> Value:
        ctx.set_materialize_grads(False)
        ctx.form, ctx.on_first_backward = setup
        ctx.had_a_backward = False
        return ctx.form.pass_and_save(ctx, arguments)

    @staticmethod
    @frame.untraced
    def backward(ctx: AutogradNode, *grads: Gradient) -> tuple[Gradient, ...]:
        if not ctx.had_a_backward:
            ctx.had_a_backward = True
            ctx.on_first_backward(torch.is_grad_enabled())
        return None, *ctx.form.backward(ctx, grads)
