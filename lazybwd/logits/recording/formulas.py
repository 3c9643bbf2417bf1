"""The operators that the recorder knows, each as a function of a matrix of rows in at least float32.

A function names its parameters as PyTorch does, so it also says which arguments the recorder accepts. Autograd derives
its gradient. Comparisons are left out: their result could turn on the rounding of a single logit.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lazybwd.core.values import AutogradNode

CONSTANTS = ("alpha", "exponent", "log_target")
"""These arguments are compiled into a kernel. Any other number may change from call to call."""
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
CAPS = ("tanh", "sigmoid")
AFFINE = ("add", "sub", "rsub", "mul", "div", "neg", "round", "widen", "narrow")


def _unary(function: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda input: function(input)


def _binary(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda input, other: function(input, other)


def _clamp(input: Tensor, min: Tensor | None = None, max: Tensor | None = None) -> Tensor:
    """At a bound the gradient passes, as it does when the bound is a number."""
    raised = input if min is None else torch.where((input < min) | min.isnan(), min, input)
    return raised if max is None else torch.where((raised > max) | max.isnan(), max, raised)


_UNARY = "neg exp expm1 log log1p log2 sqrt square abs tanh sigmoid relu isinf isnan isfinite logical_not"
POINTWISE: dict[str, Callable[..., Tensor]] = {
    **{name: _unary(getattr(torch, name)) for name in _UNARY.split()},
    **{name: _binary(getattr(torch, name)) for name in ("mul", "div", "maximum", "minimum", "logaddexp", "xlogy")},
    "add": lambda input, other, *, alpha=1: torch.add(input, other, alpha=alpha),
    "sub": lambda input, other, *, alpha=1: torch.sub(input, other, alpha=alpha),
    "invert": _unary(torch.logical_not),
    "rsub": lambda input, other: other - input,
    "rdiv": lambda input, other: other / input,
    "pow": lambda input, exponent: input**exponent,
    "lerp": lambda input, end, weight: torch.lerp(input, end, weight),
    "clamp": _clamp,
    "clip": _clamp,
    "clamp_min": lambda input, min: _clamp(input, min),
    "clamp_max": lambda input, max: _clamp(input, None, max),
    "masked_fill": lambda input, mask, value: torch.where(mask, value, input),
    "where": lambda condition, input, other: torch.where(condition, input, other),
}


class _Round(torch.autograd.Function):
    """The gradient is not rounded, since it may not have its real size yet."""

    @staticmethod
    def forward(ctx: AutogradNode, rows: Tensor, dtype: torch.dtype) -> Tensor:
        rounded = rows.to(dtype)
        if dtype.is_floating_point:  # Inductor would drop the two casts, were they next to each other.
            rounded = (rounded.view(_BITS[dtype.itemsize]) | 0).view(dtype)
        return rounded.to(rows.dtype)

    @staticmethod
    def backward(ctx: AutogradNode, tangent: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return tangent, None


def _log_softmax(input: Tensor) -> Tensor:
    """Written out, so that its gradient needs no second exponential."""
    shifted = input - input.detach().amax(1, keepdim=True)
    return shifted - shifted.exp().sum(1, keepdim=True).log()


STEPS: dict[str, Callable[..., Tensor]] = {
    **POINTWISE,
    "softmax": lambda input: input.softmax(1),
    "log_softmax": _log_softmax,
    "kl_div": lambda input, target, log_target=False: F.kl_div(input, target, reduction="none", log_target=log_target),
    "narrow": lambda input, start, stop, step: input[:, start:stop:step],
    "round": lambda input, dtype: _Round.apply(input, dtype),
    "widen": lambda input: input,
    "detach": lambda input: input.detach(),
}


def is_label(rows: Tensor, labels: Tensor) -> Tensor:
    """Inductor fuses this, where the gradient of a `gather` would be a scatter into zeros."""
    return torch.arange(rows.shape[1], dtype=torch.int32, device=rows.device) == labels.int()


def _pick(rows: Tensor, labels: Tensor, smoothing: float = 0.0) -> tuple[Tensor]:
    picked = torch.where(is_label(rows, labels), rows, 0).sum(1, keepdim=True)
    return ((1 - smoothing) * picked + smoothing * rows.mean(1, keepdim=True) if smoothing else picked,)


def _over_the_classes(*names: str) -> Callable[[Tensor], tuple[Tensor, ...]]:
    return lambda rows: tuple(getattr(torch, name)(rows, 1, keepdim=True) for name in names)


REDUCTIONS: dict[str, Callable[..., Any]] = {
    **{name: _over_the_classes(name) for name in ("sum", "mean", "logsumexp", "any", "all", "argmax", "argmin")},
    "amax": _over_the_classes("amax", "argmax"),
    "amin": _over_the_classes("amin", "argmin"),
    "max": lambda rows: rows.max(1, keepdim=True),
    "min": lambda rows: rows.min(1, keepdim=True),
    "topk": lambda rows, k, largest: rows.topk(k, 1, largest),
    "gather": lambda rows, labels: (rows.gather(1, labels),),
    "pick": _pick,
    "rows": lambda rows: (rows,),
}
"""Each gives a few numbers for each row, and perhaps their indices. Only the first result may have a gradient."""
