"""A region's graph and what its inputs are like: enough to trace it again, long after Dynamo has finished."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch.fx import GraphModule

from lazybwd._torch.aot.inductor import Boxed
from lazybwd._torch.aot.rewriting import Rewrite
from lazybwd._torch.dynamo import as_eager, frame, functions
from lazybwd._torch.dynamo.fresh_shapes import FreshShapes
from lazybwd._torch.dynamo.settings import Settings
from lazybwd._torch.eager import subclasses
from lazybwd._torch.fx.symbols import Bindings, known_facts
from lazybwd.core.layout import copied
from lazybwd.core.options import Options
from lazybwd.core.records import RegionRecord
from lazybwd.core.signature import ArgIndex, HookedOutputs
from lazybwd.core.values import Value, Values
from lazybwd.graph.specs import SpecGraph, SymbolTable, spec_of
from lazybwd.passes.build import CompileGraph, Draft, GraphPass

Check = Callable[[Values], bool]


class CannotTrace(Exception):
    """The region cannot be traced for this call. The message says why."""


class Pipeline(NamedTuple):
    """How a plan's backward becomes a variant. The engine is given this, and so need not know the features in it."""

    cut_at_outputs: Callable[[SpecGraph, HookedOutputs, Sequence[ArgIndex]], SpecGraph]
    """Makes the whole backward begin or end at hooked outputs. It is also given the arguments that are tangents."""
    passes: Sequence[GraphPass]
    """They run in this order on the pruned backward."""
    lower: Callable[[Draft, CompileGraph, Settings], Boxed]


class Captured(NamedTuple):
    """A graph that is about to become a region."""

    module: GraphModule
    examples: Values
    input_names: Sequence[str]
    settings: Settings
    options: Options
    record: RegionRecord
    rewrite: Rewrite | None = None


class RegionGraph:
    def __init__(self, captured: Captured, pipeline: Pipeline) -> None:
        module, examples = captured.module, frame.traced_inputs(captured.module, captured.examples)
        self.module, self.input_names, self.pipeline = frame.copy_for_later(module), captured.input_names, pipeline
        self.tensors = [index for index, value in enumerate(examples) if isinstance(value, torch.Tensor)]
        special = {index for index in self.tensors if not subclasses.is_described_by_strides(examples[index])}
        self._specs = [None if index in special else spec_of(value) for index, value in enumerate(examples)]
        self._requires_grad = {index for index in self.tensors if examples[index].requires_grad}
        self._computed = {index for index in self._requires_grad if not examples[index].is_leaf}
        self.functions = [function for function, _ in functions.calls_in(module) if function]
        self.why_only_first_order = as_eager.why_only_first_order(module)
        self.has_other_outputs = bool(captured.rewrite and captured.rewrite.changes_outputs)
        """Whether its plans return other values than the module does."""
        if self.has_other_outputs:
            self.why_only_first_order = "the option skip_padding changes its outputs"
        self.symbols = SymbolTable(self._specs)
        self._facts = known_facts(examples)
        self.traceable = not any(isinstance(n, torch.SymInt) for index in special for n in examples[index].shape)

    def __len__(self) -> int:
        return len(self._specs)

    def run_as_eager(self, *inputs: Value) -> Values:
        """Unlike the module itself, this can be differentiated to any order, and outside a compile."""
        return as_eager.run(self.module, *inputs)

    def copy_to_compile(self) -> GraphModule:
        return frame.copy_for_later(self.module)

    def examples(self, inputs: Values) -> tuple[FreshShapes, Bindings, list[Value]]:
        """Fake inputs as dynamic as the first ones were, in a new ShapeEnv with the sizes of `inputs`."""
        if not self.traceable:
            raise CannotTrace("one of its inputs is a tensor subclass of dynamic size")
        shapes = FreshShapes(self.symbols.read(inputs))
        bindings = self.symbols.bind(shapes.symints)
        shapes.assume(self._facts, bindings)
        examples = []
        for index, (spec, value) in enumerate(zip(self._specs, inputs)):
            if spec is not None:
                value = shapes.example(spec, bindings)
            elif isinstance(value, torch.Tensor):
                value = shapes.example_like(value)
            if index in self._requires_grad:
                value = shapes.differentiable(value, leaf=index not in self._computed)
            examples.append(value)
        return shapes, bindings, examples

    def check(self, shapes: FreshShapes) -> Check:
        """Tells whether inputs meet all that compiling assumed of the examples. Call this after the compile."""
        if not self.symbols.symbols:
            return lambda _: True
        guard, read = shapes.guard(), self.symbols.read
        return lambda inputs: guard(read(inputs))


def with_mutated_copied(inputs: Values, mutated: Sequence[int]) -> list[Value]:
    """When a region runs again, its mutations must go to copies."""
    mutated_set = set(mutated)
    return [duplicate(value) if index in mutated_set else value for index, value in enumerate(inputs)]


def duplicate(tensor: torch.Tensor) -> torch.Tensor:
    return copied(tensor, tensor.stride()) if subclasses.is_ordinary(tensor) else tensor.clone()
