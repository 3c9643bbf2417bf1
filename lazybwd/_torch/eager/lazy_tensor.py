"""A tensor that asks for its values when they are first read. Its metadata, hooks and history need none.

Private APIs:
- `__torch_dispatch__`, `_make_wrapper_subclass`: a tensor without memory, whose operators come to us.
- `__tensor_flatten__`, `__tensor_unflatten__`: how Dynamo and AOTAutograd take it apart.
- `_set_throw_on_mutable_data_ptr`: native code that bypasses the dispatcher gets an error, not a null pointer.
- `_functionalize_unsafe_set`, `_ExcludeDispatchKeyGuard`: give it its memory without autograd noticing.
"""

import contextlib
import copy
import functools
import threading
from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch._dynamo
from torch._C import DispatchKey, DispatchKeySet
from torch._subclasses.fake_tensor import is_fake
from torch.utils._pytree import tree_map

from lazybwd._torch.eager import thread_state
from lazybwd._torch.fx.shapes import TensorSpec

aten = torch.ops.aten

_ABOVE_THE_KERNEL = functools.reduce(
    DispatchKeySet.add,
    (DispatchKey.AutogradFunctionality, DispatchKey.ADInplaceOrView, DispatchKey.PythonTLSSnapshot),
    DispatchKeySet(DispatchKey.Python),
)
_OWN_ATTRIBUTES = ("_source", "_plain")
_LOCK = threading.Lock()


class Source(Protocol):
    @property
    def values(self) -> torch.Tensor | None:
        """What `read` will give, if that exists already. Looking at it is no read."""

    def read(self) -> torch.Tensor:
        """The same tensor at every call, without a history."""

    def unread_copy(self) -> "Source | None":
        """The source of a clone, unless it has been read."""


class LazyTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _source: Source | None
    _plain: torch.Tensor | None

    @staticmethod
    def of(source: Source, spec: TensorSpec) -> "LazyTensor":
        """If the values exist already, it has their memory, so that even native code can read it."""
        lazy = _new(spec.size, spec.stride, spec.offset, spec.dtype, spec.device)
        lazy._source, lazy._plain = source, None
        if (values := source.values) is not None:
            _follow(lazy, values)
        else:  # An error with a message of ours would stop the profiler too, which only looks at the address.
            torch._C._set_throw_on_mutable_data_ptr(lazy)
        return lazy

    @property
    @torch._dynamo.disable
    def lazybwd_values(self) -> torch.Tensor:
        """A plain tensor without a history, whose memory this one has from now on."""
        if (source := self._source) is not None:
            values = source.read()
            with _LOCK, thread_state.put_aside():
                if self._source is not None:
                    self._plain = _alias(values)
                    _follow(self, self._plain)
                    self._source = None
        assert self._plain is not None
        return self._plain

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["lazybwd_values"], None

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, torch.Tensor], _: None, size: Any, stride: Any) -> "LazyTensor":
        return _around(parts["lazybwd_values"], size, stride)

    def __coerce_same_metadata_as_tangent__(self, _: Any, expected: type | None = None) -> torch.Tensor | None:
        return self.lazybwd_values if expected is torch.Tensor else None

    @classmethod
    @torch._dynamo.disable
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if operator is aten.detach.default:
            return _detached(args[0])
        if operator is aten.clone.default and (clone := _unread_clone(args[0], **kwargs)) is not None:
            return clone
        given: dict[int, LazyTensor] = {}

        def unwrap(value: Any) -> Any:
            if not isinstance(value, LazyTensor):
                return value
            given[id(value.lazybwd_values)] = value
            return value.lazybwd_values

        result = operator(*tree_map(unwrap, args), **tree_map(unwrap, kwargs))
        if not operator._schema.is_mutable:
            return result
        for lazy in given.values():
            _follow(lazy, lazy.lazybwd_values)  # As after `t_` or `resize_`.
        return tree_map(lambda value: given.get(id(value), value), result)

    @torch._dynamo.disable
    def __repr__(self, *, tensor_contents: Any = None) -> str:
        return repr(self.lazybwd_values if is_fake(self) else with_history(self))

    @torch._dynamo.disable
    def __reduce_ex__(self, protocol: Any) -> Any:
        return _twin(self).__reduce_ex__(protocol)

    @torch._dynamo.disable
    def __deepcopy__(self, memo: Any) -> Any:
        return copy.deepcopy(_twin(self) if self.is_leaf else with_history(self), memo)

    @property  # type: ignore[override]
    def data(self) -> torch.Tensor:
        return super().data

    @data.setter
    def data(self, other: torch.Tensor) -> None:
        self._source, self._plain = None, _alias(other.lazybwd_values if type(other) is LazyTensor else other)
        _follow(self, self._plain)


