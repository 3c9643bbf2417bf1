"""Tangents that are more than a strided block of memory: a subclass or a vmapped batch, and the tensors inside.

Private APIs:
- `_dispatch_keys`: one cheap call that tells an ordinary tensor from a negative view, a sparse or a vmapped one.
- `torch._C._functorch`, `_is_zerotensor`, `AsyncCollectiveTensor`: what else a tensor may be.
- `is_traceable_wrapper_subclass`, `__tensor_flatten__`, `__tensor_unflatten__`, `__coerce_same_metadata_as_tangent__`:
  the wrapper subclass protocol.
- `SubclassCreationMeta`, `PlainTensorMeta.unwrapped_idx`: AOTAutograd's record of what it traced.
- `torch._C._functorch`, `_add_batch_dim`, `_remove_batch_dim`: unwrap and rewrap, for the legacy vmap too.
- `temporarily_clear_interpreter_stack`, `_ExcludeDispatchKeyGuard` on `VmapMode`: run outside every transform.
"""

import contextlib
import sys
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch
from torch._C import DispatchKey, _functorch
from torch._functorch._aot_autograd.schemas import SubclassCreationMeta
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from lazybwd._torch.eager import lazy_tensor
from lazybwd.core.values import Gradients, Value, Values

is_wrapper: Callable[[object], bool] = is_traceable_wrapper_subclass
_keys = torch._C._dispatch_keys
_ordinary_keys: set[int] = set()
outside_transforms = temporarily_clear_interpreter_stack
_LEGACY_MODE = torch._C.DispatchKeySet(torch._C._parse_dispatch_key("VmapMode"))  # type: ignore[arg-type]
"""While this key is on, random operators raise. Unlike the level, it follows a backward to the device's thread."""


@dataclass(frozen=True)
class Batched:
    size: int
    plain: bool = True

    def __str__(self) -> str:
        return f"vmapped over {self.size}"


@dataclass(frozen=True)
class Wrapper:
    type: type
    metadata: str
    parts: tuple[tuple[str, Hashable], ...]

    def __str__(self) -> str:
        return f"{self.type.__name__} {self.metadata}"


PLAIN = "a plain tensor"
UNTRACEABLE = "a tensor that cannot be traced"


def is_traceable(type_: Hashable) -> bool:
    return type_.plain if isinstance(type_, Batched) else type_ != UNTRACEABLE


def is_described_by_strides(example: torch.Tensor) -> bool:
    """`is_ordinary`, for a tensor that may be fake."""
    return example.layout is torch.strided and not (is_wrapper(example) or example.is_neg() or example.is_conj())


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether sizes and strides say all there is to say about how to read the tensor."""
    keys = _keys(tensor).raw_repr()
    if keys in _ordinary_keys:
        return True
    ordinary = (
        tensor.layout is torch.strided
        and not (tensor.is_neg() or tensor.is_conj() or tensor.is_nested or tensor._is_zerotensor())
        and not _is_transformed(tensor)
        and not _keys(tensor).has(DispatchKey.Python)
    )
    if ordinary:
        _ordinary_keys.add(keys)
    return ordinary


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a variant takes the tensor as it is."""
    return type(tensor) is torch.Tensor and (_keys(tensor).raw_repr() in _ordinary_keys or is_ordinary(tensor))


def _is_transformed(tensor: torch.Tensor) -> bool:
    return _functorch.is_legacy_batchedtensor(tensor) or _functorch.is_functorch_wrapped_tensor(tensor)


def simplify(tensor: torch.Tensor) -> torch.Tensor:
    """The same values, without whatever a conversion can remove."""
    tensor = lazy_tensor.plain(tensor)
    collectives = sys.modules.get("torch.distributed._functional_collectives")
    if collectives and isinstance(tensor, collectives.AsyncCollectiveTensor):
        tensor = tensor.trigger_wait()
    if _keys(tensor).has(DispatchKey.Python) or _is_transformed(tensor) or tensor.is_nested:
        return tensor
    if type(tensor) is not torch.Tensor:
        tensor = tensor.as_subclass(torch.Tensor)
    if tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    if tensor._is_zerotensor():
        tensor = torch.zeros_like(tensor)
    return tensor.resolve_conj().resolve_neg()


def _describe(metadata: object) -> str:
    """The part of a subclass's metadata that changes the traced graph: neither strides nor `requires_grad`."""
    if isinstance(metadata, dict):
        return repr({key: value for key, value in metadata.items() if key != "requires_grad"})
    if isinstance(metadata, tuple) and metadata:
        placements = getattr(metadata[0], "placements", metadata[0])
        if isinstance(placements, tuple) and placements and hasattr(placements[0], "is_replicate"):
            return repr(placements)
    return "" if metadata is None else repr(metadata)


def _is_cache(attribute: str) -> bool:
    """A jagged tensor caches its sequence lengths in these attributes, but only once it has been asked for them."""
    return attribute.endswith("_seqlen_tensor")


def tangent_type(tensor: Value) -> Hashable:
    """What a plan must be traced for to take the tensor: PLAIN, a `Wrapper` or UNTRACEABLE."""
    if not isinstance(tensor, torch.Tensor) or is_ordinary(tensor):
        return PLAIN
    if is_wrapper(tensor):
        names, metadata = tensor.__tensor_flatten__()  # type: ignore[attr-defined]
        parts = tuple((name, tangent_type(_part(tensor, name))) for name in names if not _is_cache(name))
        if all(type_ != UNTRACEABLE for _, type_ in parts):
            return Wrapper(type(tensor), _describe(metadata), parts)
    return UNTRACEABLE


