"""The streams and events that a region's generated code looks up by index, in a table that every forward rewrites.

Private APIs:
- `index_to_external_object_weakref`: that table. It is a dict, and from torch 2.16 a list.
"""

import weakref
from typing import Any

from torch._dynamo.graph_bytecode_inputs import index_to_external_object_weakref

Streams = list[tuple[int, object]]

TABLE: Any = index_to_external_object_weakref
_GONE = weakref.ref(set[None]())
"""A dead reference, for the indices that hold nothing."""


def current() -> Streams:
    references = TABLE.items() if isinstance(TABLE, dict) else enumerate(TABLE)
    return [(index, value) for index, reference in references if (value := reference()) is not None]


def restore(streams: Streams) -> None:
    for index, value in streams:
        if isinstance(TABLE, list):
            TABLE.extend([_GONE] * (index + 1 - len(TABLE)))
        TABLE[index] = weakref.ref(value)
