"""A tensor that asks for its values when they are first read. Its metadata, hooks and history need none.

Private APIs:
- `__torch_dispatch__`, `_make_wrapper_subclass`, `_disabled_torch_function_impl`, `OpOverload._schema`: a tensor
  without memory, whose operators come to us.
- `DisableTorchFunctionSubclass`: run a function without coming back to `__torch_function__`.
- `_higher_order_ops`, `py_impl`, `skip_code`: a rule for this class in each operator with subgraphs.
- `CompileContext`, `torch._dynamo.disable`: a compiler looks at the storage only to describe it, and traces no read.
- `_has_compatible_shallow_copy_type`: the one operator that `other.data = lazy` calls before it takes the storage.
- `_set_throw_on_mutable_data_ptr`: if a read fails, native code gets an error and not a null pointer.
- `_functionalize_unsafe_set`, `_ExcludeDispatchKeyGuard`: give the tensor its memory without autograd noticing.
"""

import contextlib
import copy
import functools
import logging
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, SupportsIndex

import torch
import torch._dynamo
from torch._C import DispatchKey, DispatchKeySet
from torch._dynamo.eval_frame import skip_code
from torch._guards import CompileContext
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from lazybwd._torch.eager import addresses, deferring, thread_state
from lazybwd._torch.eager.deferring import Compute, Operation, layout_of
from lazybwd._torch.fx.nodes import aten
from lazybwd.core.values import Value, Values
from lazybwd.graph.specs import TensorSpec

_ABOVE_PYTHON = DispatchKey.AutogradFunctionality, DispatchKey.ADInplaceOrView, DispatchKey.PythonTLSSnapshot
_ABOVE_THE_KERNEL = functools.reduce(DispatchKeySet.add, _ABOVE_PYTHON, DispatchKeySet(DispatchKey.Python))
_TAKE_ONLY_METADATA = {aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like}
_TAKE_ONLY_METADATA |= {aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full}
_OWN_ATTRIBUTES = ("_source", "_plain", "_recorder", "__torch_function__")
_NO_TORCH_FUNCTION = torch._C._disabled_torch_function_impl
_LOCK = threading.Lock()
_unread: "weakref.WeakValueDictionary[int, LazyTensor]" = weakref.WeakValueDictionary()
_thread = threading.local()


class Source(Protocol):
    """The memory of a lazy tensor, and of its views."""

    def read(self) -> torch.Tensor:
        """The same tensor at every call, without a history."""

    def then(self, compute: Compute, others: Sequence[Any], *, in_place: bool) -> "Source | None":
        """The source that `compute` will make from this one and the others. None if any has its values already."""

    def on_traced(self) -> None:
        """A compiler has guarded on the tensor's type."""


class Recorder(Protocol):
    """Is given the calls of PyTorch's functions that take a lazy tensor, above autograd."""

    def on_call(self, function: Callable[..., Any], args: Values, kwargs: dict[str, Any]) -> Any: ...


class _OnlyOnInstances:
    """The dispatcher looks for `__torch_dispatch__` on the tensor, and the compilers look on its class.

    So they compile for a plain tensor, which a lazy one becomes once their kernels take its address. Only the
    dispatcher of operators with subgraphs looks on the class too.
    """

    def __get__(self, tensor: torch.Tensor | None, _: object = None) -> Any:
        is_a_dispatcher = tensor is not None or sys._getframe(1).f_globals is vars(torch._ops)
        return _dispatch if is_a_dispatcher else torch.Tensor.__torch_dispatch__


class _OnlyForPython:
    """As `_OnlyOnInstances`, for `__torch_function__`, which each tensor has as an attribute of its own.

    Only the functions that are written in Python look on the class.
    """

    def __get__(self, tensor: torch.Tensor | None, _: object = None) -> Any:
        is_a_dispatcher = tensor is None and sys._getframe(1).f_globals is vars(torch.overrides)
        return _on_function if is_a_dispatcher else _NO_TORCH_FUNCTION


skip_code(_OnlyOnInstances.__get__.__code__)
skip_code(_OnlyForPython.__get__.__code__)


class _Hollow(torch.Tensor):
    """PyTorch makes a tensor without memory only of a class that shows its `__torch_dispatch__`."""

    __torch_dispatch__: Any = NotImplemented


