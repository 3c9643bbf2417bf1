"""A tensor that asks for its values when they are first read. Its metadata, hooks and history need none.

Private APIs:
- `__torch_dispatch__`, `_make_wrapper_subclass`, `_disabled_torch_function_impl`, `OpOverload._schema`: a tensor
  without memory, whose operators come to us.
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
from collections.abc import Callable, Iterator
from typing import Any, Protocol, SupportsIndex

import torch
import torch._dynamo
from torch._C import DispatchKey, DispatchKeySet
from torch._dynamo.eval_frame import skip_code
from torch._guards import CompileContext
from torch._ops import OpOverload
from torch.utils._pytree import tree_map, tree_map_only

from lazybwd._torch.eager import addresses, thread_state
from lazybwd._torch.fx.nodes import aten
from lazybwd.core.layout import restrided
from lazybwd.core.values import Value, Values
from lazybwd.graph.specs import TensorSpec

Step = Callable[[torch.Tensor], torch.Tensor]
"""From a source's values, which it may overwrite, to those of another source."""

_ABOVE_PYTHON = DispatchKey.AutogradFunctionality, DispatchKey.ADInplaceOrView, DispatchKey.PythonTLSSnapshot
_ABOVE_THE_KERNEL = functools.reduce(DispatchKeySet.add, _ABOVE_PYTHON, DispatchKeySet(DispatchKey.Python))
_TAKE_ONLY_METADATA = {aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like}
_TAKE_ONLY_METADATA |= {aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full}
_OWN_ATTRIBUTES = ("_source", "_plain")
_LOCK = threading.Lock()
_unread: "weakref.WeakValueDictionary[int, LazyTensor]" = weakref.WeakValueDictionary()
_thread = threading.local()


class Source(Protocol):
    """The memory of a lazy tensor, and of its views."""

    def read(self) -> torch.Tensor:
        """The same tensor at every call, without a history."""

    def then(self, step: Step, *, in_place: bool) -> "Source | None":
        """The source that `step` will compute from this one. None if this one has been read."""

    def on_traced(self) -> None:
        """A compiler has guarded on the tensor's type."""


class _OnlyOnInstances:
    """The dispatcher looks for `__torch_dispatch__` on the tensor, and the compilers look on its class.

    So they compile for a plain tensor, which a lazy one becomes once their kernels take its address. Only the
    dispatcher of operators with subgraphs looks on the class too.
    """

    def __get__(self, tensor: torch.Tensor | None, _: object = None) -> Any:
        is_a_dispatcher = tensor is not None or sys._getframe(1).f_globals is vars(torch._ops)
        return _dispatch if is_a_dispatcher else torch.Tensor.__torch_dispatch__


skip_code(_OnlyOnInstances.__get__.__code__)


class _Hollow(torch.Tensor):
    """PyTorch makes a tensor without memory only of a class that shows its `__torch_dispatch__`."""

    __torch_dispatch__: Any = NotImplemented


class LazyTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    __torch_dispatch__: Any = _OnlyOnInstances()
    _source: Source | None
    _plain: torch.Tensor | None
    """Exactly one of the two is set."""

    @staticmethod
    def of(source: Source | None, spec: TensorSpec) -> "LazyTensor":
        layout, kind = (spec.size, spec.stride, spec.offset), dict[str, Any](dtype=spec.dtype, device=spec.device)
        lazy: Any = torch.Tensor._make_wrapper_subclass(_Hollow, *layout, **kind)
        lazy.__class__, lazy._source, lazy._plain = LazyTensor, source, None
        torch._C._set_throw_on_mutable_data_ptr(lazy)
        _unread[addresses.key(lazy)] = lazy
        prepare().set(lazy)
        return lazy

    @staticmethod
    def holding(values: torch.Tensor) -> "LazyTensor":
        """A lazy tensor that has been read already."""
        _take(lazy := LazyTensor.of(None, _spec(values)), values)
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


@contextlib.contextmanager
def recording() -> Iterator[None]:
    """A view, a softmax or a pointwise operator of a lazy tensor is lazy too. The other operands are copied."""
    _thread.is_recording = True
    try:
        yield
    finally:
        _thread.is_recording = False


