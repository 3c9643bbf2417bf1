"""A region in the form for steady `create_graph=True`: nothing is computed twice.

The forward also returns what eager would save, and each backward is a region that takes those residuals. A higher
derivative then flows into the residuals and back through the one forward, as in eager, with every piece compiled.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from lazybwd._torch.aot import residuals
from lazybwd._torch.aot.residuals import CannotCut, Cut
from lazybwd._torch.dynamo import frame
from lazybwd._torch.eager import engine, subclasses, thread_state
from lazybwd._torch.fx.graphs import module_calling
from lazybwd._torch.fx.shapes import FreshShapes, TensorSpec
from lazybwd.compiler.plan import Plan
from lazybwd.compiler.region_graph import CannotTrace, Source
from lazybwd.core.signature import Scope, bits, mask_of
from lazybwd.higher_order.recomputed import CompileRegion, contiguous
from lazybwd.planning.compile_budget import Compiles


class Unfolded:
    def __init__(
        self,
        source: Source,
        first: Plan,
        inputs: Sequence[Any],
        scope: Scope,
        compile_region: CompileRegion,
        compiles: Compiles,
        observe: Callable[[bool], None],
    ) -> None:
        """Raises CannotCut unless the backward for `scope` can be cut off. `observe` is told each forward's use."""
        self._source, self._first, self._compile, self._compiles = source, first, compile_region, compiles
        self.observe = observe
        self._backwards: list[tuple[Any, Callable[..., Any], Callable[[Sequence[Any]], bool]]] = []
        shapes, _, examples = source.examples(inputs)
        with first.settings.compiling(shapes, "derivative"), first.settings.as_in_the_forward():
            cut = residuals.cut_with_fakes(source.module, examples, shapes)
            self._shape, self.residuals, self._count = cut.shape, cut.residuals, first.traced.num_outputs
            self._passed = [i for i, value in enumerate(cut.values) if i in cut.residuals or _needs_grad(value)]
            self._differentiable = [i for i in self._passed if cut.values[i].requires_grad]
            used = [first.traced.slots[slot].index for slot in bits(scope.used, len(first.traced.slots))]
            self._trace(Scope(mask_of(used), scope.wanted), 0, examples, shapes)
            module = module_calling(
                lambda *values: tuple(self._laid_out(self._cut(*values))), len(source), len(cut.values)
            )
            with residuals.free_to_save():
                self._forward, _ = compile_region("the unfolded forward", module, examples, first.settings)
        self.accepts = source.check(shapes)
        self.edges = [(e, i) for e, i in enumerate(source.tensors) if i in first.traced.requires_grad]

    def _cut(self, *inputs: Any) -> Cut:
        cut = Cut(inputs, self._source.module(*inputs))
        if cut.shape != self._shape:
            raise CannotCut("it saves other tensors each time that it is traced")
        return cut

    def _laid_out(self, cut: Cut) -> list[Any]:
        """Where Inductor runs convolutions in channels_last, residuals in eager's layout would be converted twice."""
        first = self._first
        if not any(isinstance(spec, TensorSpec) and spec.is_channels_last for spec in first.specs[: first.num_saved]):
            return cut.values
        return cut.values[: self._count] + [
            value.contiguous(memory_format=torch.channels_last) if value.dim() == 4 else value
            for value in cut.values[self._count :]
        ]

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        values = list(self._forward(*inputs))
        for index, joined in zip(self._passed, _Junction.apply(self, *inputs, *[values[i] for i in self._passed])):
            values[index] = joined
        return values[: self._count]

    def join(self, ctx: Any, arguments: Sequence[Any]) -> tuple[torch.Tensor, ...]:
        count = len(self._source)
        joined = {index: value.detach() for index, value in zip(self._passed, arguments[count:])}
        ctx.mark_non_differentiable(*[joined[index] for index in self._passed if index not in self._differentiable])
        ctx.save_for_backward(*[arguments[i] for i in self._source.tensors], *[joined[i] for i in self.residuals])
        ctx.others = [None if isinstance(value, torch.Tensor) else value for value in arguments[:count]]
        return tuple(joined.values())

    def backward(self, ctx: Any, grads: Sequence[Any]) -> Sequence[Any]:
        """With `create_graph`, the inputs get their gradients from here. Otherwise the forward's own node does it."""
        count, tangents = len(self._source), {i: grad for i, grad in zip(self._passed, grads) if grad is not None}
        through = [*[None] * count, *grads]
        usual = all(map(subclasses.is_plain, tangents.values()))
        if not (torch.is_grad_enabled() and tangents and usual) or thread_state.autocast_is_on():
            return through
        try:
            saved = iter(ctx.saved_tensors)
        except RuntimeError:  # Changed or freed. The forward's node knows whether that matters.
            return through
        inputs = list(ctx.others)
        for index in self._source.tensors:
            inputs[index] = next(saved)
        scope = Scope(mask_of(tangents), engine.wanted_inputs(ctx, self.edges))
        try:
            run = self._backward_for(scope, mask_of(i for i, t in tangents.items() if t.requires_grad), inputs)
        except CannotTrace:
            return through
        found = iter(run(*inputs, *saved, *map(contiguous, tangents.values())))
        return [*[next(found) if scope.wanted >> i & 1 else None for i in range(count)], *[None] * len(grads)]

    def _backward_for(self, scope: Scope, needs_grad: int, inputs: Sequence[Any]) -> Callable[..., Any]:
        def find() -> Callable[..., Any] | None:
            key = (scope, needs_grad)
            return next((run for each, run, accepts in self._backwards if each == key and accepts(inputs)), None)

        def build() -> Callable[..., Any]:
            shapes, _, examples = self._source.examples(inputs)
            settings = self._first.settings.for_derivative()
            with settings.compiling(shapes, "derivative"):
                module, fakes = self._trace(scope, needs_grad, examples, shapes)
                with settings.as_in_the_forward(), residuals.free_to_save():
                    run, _ = self._compile("the unfolded derivative", module, fakes, settings)
            self._backwards.append(((scope, needs_grad), run, self._source.check(shapes)))
            return run

        return find() or self._compiles.attempt("derivative of residuals", scope, find, build)

    def _trace(
        self, scope: Scope, needs_grad: int, examples: Sequence[Any], shapes: FreshShapes
    ) -> tuple[torch.fx.GraphModule, list[Any]]:
        def like(value: torch.Tensor, requires_grad: bool, dense: bool) -> torch.Tensor:
            fake = shapes.empty_like(value, contiguous=dense)
            return shapes.differentiable(fake, leaf=False) if requires_grad else fake

        def differentiate(cut: Cut, inputs: Sequence[Any], tangents: Sequence[Any]) -> Sequence[Any]:
            wanted = [inputs[index] for index in bits(scope.wanted, len(inputs))]
            with thread_state.autocast_set_to(()):
                return engine.vjp([cut.values[index] for index in used], wanted, tangents, create_graph=True)

        with self._first.settings.as_in_the_forward():
            cut = residuals.cut_with_fakes(self._source.module, examples, shapes)
            with shapes.fake_mode:
                values = self._laid_out(cut)
            used = list(bits(scope.used, len(values)))
            given = [like(values[index], values[index].requires_grad, False) for index in self.residuals]
            tangents = [like(values[index], bool(needs_grad >> index & 1), True) for index in used]
            module = residuals.trace_backward(self._cut, differentiate, (examples, given, tangents), shapes)
        return module, [*examples, *given, *tangents]


def _needs_grad(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


class _Junction(torch.autograd.Function):
    """Stands between the forward and its users, and holds the residuals as its own outputs."""

    @staticmethod
    def forward(ctx: Any, unfolded: Unfolded, *arguments: Any) -> Any:
        ctx.set_materialize_grads(False)
        ctx.unfolded, ctx.observed = unfolded, False
        return unfolded.join(ctx, arguments)

    @staticmethod
    @frame.untraced
    def backward(ctx: Any, *grads: Any) -> Any:
        if not ctx.observed:
            ctx.observed = True
            ctx.unfolded.observe(torch.is_grad_enabled())
        return None, *ctx.unfolded.backward(ctx, grads)
