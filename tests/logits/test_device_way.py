"""What a head does differently on a GPU, with a stand-in for one."""

import pytest
import torch
import torch.nn.functional as F
from support import check, grads, leaf, operators_run
from support.language_models import (
    LOSSES,
    LanguageModel,
    assert_errors_are_of_eagers_size,
    chunked,
    errors_against_float64,
    head_error_ratios,
)
from support.spoiled_heads import IN_THE_HIDDEN_STATE, assert_spoiled_as_in_eager, overflowing
from support.stand_ins.head_device import as_on_a_gpu

pytestmark = pytest.mark.usefixtures("small_heads")


@pytest.fixture
def log():
    with as_on_a_gpu() as log:
        yield log


@pytest.fixture
def float16_accumulation():
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    yield
    torch.backends.cuda.matmul.allow_fp16_accumulation = False


def is_fast(matrix):
    """cuBLAS's rule for each matrix: its address, its stride and its contiguous size are multiples of 16 bytes."""
    inner = matrix.stride().index(1)
    numbers = matrix.storage_offset(), matrix.stride(1 - inner), matrix.shape[inner]
    return all(number * matrix.element_size() % 16 == 0 for number in numbers)


@pytest.mark.parametrize("transposed", [False, True])
def test_all_but_the_last_classes_of_an_odd_vocabulary_are_multiplied_in_aligned_sizes(debug, log, transposed):
    def program(compile):
        hidden, weight = leaf(8, 16), leaf(16, 205) if transposed else leaf(205, 16)
        forward = compile(lambda hidden, w, labels: F.cross_entropy(hidden @ (w if transposed else w.t()), labels))
        with torch.autocast("cpu", torch.bfloat16):
            loss = forward(hidden / 4, weight, torch.arange(197, 205))
        return torch.autograd.grad(loss, (hidden, weight))

    check(program, debug, 1e-2)
    matmuls = [each for each in log if isinstance(each, tuple) and all(map(is_fast, each))]
    assert [left.numel() * right.shape[1] for left, right, _ in matmuls] == [8 * 16 * 200] * 3


@pytest.mark.parametrize(
    ("loss", "returned"), [("padded labels", True), ("masked", False), ("squared by token", False)]
)
def test_the_rows_are_counted_before_the_body_and_the_count_is_read_after_it(debug, log, loss, returned):
    def program(compile):
        model = LanguageModel(LOSSES[loss], returned=returned)
        forward = chunked(compile, model)
        forward()[0].backward()
        log.clear()
        run[:] = operators_run(lambda: forward()[0].backward())
        return grads(model)

    run = []
    check(program, debug, 1e-4)
    assert run.index("lazybwd::count_rows") < run.index("aten::embedding")
    assert run.index("aten::tanh") < run.index("lazybwd::choose_rows")
    assert [each for each in log if isinstance(each, str)] == ["record", "wait"] * (1 + ("squared" in loss))


def test_inductor_leaves_the_count_before_the_body(inductor):
    forward = chunked(inductor, LanguageModel(LOSSES["masked"], returned=False))
    forward()
    run = operators_run(forward)
    assert run.index("lazybwd::count_rows") < run.index("aten::addmm") < run.index("lazybwd::choose_rows")


def test_labels_that_are_drawn_and_changed_in_the_region_are_counted_as_they_end_up(debug, log):
    def program(compile):
        def region(hidden, weight, labels):
            logits = F.dropout(hidden, 0.2) @ weight.t()
            labels[torch.rand(len(labels)) < 0.5] = -100
            return F.cross_entropy(logits, labels)

        inputs = leaf(60, 8), leaf(50, 8)
        return torch.autograd.grad(compile(region)(*inputs, torch.randint(50, (60,))), inputs)

    check(program, debug, 1e-4)
    assert "wait" in log


@pytest.mark.parametrize("loss", ["mean", "masked", "by token"])
@pytest.mark.limit("Overflow in ignored rows")
def test_ignored_rows_spoil_the_gradients_without_a_wait_for_the_body(debug, log, loss):
    assert_spoiled_as_in_eager(debug, loss, [*IN_THE_HIDDEN_STATE, overflowing])


def test_a_float16_head_runs_under_float16_accumulation_and_leaves_it_on(debug, log, float16_accumulation):
    model = LanguageModel(LOSSES["padded labels"], returned=False)
    assert_errors_are_of_eagers_size(errors_against_float64(debug, model, torch.float16, autocast=True, scale=2**14))
    assert torch.backends.cuda.matmul.allow_fp16_accumulation


def test_a_bfloat16_gradient_is_rounded_once(debug, log):
    assert max(head_error_ratios(debug, "mean", autocast=False)) < 1.1
