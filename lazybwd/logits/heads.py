"""Decides what becomes of a new graph's logits: which losses go by chunks, and which logits may be lazy."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch.fx import GraphModule, Node

from lazybwd._torch.dynamo import frame
from lazybwd._torch.dynamo.probe import example, switches_a_mode
from lazybwd._torch.dynamo.settings import Private
from lazybwd._torch.eager import engine, lazy_tensor, thread_state
from lazybwd._torch.fx.symbols import expression
from lazybwd.compiler.region_graph import Captured
from lazybwd.core import records
from lazybwd.core.failures import Failure, attempt
from lazybwd.core.records import Feature
from lazybwd.core.values import Run, Value, Values
from lazybwd.graph.walks import ancestors
from lazybwd.logits.analysis import finding
from lazybwd.logits.analysis.finding import Logits
from lazybwd.logits.analysis.flows import Flow, flows_in
from lazybwd.logits.analysis.layers import Linear
from lazybwd.logits.analysis.matching import Head, head_of
from lazybwd.logits.analysis.room import Room, why_not_lazy
from lazybwd.logits.chunked import rewriting
from lazybwd.logits.lazy import inputs
from lazybwd.logits.lazy.split import Split, operands_of
from lazybwd.logits.recording import terms
from lazybwd.logits.recording.terms import Product, Recorded, Step, Unsupported


class _Heads(NamedTuple):
    body: GraphModule
    chunked: Sequence[Head] = ()
    split: Split | None = None
    needs_no_compile: bool = False


def with_heads(captured: Captured, compile_body: Callable[[Captured, Sequence[int]], Run]) -> Run:
    """What runs the whole graph. `compile_body` is also given the inputs that must keep their autograd edges."""
    record, found = captured.record, attempt(lambda: _rewritten(captured))
    if isinstance(found, Failure):
        record.fall_back(f"its logits are computed whole, because their chunks failed: {found}")
    if not isinstance(found, _Heads):
        return compile_body(captured, ())
    body, chunked, split, needs_no_compile = found
    if split is None:
        run = compile_body(captured._replace(module=body), ())
    elif needs_no_compile:
        if split.costs:  # Otherwise it only works on the logits of another region, whose record tells of that.
            records.register(record)
        run = split.around(body.forward)
    else:
        frame.fill_missing_outputs(body, split.device)
        settings = captured.settings.with_private(Private(outputs=split.private_outputs))
        whole = captured._replace(module=body, settings=settings)
        run = split.around(inputs.compile_without(split.lazy_inputs, whole, split.idle_inputs, compile_body))
    record.note_heads([*(head.cost for head in chunked if not head.is_returned), *(split.costs if split else ())])
    names = list(dict.fromkeys(head.name for head in chunked))

    def count_and_run(*inputs: Value) -> Values:
        if not thread_state.is_on_fake_tensors():  # DDP's splitter runs each part while it compiles the next.
            record.count_chunked(names)
        return run(*inputs)

    return count_and_run if names else run


def _rewritten(captured: Captured) -> _Heads | None:
    if not (any(map(Linear.of, captured.module.graph.nodes)) or any(map(lazy_tensor.recorder_of, captured.examples))):
        return None
    # A split keeps nodes, and the nodes of Dynamo's own graph hold the real inputs.
    module, settings = frame.copy_for_later(captured.module), captured.settings
    chunked, lazy = _Choice(module, captured).made()
    if not (chunked or lazy):
        return None
    split = Split(module, lazy, captured) if lazy else None
    holding = [head for head in chunked if _holds_the_logits_gradient(head, module, captured.examples)]
    # With `skip_padding`, the logits come from other hidden states than the loss does.
    numbers = split.numbers if split and not (settings.cudagraphs or captured.options.skip_padding) else {}
    nodes, outputs = (split.body, tuple(split.outputs)) if split else (None, None)
    body = rewriting.with_chunks(module, chunked, settings, nodes, outputs, holding, numbers)
    return _Heads(body, chunked, split, not chunked and all(_needs_no_compile(node, lazy) for node in nodes or ()))


def _needs_no_compile(node: Node, lazy: Sequence[Logits]) -> bool:
    """Beside a loss on lazy inputs there is often nothing but a shift of the labels."""
    is_light = any(node in logits.flow.lazy or logits.is_light(node) for logits in lazy if logits.flow.inputs)
    return is_light or node.op in ("placeholder", "output") or switches_a_mode(node)


class _Choice:
    """The record is told why a flow is left as it is."""

    def __init__(self, module: GraphModule, captured: Captured) -> None:
        self._module, self._captured, self._options = module, captured, captured.options
        self._names = dict(zip(module.graph.find_nodes(op="placeholder"), captured.input_names))
        self._with_a_loss = finding.layers_with_a_loss(module)
        self._is_at_a_break = bool(frame.graph_break_of(captured.module))

    def made(self) -> tuple[list[Head], list[Logits]]:
        """The heads whose loss the body computes by chunks, and the logits that may be lazy."""
        flows = filter(
            self._is_logits, flows_in(self._module, inputs.lazy_among(self._module, self._captured.examples))
        )
        heads = {flow: self._tried(flow, self._head_of) for flow in flows}
        possible, lazy = [head for head in heads.values() if isinstance(head, Head)], list[Logits]()
        for flow, head in heads.items():
            if not isinstance(head, Unsupported) and (head is None or head.is_returned):
                logits = Logits(flow, list(map(self._name_of, flow.linears)), head)
                lazy += [logits] if self._tried(flow, lambda _: self._check(logits, possible, lazy)) is None else []  # noqa: B023
        return [head for head in possible if not head.is_returned or any(its.head is head for its in lazy)], lazy

    def _has_a_loss(self, flow: Flow) -> bool:
        return finding.has_a_softmax(flow) or any(linear.node in self._with_a_loss for linear in flow.linears)

    def _is_logits(self, flow: Flow) -> bool:
        if flow.inputs:
            return len(flow.lazy) > 1 or bool(flow.reductions or flow.refusals)
        is_reduced = bool(flow.reductions or flow.refusals) and self._has_a_loss(flow)
        return is_reduced or finding.returns_logits(flow, self._is_at_a_break)

    def _name_of(self, linear: Linear) -> str:
        behind = sorted(ancestors([linear.weight]))
        return next((self._names[node] for node in behind if node in self._names), "a linear layer")

    def _tried(self, flow: Flow, action: Callable[[Flow], Head | None]) -> Head | Unsupported | None:
        try:
            return action(flow)
        except Unsupported as reason:
            record, names = (
                self._captured.record,
                [*map(self._name_of, flow.linears), *map(self._names.get, flow.inputs)],
            )
            if flow.outputs and flow.linears and self._options.defer_outputs:
                record.why_not(Feature.LAZY_LOGITS, str(reason), [f"output {index}" for index in flow.outputs])
            if (flow.inputs or self._has_a_loss(flow)) and self._options.chunk_loss:
                record.why_not(Feature.CHUNKED_LOSS, str(reason), filter(None, names))
            return reason

    def _head_of(self, flow: Flow) -> Head | None:
        flow.check()
        if flow.reductions and not self._options.chunk_loss:
            raise Unsupported("chunk_loss is off")
        if any(node.target is torch.autograd.grad for node in self._module.graph.nodes):
            raise Unsupported("the region calls autograd.grad")
        head = head_of(flow, self._name_of(flow.linears[0])) if flow.linears else None
        for linear in flow.linears if flow.reductions and head is None else ():
            linear.check(in_eager=True)
        if self._captured.settings.cudagraphs and flow.linears and flow.reductions and (head is None or head.is_late):
            raise Unsupported("its loss is no weighted sum of cross-entropies, and a CUDA graph would multiply twice")
        return head

    def _check(self, logits: Logits, heads: Sequence[Head], others: Sequence[Logits]) -> None:
        """`others` are the logits of this graph that have been found to be lazy already."""
        flow, options, is_reduced_later = logits.flow, self._options, logits.has_loss and not logits.head
        if flow.outputs and flow.linears and not options.defer_outputs:
            raise Unsupported("defer_outputs is off")
        if options.skip_padding and flow.linears and is_reduced_later:
            raise Unsupported("skip_padding makes zeros of the head's input, and its loss would read those")
        if (
            options.skip_padding
            and flow.linears
            and any(_is_shifted(flow.lazy[node]) for node in flow.outputs.values())
        ):
            raise Unsupported("skip_padding makes zeros of the head's input, and a bias would be added to those")
        if is_reduced_later and engine.is_checkpointing():
            raise Unsupported("it runs under a checkpoint, and its loss is more than a cross-entropy")
        logits.check(self._module, heads)
        inputs.check_sizes(self._module, flow.inputs)
        operands_of(self._module, [*others, logits])
        for linear in flow.linears:
            _check_they_may_fit(linear, logits, self._module)
        lazy_tensor.prepare()


def _is_shifted(recorded: object) -> bool:
    """Whether a row of zeros may give logits other than zeros."""
    if not isinstance(recorded, Recorded):
        return True
    every = terms.terms_in(recorded.term)
    steps = [step for step in every if isinstance(step, Step)]
    joins_heads = [step.name == "add" and all(terms.products_in(term) for _, term in step.inputs) for step in steps]
    keep_zeros = all(joins or step.name in _KEEP_ZEROS for step, joins in zip(steps, joins_heads))
    return not keep_zeros or any(isinstance(leaf, Product) and leaf.has_bias for leaf in every)


_KEEP_ZEROS = ("mul", "div", "neg", "tanh", "round", "widen", "narrow")


def _check_they_may_fit(linear: Linear, logits: Logits, module: GraphModule) -> None:
    """A split gains nothing if the logits will always be plain, unless it lets a loss's backward skip ignored rows."""
    *rows, classes = map(expression, example(linear.node).shape)
    if any(not isinstance(size, int) for size in (*rows, classes)) or (logits.head and logits.head.is_differentiable):
        return
    if why := why_not_lazy(linear, Room.of(linear, logits, module), math.prod(rows), classes):
        raise Unsupported(why)


def _holds_the_logits_gradient(head: Head, module: GraphModule, examples: Values) -> bool:
    """A weight's gradient from the forward would be held beside its `.grad`, or beside the copy that lazy logits own.

    A dynamic number of rows may grow far beyond this call's, so only a `.grad` is reason enough there. The
    choice stays if later batches are larger, and the head then holds at most the size of its logits.
    """
    behind, inputs = ancestors([head.linear.weight]), zip(module.graph.find_nodes(op="placeholder"), examples)
    weights = [value for node, value in inputs if node in behind and isinstance(value, torch.Tensor) and value.is_leaf]
    is_static = isinstance(expression(example(head.linear.node).numel()), int)
    return head.has_few_rows and ((head.is_returned and is_static) or any(leaf.grad is not None for leaf in weights))
