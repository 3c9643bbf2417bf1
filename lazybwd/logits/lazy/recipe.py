"""What lazy logits are computed from. They own their operands, so no write reaches those and no read is refused."""

import ctypes
import mmap
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from lazybwd._torch.eager import thread_state
from lazybwd._torch.eager.deferring import Compute

_ALWAYS_FRESH = 32 * 1024 * 1024
"""glibc asks the kernel anew for every block of this size."""
_LOCK = threading.RLock()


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

    @property
    def rows(self) -> int:
        return self.hidden.shape[:-1].numel()

    def product(self) -> Tensor:
        rows = self.hidden.reshape(-1, self.hidden.shape[-1])
        values = torch.nn.functional.linear(rows, self.weight, None if self.bias is None else self.bias.reshape(-1))
        return values.view(*self.hidden.shape[:-1], -1)


class Listener(Protocol):
    """Is told what becomes of one forward's logits."""

    def on_read(self) -> None: ...

    def on_traced(self) -> None: ...


class Recipe:
    """One value of some memory. It holds what computes that value until it is read, and then only the value."""

    def __init__(self, compute: Compute, parents: Sequence["Recipe"], device: torch.device) -> None:
        self._compute: Compute | None = compute
        self._parents, self._device, self.values = parents, device, torch.empty(0, device="meta")
        self.dependants: weakref.WeakSet[Recipe] = weakref.WeakSet()
        self._pinned: list[Callable[[Tensor], object]] = []
        self.listeners: list[Listener] = list(dict.fromkeys(its for parent in parents for its in parent.listeners))
        for parent in parents:
            parent.dependants.add(self)

    @property
    def is_waiting(self) -> bool:
        return self._compute is not None

    def then(self, compute: Compute, others: Sequence["Recipe"]) -> "Recipe | None":
        with _LOCK:
            parents = [self, *others]
            return Recipe(compute, parents, self._device) if all(parent.is_waiting for parent in parents) else None

    def pin(self, write: Callable[[Tensor], object]) -> None:
        """For elements that have been handed out. Chunks round in their own way, and `z > z.gather(...)` would tell."""
        self._pinned.append(write)

    def read(self) -> Tensor:
        """The reader may write to the values, so all that waits for them is computed now, as eager would have."""
        with _LOCK:
            if self.is_waiting or self.dependants:
                with thread_state.as_at_the_top():
                    self._wait_for_the_device()
                    for recipe in (self, *self.dependants):
                        recipe.finish()
                    self._wait_for_the_device()
            return self.values

    def finish(self) -> None:
        """Only for other recipes, which hold the lock."""
        if self._compute is None:
            return
        for parent in self._parents:
            parent.finish()
        values = self._compute(*(parent.values for parent in self._parents))
        for write in self._pinned:
            write(values)
        for parent in self._parents:
            parent.dependants.discard(self)
        self.values, self._compute, self._parents, self._pinned = values, None, (), []

    def _wait_for_the_device(self) -> None:
        """The forward, a write to the weight and each reader may all have streams of their own."""
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)


class Owned:
    """The factors of one forward's logits, until those have been computed."""

    def __init__(self, factors: Factors, original: Original | None, listener: Listener) -> None:
        self.factors: Factors | None = factors
        self._original, self._listener = original, listener

    def recipe(self) -> Recipe:
        assert self.factors
        recipe = Recipe(self._product, (), self.factors.hidden.device)
        recipe.listeners.append(self._listener)
        return recipe

    def _product(self) -> Tensor:
        """The copy of an unchanged weight is freed first, so that a read holds no more than stock does."""
        assert self.factors
        if self._original:
            self.factors = self.factors._replace(weight=self._original.in_place_of(self.factors.weight))
        try:
            values = self.factors.product()
        except BaseException:  # As when memory has run out. The next read may come after a write to the weight.
            self.factors = self.factors._replace(weight=self.factors.weight.clone())
            raise
        self.factors = None
        self._listener.on_read()
        return values


class Pending:
    """A lazy tensor's `Source`, which its views share. A change in place gives it another recipe."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    def read(self) -> Tensor:
        return self.recipe.read()

    def then(self, compute: Compute, others: Sequence["Pending"], *, in_place: bool) -> "Pending | None":
        recipe = self.recipe.then(compute, [other.recipe for other in others])
        if recipe is None or not in_place:
            return None if recipe is None else Pending(recipe)
        self.recipe = recipe
        return self

    def on_traced(self) -> None:
        for listener in self.recipe.listeners:
            listener.on_traced()
