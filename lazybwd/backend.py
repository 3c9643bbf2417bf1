"""The entry points that `torch.compile` finds by name."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from lazybwd import records
from lazybwd.options import Options, split_options
from lazybwd.records import RegionRecord
from lazybwd.restride import restrided


class Backend:
    def __init__(self, name: str, *, inductor: bool) -> None:
        self.__name__ = self.compiler_name = name
        self._inductor = inductor

    def __call__(
        self,
        module: GraphModule,
        examples: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
        name: str | None = None,
    ) -> Callable[..., Any]:
        from lazybwd._torch import dynamo
        from lazybwd._torch.settings import COMPILE_LOCK, Settings, inductor_option_names

        ours, theirs = split_options(options or {}, inductor_option_names())
        settings = Settings(self._inductor, mode, theirs)
        record = dynamo.describe_region(module, name)
        relaxed = dynamo.relax_size_one_strides(module, examples)
        with COMPILE_LOCK:
            start = time.perf_counter()
            run = _compile(module, examples, settings, ours, record)
            record.compile_seconds = 0.0 if record.plans else time.perf_counter() - start
        return _with_traced_strides(run, relaxed) if relaxed else run

    def reset(self) -> None:
        """`torch.compiler.reset()` calls this. Plans and variants go with Dynamo's own cache."""
        from lazybwd._torch import inductor

        records.clear()
        inductor.reset_cudagraphs()


def _compile(
    module: GraphModule, examples: Sequence[Any], settings: Any, options: Options, record: RegionRecord
) -> Callable[..., Any]:
    from lazybwd._torch import aot, dynamo
    from lazybwd.region import compile_region

    tensors = [*module.parameters(), *(value for value in examples if isinstance(value, torch.Tensor))]
    reason = None
    if any(tensor.requires_grad for tensor in tensors):
        if dynamo.compiled_autograd_takes_over():
            record.left_to_stock = "compiled autograd compiles its backward"
        elif not (reason := dynamo.why_stock_only(examples)):
            spare = dynamo.copy_for_later(module) if settings.cudagraphs else module
            try:
                return compile_region(module, examples, settings, options, record)[0]
            except aot.StockOnly as error:
                module, reason = spare, str(error)
    run = aot.compile_stock(module, examples, settings)
    records.register(record)
    if reason:
        record.left_to_stock = reason
        record.fall_back(f"stock compiles this region, because {reason}")
    return run


def _with_traced_strides(run: Callable[..., Any], relaxed: list[tuple[int, tuple[int, ...]]]) -> Callable[..., Any]:
    """Dynamo no longer guards these inputs' size-1 strides, but a convolution picks its output's format by them."""

    def restride_and_run(*inputs: Any) -> Any:
        for index, stride in relaxed:
            if inputs[index].stride() != stride:
                inputs = (*inputs[:index], restrided(inputs[index], stride), *inputs[index + 1 :])
        return run(*inputs)

    return restride_and_run


inductor_backend = Backend("lazybwd", inductor=True)
eager_backend = Backend("lazybwd_eager", inductor=False)
