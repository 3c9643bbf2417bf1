"""What PyTorch knows of an FX node, and which of its operators the node calls.

Anybody may name a function `linear`, so only an operator's identity can tell. `pytorch_name` gives PyTorch's name for
it, in whatever way a graph spells the call, and gives that name to no other callable.

Private APIs:
- `_VariableFunctions`, `_nn`, `_linalg`, `TensorBase`: the native functions, which a patch of `torch` leaves alone.
- `_get_data_attr`: how a graph reads `.data`.
- `torch._tensor`: where the methods of `Tensor` that are written in Python are defined.
- `OpOverload`, `OpOverloadPacket._qualified_op_name`, `HigherOrderOperator`: where an operator is registered.
- `OpOverload._schema`: arguments by name, and mutation.
- `torch._inductor.lowering`: which operators Inductor generates code for.
- `inductor_prims`, and ATen operators with private names: Inductor's own random numbers, copies and scatters.
- the entries of `Node.meta`: a node's result, its arguments in eager, and whether it decides a size.
- `get_proxy_mode`, `get_proxy_slot`, `mb_unwrap_functional_tensor`: the node that a traced tensor stands for.
"""

import operator
import re
import sys
from collections.abc import Callable
from types import FunctionType, GetSetDescriptorType
from typing import Any

import torch
import torch.nn.attention
from torch._inductor import inductor_prims, lowering
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.functional_tensor import mb_unwrap_functional_tensor
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.utils._pytree import tree_map_only

from lazybwd._torch.fx.symbols import SYMBOLIC
from lazybwd.core.values import Value

_C: Any = torch._C
_NATIVE = (_C._VariableFunctions, _C.TensorBase, _C._nn, _C._linalg, _C, operator)
_IN_PYTHON = (torch, torch.functional, torch.nn.functional, torch.nn.attention)
"""Other modules, such as `torch.masked`, use the same names for other operators."""
aten = torch.ops.aten

ASSERT_TENSOR = aten._assert_async.msg
FORCE_STRIDES = inductor_prims.force_stride_order
UNSAFE_VIEW = aten._unsafe_view.default
UNSAFE_INDEX_PUT = aten._unsafe_index_put.default
MASKED_SCATTER_ADD = aten._unsafe_masked_index_put_accumulate.default
UNSAFE_INDEX = aten._unsafe_index.Tensor
ATTENTION = {
    f"_scaled_dot_product_{kernel}{direction}": bool(direction)
    for kernel in ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
    for direction in ("", "_backward")
}
"""The names of the fused kernels of attention, each with whether it is a backward. They name their arguments alike."""
CUDNN_FALSE = -65504.0
"""What older releases make of `False` in a mask for cuDNN's kernel. The other kernels get minus infinity."""
KERNELS_WITH_A_FINITE_FALSE = {name for name in ATTENTION if "cudnn" in name and torch.__version__ < "2.14"}
PORTABLE_META = ("stack_trace", "original_aten", "seq_nr", "custom", "partitioner_tag", "is_gradient_acc")
"""The entries of `Node.meta` that Inductor reads, and that belong to no ShapeEnv."""
PLACE_META = (*PORTABLE_META, "recompute", "ac_graph_id", "nn_module_stack", "source_fn_stack")
"""Those that say where in the user's program a node stands, and in which of its checkpoints."""
_TRACEBACK_LINE = re.compile(r'File "(.+)", line (\d+)')
_WRAPPED_METHODS = {torch.Tensor.__pow__: "pow", torch.Tensor.__rsub__: "rsub", torch.Tensor.__rtruediv__: "rdiv"}
"""Under these a `__torch_function__` gets Python's operators."""
_FUNCTIONAL_COLLECTIVES = {"_c10d_functional", "_c10d_functional_autograd", "c10d_functional"}
_COLLECTIVES = _FUNCTIONAL_COLLECTIVES | {"c10d", "_dtensor", "symm_mem", "fsdp"}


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


def name_in_python(function: Any) -> str:
    """As `name_in_pytorch`, for what a program calls: also a tensor's attribute, and few of ATen's own spellings."""
    if isinstance(function, (OpOverload, OpOverloadPacket)):  # The arguments of the others differ.
        is_pointwise = isinstance(function, OpOverload) and torch.Tag.pointwise in function.tags
        return name_in_pytorch(function) if is_pointwise or function is aten.mT else ""
    if function is _C._autograd._get_data_attr:
        return "data"
    if isinstance(attribute := getattr(function, "__self__", None), GetSetDescriptorType):
        is_read = function.__name__ == "__get__" and attribute.__objclass__ is _C.TensorBase
        return attribute.__name__ if is_read else ""
    return (isinstance(function, FunctionType) and _WRAPPED_METHODS.get(function)) or name_in_pytorch(function)