class LazyTensor(torch.Tensor):
    __torch_function__: Any = _OnlyForPython()
    __torch_dispatch__: Any = _OnlyOnInstances()
    _source: Source | None
    _plain: torch.Tensor | None
    """Exactly one of the two is set."""
    _recorder: Recorder | None = None

    @staticmethod
    def of(source: Source | None, spec: TensorSpec) -> "LazyTensor":
        layout, kind = (spec.size, spec.stride, spec.offset), dict[str, Any](dtype=spec.dtype, device=spec.device)
        lazy: Any = torch.Tensor._make_wrapper_subclass(_Hollow, *layout, **kind)
        lazy.__class__, lazy._source, lazy._plain = LazyTensor, source, None
        lazy.__torch_function__ = _NO_TORCH_FUNCTION
        torch._C._set_throw_on_mutable_data_ptr(lazy)
        _unread[addresses.key(lazy)] = lazy
        prepare().set(lazy)
        return lazy

    @staticmethod
    def holding(values: torch.Tensor) -> "LazyTensor":
        """A lazy tensor that has been read already."""
        _take(lazy := LazyTensor.of(None, layout_of(values)), values)
        return lazy

    @torch._dynamo.disable
    def __repr__(self, *, tensor_contents: object = None) -> str:
        return repr(with_history(self))

    @torch._dynamo.disable
    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return _plain_alias(self).__reduce_ex__(protocol)

    @torch._dynamo.disable
    def __deepcopy__(self, memo: dict[int, object]) -> torch.Tensor:
        return copy.deepcopy(_plain_alias(self) if self.is_leaf else with_history(self), memo)

    @torch._dynamo.disable
    def as_subclass(self, cls: Any) -> Any:
        return with_history(self).as_subclass(cls)

    @property  # type: ignore[override]
    @torch._dynamo.disable
    def data(self) -> torch.Tensor:
        return super().data

    @data.setter
    @torch._dynamo.disable
    def data(self, other: torch.Tensor) -> None:
        other = _values(other) if type(other) is LazyTensor else other
        torch.Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        _take(self, other)


unrecorded = torch._C.DisableTorchFunctionSubclass
"""In this context no recorder is called, which makes it cheap to ask a lazy tensor for its history."""


def source_of(value: object) -> Any:
    """None unless the value is a lazy tensor that has not been read."""
    return value._source if type(value) is LazyTensor else None


def recorder_of(value: object) -> Any:
    return value._recorder if type(value) is LazyTensor else None


def give_a_recorder(lazy: Any, recorder: Recorder | None) -> None:
    lazy._recorder = recorder
    lazy.__torch_function__ = functools.partial(_on_function, recorder) if recorder else _NO_TORCH_FUNCTION