@torch._dynamo.disable
def _dispatch(operator: OpOverload, types: object, args: Any = (), kwargs: Any = None) -> Any:
    kwargs, place = kwargs or {}, next((i for i, arg in enumerate(args) if type(arg) is LazyTensor), None)
    if operator is aten.detach.default:
        return _detached(args[0])
    if place == 0 and operator.overloadpacket in _TAKE_ONLY_METADATA:
        return operator(_meta(args[0]), *args[1:], **kwargs | {"device": kwargs.get("device") or args[0].device})
    is_recording = getattr(_thread, "is_recording", False)
    is_recorded = _is_a_copy(operator, args, kwargs) or (is_recording and _can_wait(operator))
    if place is not None and is_recorded and (recorded := _recorded(operator, args, kwargs, place)) is not None:
        return recorded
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


def _can_wait(operator: OpOverload) -> bool:
    """A saved-tensor hook may call any other operator while some are recorded."""
    is_known = operator in (aten._log_softmax.default, aten._unsafe_view.default)
    return is_known or operator.is_view or torch.Tag.pointwise in operator.tags


def _is_a_copy(operator: OpOverload, args: Values, kwargs: dict[str, Any]) -> bool:
    """DDP clones every output if it looks for unused parameters, and accelerate casts each to float32."""
    if operator not in (aten.clone.default, aten._to_copy.default):
        return False
    lazy, options = args[0], dict(kwargs)
    same = {"memory_format": torch.preserve_format, "device": lazy.device, "layout": lazy.layout}
    is_float = (options.pop("dtype", None) or lazy.dtype).is_floating_point
    return is_float and all(value in (None, False, same.get(name)) for name, value in options.items())


def _recorded(operator: OpOverload, args: Values, kwargs: dict[str, Any], place: int) -> LazyTensor | None:
    """The operator's result as a lazy tensor, if it can wait. `place` is the position of the lazy argument."""
    lazy, in_place = args[place], operator._schema.is_mutable
    if (source := lazy._source) is None or (in_place and place):
        return None
    before, kwargs = _spec(lazy), {name: value for name, value in kwargs.items() if name != "device"}
    after = _spec(operator(*tree_map_only(torch.Tensor, _meta, args), **kwargs), lazy.device)
    if operator.is_view or operator is aten._unsafe_view.default:
        return LazyTensor.of(source, after) if after.dtype == before.dtype else None
    left, right = tree_map_only(torch.Tensor, torch.clone, (args[:place], args[place + 1 :]))

    def step(values: torch.Tensor) -> torch.Tensor:
        result = operator(*left, values.as_strided(before.size, before.stride, before.offset), *right, **kwargs)
        return values if in_place else restrided(result, after.stride)

    if (following := source.then(step, in_place=in_place)) is None:
        return None
    return lazy if in_place else LazyTensor.of(following, after)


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


def _follow(lazy: LazyTensor, values: torch.Tensor) -> None:
    """Gives `lazy` the memory and the layout of `values`."""
    torch._functionalize_unsafe_set(lazy, values)
    if _spec(lazy) != _spec(values):
        with torch._C._ExcludeDispatchKeyGuard(_ABOVE_THE_KERNEL):
            torch.Tensor.set_(lazy, values.untyped_storage(), values.storage_offset(), values.shape, values.stride())  # type: ignore[call-overload]


def _plain_alias(lazy: LazyTensor) -> torch.Tensor:
    values = _values(lazy)
    with thread_state.put_aside(), torch.inference_mode(values.is_inference()):
        alias = values.detach().requires_grad_(lazy.requires_grad)
    vars(alias).update({name: value for name, value in vars(lazy).items() if name not in _OWN_ATTRIBUTES})
    return alias


def _spec(tensor: torch.Tensor, device: torch.device | None = None) -> TensorSpec:
    device = device or tensor.device
    return TensorSpec(tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), tensor.dtype, device)


def _meta(tensor: torch.Tensor) -> torch.Tensor:
    end = tensor.storage_offset() + 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
    memory = torch.empty(max(0, int(end)), dtype=tensor.dtype, device="meta")
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _detached(lazy: LazyTensor) -> LazyTensor:
    """The result must share the version counter of `lazy`, which a tensor that is made in inference mode cannot."""
    with contextlib.ExitStack() as stack:
        if lazy.is_inference() != torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(lazy.is_inference()))
        source = lazy._source
        return LazyTensor.of(source, _spec(lazy)) if source else LazyTensor.holding(_values(lazy))
