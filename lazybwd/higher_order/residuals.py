"""The residual form of a region, for steady `create_graph=True`: nothing is computed twice.

The region is cut where eager's autograd cuts it: at the tensors that its nodes save, the residuals.

The backward half is traced to ATen operators, and such a graph may only be differentiated if the trace lost nothing
that autograd knows. So every doubt is a refusal: a `detach` that is not the engine's own, work outside grad mode,
a mutation that an alias might see, or a value that reached the backward without being saved.

The forward also returns what eager would save, and each backward is a region that takes those residuals. A higher
derivative then flows into the residuals and back through the one forward, as in eager, and all of it is compiled.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer

from lazybwd._torch.aot import tracing
from lazybwd._torch.dynamo import frame
from lazybwd._torch.dynamo.fresh_shapes import FreshShapes
from lazybwd._torch.dynamo.settings import Private
from lazybwd._torch.eager import engine, subclasses, thread_state
from lazybwd._torch.fx.nodes import mutates, traced_value
from lazybwd._torch.fx.symbols import evaluate, expression, symbols_in
from lazybwd.compiler.region_graph import CannotTrace, Check
from lazybwd.core.signature import Scope
from lazybwd.core.values import AutogradNode, Gradient, Gradients, Run, TangentMask, Value, Values, bits, mask_of
from lazybwd.graph import operators
from lazybwd.graph.specs import TensorSpec, module_calling
from lazybwd.graph.walks import ancestors
from lazybwd.higher_order.recomputed import CompileRegion, contiguous
from lazybwd.planning.planner import Planner, Role

_DETACH = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)  # Newer tracers record it as `alias`.
OnFirstBackward = Callable[[bool], None]
"""Is told whether a forward's first backward has `create_graph=True`."""


class CannotCut(CannotTrace):
    """The region has no residual form."""


class Cut:
    """One run of the function. `values` are its outputs, then the residuals that are not among them."""

    def __init__(self, inputs: Values, outputs: Values) -> None:
        self.values = list(outputs)
        self.structure: list[tuple[object, ...]] = []
        """Two runs that agree on this have the same residuals in the same order."""
        self._sites: list[tuple[Any, int]] = []
        given = {id(value) for value in inputs}
        known = {engine.gradient_edge(value): index for index, value in enumerate(outputs) if _has_history(value)}
        roots = list(dict.fromkeys(value.grad_fn for value in outputs if _has_history(value)))
        upstream = {value.grad_fn for value in inputs if _has_history(value)}
        for node in engine.topological_order(roots):
            if node in upstream:
                continue
            if hasattr(node, "saved_tensors") or "CppNode" in node.name() or node.name().endswith("CopySlices"):
                raise CannotCut(f"{node.name()} may keep tensors that cannot be found")
            for name, site, tensor in tracing.saved_by(node):
                views_an_input = id(tracing.viewed_by(tensor)) in given and tensor.requires_grad == _has_history(tensor)
                if id(tensor) in given or views_an_input or _is_number(tensor):
                    continue
                key = engine.gradient_edge(tensor) if _has_history(tensor) else site
                index = known.setdefault(key, len(self.values))
                if index == len(self.values):
                    self.values.append(tensor)
                self._sites.append((site, index))
                self.structure.append((node.name(), name, index, tensor.dtype, tensor.dim()))
        self.residuals = sorted({index for _, index in self._sites})

    def substitute(self, residuals: Sequence[torch.Tensor]) -> None:
        by_index = dict(zip(self.residuals, residuals))
        for site, index in self._sites:
            site.register_hooks(lambda _, index=index: index, by_index.__getitem__)