def traced_type(traced: object) -> Hashable:
    """`tangent_type` for one entry of AOTAutograd's `subclass_tangent_meta`."""
    if not isinstance(traced, SubclassCreationMeta):
        return PLAIN
    parts = tuple((name, traced_type(part)) for name, part in traced.attrs.items() if not _is_cache(name))
    return Wrapper(traced.original_subclass_type, _describe(traced.meta), parts)  # type: ignore[arg-type]


def _part(tensor: Value, name: str) -> Value:
    part = getattr(tensor, name, None)
    return simplify(part) if isinstance(part, torch.Tensor) else part


def flatten(tensor: Value, traced: object) -> list[Value]:
    """What the backward graph takes for this tangent. Parts that it lacks are None, as are all those of None."""
    if not isinstance(traced, SubclassCreationMeta):
        return [tensor]
    return [leaf for name, part in traced.attrs.items() for leaf in flatten(_part(tensor, name), part)]


def coerce(tensor: Value, traced: Any) -> torch.Tensor | None:
    """The tangent as the subclass that was traced, if its class knows how, as stock asks of it."""
    if not hasattr(tensor, "__coerce_same_metadata_as_tangent__"):
        return None
    wrapped = isinstance(traced, SubclassCreationMeta)
    metadata, expected = (traced.meta, traced.original_subclass_type) if wrapped else (None, torch.Tensor)
    return tensor.__coerce_same_metadata_as_tangent__(metadata, *([] if type(tensor) is expected else [expected]))


def flat_range(traced: Any) -> range:
    """Which of a flat graph's inputs or outputs make up the tensor that `traced` describes."""
    if isinstance(traced, SubclassCreationMeta):
        return range(traced.flat_tensor_start_idx, traced.flat_tensor_start_idx + traced.arg_count)
    return range(traced.unwrapped_idx, traced.unwrapped_idx + 1)


def unflatten(flat: Values, traced: object) -> Value:
    first = flat[flat_range(traced)[0]]
    if first is None or not isinstance(traced, SubclassCreationMeta):
        return first
    return traced.creation_fn(flat, is_runtime=True)


def plain_parts(values: Values) -> Iterator[torch.Tensor]:
    for value in values:
        if is_wrapper(value):
            yield from plain_parts([getattr(value, name) for name in value.__tensor_flatten__()[0]])
        elif isinstance(value, torch.Tensor) and is_ordinary(value):
            yield value


def _is_differentiable(value: Value) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def is_structure(part: Value) -> bool:
    """Whether this part of a subclass holds no values, as jagged offsets and meshes do not."""
    return not (_is_differentiable(part) and part.numel())


def differentiable_parts(tensor: Value) -> list[torch.Tensor]:
    if not is_wrapper(tensor):
        return [tensor] if _is_differentiable(tensor) else []
    return [leaf for name in tensor.__tensor_flatten__()[0] for leaf in differentiable_parts(getattr(tensor, name))]


def map_differentiable(fn: Callable[[torch.Tensor], torch.Tensor], tensor: Value) -> Value:
    if not is_wrapper(tensor):
        return fn(tensor) if _is_differentiable(tensor) else tensor
    names, metadata = tensor.__tensor_flatten__()
    parts = {n: getattr(tensor, n) if _is_cache(n) else map_differentiable(fn, getattr(tensor, n)) for n in names}
    if all(part is getattr(tensor, name) for name, part in parts.items()):
        return tensor
    return type(tensor).__tensor_unflatten__(parts, metadata, tensor.shape, tensor.stride())


@contextlib.contextmanager
def outside_either_vmap() -> Iterator[None]:
    with torch._C._ExcludeDispatchKeyGuard(_LEGACY_MODE), outside_transforms():
        yield


class Batch:
    """The one vmap that a backward runs under: `torch.vmap`, or the older one behind `is_grads_batched`."""

    def __init__(self, legacy: bool, level: int, size: int) -> None:
        self._legacy, self._level, self.size = legacy, level, size

    @staticmethod
    def of(tangents: Gradients) -> "Batch | None":
        for tangent in tangents:
            if tangent is None:
                continue
            if _is_legacy(tangent):
                # The level is counted per thread, and a device's backward has its own thread. So ask the tangents.
                rows = [torch._remove_batch_dim(other, 1, 1, 0) for other in tangents if _is_legacy(other)]
                return None if any(map(_is_legacy, rows)) else Batch(True, 1, rows[0].shape[0])
            if _functorch.is_batchedtensor(tangent) and len(_functorch.get_interpreter_stack() or ()) == 1:
                size = _functorch.get_unwrapped(tangent).shape[_functorch.maybe_get_bdim(tangent)]
                return Batch(False, _functorch.maybe_get_level(tangent), size)
        return None

    def unwrap(self, tensor: torch.Tensor) -> torch.Tensor:
        remove = torch._remove_batch_dim if self._legacy else _functorch._remove_batch_dim
        return remove(tensor, self._level, self.size, 0)

    def wrap(self, tensor: torch.Tensor) -> torch.Tensor:
        return (torch._add_batch_dim if self._legacy else _functorch._add_batch_dim)(tensor, 0, self._level)

    def suspended(self) -> contextlib.AbstractContextManager[object]:
        return torch._C._ExcludeDispatchKeyGuard(_LEGACY_MODE) if self._legacy else outside_transforms()


def _is_legacy(tensor: torch.Tensor | None) -> TypeGuard[torch.Tensor]:
    return tensor is not None and _functorch.is_legacy_batchedtensor(tensor)
