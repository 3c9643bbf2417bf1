"""One table of what PyTorch's operators do, for Dynamo's graphs and ATen graphs alike.

An operator has many spellings: `x * y`, `x *= y`, `x.mul_(y)`, `torch.multiply` and `aten.mul.Tensor` are all "mul". A
callable that only shares a name with one of PyTorch's is not in the table, and whatever is not in it is `Kind.OTHER`.
"""

import enum

import torch
from torch.fx import Node

from lazybwd._torch.fx.callees import pytorch_name


class Kind(enum.Enum):
    RESHAPE = enum.auto()
    """The same elements in the same order. It may have to copy them."""
    REORDER = enum.auto()
    """A view of every element, with the dimensions moved, or with one of size 1 added or dropped."""
    SLICE = enum.auto()
    ALIAS = enum.auto()
    """Another view, which may repeat elements or drop the history."""
    COPY = enum.auto()
    CAST = enum.auto()
    SUM = enum.auto()
    DIFFERENCE = enum.auto()
    PRODUCT = enum.auto()
    QUOTIENT = enum.auto()
    MATMUL = enum.auto()
    SIZE = enum.auto()
    """It reads only its input's shape."""
    OTHER = enum.auto()


VIEWS = frozenset({Kind.REORDER, Kind.SLICE})
"""They never copy, and repeat no element."""
COPIES = frozenset({Kind.COPY, Kind.CAST})
SAME_VALUES = frozenset({Kind.RESHAPE, *VIEWS, *COPIES})
"""They compute nothing, and their result may share its input's memory."""
SCALINGS = frozenset({Kind.PRODUCT, Kind.QUOTIENT})

_OPERATORS = {
    Kind.RESHAPE: "reshape flatten",
    Kind.REORDER: "transpose permute movedim t getattr squeeze unsqueeze",
    Kind.SLICE: "getitem slice narrow select",
    Kind.ALIAS: "expand alias detach",
    Kind.COPY: "contiguous clone",
    Kind.CAST: "to",
    Kind.SUM: "add",
    Kind.DIFFERENCE: "sub",
    Kind.PRODUCT: "mul",
    Kind.QUOTIENT: "div",
    Kind.MATMUL: "linear matmul mm addmm bmm",
    Kind.SIZE: "size sym_size numel sym_numel dim",
}
_KINDS = {name: kind for kind, names in _OPERATORS.items() for name in names.split()}
_AUGMENTED = {"iadd": "add", "isub": "sub", "imul": "mul", "itruediv": "div"}
_SPELLINGS = {
    **_AUGMENTED,
    **dict.fromkeys(("truediv", "divide", "true_divide"), "div"),
    **dict.fromkeys(("float", "double", "half", "bfloat16", "type", "type_as"), "to"),
    **dict.fromkeys(("swapaxes", "swapdims", "T", "mT"), "transpose"),
    **{"subtract": "sub", "multiply": "mul", "moveaxis": "movedim", "view": "reshape"},
}


def operator_of(node: Node) -> str:
    """The one name of the operator that it calls, in place or not. It is empty unless that is PyTorch's or Python's."""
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
