"""Turns the costs that were read from a graph into numbers, at the sizes of one call.

PyTorch's own counter gives the FLOPs. Each operation runs under it once for each set of sizes, on the meta device.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx.node import map_aggregate
from torch.utils import flop_counter

from lazybwd._torch.eager import thread_state
from lazybwd._torch.fx.callees import name_in_pytorch
from lazybwd._torch.fx.symbols import Expr, evaluate, symbols_in
from lazybwd.core.costs import Amount, Number, Operation, Shape, Work
from lazybwd.core.failures import attempt


class Sizes:
    """Call it with an `Amount`, to get that amount at these values of the symbols."""

    def __init__(self, bindings: Iterable[tuple[Expr, object]] = ()) -> None:
        self._bindings = {symbol: value for symbol, value in bindings if isinstance(value, int)}

    def __call__(self, amount: Amount) -> int:
        return amount.at(self._value_of)

    def flops_and_bytes(self, work: Work) -> tuple[int, int]:
        """A graph moves its inputs and results, and twice the results of its matmuls. Inductor fuses most others."""
        return _flops_and_bytes(work, tuple(self._bindings.items()))

    def flops(self, operation: Operation) -> int:
        def concrete(value: Any) -> Any:
            if isinstance(value, Shape):
                return Shape(tuple(map(self._value_of, value.size)), value.dtype)
            return self._value_of(value.value) if isinstance(value, Number) else value

        return _flops(operation.function, *map_aggregate((operation.args, operation.kwargs), concrete))  # type: ignore[arg-type,misc]

    def _value_of(self, size: Expr) -> int:
        """A size that depends on data counts as 1. So does a ragged size, or one in DDP's trial run of a part."""
        return evaluate(size, self._bindings) if symbols_in([size]) <= self._bindings.keys() else 1


@functools.lru_cache(256)
def _flops_and_bytes(work: Work, bindings: tuple[tuple[Expr, int], ...]) -> tuple[int, int]:
    sizes = Sizes(bindings)
    counted = [(flops, sizes(operation.results)) for operation in work.operations if (flops := sizes.flops(operation))]
    return sum(flops for flops, _ in counted), sizes(work.ends) + 2 * sum(size for _, size in counted)


def _flops(function: Callable[..., object], args: Any, kwargs: Any) -> int:
    name = name_in_pytorch(function)
    if name.startswith(("flex_attention", "_scaled_dot_product_flash_attention_for_cpu")):
        return _fused_attention(name, [shape.size for shape in args if isinstance(shape, Shape)])

    def on_meta(value: Any) -> Any:
        return torch.empty(value.size, dtype=value.dtype, device="meta") if isinstance(value, Shape) else value

    with thread_state.put_aside(), flop_counter.FlopCounterMode(display=False) as counter:
        # An operator that needs values, as `nonzero` does, or that refuses a guessed size, counts as nothing.
        attempt(lambda: function(*map_aggregate(args, on_meta), **map_aggregate(kwargs, on_meta)))  # type: ignore[arg-type,misc]
    return counter.get_total_flops()


def _fused_attention(name: str, sizes: list[tuple[int, ...]]) -> int:
    """The counter does not know these kernels, so they count as a GPU's do."""
    is_backward = name.endswith("backward")
    first = 1 if is_backward and "flex" not in name else 0  # The CPU kernel's backward takes the tangent first.
    query, *others = sizes[first : first + 3]
    key, value = ((*query[:-2], *size[-2:]) for size in others)  # Grouped queries share their keys.
    if is_backward:
        return flop_counter.sdpa_backward_flop_count((*query[:-1], value[-1]), query, key, value)
    return flop_counter.sdpa_flop_count(query, key, value)
