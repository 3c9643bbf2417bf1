"""A tensor that asks for its values when they are first read. Its metadata, hooks and history need none.

Private APIs:
- `__torch_dispatch__`, `_make_wrapper_subclass`: a tensor without memory, whose operators come to us.
- `__tensor_flatten__`, `__tensor_unflatten__`, `sys._getframe`: what Dynamo asks of a subclass.
- `_higher_order_ops`, `py_impl`: a rule for this class in each operator with subgraphs.
- `_set_throw_on_mutable_data_ptr`: native code that bypasses the dispatcher gets an error, not a null pointer.
- `_functionalize_unsafe_set`, `_ExcludeDispatchKeyGuard`: give it its memory without autograd noticing.
"""

import contextlib
import copy
import dataclasses
import functools
import sys
import threading
from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch._dynamo
from torch._C import DispatchKey, DispatchKeySet
from torch.utils._pytree import tree_map, tree_map_only

from lazybwd._torch.eager import compiling, thread_state
from lazybwd._torch.fx.shapes import TensorSpec

aten = torch.ops.aten

_ABOVE_THE_KERNEL = functools.reduce(
    DispatchKeySet.add,
    (DispatchKey.AutogradFunctionality, DispatchKey.ADInplaceOrView, DispatchKey.PythonTLSSnapshot),
    DispatchKeySet(DispatchKey.Python),
)
_TAKE_ONLY_METADATA = {aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like}
_TAKE_ONLY_METADATA |= {aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full}
_COPIES = (aten.clone.default, aten._to_copy.default)
_OWN_ATTRIBUTES = ("_source", "_plain")
_LOCK = threading.Lock()


class Source(Protocol):
    @property
    def values(self) -> torch.Tensor | None:
        """What `read` will give, if that exists already. Looking at it is no read."""

    def read(self) -> torch.Tensor:
        """The same tensor at every call, without a history."""

    def unread_copy(self, dtype: torch.dtype) -> "Source | None":
        """The source of a clone or of a cast, unless it has been read."""


class LazyTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _source: Source
    """It lives for as long as this does, or a view of this."""
    _plain: torch.Tensor | None
    _nothing = torch.empty(0, dtype=torch.uint8, device="cpu")

    @staticmethod
    def of(source: Source, spec: TensorSpec) -> "LazyTensor":
        """If the values exist already, it has their memory, so that even native code can read it."""
        layout, kind = (spec.size, spec.stride, spec.offset), dict[str, Any](dtype=spec.dtype, device=spec.device)
        lazy: Any = torch.Tensor._make_wrapper_subclass(LazyTensor, *layout, **kind)
        lazy._source, lazy._plain = source, None
        if (values := source.values) is not None:
            _follow(lazy, values)
        else:  # An error with a message of ours would stop the profiler too, which only looks at the address.
            torch._C._set_throw_on_mutable_data_ptr(lazy)
        return lazy

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        """Dynamo takes no subclass without this, and its guards call it before every run of a compiled function.

        So it reads the tensor, which then has its own memory, and is compiled for as a plain one: see `announcements`.
        Only a graph of lazybwd's needs no such read, because it reads its own inputs when it runs.
        """
        if compiling.is_dynamo_for_us(sys._getframe(1)):
            return ["_nothing"], None
        _values(self)
        return ["_plain"], None

    @staticmethod
    def __tensor_unflatten__(*_: Any) -> "LazyTensor":
        raise NotImplementedError("A LazyTensor is traced as a plain tensor.")

    @classmethod
    @torch._dynamo.disable
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if operator is aten.detach.default:
            return _detached(args[0])
        if operator in _COPIES and (copied := _unread_copy(args[0], **kwargs)) is not None:
            return copied
        if operator.overloadpacket in _TAKE_ONLY_METADATA and type(like := args[0]) is LazyTensor:
            hollow = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="meta")
            return operator(hollow, *args[1:], **kwargs | {"device": kwargs.get("device") or like.device})
        given: dict[int, LazyTensor] = {}

        def unwrap(value: Any) -> Any:
            if not isinstance(value, LazyTensor):
                return value
            given[id(_values(value))] = value
            return _values(value)

        result = operator(*tree_map(unwrap, args), **tree_map(unwrap, kwargs))
        if not operator._schema.is_mutable:
            return result
        for lazy in given.values():
            _follow(lazy, _values(lazy))  # As after `t_` or `resize_`.
        return tree_map(lambda value: given.get(id(value), value), result)

    @torch._dynamo.disable
    def __repr__(self, *, tensor_contents: Any = None) -> str:
        return repr(with_history(self))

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
        _take(self, _values(other) if type(other) is LazyTensor else other)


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


def _on_values(operator: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: operator(
        *tree_map_only(LazyTensor, _values, args), **tree_map_only(LazyTensor, _values, kwargs)
    )


# An operator with subgraphs, such as `cond`, refuses a subclass for which it has no rule.
for _operator in torch._ops._higher_order_ops.values():
    _operator.py_impl(LazyTensor)(_on_values(_operator))


@torch._dynamo.disable
def _values(lazy: LazyTensor) -> torch.Tensor:
    """A plain tensor without a history, whose memory `lazy` has from now on."""
    if lazy._plain is None:
        values = lazy._source.read()
        with _LOCK, thread_state.put_aside():
            if lazy._plain is None:
                _take(lazy, values)
    assert lazy._plain is not None
    return lazy._plain


def with_history(lazy: LazyTensor) -> torch.Tensor:
    """A plain view of it, through which gradients reach it."""
    return aten.alias.default(lazy)


def plain(value: Any) -> Any:
    return with_history(value) if type(value) is LazyTensor else value


def _storage(tensor: torch.Tensor) -> torch.UntypedStorage:
    return torch.Tensor.untyped_storage(tensor)


def _take(lazy: LazyTensor, values: torch.Tensor) -> None:
    """Each wrapper has an alias of its own, whose layout an operator may change."""
    _follow(lazy, values)
    with torch.inference_mode(values.is_inference()):
        lazy._plain = values.detach()


def _follow(lazy: LazyTensor, values: torch.Tensor) -> None:
    """Gives it the memory and the layout of `values`."""
    torch._functionalize_unsafe_set(lazy, values)
    if _spec(lazy) != _spec(values):
        with torch._C._ExcludeDispatchKeyGuard(_ABOVE_THE_KERNEL):
            torch.Tensor.set_(lazy, _storage(values), values.storage_offset(), values.shape, values.stride())  # type: ignore[call-overload]


def _twin(lazy: LazyTensor) -> torch.Tensor:
    values = _values(lazy)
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
        detached = LazyTensor.of(lazy._source, _spec(lazy))
        if lazy._plain is not None:
            _take(detached, lazy._plain)
        return detached


def _unread_copy(lazy: LazyTensor, dtype: torch.dtype | None = None, **others: Any) -> LazyTensor | None:
    """DDP clones every output if it looks for unused parameters, and accelerate casts each to float32."""
    same = {"memory_format": torch.preserve_format, "device": lazy.device, "layout": lazy.layout}
    if lazy._plain is not None or any(value not in (None, False, same.get(name)) for name, value in others.items()):
        return None
    spec = dataclasses.replace(_spec(lazy), dtype=dtype or lazy.dtype)
    if spec.dtype != lazy.dtype and not (spec.dtype.is_floating_point and lazy.dtype.is_floating_point):
        return None
    copied = lazy._source.unread_copy(spec.dtype) if spec.dense_order() is not None and not spec.offset else None
    return None if copied is None else LazyTensor.of(copied, spec)
