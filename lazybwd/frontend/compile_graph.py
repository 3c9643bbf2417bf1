"""Takes one graph from Dynamo, and makes it a region or leaves it to stock."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from lazybwd._torch.aot import capture, inductor
from lazybwd._torch.dynamo import frame, logs, origins
from lazybwd._torch.dynamo.settings import COMPILE_LOCK, Settings
from lazybwd.core import records
from lazybwd.core.options import Options
from lazybwd.core.records import RegionRecord
from lazybwd.core.restride import restrided
from lazybwd.frontend.selfcheck import SelfCheck
from lazybwd.runtime.region import compile_region


def compile_graph(
    module: GraphModule,
    examples: Sequence[Any],
    use_inductor: bool,
    mode: str | None,
    inductor_options: Mapping[str, Any],
    options: Options,
    name: str | None,
    self_check: SelfCheck,
) -> Callable[..., Any]:
    start = time.perf_counter()
    settings = Settings(use_inductor, mode, inductor_options)
    record = origins.describe_region(module, name)
    relaxed = frame.relax_size_one_strides(module, examples)
    with COMPILE_LOCK:
        run = _compile(module, examples, settings, options, record, self_check)
    if not record.plans:
        record.compile_seconds = time.perf_counter() - start
    return _with_traced_strides(run, relaxed) if relaxed else run


def _compile(
    module: GraphModule,
    examples: Sequence[Any],
    settings: Settings,
    options: Options,
    record: RegionRecord,
    self_check: SelfCheck,
) -> Callable[..., Any]:
    def stock(module: GraphModule, reason: str | None = None, *, warn: bool = True) -> Callable[..., Any]:
        run = capture.compile_stock(module, examples, settings)
        records.register(record)
        if reason:
            record.leave_to_stock(reason, warn=warn)
        return run

    tensors = [*module.parameters(), *(value for value in examples if isinstance(value, torch.Tensor))]
    if not any(tensor.requires_grad for tensor in tensors):
        return stock(module)
    if frame.compiled_autograd_takes_over():
        record.left_to_stock = "compiled autograd compiles its backward"  # As the user asked, so no fallback.
        return stock(module)
    if reason := frame.why_stock_only(examples):
        return stock(module, reason)
    spare = frame.copy_for_later(module)
    try:
        return compile_region(module, examples, settings, options, record)[0]
    except capture.StockOnly as error:
        return stock(spare, str(error))
    except Exception as error:
        if frame.is_for_dynamo(error) or inductor.is_transient(error):
            raise
        logs.log_failure(error)
        failure = f"its first plan failed: {records.summary(error)}"
    # If the fault is the program's, stock raises it here.
    if self_check.passes(thorough=True):
        return stock(spare, failure)
    return stock(spare, self_check.failure, warn=False)


def _with_traced_strides(run: Callable[..., Any], relaxed: list[tuple[int, tuple[int, ...]]]) -> Callable[..., Any]:
    """Dynamo no longer guards these inputs' size-1 strides, but a convolution picks its output's format by them."""

    def restride_and_run(*inputs: Any) -> Any:
        for index, stride in relaxed:
            if inputs[index].stride() != stride:
                inputs = (*inputs[:index], restrided(inputs[index], stride), *inputs[index + 1 :])
        return run(*inputs)

    return restride_and_run