def home_of(function: object) -> str:
    """The module or the operator namespace that really holds the function, such as `torch.cuda` or `torch.ops.aten`."""
    if isinstance(function, (OpOverload, OpOverloadPacket)):
        return f"torch.ops.{_qualified(function)[0]}"
    module = str(getattr(function, "__module__", ""))
    return module if getattr(sys.modules.get(module), str(getattr(function, "__name__", "")), None) is function else ""


def _qualified(function: OpOverload | OpOverloadPacket) -> list[str]:
    packet = function.overloadpacket if isinstance(function, OpOverload) else function
    return packet._qualified_op_name.split("::")


def is_custom(function: object) -> bool:
    """Whether it is an operator that neither PyTorch nor lazybwd has defined."""
    is_operator = isinstance(function, (OpOverload, OpOverloadPacket))
    return is_operator and not re.fullmatch(r"aten|prims|lazybwd|.*c10d.*", _qualified(function)[0])  # type: ignore[arg-type]


def overload_of(node: Node) -> OpOverload | None:
    return node.target if isinstance(node.target, OpOverload) else None


def describe(node: Node) -> str:
    """The operator's name. An operator that mutates or has an effect is an argument of a higher-order operator."""
    return str(next((value for value in node.args if isinstance(value, OpOverload)), node.target))


def source_of(node: Node) -> str:
    """The name of the operator that the node is a part of."""
    return name_in_pytorch(node.meta.get("original_aten", node.target)).strip("_") or describe(node)


def named_with_its_line(node: Node, name: str) -> str:
    lines = _TRACEBACK_LINE.findall(node.meta.get("stack_trace") or "")
    return f"{name} at {':'.join(lines[-1])}" if lines else name


def is_higher_order(node: Node) -> bool:
    return isinstance(node.target, HigherOrderOperator)


def mutates(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def has_lowering(node: Node) -> bool:
    """Whether Inductor generates the node's code, and does not call PyTorch's kernel."""
    return node.target in lowering.lowerings and node.target not in lowering.fallbacks


def is_assertion(node: Node) -> bool:
    return pytorch_name(node).startswith(("_assert", "sym_constrain"))


def is_inductor_rng(node: Node) -> bool:
    """Inductor's own random numbers. Run outside Inductor, these operators draw different numbers."""
    return pytorch_name(node).startswith("inductor_rand")


def argument(node: Node, name: str) -> Any:
    """The named argument of a node that calls an overload. None if the overload has no such argument."""
    for index, formal in enumerate(node.target._schema.arguments):  # type: ignore[union-attr]
        if formal.name == name:
            return node.args[index] if index < len(node.args) else node.kwargs.get(name, formal.default_value)
    return None


def is_collective(node: Node) -> bool:
    return getattr(node.target, "namespace", None) in _COLLECTIVES


def orders_effects(node: Node) -> bool:
    """Whether the node runs an operator that has an ordered side effect, or ends a chain of such effects."""
    return pytorch_name(node) in ("with_effects", "_sink_tokens")


def traced_value(node: Node) -> Value:
    """The node's fake result, in a graph from AOTAutograd or from Dynamo."""
    return node.meta.get("val", node.meta.get("example_value"))


def eager_inputs(node: Node, spec_of: Callable[[Value], object]) -> Any:
    """The node's arguments in eager, as `spec_of` gives them. None unless its operator depends on their strides."""
    if "eager_input_vals" in node.meta:
        return tree_map_only((torch.Tensor, *SYMBOLIC), spec_of, node.meta["eager_input_vals"])
    return node.meta.get("traced_inputs")


def decides_a_size(node: Node) -> bool:
    """Whether the size of the node's result, or the result itself, is a symbol that depends on data."""
    return bool(node.meta.get("unbacked_bindings"))


def traced_node(tensor: torch.Tensor) -> Node | None:
    """The node that the tensor stands for, if a graph is being traced."""
    mode = get_proxy_mode()
    slot: Any = mode and get_proxy_slot(mb_unwrap_functional_tensor(tensor), mode.tracer, None)
    return slot.proxy.node if slot else None


def operator_name(target: object) -> str | None:
    """The name under which `operator_named` finds a registered operator in another process."""
    if isinstance(target, HigherOrderOperator):
        return f"higher_order.{target.name()}"
    return str(target) if isinstance(target, OpOverload) else None


def operator_named(name: str) -> Any:
    return operator.attrgetter(name)(torch.ops)
