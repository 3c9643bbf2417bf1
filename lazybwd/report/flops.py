"""Counts the FLOPs and bytes of a graph's operations at given sizes.

PyTorch's own counter gives the FLOPs. Each operation runs under it once for each set of sizes, on the meta device.
"""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx.node import map_aggregate
from torch.utils import flop_counter

from lazybwd._torch.eager import thread_state
from lazybwd._torch.fx.nodes import is_custom, name_in_pytorch
from lazybwd._torch.fx.symbols import evaluate, symbols_in
from lazybwd.core.costs import Amount, Operation, Work
from lazybwd.core.failures import attempt
from lazybwd.core.values import Expr
from lazybwd.graph.specs import ScalarSpec, TensorSpec

_GROUPED = dict.fromkeys(("grouped_mm", "_grouped_mm", "_scaled_grouped_mm", "transformers.grouped_mm_fallback"), 1)
_GROUPED["transformers.grouped_mm_fallback_backward"] = 2
"""The counter does not know the operators of a mixture of experts. Each has so many grouped matmuls."""


class Sizes:
    """Call it with an `Amount`, to get that amount at these values of the symbols."""

    def __init__(self, bindings: Iterable[tuple[Expr, object]] = ()) -> None:
        self.bindings = {symbol: value for symbol, value in bindings if isinstance(value, int)}

    def __call__(self, amount: Amount) -> int:
        return amount.at(self._value_of)

    def flops_and_bytes(self, work: Work) -> tuple[int, int]:
        """A graph moves its inputs and results, and twice the results of its matmuls. Inductor fuses most others."""
        return _flops_and_bytes(work, tuple(self.bindings.items()))

    def flops(self, operation: Operation) -> int:
        args, kwargs = map_aggregate((operation.args, operation.kwargs), self._on_meta)  # type: ignore[arg-type,misc]
        name = name_in_pytorch(operation.function)
        if name.startswith(("flex_attention", "_scaled_dot_product_flash_attention_for_cpu")):
            return _fused_attention(name, [value.shape for value in args if isinstance(value, torch.Tensor)])
        if matmuls := _GROUPED.get(name or str(operation.function).removesuffix(".default")):
            return matmuls * _grouped(*[value.shape for value in args if isinstance(value, torch.Tensor)][:2])
        with flop_counter.FlopCounterMode(display=False) as counter:
            # An operator that needs values, as `nonzero` does, or that refuses a guessed size, counts as nothing.
            attempt(lambda: operation.function(*args, **kwargs))
        return counter.get_total_flops()

    def not_counted(self, work: Work) -> list[str]:
        """What the FLOPs of `work` leave out, in the report's words."""
        found = []
        with thread_state.put_aside():
            for call in work.operations:
                sizes = [size for value in call.args if isinstance(value, TensorSpec) for size in value.size]
                if is_custom(call.function) and not self.flops(call):
                    found.append(f"the operator {call.function}")
                elif not symbols_in(sizes) <= self.bindings.keys() and self.flops(call):
                    found.append("matmuls whose sizes depend on data")
        return found

    def _on_meta(self, value: Any) -> Any:
        if isinstance(value, TensorSpec):
            return torch.empty(list(map(self._value_of, value.size)), dtype=value.dtype, device="meta")
        return self._value_of(value.expr) if isinstance(value, ScalarSpec) else value

    def _value_of(self, size: Expr) -> int:
        """A size that depends on data counts as 1. So does a ragged size, or one in DDP's trial run of a part."""
        return evaluate(size, self.bindings) if symbols_in([size]) <= self.bindings.keys() else 1


@functools.lru_cache(256)
def _flops_and_bytes(work: Work, bindings: tuple[tuple[Expr, int], ...]) -> tuple[int, int]:
    sizes = Sizes(bindings)
    with thread_state.put_aside():
        counted = [(flops, sizes(call.results)) for call in work.operations if (flops := sizes.flops(call))]
    return sum(flops for flops, _ in counted), sizes(work.ends) + 2 * sum(size for _, size in counted)


def _fused_attention(name: str, sizes: list[torch.Size]) -> int:
    """The counter does not know these kernels, so they count as a GPU's do."""
    is_backward = name.endswith("backward")
    first = 1 if is_backward and "flex" not in name else 0  # The CPU kernel's backward takes the tangent first.
    query, *others = sizes[first : first + 3]
    key, value = ((*query[:-2], *size[-2:]) for size in others)  # Grouped queries share their keys.
    if is_backward:
        return flop_counter.sdpa_backward_flop_count((*query[:-1], value[-1]), query, key, value)
    return flop_counter.sdpa_flop_count(query, key, value)


def _grouped(first: torch.Size, second: torch.Size) -> int:
    """Each row or column of a two-dimensional factor belongs to one group."""
    batch = first[0] if len(first) == len(second) == 3 else 1
    return 2 * batch * first[-2] * first[-1] * second[-1]
