"""Names for the values that PyTorch gives no precise type. The package's signatures use them in place of `Any`."""

from typing import Any, TypeAlias

import torch

Value: TypeAlias = Any
"""An input, an output or a saved value of a graph: mostly a tensor, but also a size, a number or an opaque object."""
Expr: TypeAlias = Any
"""A size or another number: a Python number, or a sympy expression."""
Gradient: TypeAlias = torch.Tensor | None
"""A gradient or a tangent. None means that there is none, which is not the same as zeros."""
AutogradNode: TypeAlias = Any
"""A node of the autograd graph. A custom Function's node is its `ctx`."""
