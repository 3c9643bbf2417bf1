"""Takes one graph from Dynamo, and makes it a region or leaves it to stock."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from lazybwd._torch.aot import capture, inductor
from lazybwd._torch.dynamo import as_eager, earlier_graphs, forward_mode, frame, functions, logs, origins
from lazybwd._torch.dynamo.settings import COMPILE_LOCK, Settings
from lazybwd._torch.eager import lazy_tensor
from lazybwd.core import records
from lazybwd.core.options import Options
from lazybwd.core.restride import restrided
from lazybwd.frontend.heads import Compile, Heads
from lazybwd.frontend.metering import meter
from lazybwd.frontend.selfcheck import SelfCheck
from lazybwd.logits import casts
from lazybwd.planning.compile_budget import Role
from lazybwd.runtime.region import compile_region


def compile_graph(
    module: GraphModule, examples: list[Any], settings: Settings, options: Options, name: str | None, check: SelfCheck
) -> Callable[..., Any]:
    if forward_mode.guard_and_ask_if_on():
        records.register(record := origins.describe_region(module, name))
        record.fall_back("it runs uncompiled under forward-mode AD, whose tangents a compiled graph would drop")
        return functools.partial(as_eager.run, module)
    if frame.compiled_autograd_takes_over() and torch.is_grad_enabled() and _needs_gradients(module, examples):
        # It cannot trace our backward, and stock's takes zeros for unused outputs. It was asked for, so is no fallback.
        functions.trace_again_if_unrecorded(module)
        records.register(record := origins.describe_region(module, name))
        reason = "compiled autograd compiles its backward, and its forward runs in eager"
        record.leave_to_stock(reason, warn=False, is_fallback=False)
        return functools.partial(as_eager.run, module)
    if uncompiled := casts.in_eager(module, examples):
        return uncompiled
    start, record = time.perf_counter(), origins.describe_region(module, name)

    def stock(module: GraphModule, reason: str | None = None, *, warn: bool = True) -> Callable[..., Any]:
        run = capture.compile_stock(module, examples, settings)
        records.register(record)
        if reason:
            record.leave_to_stock(reason, warn=warn)
        return run

    def with_heads(compile_body: Compile) -> Callable[..., Any]:
        return Heads.of(module, examples, settings, options, record).compile(compile_body, settings, record)

    def region(module: GraphModule, settings: Settings, idle_inputs: Sequence[int]) -> Callable[..., Any]:
        return compile_region(module, examples, settings, options, record, Role.REGION, idle_inputs)[0]

    def region_or_stock() -> Callable[..., Any]:
        if not _needs_gradients(module, examples):
            return stock(module) if frame.why_stock_only(examples) else with_heads(lambda module, *_: stock(module))
        if reason := frame.why_stock_only(examples):
            return stock(module, reason)
        functions.trace_again_if_unrecorded(module)
        earlier_graphs.leave_them_their_calls()
        frame.keep_lstms_differentiable(module)
        spare = frame.copy_for_later(module)
        try:
            return with_heads(region)
        except capture.StockOnly as error:
            return stock(spare, str(error))
        except Exception as error:
            if frame.is_for_dynamo(error) or inductor.is_transient(error):
                raise
            logs.log_failure(error)
            failure = f"its first plan failed: {records.summary(error)}"
        # If the fault is the program's, stock raises it here.
        return stock(spare, failure) if check.passes(thorough=True) else stock(spare, check.failure, warn=False)

    metered = meter(module, examples, record)
    relaxed = frame.relax_size_one_strides(module, examples)
    with COMPILE_LOCK:
        run = metered(region_or_stock())
    if not record.plans:
        record.count(compile_seconds=time.perf_counter() - start)
    if frame.is_one_of_ddps_parts(examples) or lazy_tensor.LazyTensor in map(type, examples):
        run = _with_plain_inputs(run)
    return _with_traced_strides(run, relaxed) if relaxed else run


def _needs_gradients(module: GraphModule, examples: list[Any]) -> bool:
    tensors = [*module.parameters(), *(value for value in examples if isinstance(value, torch.Tensor))]
    return any(tensor.requires_grad for tensor in tensors)


def _with_plain_inputs(run: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *inputs: run(*map(lazy_tensor.plain, inputs))


def _with_traced_strides(run: Callable[..., Any], relaxed: list[tuple[int, tuple[int, ...]]]) -> Callable[..., Any]:
    """Dynamo no longer guards these inputs' size-1 strides, but a convolution picks its output's format by them."""

    def restride_and_run(*inputs: Any) -> Any:
        for index, stride in relaxed:
            if inputs[index].stride() != stride:
                inputs = (*inputs[:index], restrided(inputs[index], stride), *inputs[index + 1 :])
        return run(*inputs)

    return restride_and_run
