"""A region's derivative as a function of its inputs and tangents: it runs the forward again, and then autograd."""

import contextlib
import functools
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule

from lazybwd._torch.dynamo.fresh_shapes import FreshShapes
from lazybwd._torch.dynamo.settings import Settings
from lazybwd._torch.eager import engine, hooks, subclasses, thread_state
from lazybwd._torch.fx.symbols import Bindings, symbols_in
from lazybwd.compiler.plan import Plan
from lazybwd.compiler.region_graph import CannotTrace, with_mutated_copied
from lazybwd.core.signature import HookedOutputs, Scope
from lazybwd.core.values import Gradient, Gradients, Run, Value, Values, bits
from lazybwd.graph.specs import TensorSpec, module_calling, spec_of
from lazybwd.higher_order import linearity
from lazybwd.planning.planner import Role

Accepts = Callable[[Values, Values], bool]
CompileRegion = Callable[[Role, GraphModule, Values, Settings], tuple[Run, Plan | None]]
"""Takes the new region's role, graph, example inputs and settings."""


class Derived(NamedTuple):
    gradients: list[Gradient]
    results: Values
    """The forward's results as they were computed again. Empty unless the forward uses a generator."""
    passed: Collection[int]
    """The outputs, by their slots and as views, that eager's backward of these gradients would pass through."""


Derivative = Callable[[Values, Gradients], Derived]
"""Takes the region's inputs, and its tangents by their slots."""


