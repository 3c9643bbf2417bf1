"""Takes one graph from Dynamo, makes it a region or leaves it to stock, and notes its cost and calls for the report."""

import functools
import itertools
import time
from collections.abc import Callable, Sequence

import torch
from torch.fx import GraphModule

from lazybwd._torch.aot import capture
from lazybwd._torch.aot.rewriting import RewriteFailed
from lazybwd._torch.dynamo import as_eager, frame, functions, guards, origins, probe
from lazybwd._torch.dynamo.settings import COMPILE_LOCK, Settings
from lazybwd._torch.eager import engine, lazy_tensor
from lazybwd._torch.fx.symbols import expression, symbols_in
from lazybwd.compiler.region_graph import Captured
from lazybwd.core import records
from lazybwd.core.activity import EventKind
from lazybwd.core.clock import CLOCK, OnForward
from lazybwd.core.costs import ForwardCost
from lazybwd.core.failures import Failure, attempt
from lazybwd.core.layout import restrided
from lazybwd.core.options import Options
from lazybwd.core.values import Run, Value, Values
from lazybwd.graph.work import bytes_of, work_of
from lazybwd.logits.heads import with_heads
from lazybwd.planning.planner import Role
from lazybwd.region.region import compile_region
from lazybwd.report import naming
from lazybwd.rows import forward as rows

_Diagnose = Callable[[], str | None]
"""If a failure is due to PyTorch's private APIs, it warns of that and returns the cause."""
_forward_numbers = itertools.count()


def compile_graph(
    module: GraphModule, examples: Values, settings: Settings, options: Options, name: str | None, diagnose: _Diagnose
) -> Run:
    if guards.is_under_forward_ad():
        records.register(record := naming.describe_region(module, examples, name))
        record.fall_back("it runs uncompiled under forward-mode AD, whose tangents a compiled graph would drop")
        return functools.partial(as_eager.run, module)
    if frame.compiled_autograd_takes_over() and torch.is_grad_enabled() and _needs_gradients(module, examples):
        # Compiled autograd cannot trace our backward, and stock's backward takes zeros for unused outputs.
        # The user asked for it, so this is no fallback.
        functions.trace_again_if_unrecorded(module)
        records.register(record := naming.describe_region(module, examples, name))
        reason = "compiled autograd compiles its backward, and its forward runs in eager"
        record.leave_to_stock(reason, warn=False, is_fallback=False)
        if options.skip_padding:
            record.fall_back(f"skip_padding is ignored, because {reason}")
        return functools.partial(as_eager.run, module)
    start, record = time.perf_counter(), naming.describe_region(module, examples, name)

    captured = Captured(module, examples, origins.input_names(module), settings, options, record)

    def stock(module: GraphModule, reason: str | None = None, *, warn: bool = True) -> Run:
        run = capture.compile_stock(module, examples, settings)
        records.register(record)
        if reason:
            record.leave_to_stock(reason, warn=warn)
        return _on_plain_inputs(run, examples)

    def region_or_stock() -> Run:
        reason = frame.why_stock_only(examples)
        if not _needs_gradients(module, examples):
            return stock(module) if reason else with_heads(captured, lambda body, _: _without_a_backward(body))
        if reason:
            return stock(module, reason)
        functions.trace_again_if_unrecorded(module)
        guards.leave_earlier_graphs_their_calls()
        frame.keep_lstms_differentiable(module)
        spare = frame.copy_for_later(module)
        run = attempt(lambda: with_heads(captured, _region), passes_on=frame.is_for_dynamo)
        if not isinstance(run, Failure):
            return run
        if isinstance(run.error, capture.StockOnly):
            return stock(spare, str(run.error))
        failure = f"its first plan failed: {run}"
        # If the fault is the program's, stock raises it here.
        return stock(spare, cause, warn=False) if (cause := diagnose()) else stock(spare, failure)

    on_forward = _meter(module, examples, record)
    relaxed = guards.relax_size_one_strides(module, examples)
    with COMPILE_LOCK:
        run = CLOCK.counting(region_or_stock(), engine.current_backward, on_forward)
    record.note_compile_time(time.perf_counter() - start)
    if frame.is_one_of_ddps_parts(examples):
        run = functools.partial(_read_and_run, run)
    return _with_traced_strides(run, relaxed) if relaxed else run


