"""Which of PyTorch's operators a node calls. Anybody may name a function `linear`, so only its identity can tell.

One operator has many spellings in Dynamo's graph: `x * y`, `x.mul(y)`, `torch.mul`, `aten.mul` and its overloads. The
tables that hold for them all are keyed by PyTorch's name for it, which `pytorch_name` gives to no other callable.

Private APIs:
- `_VariableFunctions`, `_nn`, `_linalg`, `TensorBase`: the native functions, which a patch of `torch` leaves alone.
- `torch._tensor`: where the methods of `Tensor` that are written in Python are defined.
- `OpOverload`, `OpOverloadPacket._qualified_op_name`, `HigherOrderOperator`: where an operator is registered.
- a node's `example_value`: the object whose method the node calls.
"""

import operator
import sys
from types import FunctionType
from typing import Any

import torch
import torch.nn.attention
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.fx import Node

_C: Any = torch._C
_NATIVE = (_C._VariableFunctions, _C.TensorBase, _C._nn, _C._linalg, _C, operator)
_IN_PYTHON = (torch, torch.functional, torch.nn.functional, torch.nn.attention)
"""Other modules, such as `torch.masked`, use the same names for other operators."""


def callee(node: Node) -> Any:
    """The function or the method that the node calls, if any."""
    if node.op == "call_method":
        owner = node.all_input_nodes[0].meta.get("example_value")
        return getattr(torch.Tensor if owner is None else type(owner), str(node.target), None)
    return node.target if node.op == "call_function" else None


def pytorch_name(node: Node) -> str:
    """Empty unless the node calls PyTorch's own operator, or one of Python's."""
    return name_in_pytorch(callee(node))


def name_in_pytorch(function: object) -> str:
    if isinstance(function, (OpOverload, OpOverloadPacket)):
        namespace, name = _qualified(function)
        return name if namespace in ("aten", "prims") else ""
    if isinstance(function, HigherOrderOperator):
        return function.name() if type(function).__module__.startswith("torch.") else ""
    name = str(getattr(function, "__name__", ""))
    if isinstance(function, FunctionType):  # A patch can put a function into a module, but not define it there.
        homes = [(module, module) for module in _IN_PYTHON] + [(torch.Tensor, torch._tensor)]
        is_own = any(vars(home) is function.__globals__ and vars(owner).get(name) is function for owner, home in homes)
    else:
        is_own = function is getattr or any(getattr(owner, name, None) is function for owner in _NATIVE)
    return name if is_own else ""


def home_of(function: object) -> str:
    """The module or the operator namespace that really holds the function, such as `torch.cuda` or `torch.ops.aten`."""
    if isinstance(function, (OpOverload, OpOverloadPacket)):
        return f"torch.ops.{_qualified(function)[0]}"
    module = str(getattr(function, "__module__", ""))
    return module if getattr(sys.modules.get(module), str(getattr(function, "__name__", "")), None) is function else ""


def _qualified(function: OpOverload | OpOverloadPacket) -> list[str]:
    packet = function.overloadpacket if isinstance(function, OpOverload) else function
    return packet._qualified_op_name.split("::")
