"""The device under test, which `LAZYBWD_TEST_DEVICE` names.

`cpu` checks the tests themselves on a machine without a GPU. `none` does so on the debug backend, for `make test`.
"""

import contextlib
import os
import warnings

import pytest
import torch

_NAME = os.environ.get("LAZYBWD_TEST_DEVICE", "cuda")
DEVICE, BACKEND = (torch.device("cpu"), "lazybwd_eager") if _NAME == "none" else (torch.device(_NAME), "lazybwd")
ON_CUDA = DEVICE.type == "cuda"

MARKS = [pytest.mark.gpu, pytest.mark.skipif(ON_CUDA and not torch.cuda.is_available(), reason="needs a CUDA device")]
cuda_only = pytest.mark.skipif(not ON_CUDA, reason="means nothing on another device")

ROWS, COLUMNS = 64, 32


def randn(*size, **keywords):
    return torch.randn(size, device=DEVICE, **keywords)


def leaf(*size):
    return randn(*size, requires_grad=True)


TANGENTS = {
    "dense": lambda rows=ROWS: randn(rows, COLUMNS),
    "transposed": lambda rows=ROWS: randn(COLUMNS, rows).t(),
    "sliced": lambda rows=ROWS: randn(rows, COLUMNS + 1)[:, :COLUMNS],
    "misaligned": lambda rows=ROWS: randn(rows * COLUMNS + 1)[1:].view(rows, COLUMNS),
    "sliced and misaligned": lambda rows=ROWS: randn(rows, 2 * COLUMNS)[:, 3 : COLUMNS + 3],
    "expanded inner": lambda rows=ROWS: randn(rows, 1).expand(rows, COLUMNS),
    "expanded outer": lambda rows=ROWS: randn(1, COLUMNS).expand(rows, COLUMNS),
    "overlapping": lambda rows=ROWS: randn(rows + COLUMNS - 1).unfold(0, COLUMNS, 1),
}


def gated(x, gate):
    return torch.nn.functional.layer_norm(x, (COLUMNS,)) * gate.sigmoid()


def take_gradients(tensors):
    """Copies, since the next step overwrites what a CUDA graph returned. Each `.grad` is left None."""
    taken = []
    for tensor in tensors:
        taken.append(None if tensor.grad is None else tensor.grad.clone())
        tensor.grad = None
    return taken


@contextlib.contextmanager
def waits():
    """A list that gets an entry for each wait for the device."""
    found = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield found
        finally:
            torch.cuda.set_sync_debug_mode("default")
    found += [each for each in caught if "called a synchronizing" in str(each.message)]


def head_steps(model, forward, heads):
    """The gradients of one step through each of `heads`, on a new batch each time."""
    gradients = []
    for head in heads:
        forward(randn(256, 32))[head].square().mean().backward()
        gradients.append(take_gradients(model.parameters()))
    return gradients


def assert_dropout_is_replayed(compile, steps):
    """Inductor's masks are not eager's, so eager is given the mask that the compiled forward drew."""
    forward, masks = compile(lambda x: torch.nn.functional.dropout(x.exp(), 0.5)), []

    def derivatives(output, x):
        (first,) = torch.autograd.grad(output.sum(), x, create_graph=True)
        return first.clone(), torch.autograd.grad(first.sum() + output.sum(), x)[0].clone()

    for _ in range(steps):
        x = leaf(ROWS, COLUMNS)
        output = forward(x)
        masks.append(output != 0)
        randn(5)  # The generator moves on before the replay.
        state = _generator_state()
        torch.testing.assert_close(derivatives(output, x), derivatives(x.exp() * masks[-1] * 2, x))
        assert torch.equal(_generator_state(), state)
    assert not any(torch.equal(masks[0], mask) for mask in masks[1:])


def _generator_state():
    return torch.cuda.get_rng_state(DEVICE) if ON_CUDA else torch.get_rng_state()