def _region(body: Captured, idle_inputs: Sequence[int]) -> Run:
    run = _skipping_rows(body, lambda captured: compile_region(captured, Role.REGION, idle_inputs)[0])
    return _on_plain_inputs(run, body.examples)


def _without_a_backward(body: Captured) -> Run:
    def compile_(captured: Captured) -> Run:
        module, examples, _, settings, _, record, rewrite = captured
        if rewrite:
            return rows.in_forms(*capture.compile_without_a_backward(module, examples, settings, rewrite), record)
        return capture.compile_stock(module, examples, settings)

    run = _skipping_rows(body, compile_)
    records.register(body.record)
    return _on_plain_inputs(run, body.examples)


def _skipping_rows(body: Captured, compile_: Callable[[Captured], Run]) -> Run:
    if not (packer := rows.packer_for(body)):
        return compile_(body)
    spare = frame.copy_for_later(body.module)
    run = attempt(lambda: compile_(body._replace(rewrite=packer)), lambda error: not isinstance(error, RewriteFailed))
    if not isinstance(run, Failure):
        return run
    lost = "skip_padding is ignored" if packer.skip_padding else "it runs every row"
    body.record.fall_back(f"{lost}, because the analysis of its rows failed: {run.error}")
    return compile_(body._replace(module=spare))


def _meter(module: GraphModule, examples: Values, record: records.RegionRecord) -> OnForward:
    """Notes what the forward costs in stock, and returns what notes each call. Call it before compiling."""
    inputs, outputs = module.graph.find_nodes(op="placeholder"), frame.outputs_of(module)
    values = [probe.example(node) for node in inputs]
    sizes = {expression(value): index for index, value in enumerate(values) if isinstance(value, torch.SymInt)}
    symbols = {size: index for size, index in sizes.items() if symbols_in([size]) == {size}}
    weights = [index for index, value in enumerate(examples) if isinstance(value, torch.nn.Parameter)]
    cost = ForwardCost(
        work=work_of(module.graph.nodes, module, [*inputs, *outputs]),
        weights=bytes_of(inputs[index] for index in weights),
        outputs=bytes_of(outputs),
        symbols=tuple(symbols),
        on_cpu=all(value.is_cpu for value in examples if isinstance(value, torch.Tensor)),
    )
    record.note_cost(cost)
    # Blocks share a region. Their largest weights tell several blocks from one block that is called again.
    weight = max(weights, key=lambda index: probe.rough_bytes(inputs[index]), default=None)
    positions, note = list(symbols.values()), record.activity.note

    def on_forward(arguments: Values, in_backward: bool) -> None:
        sizes = tuple(map(arguments.__getitem__, positions)) if positions else ()
        block = 0 if weight is None else id(arguments[weight])
        note(EventKind.FORWARD, next(_forward_numbers), sizes, block, in_backward)

    return on_forward


def _needs_gradients(module: GraphModule, examples: Values) -> bool:
    tensors = [*module.parameters(), *(value for value in examples if isinstance(value, torch.Tensor))]
    return any(tensor.requires_grad for tensor in tensors)


def _on_plain_inputs(run: Run, examples: Values) -> Run:
    return functools.partial(_read_and_run, run) if lazy_tensor.LazyTensor in map(type, examples) else run


def _read_and_run(run: Run, *inputs: Value) -> Values:
    return run(*map(lazy_tensor.plain, inputs))


def _with_traced_strides(run: Run, relaxed: list[tuple[int, tuple[int, ...]]]) -> Run:
    """Dynamo no longer guards these inputs' size-1 strides, but a convolution picks its output's format by them."""

    def restride_and_run(*inputs: Value) -> Value:
        for index, stride in relaxed:
            if inputs[index].stride() != stride:
                inputs = (*inputs[:index], restrided(inputs[index], stride), *inputs[index + 1 :])
        return run(*inputs)

    return restride_and_run
