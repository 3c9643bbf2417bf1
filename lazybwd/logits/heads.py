"""Decides what becomes of a new graph's heads: which losses go by chunks, and which logits may be lazy."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch.fx import GraphModule

from lazybwd._torch.dynamo import frame
from lazybwd._torch.dynamo.probe import example
from lazybwd._torch.dynamo.settings import Private
from lazybwd._torch.eager import lazy_tensor, thread_state
from lazybwd._torch.fx.symbols import expression
from lazybwd.compiler.region_graph import Captured
from lazybwd.core import records
from lazybwd.core.failures import Failure, attempt
from lazybwd.core.records import Feature
from lazybwd.core.values import Run, Value, Values
from lazybwd.graph.operators import Kind, kind_of
from lazybwd.graph.walks import ancestors
from lazybwd.logits.analysis import finding
from lazybwd.logits.analysis.examples import Unsupported
from lazybwd.logits.analysis.finding import Logits, Room
from lazybwd.logits.analysis.layers import Linear
from lazybwd.logits.analysis.matching import Head, find_heads
from lazybwd.logits.chunked import rewriting
from lazybwd.logits.lazy import layer
from lazybwd.logits.lazy.split import Split, operands_of

_ADDITIONS = Kind.SUM, Kind.DIFFERENCE
_SHIFTED = "skip_padding makes zeros of the head's input, and a bias would be added to those"


class _Heads(NamedTuple):
    body: GraphModule
    chunked: Sequence[Head] = ()
    split: Split | None = None


def with_heads(captured: Captured, compile_body: Callable[[Captured, Sequence[int]], Run]) -> Run:
    """What runs the whole graph. `compile_body` is also given the inputs that must keep their autograd edges."""
    record, found = captured.record, attempt(lambda: _rewritten(captured))
    if isinstance(found, Failure):
        record.fall_back(f"its logits are computed whole, because their chunks failed: {found}")
    if not isinstance(found, _Heads):
        return compile_body(captured, ())
    body, chunked, split = found
    if split is None:
        run = compile_body(captured._replace(module=body), ())
    elif all(node.op in ("placeholder", "output") for node in body.graph.nodes):
        records.register(record)
        run = split.around(body.forward)
    else:
        frame.fill_missing_outputs(body, split.device)
        settings = captured.settings.with_private(Private(outputs=split.private_outputs))
        run = split.around(compile_body(captured._replace(module=body, settings=settings), split.idle_inputs))
    record.note_heads([*(head.cost for head in chunked if not head.is_returned), *(split.costs if split else ())])
    names = list(dict.fromkeys(head.name for head in chunked))

    def count_and_run(*inputs: Value) -> Values:
        if not thread_state.is_on_fake_tensors():  # DDP's splitter runs each part while it compiles the next.
            record.count_chunked(names)
        return run(*inputs)

    return count_and_run if names else run


def _rewritten(captured: Captured) -> _Heads | None:
    if not any(map(Linear.of, captured.module.graph.nodes)):
        return None
    # A split keeps nodes, and the nodes of Dynamo's own graph hold the real inputs.
    module, settings = frame.copy_for_later(captured.module), captured.settings
    chunked, lazy = _choose(module, captured)
    if not (chunked or lazy):
        return None
    split = Split(module, lazy, settings, captured.record) if lazy else None
    holding = [head for head in chunked if _holds_the_logits_gradient(head, module, captured.examples)]
    # With `skip_padding`, the logits come from other hidden states than the loss does.
    shares_logits = not (settings.cudagraphs or captured.options.skip_padding)
    numbers = {} if not shares_logits else {logits.head: n for n, logits in enumerate(lazy) if logits.head}
    nodes, outputs = (split.body, tuple(split.outputs)) if split else (None, None)
    return _Heads(rewriting.with_chunks(module, chunked, settings, nodes, outputs, holding, numbers), chunked, split)


def _choose(module: GraphModule, captured: Captured) -> tuple[list[Head], list[Logits]]:
    """The heads that go by chunks, and the logits that may be lazy. The record is told why the others do not."""
    original, _, names, settings, options, record, _ = captured
    heads, reasons = find_heads(module, names, settings.cudagraphs) if options.chunk_loss else ([], {})
    for head in (head for head in heads if head.is_returned):
        reasons[head.name] = head.why_whole if options.defer_outputs else "defer_outputs is off"
    lazy, is_at_a_break = list[Logits](), bool(frame.graph_break_of(original))
    for logits in finding.candidates(module, heads, is_at_a_break) if options.defer_outputs else ():
        is_shifted = logits.linear.bias or any(kind_of(node) in _ADDITIONS for node in logits.finishing)
        if why := _SHIFTED if options.skip_padding and is_shifted else _why_not_lazy(logits, module, heads, lazy):
            record.why_not(Feature.LAZY_LOGITS, why, [f"output {logits.output}"])
            reasons |= {logits.head.name: f"its logits are returned, and {why}"} if logits.head else {}
        else:
            lazy.append(logits)
    chunked = [head for head in heads if not head.is_returned or any(logits.head is head for logits in lazy)]
    for name, why in reasons.items():
        if all(head.name != name for head in chunked):
            record.why_not(Feature.CHUNKED_LOSS, why, [name])
    return chunked, lazy


def _why_not_lazy(logits: Logits, module: GraphModule, heads: Sequence[Head], others: Sequence[Logits]) -> str | None:
    """`others` are the logits of this graph that have been found to be lazy already."""
    try:
        finding.check_can_be_lazy(logits, module, heads)
        operands_of(module, [*others, logits])
        _check_they_may_fit(logits, module)
    except Unsupported as reason:
        return str(reason)
    lazy_tensor.prepare()
    return None


def _check_they_may_fit(logits: Logits, module: GraphModule) -> None:
    """A split gains nothing if the logits will always be plain, unless it lets a loss's backward skip ignored rows."""
    *rows, classes = map(expression, example(logits.linear.node).shape)
    if any(not isinstance(size, int) for size in (*rows, classes)) or (logits.head and logits.head.is_differentiable):
        return
    if why := layer.why_not(logits.linear, Room.of(logits, module), math.prod(rows), classes):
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


def casts_in_eager(module: GraphModule, examples: Values) -> Run | None:
    """What runs a graph that only casts lazy logits, as accelerate's conversion to float32 does behind a graph break.

    Compiled, the graph would read the logits. In eager it is no slower, and the cast of lazy logits is lazy.
    """
    calls = [node for node in module.graph.nodes if node.op not in ("placeholder", "output")]
    only_casts = all(node.op == "call_method" and kind_of(node) is Kind.CAST for node in calls)
    takes_logits = lazy_tensor.LazyTensor in map(type, examples)
    return frame.copy_for_later(module).forward if only_casts and takes_logits else None
