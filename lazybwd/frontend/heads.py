"""Decides what becomes of a new graph's heads: which losses go by chunks, and which logits may be lazy."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule

from lazybwd._torch.aot import inductor
from lazybwd._torch.dynamo import frame, logs
from lazybwd._torch.dynamo.probe import example
from lazybwd._torch.dynamo.settings import Private, Settings
from lazybwd._torch.eager import compiling, lazy_tensor
from lazybwd._torch.fx.shapes import expression
from lazybwd.core import records
from lazybwd.core.options import Options
from lazybwd.core.records import RegionRecord
from lazybwd.cut.joint_graph import ancestors
from lazybwd.logits import finding, layer
from lazybwd.logits.finding import Logits
from lazybwd.logits.room import Room
from lazybwd.logits.split import Split, operands_of
from lazybwd.loss_head import matching, rewriting
from lazybwd.loss_head.layers import Linear
from lazybwd.loss_head.matching import Head
from lazybwd.loss_head.steps import OtherForm

Compile = Callable[[GraphModule, Settings, Sequence[int]], Callable[..., Any]]
"""It is also given the inputs that keep their autograd edges."""


class Heads(NamedTuple):
    module: GraphModule
    """The graph to compile."""
    chunked: Sequence[Head] = ()
    split: Split | None = None

    @staticmethod
    def of(
        module: GraphModule, examples: Sequence[Any], settings: Settings, options: Options, record: RegionRecord
    ) -> "Heads":
        if not any(map(Linear.of, module.graph.nodes)):
            return Heads(module)
        try:  # A split keeps nodes, and those of Dynamo's own graph hold the real inputs.
            return _rewritten(frame.copy_for_later(module), examples, settings, options, record) or Heads(module)
        except Exception as error:
            if inductor.is_transient(error):
                raise
            logs.log_failure(error)
            record.fall_back(f"its logits are computed whole, because their chunks failed: {records.summary(error)}")
            return Heads(module)

    def compile(self, compile_body: Compile, settings: Settings, record: RegionRecord) -> Callable[..., Any]:
        """Returns what runs the whole region."""
        split, names = self.split, [head.name for head in self.chunked]
        if split is None:
            run = compile_body(self.module, settings, ())
        elif all(node.op in ("placeholder", "output") for node in self.module.graph.nodes):
            records.register(record)
            run = split.around(self.module.forward)
        else:
            frame.fill_missing_outputs(self.module, split.device)
            private = settings.with_private(Private(outputs=split.private_outputs))
            run = split.around(compile_body(self.module, private, split.idle_inputs))
        unreturned = [head.cost for head in self.chunked if not head.is_returned]
        record.note_heads([*unreturned, *(split.costs if split else ())])

        def count_and_run(*inputs: Any) -> Any:
            if not compiling.is_on_fake_tensors():  # DDP's splitter runs each part while it compiles the next.
                record.count_chunked(names)
            return run(*inputs)

        return count_and_run if names else run


def _rewritten(
    module: GraphModule, examples: Sequence[Any], settings: Settings, options: Options, record: RegionRecord
) -> Heads | None:
    heads = matching.find_heads(module, record, settings.cudagraphs) if options.chunk_loss else []
    for head in heads:
        if head.is_returned:
            record.note_not_chunked(head.why_whole if options.defer_outputs else "defer_outputs is off", head.name)
    lazy = _lazy_logits(module, heads, record) if options.defer_outputs else []
    chunked = [head for head in heads if not head.is_returned or any(each.head is head for each in lazy)]
    if not (chunked or lazy):
        return None
    split = Split(module, lazy, settings, record) if lazy else None
    holding = [head for head in chunked if _holds_the_logits_gradient(head, module, examples)]
    numbers = {} if settings.cudagraphs else {each.head: number for number, each in enumerate(lazy) if each.head}
    nodes, outputs = (split.body, tuple(split.outputs)) if split else (None, None)
    return Heads(rewriting.by_chunks(module, chunked, settings, nodes, outputs, holding, numbers), chunked, split)


def _lazy_logits(module: GraphModule, heads: Sequence[Head], record: RegionRecord) -> list[Logits]:
    found: list[Logits] = []
    for logits in finding.candidates(module, heads, bool(record.graph_break)):
        try:
            finding.check_can_be_lazy(logits, module, heads)
            operands_of(module, [*found, logits])
            _check_they_may_fit(logits, module)
            lazy_tensor.prepare()
            found.append(logits)
        except OtherForm as reason:
            record.note_not_deferred(str(reason), [f"output {logits.output}"])
            if logits.head:
                record.note_not_chunked(f"its logits are returned, and {reason}", logits.head.name)
    return found


def _check_they_may_fit(logits: Logits, module: GraphModule) -> None:
    """A split gains nothing if its logits will always be plain, unless it spares a loss's backward its ignored rows."""
    *rows, classes = map(expression, example(logits.linear.node).shape)
    if any(not isinstance(size, int) for size in (*rows, classes)) or (logits.head and logits.head.is_differentiable):
        return
    if why := layer.why_not(logits.linear, Room.of(logits, module), math.prod(rows), classes):
        raise OtherForm(why)


def _holds_the_logits_gradient(head: Head, module: GraphModule, examples: Sequence[Any]) -> bool:
    """The weight's early gradient would stand beside its `.grad`, or beside the copy that lazy logits own.

    A dynamic number of rows may grow far beyond this call's, so only a `.grad` is reason enough there.
    """
    behind, inputs = ancestors([head.linear.weight]), zip(module.graph.find_nodes(op="placeholder"), examples)
    weights = [value for node, value in inputs if node in behind and isinstance(value, torch.Tensor) and value.is_leaf]
    is_static = isinstance(expression(example(head.linear.node).numel()), int)
    return head.has_few_rows and ((head.is_returned and is_static) or any(each.grad is not None for each in weights))