@torch._dynamo.disable
def _on_function(recorder: Recorder, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    if any(type_ is not LazyTensor and type_ is not torch.Tensor for type_ in types):
        args, kwargs = tree_map(plain, (args, kwargs))  # Another subclass expects to be the only one.
        return function(*args, **kwargs or {})
    with torch._C.DisableTorchFunctionSubclass():
        return recorder.on_call(function, args, kwargs or {})


@contextlib.contextmanager
def waiting(copy: Compute | None) -> Iterator[None]:
    """Unless `copy` is None, what the block computes from lazy tensors is lazy too, and copies its other operands."""
    before, _thread.copy = getattr(_thread, "copy", None), copy
    try:
        yield
    finally:
        _thread.copy = before


@torch._dynamo.disable
def _dispatch(operator: OpOverload, types: object, args: Any = (), kwargs: Any = None) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        return _run(operator, args, kwargs or {})


def _run(operator: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    if operator is aten.detach.default:
        return _detached(args[0])
    if operator.overloadpacket in _TAKE_ONLY_METADATA and type(args[0]) is LazyTensor:
        device = kwargs.get("device") or args[0].device
        return operator(deferring.on_meta(layout_of(args[0])), *args[1:], **kwargs | {"device": device})
    if (copy := getattr(_thread, "copy", None)) and (result := _put_off(operator, args, kwargs, copy)) is not None:
        return result
    given: dict[int, LazyTensor] = {}

    def unwrap(lazy: LazyTensor) -> torch.Tensor:
        given[id(_values(lazy))] = lazy
        return _values(lazy)

    args, kwargs = tree_map_only(LazyTensor, unwrap, (args, kwargs))
    result = operator(*args, **kwargs)
    if not operator._schema.is_mutable:
        return result
    for lazy in given.values():
        _follow(lazy, _values(lazy))  # As after `t_` or `resize_`.
    return tree_map(lambda value: given.get(id(value), value), result)


def _put_off(operator: OpOverload, args: Values, kwargs: dict[str, Any], copy: Compute) -> Any:
    """The operator's result as lazy tensors. None if it cannot wait."""
    operation = Operation.of(operator, args, kwargs)
    lazy = list(filter(source_of, tree_leaves((operation.args, operation.kwargs)))) if operation else []
    if not (operation and lazy) or ((operation.is_in_place or operation.is_a_view) and lazy[0] is not args[0]):
        return None
    if (layouts := operation.layouts((first := lazy[0]).device)) is None:
        return None
    if operation.is_a_view:
        are_alike = all(layout.dtype == first.dtype for layout in tree_leaves(layouts))
        return tree_map(functools.partial(LazyTensor.of, first._source), layouts) if are_alike else None
    if not (isinstance(layouts, TensorSpec) and first.numel()) or 0 in layouts.size:
        return None
    if operation.is_in_place and layouts != layout_of(first):
        return None
    compute, others = operation.later(lazy, layouts, copy), list(map(source_of, lazy[1:]))
    if (source := first._source.then(compute, others, in_place=operation.is_in_place)) is None:
        return None
    return first if operation.is_in_place else LazyTensor.of(source, layouts)


def _on_a_plain_alias(name: str) -> Callable[..., Any]:
    @torch._dynamo.disable
    def method(lazy: LazyTensor, *args: Any, **kwargs: Any) -> Any:
        alias = _plain_alias(lazy)
        result = getattr(alias, name)(*args, **kwargs)
        return lazy if result is alias else result

    return functools.wraps(getattr(torch.Tensor, name))(method)


# These refuse a tensor that has a `__torch_dispatch__`.
for _name in ("numpy", "tolist", "__dlpack__", "__format__", "apply_", "map_", "map2_"):
    setattr(LazyTensor, _name, _on_a_plain_alias(_name))


def _on_values(operator: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: operator(
        *tree_map_only(LazyTensor, _values, args), **tree_map_only(LazyTensor, _values, kwargs)
    )


# An operator with subgraphs, such as `cond`, refuses a subclass for which it has no rule.
for _operator in torch._ops._higher_order_ops.values():
    _operator.py_impl(LazyTensor)(_on_values(_operator))


@functools.cache
def prepare() -> addresses.AddressTrap:
    """Covers the two ways to the memory that bypass `__torch_dispatch__`. May raise as `AddressTrap` does."""
    trap, name, key = addresses.AddressTrap(_on_access), "aten::_has_compatible_shallow_copy_type", "PythonTLSSnapshot"
    usual = torch.library.get_kernel(name, key)

    def before_it_is_assigned(keys: Any, tensor: torch.Tensor, data: torch.Tensor) -> bool:
        if type(data) is LazyTensor:
            _values(data)
        return usual.call_boxed(keys, tensor, data)

    # The operator never reaches `__torch_dispatch__`. Only tensors that have one carry this key.
    _LIBRARY.impl(name, torch._dynamo.disable(before_it_is_assigned), key, with_keyset=True)
    return trap


_LIBRARY = torch.library.Library("aten", "IMPL")


def _on_access(key: int) -> bool:
    try:
        if source := (lazy := _unread[key])._source:
            source.on_traced() if CompileContext.try_get() else _values(lazy)
    except BaseException:  # An error cannot pass through the native caller, which raises its own.
        logging.getLogger("lazybwd").exception("Native code asked for lazy logits, and computing them failed.")
        return False
    return True


@torch._dynamo.disable
def _values(lazy: LazyTensor) -> torch.Tensor:
    """A plain tensor without a history, whose memory `lazy` has from now on."""
    if source := lazy._source:
        values = source.read()
        with _LOCK, thread_state.put_aside():
            if lazy._plain is None:
                _take(lazy, values.as_strided(lazy.shape, lazy.stride(), lazy.storage_offset()))
    assert lazy._plain is not None
    return lazy._plain


def with_history(lazy: LazyTensor) -> torch.Tensor:
    """A plain view, through which gradients reach `lazy`."""
    return aten.alias.default(lazy)


def plain(value: Value) -> Value:
    return with_history(value) if type(value) is LazyTensor else value


def _take(lazy: LazyTensor, values: torch.Tensor) -> None:
    """Marks `lazy` as read. It gets its own alias of `values`, because an operator may change that alias's layout."""
    prepare().release(lazy)
    _follow(lazy, values)
    with torch.inference_mode(values.is_inference()):
        lazy._plain, lazy._source = values.detach(), None
    give_a_recorder(lazy, None)


def _follow(lazy: LazyTensor, values: torch.Tensor) -> None:
    """Gives `lazy` the memory and the layout of `values`."""
    torch._functionalize_unsafe_set(lazy, values)
    if layout_of(lazy) != layout_of(values):
        with torch._C._ExcludeDispatchKeyGuard(_ABOVE_THE_KERNEL):
            torch.Tensor.set_(lazy, values.untyped_storage(), values.storage_offset(), values.shape, values.stride())  # type: ignore[call-overload]


def _plain_alias(lazy: LazyTensor) -> torch.Tensor:
    values = _values(lazy)
    with thread_state.put_aside(), torch.inference_mode(values.is_inference()):
        alias = values.detach().requires_grad_(lazy.requires_grad)
    vars(alias).update({name: value for name, value in vars(lazy).items() if name not in _OWN_ATTRIBUTES})
    return alias


def _detached(lazy: LazyTensor) -> LazyTensor:
    """The result must share the version counter of `lazy`, which a tensor that is made in inference mode cannot."""
    with contextlib.ExitStack() as stack:
        if lazy.is_inference() != torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(lazy.is_inference()))
        source = lazy._source
        return LazyTensor.of(source, layout_of(lazy)) if source else LazyTensor.holding(_values(lazy))
