"""Calls back just before native code takes a tensor's address, which it may do without any operator.

Every accessor of the address, typed or not and constant or not, first asks the virtual `has_storage`. So a tensor that
waits for its values points to a copy of its C++ class's method table, in which that one entry is ours. No other tensor
is affected. The storage's own callback, `set_materializer`, is not in torch 2.11 and misses typed and constant access.

Private APIs:
- `Tensor._cdata`, and the exported symbols of `c10::TensorImpl`, laid out as the Itanium C++ ABI says.
- `_profiler_enabled`, `at::RecordFunction`: the profiler asks too, only to log the address.
"""

import ctypes
from collections.abc import Callable

import torch

_TABLE, _HAS_STORAGE = "_ZTVN3c1010TensorImplE", "_ZNK3c1010TensorImpl11has_storageEv"
_HEADER, _ENTRIES = 2, 96
"""A table begins with an offset and a type, and an object points past those. This one has about 45 entries."""
_FRAMES = 24


class AddressTrap:
    """Raises OSError or AttributeError on a platform where PyTorch is not laid out like this."""

    def __init__(self, on_access: Callable[[int], bool]) -> None:
        """`on_access` is given a tensor's `key`. If it returns False, PyTorch raises an error in the caller."""
        library = ctypes.CDLL(torch._C.__file__)
        table, entry = (ctypes.cast(getattr(library, name), ctypes.c_void_p).value for name in (_TABLE, _HAS_STORAGE))
        entries = list((ctypes.c_void_p * _ENTRIES).from_address(table or 0))
        callback = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p)(lambda key: _is_the_profiler() or on_access(key))
        entries[entries.index(entry)] = ctypes.cast(callback, ctypes.c_void_p).value
        copy = (ctypes.c_void_p * _ENTRIES)(*entries)
        for each in (copy, callback):  # A tensor may be destroyed after this module, and finds its destructor there.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(each))
        header = _HEADER * ctypes.sizeof(ctypes.c_void_p)
        self._pytorchs, self._ours = (table or 0) + header, ctypes.addressof(copy) + header
        sample = torch.empty(0, device="cpu")
        if _table_of(sample).value != self._pytorchs:
            raise OSError("a tensor does not begin with its method table")

    def set(self, tensor: torch.Tensor) -> None:
        _table_of(tensor).value = self._ours

    def release(self, tensor: torch.Tensor) -> None:
        _table_of(tensor).value = self._pytorchs


def key(tensor: torch.Tensor) -> int:
    return tensor._cdata


def _table_of(tensor: torch.Tensor) -> ctypes.c_void_p:
    return ctypes.c_void_p.from_address(tensor._cdata)


class _Symbol(ctypes.Structure):
    """What `dladdr` fills in."""

    _fields_ = [
        ("file", ctypes.c_char_p),
        ("base", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
    ]


def _is_the_profiler() -> bool:
    """Profiling a step must not change what it computes."""
    if not torch._C._autograd._profiler_enabled():
        return False
    libc, frames, symbol = ctypes.CDLL(None), (ctypes.c_void_p * _FRAMES)(), _Symbol()
    return any(
        libc.dladdr(ctypes.c_void_p(frame), ctypes.byref(symbol)) and b"2at14RecordFunction" in (symbol.name or b"")
        for frame in frames[: libc.backtrace(frames, _FRAMES)]
    )