class RecomputedForm:
    def __init__(self, first: Plan, scope: Scope) -> None:
        self._graph, self._first, self._scope = first.graph, first, scope
        self._defined = list(bits(scope.defined_tangents, len(first.traced.slots)))
        self._needed = sorted(first.traced.requires_grad.intersection(bits(scope.needed_grads, len(first.graph))))
        hooked = scope.hooked or HookedOutputs()
        self._whole = [position for position, slot in enumerate(self._defined) if hooked.whole >> slot & 1]
        self._asked = list(bits(hooked.asked, hooked.asked.bit_length()))
        whole_or_asked = hooked.whole | hooked.asked
        self._cut_views = [view.output for number, view in first.traced.views.items() if whole_or_asked >> number & 1]
        self._returned = self._asked or self._needed
        self._passed: list[int] = []
        self._batched = any(isinstance(type_, subclasses.Batched) for _, type_ in scope.tangent_types)

    @functools.cached_property
    def _not_linear(self) -> str | None:
        """The name of a custom Function whose backward is not linear in its tangents."""
        return next((function.name for function in self._graph.functions if not linearity.is_linear(function)), None)

    def eagerly(self, inputs: Values, tangents: Values) -> Derived:
        create_graph = torch.is_grad_enabled()
        inputs = list(inputs)
        with torch.enable_grad(), subclasses.outside_transforms():
            for index in self._needed:
                # One input may be computed from another, and the engine adds that path by itself.
                connected = create_graph and inputs[index].requires_grad
                inputs[index] = inputs[index][...] if connected else inputs[index].detach().requires_grad_()
        return self._spread(self._evaluate(inputs, [tangents[slot] for slot in self._defined], create_graph))

    def _evaluate(self, inputs: Values, tangents: Values, create_graph: bool) -> tuple[Value, ...]:
        """The needed gradients, and then the results that `Derived` has."""
        traced = self._first.traced
        with self._first.settings.as_in_the_forward(), subclasses.outside_transforms():
            copies = with_mutated_copied(inputs, traced.mutated)
            outputs = self._graph.run_as_eager(*copies)
        ends = [traced.slots[slot].tensor(copies, outputs) for slot in self._defined]
        with thread_state.autocast_set_to(self._scope.autocast):
            asked = [traced.tensor(number, copies, outputs) for number in self._asked]
            needed = asked or [inputs[index] for index in self._needed]
            with contextlib.ExitStack() as stack:
                for index in self._cut_views:  # Their gradients reach their bases through the user's views.
                    stack.enter_context(hooks.pass_on_zeros(outputs[index]))
                gradients = engine.vjp(
                    ends, needed, tangents, batched=self._batched, create_graph=create_graph, whole=self._whole
                )
        users = [*(number for number, slot in enumerate(traced.slots) if slot.role == "output"), *traced.views]
        behind = engine.edges_behind(gradients)
        self._passed = [n for n in users if engine.edge_of(traced.tensor(n, copies, outputs)) in behind]
        # Returning the results also keeps every random operator alive, and so in its place in the sequence.
        results = traced.results(copies, outputs) if traced.forward.generators else ()
        return (*gradients, *(value.detach() if isinstance(value, torch.Tensor) else None for value in results))

    def _spread(self, values: Values) -> Derived:
        found, results = values[: len(self._returned)], values[len(self._returned) :]
        if name := self._not_linear:
            found = linearity.differentiable_only_alone(found, name)
        gradients: list[Gradient] = [None] * (max(self._asked) + 1 if self._asked else len(self._graph))
        for index, gradient in zip(self._returned, found):
            gradients[index] = gradient
        return Derived(gradients, results, self._passed)

    def compiled(self, inputs: Values, tangents: Values, compile: CompileRegion) -> tuple[Derivative, Accepts]:
        """The derivative as a region of its own, and the check of the inputs and tangents that it serves."""
        graph, first, defined = self._graph, self._first, self._defined
        for function in graph.functions:
            if function.own_backward:  # No guard would cover the Python state that a trace of it reads.
                raise CannotTrace(f"the backward of {function.name} uses autograd itself")
        shapes, bindings, examples = graph.examples(inputs)
        fakes = [self._example(slot, tangents[slot], shapes, bindings) for slot in defined]
        fixed = {slot: tangents[slot].shape for slot, fake in zip(defined, fakes) if not _is_dynamic(fake)}
        needs_grad = [tangents[slot].requires_grad for slot in defined]
        settings = first.settings.for_derivative()
        with settings.compiling(shapes, "derivative"), settings.as_in_the_forward():
            run, plan = compile(Role.DERIVATIVE, self._module(), [*examples, *fakes], settings)
        if plan and not first.traced.forward.same_rng_ops(plan.traced.forward):
            raise CannotTrace("its derivative would draw other random numbers than its forward did")
        check = graph.check(shapes)

        def accepts(inputs: Values, tangents: Values) -> bool:
            return (
                needs_grad == [tangents[slot].requires_grad for slot in defined]
                and all(tangents[slot].shape == shape for slot, shape in fixed.items())
                and check(inputs)
            )

        def call(inputs: Values, tangents: Values) -> Derived:
            first.check_determinism()
            return self._spread(run(*inputs, *[contiguous(tangents[slot]) for slot in defined]))

        return call, accepts

    def _example(self, slot: int, tangent: torch.Tensor, shapes: FreshShapes, bindings: Bindings) -> torch.Tensor:
        first = self._first
        if subclasses.is_wrapper(tangent):
            fake = shapes.example_like(contiguous(tangent))
        else:
            real: Any = spec_of(tangent)
            traced = first.args.specs[first.args.parts[slot][0]]
            symbolic = first.args.plain and isinstance(traced, TensorSpec) and symbols_in(traced.size) <= set(bindings)
            size = (*real.size[: self._batched], *traced.size) if symbolic else real.size
            fake = shapes.example(replace(real, size=size).contiguous(), bindings)
        # Only a region with a backward has a plan, and with it the list of its random operators to check.
        needs_grad = tangent.requires_grad or first.traced.forward.rng_ops
        return shapes.differentiable(fake, leaf=False) if needs_grad else fake

    def _module(self) -> GraphModule:
        count, traced = len(self._graph), self._first.traced
        extra = traced.num_results if traced.forward.generators else 0

        def derivative(*values: Value) -> tuple[Value, ...]:
            return self._evaluate(values[:count], values[count:], create_graph=True)

        return module_calling(derivative, count + len(self._defined), len(self._returned) + extra)


def _is_dynamic(fake: torch.Tensor) -> bool:
    return any(isinstance(size, torch.SymInt) for size in fake.shape)


def contiguous(tangent: torch.Tensor) -> torch.Tensor:
    dense = tangent.contiguous()
    return dense.clone() if subclasses.is_ordinary(dense) and dense.storage_offset() else dense
