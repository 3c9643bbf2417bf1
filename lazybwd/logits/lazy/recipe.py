"""What lazy logits are computed from. They own their operands, so no write reaches those and no read is refused."""

import ctypes
import mmap
import threading
import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from lazybwd._torch.eager import thread_state
from lazybwd._torch.eager.lazy_tensor import Step

_ALWAYS_FRESH = 32 * 1024 * 1024
"""glibc asks the kernel anew for every block of this size."""


def copy_of(weight: Tensor) -> Tensor:
    """On Linux this asks for huge pages, as NumPy does. Faulting small pages in takes four times as long as copying."""
    copy = torch.empty_like(weight)
    if copy.is_cpu and copy.nbytes >= _ALWAYS_FRESH and hasattr(mmap, "MADV_HUGEPAGE"):
        start = ctypes.c_void_p(copy.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(copy.nbytes), mmap.MADV_HUGEPAGE)
    return copy.copy_(weight)


class Original(NamedTuple):
    """Where the weight lay when it was copied. This keeps no memory alive."""

    storage: "weakref.ref[torch.UntypedStorage]"
    nbytes: int
    offset: int
    stride: tuple[int, ...]

    @staticmethod
    def of(weight: Tensor) -> "Original":
        storage = weight.untyped_storage()
        return Original(weakref.ref(storage), storage.nbytes(), int(weight.storage_offset()), weight.stride())

    def in_place_of(self, copy: Tensor) -> Tensor:
        """The weight itself if it still equals its copy, and otherwise the copy. FSDP frees a weight by resizing it."""
        storage = self.storage()
        if storage is None or storage.nbytes() != self.nbytes:
            return copy
        weight = copy.new_empty(0).set_(storage, self.offset, copy.shape, self.stride)
        return weight if torch.equal(weight, copy) else copy


class Factors(NamedTuple):
    """A linear layer's operands, as eager's matmul takes them."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None

    def product(self) -> Tensor:
        rows = self.hidden.reshape(-1, self.hidden.shape[-1])
        values = torch.nn.functional.linear(rows, self.weight, None if self.bias is None else self.bias.reshape(-1))
        return values.view(*self.hidden.shape[:-1], -1)


class Recipe(NamedTuple):
    factors: Factors
    original: Original | None
    steps: tuple[Step, ...] = ()

    def compute(self) -> Tensor:
        values = self.factors.product()
        for step in self.steps:
            values = step(values)
        return values

    def with_weight(self, weight: Tensor) -> "Recipe":
        return self._replace(factors=self.factors._replace(weight=weight))


class Listener:
    """Tells a layer what becomes of one forward's logits. Their clones and casts share the listener."""

    def __init__(self, on_read: Callable[[bool], None], on_traced: Callable[[], None]) -> None:
        self._on_read, self.on_traced, self._is_unread = on_read, on_traced, True

    def on_read(self) -> None:
        is_first, self._is_unread = self._is_unread, False
        self._on_read(is_first)


class Pending:
    """A lazy tensor's `Source`. It holds its recipe until it is read, and then only its values."""

    def __init__(self, recipe: Recipe, listener: Listener) -> None:
        self._content: Recipe | Tensor = recipe
        self._listener, self._device, self._lock = listener, recipe.factors.hidden.device, threading.RLock()

    def on_traced(self) -> None:
        self._listener.on_traced()

    def then(self, step: Step, *, in_place: bool) -> "Pending | None":
        with self._lock:
            if not isinstance(self._content, Recipe):
                return None
            recipe = self._content._replace(steps=(*self._content.steps, step))
            if not in_place:
                return Pending(recipe, self._listener)
            self._content = recipe
            return self

    def read(self) -> Tensor:
        with self._lock:
            if isinstance(self._content, Recipe):
                with thread_state.as_at_the_top():
                    self._wait_for_the_device()
                    self._content = self._compute()
                    self._wait_for_the_device()
                self._listener.on_read()
            return self._content

    def _compute(self) -> Tensor:
        """The copy of an unchanged weight is freed first, so that a read holds no more than stock does."""
        assert isinstance(self._content, Recipe)
        if original := self._content.original:
            self._content = self._content.with_weight(original.in_place_of(self._content.factors.weight))
        try:
            return self._content.compute()
        except BaseException:  # As when memory has run out. The next read may come after a write to the weight.
            self._content = self._content.with_weight(self._content.factors.weight.clone())
            raise

    def _wait_for_the_device(self) -> None:
        """The forward, a write to the weight and each reader may all have streams of their own."""
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)
