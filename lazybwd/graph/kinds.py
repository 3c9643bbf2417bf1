"""One table of what PyTorch's operators do, for Dynamo's graphs and ATen graphs alike.

An operator has many spellings: `x * y`, `x *= y`, `x.mul_(y)`, `torch.multiply` and `aten.mul.Tensor` are all "mul". A
callable that only shares a name with one of PyTorch's is not in the table, and whatever is not in it is `Kind.OTHER`.
"""

import enum

import torch
from torch.fx import Node

from lazybwd._torch.fx.nodes import pytorch_name


class Kind(enum.Enum):
    """Each value lists the operators of that kind."""

    RESHAPE = "reshape flatten"
    """The same elements in the same order. It may have to copy them."""
    REORDER = "transpose permute movedim t getattr squeeze unsqueeze"
    """A view of every element, with the dimensions moved, or with one of size 1 added or dropped."""
    SLICE = "getitem slice narrow select"
    ALIAS = "expand alias detach"
    """Another view, which may repeat elements or drop the history."""
    COPY = "contiguous clone"
    CAST = "to"
    SUM = "add"
    DIFFERENCE = "sub"
    PRODUCT = "mul"
    QUOTIENT = "div"
    MATMUL = "linear matmul mm addmm bmm"
    SIZE = "size sym_size numel sym_numel dim"
    """It reads only its input's shape."""
    OTHER = ""


VIEWS = frozenset({Kind.REORDER, Kind.SLICE})
"""They never copy, and repeat no element."""
COPIES = frozenset({Kind.COPY, Kind.CAST})
SAME_VALUES = frozenset({Kind.RESHAPE, *VIEWS, *COPIES})
"""They compute nothing, and their result may share its input's memory."""
SCALINGS = frozenset({Kind.PRODUCT, Kind.QUOTIENT})

_KINDS = {name: kind for kind in Kind for name in kind.value.split()}
_AUGMENTED = {"iadd": "add", "isub": "sub", "imul": "mul", "itruediv": "div"}
_SPELLINGS = {
    **_AUGMENTED,
    **dict.fromkeys(("truediv", "divide", "true_divide"), "div"),
    **dict.fromkeys(("float", "double", "half", "bfloat16", "type", "type_as"), "to"),
    **dict.fromkeys(("swapaxes", "swapdims", "T", "mT"), "transpose"),
    **{"subtract": "sub", "multiply": "mul", "moveaxis": "movedim", "view": "reshape"},
}


def operator_of(node: Node) -> str:
    """The one name of the node's operator, in place or not. Empty unless the operator is PyTorch's or Python's."""
    name = pytorch_name(node).strip("_")
    return _SPELLINGS.get(name, name)


def is_in_place(node: Node) -> bool:
    name = pytorch_name(node)
    return name.strip("_") in _AUGMENTED or (name.endswith("_") and not name.startswith("__"))


def kind_of(node: Node) -> Kind:
    name = operator_of(node)
    kind = Kind.SIZE if (name, node.args[1:]) == ("getattr", ("shape",)) else _KINDS.get(name, Kind.OTHER)
    changes_metadata = (kind in SAME_VALUES or kind is Kind.ALIAS) and is_in_place(node)  # As `t_` does.
    return Kind.OTHER if changes_metadata else kind


def any_overload_has(node: Node, tag: torch.Tag) -> bool:
    """Dynamo's graph does not say which overload a node calls."""
    packet = getattr(torch.ops.aten, pytorch_name(node).strip("_"), None)
    overloads = packet.overloads() if packet is not None and hasattr(packet, "overloads") else ()
    return any(tag in getattr(packet, name).tags for name in overloads)
