"""What the autograd engine and the thread's state say about the call in progress.

Private APIs:
- `_will_engine_execute_node`, `_is_checkpoint_valid`, `_get_current_graph_task_keep_graph`, `_current_graph_task_id`:
  which gradients are wanted, whether the graph is retained, and which backward is running.
- `_top_saved_tensors_default_hooks`, `ctx._raw_saved_tensors`, `Tensor._version`: unpack only what a variant reads.
- `Tensor._backward_hooks`, `Tensor._post_accumulate_grad_hooks`, `Node._input_metadata`: who needs zeros, and which.
- `_is_any_autocast_enabled`, `_autocast_supported_devices`, `_DisableAutocast`, `_get_deterministic_algorithms`: state.
- `_is_cached_tensor`, `_get_obj_in_tls`: outputs of CUDA graphs, and the caller's context on a device's thread.
- `_saved_tensors_hooks_set_tracing`, `DisableTorchFunction` and their like: put the user's thread state aside.
- `boxed_grads_call`: a backward gets the only references to its tangents, so that each is freed once read.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch._dynamo import compiled_autograd
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.utils._python_dispatch import _disable_current_modes

from lazybwd.signature import Autocast

graph_is_retained: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph
_current_backward = torch._C._current_graph_task_id  # type: ignore[attr-defined]
everything_is_wanted: Callable[[], bool] = torch.autograd._is_checkpoint_valid
"""True in a plain `backward()`, which is also the only place where reentrant checkpointing works."""
autocast_is_on: Callable[[], bool] = torch._C._is_any_autocast_enabled
autocast_off = torch._C._DisableAutocast
_will_execute = torch._C._will_engine_execute_node
saved_tensor_hooks = functools.partial(torch._C._autograd._top_saved_tensors_default_hooks, False)
"""The pack and unpack hooks in force, if any."""
is_deterministic: Callable[[], bool] = torch._C._get_deterministic_algorithms

CHANGED = "one of the variables needed for gradient computation has been modified by an inplace operation"


def take_tangents(grads: tuple[Any, ...], positions: Sequence[int]) -> list[Any]:
    """From torch 2.14 on they come boxed in one list, which is emptied."""
    if type(grads[0]) is not list:
        return [grads[position] for position in positions]
    box = grads[0]
    tangents = [box[position] for position in positions]
    box.clear()
    return tangents


def wanted_inputs(ctx: Any, edges: Iterable[tuple[int, int]]) -> int:
    """A bit for each input whose gradient the engine will use. `edges` pairs an edge's index with its input's."""
    wanted, nodes = 0, ctx.next_functions
    for edge, index in edges:
        node, bit = nodes[edge][0], 1 << index
        try:
            if node is not None and _will_execute(node):
                wanted |= bit
        except RuntimeError:  # Raised for the leaves that `autograd.grad` asked for, and outside the engine.
            wanted |= bit
    return wanted


def is_checkpointing() -> bool:
    """Whether the pack hook is non-reentrant checkpointing's, PyTorch's or a library's copy of it."""
    hooks = saved_tensor_hooks()
    if not hooks:
        return False
    name = f"{getattr(hooks[0], '__module__', '')}.{getattr(hooks[0], '__qualname__', '')}".lower()
    return "checkpoint" in name or "recomput" in name


def is_recomputing() -> bool:
    """Whether this forward may be the repeat of an earlier one, whatever its hooks are called."""
    return bool(saved_tensor_hooks()) and _current_backward() != -1


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def versions(tensors: Sequence[torch.Tensor]) -> list[int]:
    try:
        return [tensor._version for tensor in tensors]
    except RuntimeError:
        return [version(tensor) for tensor in tensors]


def check_version(tensor: torch.Tensor, expected: int, what: str) -> None:
    if version(tensor) != expected:
        raise RuntimeError(
            f"{CHANGED}: {what} of shape {list(tensor.shape)} is at version {version(tensor)}; "
            f"expected version {expected} instead. Change it after the backward, or change a copy."
        )