def _has_history(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.grad_fn is not None


def _is_number(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and not tensor.dim()  # A Python scalar; all else is fake here.


def cut_with_fakes(function: Run, examples: Values, shapes: FreshShapes) -> Cut:
    with tracing.on_fakes(shapes):
        cut = Cut(examples, function(*examples))
    if tracing.has_data_dependent_sizes([value for value in cut.values if isinstance(value, torch.Tensor)]):
        raise CannotCut("a size depends on data")
    return cut


def trace_backward(
    forward: Callable[..., Cut], differentiate: Run, examples: tuple[Values, Values, Values], shapes: FreshShapes
) -> GraphModule:
    """A graph from inputs, residuals and tangents, as in `examples`, to `differentiate(cut, inputs, tangents)`."""
    inputs, residuals, tangents = examples
    first, second = len(inputs), len(inputs) + len(residuals)
    in_forward: set[Node] = set()

    def both_halves(*values: Value) -> tuple[Value, ...]:
        cut = forward(*values[:first])
        cut.substitute(values[first:second])
        in_forward.update(tracing.nodes_so_far())
        with tracing.Audit(_refuse_outside_grad_mode):
            return tuple(differentiate(cut, values[:first], values[second:]))

    traced = tracing.trace(both_halves, [*inputs, *residuals, *tangents], shapes)
    for residual, example in zip(traced.graph.find_nodes(op="placeholder")[first:second], residuals):
        for unpacked in [user for user in residual.users if not isinstance(traced_value(user), torch.SymInt)]:
            if unpacked.target in _DETACH:
                unpacked.replace_all_uses_with(residual)
            elif example.requires_grad:
                raise CannotCut("the engine no longer detaches what it unpacks")
    _read_sizes_from_inputs(traced.graph)
    return GraphModule(traced, _backward_half(traced.graph, in_forward))


def _refuse_outside_grad_mode(operator: object, result: object) -> None:
    if not torch.is_grad_enabled() and operator not in _DETACH and isinstance(result, (torch.Tensor, tuple, list)):
        raise CannotCut(f"its backward calls {operator} outside grad mode")


def _read_sizes_from_inputs(graph: Graph) -> None:
    """The size of a tensor in the forward would otherwise keep it alive."""
    tracer = GraphAppendingTracer(graph)
    sizes = {node: expression(traced_value(node)) for node in graph.nodes if type(traced_value(node)) is torch.SymInt}
    symbols = {size: Proxy(node, tracer) for node, size in sizes.items() if node.op == "placeholder"}
    for node, size in sizes.items():
        if node.target is torch.ops.aten.sym_size.int and symbols_in([size]) <= symbols.keys():
            with graph.inserting_before(node):
                value = evaluate(size, symbols)
            node.replace_all_uses_with(getattr(value, "node", value))


def _backward_half(traced: Graph, in_forward: set[Node]) -> Graph:
    live = ancestors([traced.output_node()])
    graph = Graph()
    copies: dict[Node, Node] = {}
    for node in traced.nodes:
        if node not in in_forward and mutates(node) and not _overwrites_a_temporary(node, in_forward):
            raise CannotCut(f"its backward calls {node.target} in place")
        if node not in live and node.op != "placeholder":
            continue
        computes = node.op == "call_function" and isinstance(traced_value(node), (torch.Tensor, tuple, list))
        if node.target in _DETACH or (computes and node in in_forward and not operators.is_view(node)):
            raise CannotCut(f"its backward reads {node.target} without having saved it")
        copies[node] = graph.node_copy(node, copies.__getitem__)
        copies[node].meta = {}
    return graph


def _overwrites_a_temporary(node: Node, in_forward: set[Node]) -> bool:
    """Such a mutation is harmless: the graph's edges still show every dependency."""
    target = node.args[0]
    if not isinstance(target, Node) or target in in_forward or operators.may_alias(target):
        return False
    return len(target.users) == 1 and "out" not in node.kwargs


class ResidualForm:
    def __init__(self, planner: Planner, compile: CompileRegion, scope: Scope, inputs: Values) -> None:
        """Raises CannotCut unless the backward for `scope` can be traced as a function of the residuals."""
        self._first = first = planner.first.plan
        graph = first.graph
        self._graph, self._compile, self._budget = graph, compile, planner.budget
        self._backwards: list[tuple[tuple[Scope, TangentMask], Run, Check]] = []
        shapes, _, examples = graph.examples(inputs)
        with first.settings.compiling(shapes, "derivative"), first.settings.as_in_the_forward():
            cut = cut_with_fakes(graph.run_as_eager, examples, shapes)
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

    def __call__(self, inputs: Values, on_first_backward: OnFirstBackward) -> list[Value]:
        values = list(self._forward(*inputs))
        passed = _ResidualsFunction.apply((self, on_first_backward), *inputs, *[values[i] for i in self._passed])
        for index, value in zip(self._passed, passed):
            values[index] = value
        return values[: self._count]

    def pass_and_save(self, ctx: AutogradNode, arguments: Values) -> tuple[torch.Tensor, ...]:
        count = len(self._graph)
        passed = {index: value.detach() for index, value in zip(self._passed, arguments[count:])}
        ctx.mark_non_differentiable(*[passed[index] for index in self._passed if index not in self._differentiable])
        ctx.save_for_backward(*[arguments[i] for i in self._graph.tensors], *[passed[i] for i in self._residuals])
        ctx.others = [None if isinstance(value, torch.Tensor) else value for value in arguments[:count]]
        return tuple(passed.values())

    def backward(self, ctx: AutogradNode, grads: Gradients) -> Gradients:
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

    def _backward_for(self, scope: Scope, needs_grad: TangentMask, inputs: Values) -> Run:
        """`needs_grad` has a bit for each tangent that itself requires a gradient."""
        key = scope, needs_grad

        def find() -> Run | None:
            return next((run for known, run, accepts in self._backwards if known == key and accepts(inputs)), None)

        def build() -> Run:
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
        self, scope: Scope, needs_grad: TangentMask, examples: Values, shapes: FreshShapes
    ) -> tuple[torch.fx.GraphModule, list[Value]]:
        def like(value: torch.Tensor, requires_grad: bool, dense: bool) -> torch.Tensor:
            fake = shapes.empty_like(value, contiguous=dense)
            return shapes.differentiable(fake, leaf=False) if requires_grad else fake

        def differentiate(cut: Cut, inputs: Values, tangents: Values) -> Gradients:
            wanted = [inputs[index] for index in bits(scope.needed_grads, len(inputs))]
            with thread_state.autocast_set_to(()):
                return engine.vjp([cut.values[index] for index in used], wanted, tangents, create_graph=True)

        with self._first.settings.as_in_the_forward():
            cut = cut_with_fakes(self._graph.run_as_eager, examples, shapes)
            with shapes.fake_mode:
                values = self._laid_out(cut)
            used = list(bits(scope.defined_tangents, len(values)))
            given = [like(values[index], values[index].requires_grad, False) for index in self._residuals]
            tangents = [like(values[index], bool(needs_grad >> index & 1), True) for index in used]
            module = trace_backward(self._cut, differentiate, (examples, given, tangents), shapes)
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