def _on_a_plain_twin(name: str) -> Callable[..., Any]:
    @torch._dynamo.disable
    def method(lazy: LazyTensor, *args: Any, **kwargs: Any) -> Any:
        twin = _twin(lazy)
        result = getattr(twin, name)(*args, **kwargs)
        return lazy if result is twin else result

    return functools.wraps(getattr(torch.Tensor, name))(method)


# These reach the memory without an operator. NumPy's and CUDA's array interfaces call them.
for _name in (
    *("numpy", "tolist", "data_ptr", "const_data_ptr", "untyped_storage", "__dlpack__", "__format__"),
    *("apply_", "map_", "map2_", "share_memory_", "is_shared"),
):
    if hasattr(torch.Tensor, _name):
        setattr(LazyTensor, _name, _on_a_plain_twin(_name))


def with_history(lazy: LazyTensor) -> torch.Tensor:
    """A plain view of it, through which gradients reach it."""
    return aten.alias.default(lazy)


def plain(value: Any) -> Any:
    return with_history(value) if type(value) is LazyTensor else value


def _storage(tensor: torch.Tensor) -> torch.UntypedStorage:
    return torch.Tensor.untyped_storage(tensor)


def _new(size: Any, stride: Any, offset: Any, dtype: torch.dtype, device: torch.device, **more: Any) -> LazyTensor:
    return torch.Tensor._make_wrapper_subclass(LazyTensor, size, stride, offset, dtype=dtype, device=device, **more)  # type: ignore[return-value]


def _around(values: torch.Tensor, size: Any, stride: Any) -> LazyTensor:
    lazy = _new(size, stride, values.storage_offset(), values.dtype, values.device, requires_grad=values.requires_grad)
    lazy._source, lazy._plain = None, values
    _follow(lazy, values)
    return lazy


def _alias(values: torch.Tensor) -> torch.Tensor:
    with torch.inference_mode(values.is_inference()):
        return values.detach()


def _follow(lazy: LazyTensor, values: torch.Tensor) -> None:
    """Gives it the memory and the layout of `values`. While a compiler traces, there is no memory."""
    if type(values) is not torch.Tensor or is_fake(values):
        return
    torch._functionalize_unsafe_set(lazy, values)
    if _spec(lazy) != _spec(values):
        with torch._C._ExcludeDispatchKeyGuard(_ABOVE_THE_KERNEL):
            torch.Tensor.set_(lazy, _storage(values), values.storage_offset(), values.shape, values.stride())  # type: ignore[call-overload]


def _twin(lazy: LazyTensor) -> torch.Tensor:
    values = lazy.lazybwd_values
    if type(values) is not torch.Tensor:
        return values
    with thread_state.put_aside(), torch.inference_mode(values.is_inference()):
        twin = values.detach().requires_grad_(lazy.requires_grad)
    vars(twin).update({name: value for name, value in vars(lazy).items() if name not in _OWN_ATTRIBUTES})
    return twin


def _spec(lazy: torch.Tensor) -> TensorSpec:
    return TensorSpec(tuple(lazy.shape), lazy.stride(), lazy.storage_offset(), lazy.dtype, lazy.device)


def _detached(lazy: LazyTensor) -> LazyTensor:
    """It must share the version counter of `lazy`, which a tensor that is made in inference mode cannot."""
    with contextlib.ExitStack() as stack:
        if lazy.is_inference() != torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(lazy.is_inference()))
        if (source := lazy._source) is not None:
            return LazyTensor.of(source, _spec(lazy))
        return _around(lazy.lazybwd_values.detach(), lazy.shape, lazy.stride())


def _unread_clone(lazy: LazyTensor, memory_format: Any = None) -> LazyTensor | None:
    """DDP clones every output if it looks for unused parameters."""
    if (source := lazy._source) is None or memory_format not in (None, torch.preserve_format):
        return None
    spec = _spec(lazy)
    copied = source.unread_copy() if spec.dense_order() is not None and not spec.offset else None
    return None if copied is None else LazyTensor.of(copied, spec)