def unpack_unchecked(ctx: Any) -> list[torch.Tensor]:
    """Tensors saved without hooks, without `ctx.saved_tensors`' check of every version."""
    return [saved.data for saved in ctx._raw_saved_tensors]


def raise_second_time(ctx: Any) -> None:
    """The engine's own error, since it has freed what `ctx` saved."""
    _ = ctx.saved_tensors


def generator_state(device: torch.device) -> torch.Tensor | None:
    """None while a CUDA graph is being captured, when the state cannot be read."""
    if device.type == "cpu":
        return torch.default_generator.get_state()
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return None
    return torch.get_device_module(device).get_rng_state(device)


def set_generator_state(device: torch.device, state: Any) -> None:
    if device.type == "cpu":
        torch.default_generator.set_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)


def outlives_its_memory(tensor: torch.Tensor) -> bool:
    """A CUDA graph keeps its outputs' objects for ever, and gives their memory away once nobody else holds them."""
    return tensor.is_cuda and torch._C._is_cached_tensor(tensor)  # type: ignore[attr-defined]


@contextlib.contextmanager
def callers_context() -> Iterator[None]:
    """A device's backward runs on its own thread. The caller's context variables, configs among them, wait in TLS."""
    stashed = torch._C._get_obj_in_tls("context") if torch._C._is_key_in_tls("context") else None
    with contextlib.ExitStack() as stack:
        for variable, value in stashed.items() if stashed else ():
            stack.callback(variable.reset, variable.set(value))
        yield


@contextlib.contextmanager
def in_a_plain_thread_state() -> Iterator[None]:
    """No mode, transform, hook or autocast of the user's, and grad mode on."""
    hooks_were_off = torch._C._autograd._saved_tensors_hooks_set_tracing(True)
    try:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            autocast_off(),
            torch._C.DisableTorchFunction(),
            _disable_current_modes(),
            temporarily_clear_interpreter_stack(),
            compiled_autograd._disable(),
        ):
            yield
    finally:
        torch._C._autograd._saved_tensors_hooks_set_tracing(hooks_were_off)


def has_gradient_hook(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def zeros_for_edge(node: Any, index: int) -> torch.Tensor:
    expected = node._input_metadata[index]
    return torch.zeros(expected.shape, dtype=expected.dtype, device=expected.device)


def topological_order(roots: Sequence[Any]) -> Iterator[Any]:
    """The autograd nodes behind `roots`, each before the nodes that it feeds."""
    waiting: Counter[Any] = Counter()
    stack, seen = list(roots), set(roots)
    while stack:
        for child, _ in stack.pop().next_functions:
            if child is not None:
                waiting[child] += 1
                if child not in seen:
                    seen.add(child)
                    stack.append(child)
    stack = [root for root in roots if not waiting[root]]
    while stack:
        node = stack.pop()
        yield node
        for child, _ in node.next_functions:
            if child is not None:
                waiting[child] -= 1
                if not waiting[child]:
                    stack.append(child)


def vjp(
    outputs: Sequence[torch.Tensor],
    inputs: Sequence[torch.Tensor],
    tangents: Sequence[torch.Tensor],
    *,
    batched: bool = False,
    create_graph: bool = False,
) -> Sequence[torch.Tensor | None]:
    """`autograd.grad`, with None for what is not reached. `batched` tangents have a leading dimension to map over."""

    def grad(*row: torch.Tensor) -> Sequence[torch.Tensor | None]:
        return torch.autograd.grad(outputs, inputs, row, allow_unused=True, create_graph=create_graph)

    if not batched:
        return grad(*tangents)
    found = torch.vmap(lambda *row: {i: g for i, g in enumerate(grad(*row)) if g is not None})(*tangents)
    return [found.get(index) for index in range(len(inputs))]


def autocast_state() -> Autocast:
    devices = torch._C._autocast_supported_devices()
    return tuple((d, torch.get_autocast_dtype(d)) for d in devices if torch.is_autocast_enabled(d))


@contextlib.contextmanager
def autocast_set_to(state: Autocast) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for device, _ in autocast_state():
            stack.enter_context(torch.autocast(device, enabled=False))
        for device, dtype in state:
            stack.enter_context(torch.autocast(device, dtype))
        yield
