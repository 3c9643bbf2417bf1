"""A region's derivative as a function of its inputs and tangents, written with autograd so that it has one too."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import GraphModule

from lazybwd._torch.dynamo.settings import Settings
from lazybwd._torch.eager import engine, subclasses, thread_state, vmap
from lazybwd._torch.fx.graphs import module_calling
from lazybwd._torch.fx.shapes import Bindings, FreshShapes, TensorSpec, spec_of, symbols_in
from lazybwd.compiler.plan import Plan
from lazybwd.compiler.region_graph import CannotTrace, Source
from lazybwd.core.signature import Scope, bits
from lazybwd.runtime.replay_inputs import with_own_mutated

CompileRegion = Callable[[str, GraphModule, Sequence[Any], Settings], tuple[Callable[..., Any], Plan | None]]
"""Takes the new region's role, graph, example inputs and settings."""


class Derivative:
    def __init__(self, source: Source, first: Plan, scope: Scope) -> None:
        self._source, self._first, self._scope = source, first, scope
        self._used = list(bits(scope.used, len(first.traced.slots)))
        self._wanted = list(bits(scope.wanted, len(source)))
        self._batched = any(isinstance(kind, subclasses.Batched) for _, kind in scope.kinds)

    def eagerly(self, inputs: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
        create_graph = torch.is_grad_enabled()
        inputs = list(inputs)
        with torch.enable_grad(), vmap.outside_transforms():
            for index in self._wanted:
                # One input may be computed from another, and the engine adds that path by itself.
                connected = create_graph and inputs[index].requires_grad
                inputs[index] = inputs[index][...] if connected else inputs[index].detach().requires_grad_()
        return self._spread(self._evaluate(inputs, [tangents[slot] for slot in self._used], create_graph)[0])

    def _evaluate(self, inputs: Sequence[Any], tangents: Sequence[Any], create_graph: bool) -> tuple[Any, Any]:
        """The wanted gradients, and the region's outputs."""
        traced = self._first.traced
        with self._first.settings.as_in_the_forward(), vmap.outside_transforms():
            copies = with_own_mutated(inputs, traced.mutated)
            outputs = self._source.module(*copies)
        ends = [traced.slots[slot].tensor(copies, outputs) for slot in self._used]
        with thread_state.autocast_set_to(self._scope.autocast):
            wanted = [inputs[index] for index in self._wanted]
            return engine.vjp(ends, wanted, tangents, batched=self._batched, create_graph=create_graph), outputs

    def _spread(self, found: Sequence[Any]) -> list[Any]:
        gradients = [None] * len(self._source)
        for index, gradient in zip(self._wanted, found):
            gradients[index] = gradient
        return gradients

    def compiled(
        self, inputs: Sequence[Any], tangents: Sequence[Any], compile_region: CompileRegion
    ) -> tuple[Callable[[Sequence[Any], Sequence[Any]], list[Any]], Callable[[Sequence[Any], Sequence[Any]], bool]]:
        """The derivative as a region of its own, and the check of the inputs and tangents that it serves."""
        source, first, used = self._source, self._first, self._used
        shapes, bindings, examples = source.examples(inputs)
        fakes = [self._example(slot, tangents[slot], shapes, bindings) for slot in used]
        fixed = {slot: tangents[slot].shape for slot, fake in zip(used, fakes) if not _is_dynamic(fake)}
        needs_grad = [tangents[slot].requires_grad for slot in used]
        settings = first.settings.for_derivative()
        with settings.compiling(shapes, "derivative"), settings.as_in_the_forward():
            run, plan = compile_region("the derivative", self._module(), [*examples, *fakes], settings)
        if plan and not first.traced.forward.draws_like(plan.traced.forward):
            raise CannotTrace("its derivative would draw other random numbers than its forward did")
        check = source.check(shapes)

        def accepts(inputs: Sequence[Any], tangents: Sequence[Any]) -> bool:
            return (
                needs_grad == [tangents[slot].requires_grad for slot in used]
                and all(tangents[slot].shape == shape for slot, shape in fixed.items())
                and check(inputs)
            )

        def call(inputs: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
            return self._spread(run(*inputs, *[contiguous(tangents[slot]) for slot in used]))

        return call, accepts

    def _example(self, slot: int, tangent: torch.Tensor, shapes: FreshShapes, bindings: Bindings) -> torch.Tensor:
        first = self._first
        if subclasses.is_wrapper(tangent):
            fake = shapes.example_like(contiguous(tangent))
        else:
            real: Any = spec_of(tangent)
            traced = first.specs[first.parts[slot][0]]
            sized_by_inputs = (
                first.plain and isinstance(traced, TensorSpec) and symbols_in(traced.size) <= set(bindings)
            )
            size = (*real.size[: self._batched], *traced.size) if sized_by_inputs else real.size
            fake = shapes.example(replace(real, size=size).contiguous(), bindings)
        # Only a region with a backward has a plan, and with it the list of its draws to check.
        needs_grad = tangent.requires_grad or first.traced.forward.draws
        return shapes.differentiable(fake, leaf=False) if needs_grad else fake

    def _module(self) -> GraphModule:
        count, traced = len(self._source), self._first.traced
        # Returning the outputs too keeps every random operator alive, and so in its place in the sequence.
        extra = traced.num_outputs if traced.forward.generators else 0

        def derivative(*values: Any) -> tuple[Any, ...]:
            gradients, outputs = self._evaluate(values[:count], values[count:], create_graph=True)
            return (*gradients, *(each.detach() if isinstance(each, torch.Tensor) else None for each in outputs))

        return module_calling(derivative, count + len(self._used), len(self._wanted) + extra)


def _is_dynamic(fake: torch.Tensor) -> bool:
    return any(isinstance(size, torch.SymInt) for size in fake.shape)


def contiguous(tangent: torch.Tensor) -> torch.Tensor:
    dense = tangent.contiguous()
    return dense.clone() if subclasses.is_ordinary(dense) and dense.storage_offset() else dense
