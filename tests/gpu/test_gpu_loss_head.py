"""A head that goes by chunks, with a device's matmuls, Triton's kernels and CUDA graphs."""

import functools

import pytest
import torch
from gpu_support import DEVICE, MARKS, ON_CUDA, cuda_only, leaf, randn, take_gradients, waits
from support import assert_same, check, counts
from support.cases import slow
from support.language_models import (
    LOSSES,
    LanguageModel,
    assert_errors_are_of_eagers_size,
    chunked,
    errors_against_float64,
    errors_when_added_in_place,
    head_error_ratios,
)
from support.spoiled_heads import IN_THE_HIDDEN_STATE, assert_spoiled_as_in_eager, overflowing
from torch.profiler import ProfilerActivity, profile

pytestmark = [*MARKS, pytest.mark.usefixtures("small_heads")]


@pytest.mark.parametrize(
    ("loss", "returned"),
    [("padded labels", True), slow("capped", False), slow("masked", False), slow("squared by token", False)],
)
def test_a_loss_gives_eagers_gradients_at_any_length(inductor, at_any_size, loss, returned):
    def program(compile):
        model = LanguageModel(LOSSES[loss], returned=returned, tied=returned, classes=5003).to(DEVICE)
        forward = chunked(compile, model, dynamic=True)
        for labelled, length in ((0.7, 14), (0.03, 9), (1, 33)):
            batch = model.batch(labelled, length)
            batch[1][0, 1] = 1
            forward(*batch)[0].backward()
        return take_gradients(model.parameters())

    check(program, inductor, 1e-4)


@pytest.mark.parametrize("length", [20, slow(400)])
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
    model = LanguageModel(returned=False, width=64, classes=5003).to(DEVICE)
    assert_errors_are_of_eagers_size(errors_when_added_in_place(inductor, model, autocast))


@cuda_only
@pytest.mark.parametrize(
    ("loss", "returned", "mode"),
    [
        ("mean", True, None),
        ("squared by token", False, None),
        ("mean", True, "reduce-overhead"),
        ("masked", False, "reduce-overhead"),
    ],
)
def test_a_step_never_waits_for_its_stream(inductor, loss, returned, mode):
    model = LanguageModel(LOSSES[loss], returned=returned).to(DEVICE)
    forward, batch = inductor(model, mode=mode), model.batch()
    for _ in range(5):
        model.zero_grad()
        with waits() as found:
            forward(*batch)[0].backward()
    assert not found and counts("chunked_forwards") == [5]


@torch.library.custom_op("lazybwd_tests::slow_copy", mutates_args=())
def slow_copy(value: torch.Tensor) -> torch.Tensor:
    torch.cuda._sleep(10**9)
    return value.clone()


slow_copy.register_fake(torch.empty_like)


@cuda_only
def test_a_forward_returns_while_its_body_is_still_running(inductor):
    hidden, weight, labels = randn(64, 16), leaf(500, 16), torch.randint(500, (1, 64), device=DEVICE)
    forward = inductor(lambda: LOSSES["padded labels"](slow_copy(hidden)[None] @ weight.t(), labels))
    for _ in range(2):
        torch.cuda.synchronize(DEVICE)
        forward()
    assert not torch.cuda.current_stream(DEVICE).query() and counts("chunked_forwards") == [2]


@cuda_only
def test_an_odd_vocabulary_is_multiplied_in_aligned_sizes_but_for_its_last_classes(inductor):
    model = LanguageModel(returned=False, width=64, classes=5003).to(DEVICE, torch.bfloat16)
    forward = chunked(inductor, model)
    forward()[0].backward()
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiler:
        forward()[0].backward()
    matmuls = [event for event in profiler.events() if event.name in ("aten::mm", "aten::addmm", "aten::addmm_")]
    sizes = [{size for shape in event.input_shapes for size in shape} for event in matmuls]
    assert sum(5000 in each for each in sizes) >= 3 and not any(5003 in each for each in sizes)


def test_a_float16_head_runs_under_float16_accumulation(inductor):
    model = LanguageModel(LOSSES["padded labels"], returned=False, width=64, classes=5003).to(DEVICE)
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    try:
        errors = errors_against_float64(inductor, model, torch.float16, autocast=True, scale=2**14)
        assert torch.backends.cuda.matmul.allow_fp16_accumulation
    finally:
        torch.backends.cuda.matmul.allow_fp16_accumulation = False
    assert_errors_are_of_eagers_size(errors)


@pytest.mark.parametrize(("autocast", "rows"), [(False, 150), (False, 100), (True, 150)])
def test_a_bfloat16_gradient_is_rounded_no_more_often_than_eagers(inductor, autocast, rows):
    assert max(head_error_ratios(inductor, "mean", autocast=autocast, device=DEVICE, rows=rows)) < 1.1


@pytest.mark.parametrize("loss", ["mean", "masked"])
def test_an_ignored_row_spoils_the_gradients_as_in_eager(inductor, loss):
    assert_spoiled_as_in_eager(inductor, loss, [*IN_THE_HIDDEN_STATE, overflowing], DEVICE)


@pytest.mark.parametrize("returned", [False, True])
def test_a_replayed_graph_takes_any_number_of_labels(inductor, returned):
    def program(compile):
        model, found = LanguageModel(returned=returned).to(DEVICE), []
        forward = compile(model)
        for labelled in [0.5, 0.5, 0.2, 1, 0.5, 0.9, 0.3]:
            loss = forward(*model.batch(labelled))[0]
            loss.backward()
            found.append((loss.item(), take_gradients(model.parameters())))
        return [(torch.tensor(loss), gradients) for loss, gradients in found]

    check(program, functools.partial(inductor, mode="reduce-overhead" if ON_CUDA else None), 1e-4)
    assert counts("chunked_forwards") == [7]


@cuda_only
def test_a_head_can_be_captured_by_hand(inductor):
    model = LanguageModel(returned=False).to(DEVICE)
    forward, batch = chunked(inductor, model), model.batch(0.2)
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
