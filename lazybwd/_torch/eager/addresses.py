"""Calls back just before native code takes a tensor's address, which it may do without any operator.

Every accessor of the address, typed or not and constant or not, first calls the virtual `has_storage` or `storage`. So
a tensor that waits for its values points to a copy of its C++ class's method table, in which those two entries are
ours. No other tensor is affected. The storage's own `set_materializer` is not in torch 2.11, and misses typed and
constant access.

Private APIs:
- `_cdata` of a tensor and a storage, and the exported symbols of `c10::TensorImpl`, in the Itanium C++ ABI.
- `_profiler_enabled`, `at::RecordFunction`: the profiler asks too, only to log the address.
- `torch._dynamo.disable`: a callback may come while Dynamo traces frames.
"""

import ctypes
from collections.abc import Callable
from ctypes import c_char_p, c_void_p
from typing import Any

import torch
import torch._dynamo

_TABLE, _HAS_STORAGE = "_ZTVN3c1010TensorImplE", "_ZNK3c1010TensorImpl11has_storageEv"
_HEADER, _ENTRIES = 2, 96
"""A table begins with an offset and a type, and an object points past those. This one has about 45 entries."""
_FRAMES = 128
_GIVES_A_BOOL = ctypes.CFUNCTYPE(ctypes.c_bool, c_void_p)
_GIVES_AN_ADDRESS = ctypes.CFUNCTYPE(c_void_p, c_void_p)


class AddressTrap:
    """Constructing it raises an error on a platform where PyTorch is not laid out like this."""

    def __init__(self, on_access: Callable[[int], bool]) -> None:
        """`on_access` is given a tensor's `key`. If it returns False, PyTorch raises an error in the caller."""
        library, sample = ctypes.CDLL(torch._C.__file__), torch.empty(0, device="cpu")
        table, header = _address(library[_TABLE]), _HEADER * ctypes.sizeof(c_void_p)
        if _table_of(sample).value != table + header:
            raise OSError("a tensor does not begin with its method table")
        copy = (c_void_p * _ENTRIES)(*(c_void_p * _ENTRIES).from_address(table))
        first = list(copy).index(_address(library[_HAS_STORAGE]))
        storage = _GIVES_AN_ADDRESS(copy[first + 1] or 0)  # `storage` is declared next, and has no symbol.
        if c_void_p.from_address(storage(key(sample))).value != sample.untyped_storage()._cdata:
            raise OSError("a tensor's method table is in another order")

        @torch._dynamo.disable
        def has_storage(tensor: int) -> bool:
            return _is_the_profiler() or on_access(tensor)

        @torch._dynamo.disable
        def get_storage(tensor: int) -> int:
            has_storage(tensor)
            return storage(tensor)

        self._callbacks = _GIVES_A_BOOL(has_storage), _GIVES_AN_ADDRESS(get_storage)
        copy[first], copy[first + 1] = map(_address, self._callbacks)
        # A tensor may be destroyed after this module, and finds its destructor in the copy.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(copy))
        self._pytorchs, self._ours = table + header, ctypes.addressof(copy) + header

    def set(self, tensor: torch.Tensor) -> None:
        _table_of(tensor).value = self._ours

    def release(self, tensor: torch.Tensor) -> None:
        _table_of(tensor).value = self._pytorchs


def key(tensor: torch.Tensor) -> int:
    return tensor._cdata


def _address(function: Any) -> int:
    return ctypes.cast(function, c_void_p).value or 0


def _table_of(tensor: torch.Tensor) -> c_void_p:
    return c_void_p.from_address(tensor._cdata)


class _Symbol(ctypes.Structure):
    """What `dladdr` fills in."""

    _fields_ = [("file", c_char_p), ("base", c_void_p), ("name", c_char_p), ("address", c_void_p)]


def _is_the_profiler() -> bool:
    """Profiling a step must not change what it computes."""
    if not torch._C._autograd._profiler_enabled():
        return False
    libc, frames, symbol = ctypes.CDLL(None), (c_void_p * _FRAMES)(), _Symbol()
    return any(
        libc.dladdr(c_void_p(frame), ctypes.byref(symbol)) and b"2at14RecordFunction" in (symbol.name or b"")
        for frame in frames[: libc.backtrace(frames, _FRAMES)]
    )
