"""A head that goes by chunks, with a device's matmuls, Triton's kernels and CUDA graphs."""

import contextlib
import functools
import warnings

import pytest
import torch
from gpu_support import DEVICE, MARKS, ON_CUDA, cuda_only, take_gradients
from support import assert_same, check, counts
from support.language_models import (
    LOSSES,
    STEPS,
    LanguageModel,
    assert_errors_are_of_eagers_size,
    errors_against_float64,
    errors_when_added_in_place,
    settled,
)

pytestmark = [*MARKS, pytest.mark.usefixtures("small_heads")]


@pytest.mark.parametrize(
    ("loss", "returned"), [("padded labels", True), ("capped", False), ("masked", False), ("squared by token", False)]
)
def test_a_loss_gives_eagers_gradients_at_any_length(inductor, at_any_size, loss, returned):
    def program(compile):
        model = LanguageModel(LOSSES[loss], returned=returned, tied=returned, classes=5003).to(DEVICE)
        forward = settled(compile, model, dynamic=True)
        for labelled, length in ((0.7, 14), (0.03, 9), (1, 33)):
            batch = model.batch(labelled, length)
            batch[1][0, 1] = 1
            forward(*batch)[0].backward()
        return take_gradients(model.parameters())

    check(program, inductor, 1e-4)


@pytest.mark.parametrize("length", [20, 400])
@pytest.mark.parametrize(
    ("dtype", "autocast", "scale"),
    [(torch.bfloat16, False, 1), (torch.bfloat16, True, 1), (torch.float16, True, 2**14)],
)
def test_the_error_in_half_precision_is_of_eagers_size(inductor, dtype, autocast, scale, length):
    model = LanguageModel(LOSSES["padded labels"], returned=False, width=64, classes=5003).to(DEVICE)
    errors = errors_against_float64(inductor, model, dtype, autocast=autocast, length=length, scale=scale)
    assert_errors_are_of_eagers_size(errors)


@pytest.mark.parametrize("autocast", [False, True])
def test_few_rows_add_straight_into_grad(inductor, at_any_size, autocast):
    model = LanguageModel(width=64, classes=5003).to(DEVICE)
    assert_errors_are_of_eagers_size(errors_when_added_in_place(inductor, model, autocast))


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


@cuda_only
@pytest.mark.parametrize(
    ("loss", "returned", "mode", "expected"),
    [
        ("mean", True, None, 1),
        ("squared by token", False, None, 1),
        ("mean", True, "reduce-overhead", 0),
        ("masked", False, "reduce-overhead", 0),
    ],
)
def test_a_step_waits_for_the_device_once_at_most(inductor, loss, returned, mode, expected):
    model = LanguageModel(LOSSES[loss], returned=returned).to(DEVICE)
    forward, batch = inductor(model, mode=mode), model.batch()
    for _ in range(STEPS + 5):
        model.zero_grad()
        with waits() as found:
            forward(*batch)[0].backward()
    assert len(found) == expected and counts("chunked_forwards") >= [5]


@pytest.mark.parametrize("returned", [False, True])
def test_a_replayed_graph_takes_any_number_of_labels(inductor, returned):
    def program(compile):
        model, found = LanguageModel(returned=returned).to(DEVICE), []
        forward = compile(model)
        for labelled in [0.5] * STEPS + [0.2, 1, 0.5, 0.9, 0.3]:
            loss = forward(*model.batch(labelled))[0]
            loss.backward()
            found.append((loss.item(), take_gradients(model.parameters())))
        return [(torch.tensor(loss), gradients) for loss, gradients in found]

    check(program, functools.partial(inductor, mode="reduce-overhead" if ON_CUDA else None), 1e-4)
    assert counts("chunked_forwards") >= [5]


@cuda_only
def test_a_head_can_be_captured_by_hand(inductor):
    model = LanguageModel(returned=False).to(DEVICE)
    forward, batch = settled(inductor, model), model.batch(0.2)
    side, graph = torch.cuda.Stream(DEVICE), torch.cuda.CUDAGraph()

    def step(forward):
        return torch.autograd.grad(forward(*batch)[0], list(model.parameters()))

    side.wait_stream(torch.cuda.current_stream(DEVICE))
    with torch.cuda.stream(side):
        step(forward)
    with torch.cuda.graph(graph, stream=side):
        gradients = step(forward)
    batch[1].copy_(model.batch(0.9)[1])
    graph.replay()
    assert_same(gradients, step(model), 1e-4)
