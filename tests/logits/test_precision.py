"""A head's error against float64 is of the size of eager's own."""

import pytest
import torch
from support import grads
from support.language_models import (
    LOSSES,
    LanguageModel,
    assert_errors_are_of_eagers_size,
    chunked,
    errors_against_float64,
    head_error_ratios,
)

pytestmark = pytest.mark.usefixtures("small_heads")

PRECISIONS = {
    "float32": (torch.float32, False, 1),
    "bfloat16": (torch.bfloat16, False, 1),
    "float16": (torch.float16, False, 256),
    "bfloat16 autocast": (torch.bfloat16, True, 1),
    "float16 autocast": (torch.float16, True, 2**14),
}


def assert_precise(compile, precision, loss, length):
    dtype, autocast, scale = PRECISIONS[precision]
    model = LanguageModel(lambda z, y: LOSSES[loss](z.float(), y), returned=False, width=16, classes=2000)
    errors = errors_against_float64(compile, model, dtype, autocast=autocast, length=length, scale=scale)
    assert_errors_are_of_eagers_size(errors)


@pytest.mark.parametrize(("loss", "length"), [("mean", 20), ("capped", 400), ("squared by token", 100)])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_error_does_not_grow_with_the_number_of_chunks(debug, precision, loss, length):
    assert_precise(debug, precision, loss, length)


@pytest.mark.parametrize("precision", ["bfloat16", "float16 autocast"])
def test_the_generated_kernel_is_as_precise(inductor, precision):
    assert_precise(inductor, precision, "smoothed", 200)


@pytest.mark.parametrize(("autocast", "rows"), [(False, 150), (False, 100), (True, 150)])
@pytest.mark.parametrize("loss", ["masked", "squared by token"])
def test_a_bfloat16_gradient_is_rounded_no_more_often_than_eagers(debug, loss, autocast, rows):
    """One more rounding makes the error 1.3 times eager's."""
    assert max(head_error_ratios(debug, loss, autocast=autocast, rows=rows)) < 1.1


def test_a_rare_class_keeps_its_gradient_in_float16(debug):
    """Its probability is below float16's smallest number, and eager relies on the scaler for it."""
    model = LanguageModel(lambda z, y: LOSSES["mean"](z.float(), y.clamp_max(40)), returned=False)
    model.head.bias.data[-1] = -15
    batch, found = model.batch(), []
    for forward, autocast in ((model, False), (chunked(debug, model), True)):
        model.zero_grad()
        with torch.autocast("cpu", torch.float16, enabled=autocast):
            loss = forward(*batch)[0]
        (loss * 2**14).backward()
        found.append(model.head.weight.grad[-1])
    assert (found[1] - found[0]).norm() < 0.02 * found[0].norm()


def test_a_scaler_backs_off_and_then_steps(debug):
    model = LanguageModel(LOSSES["padded labels"], returned=False)
    forward, scaler = chunked(debug, model), torch.amp.GradScaler("cpu", 2.0**28, backoff_factor=2.0**-8)
    optimiser, before = torch.optim.SGD(model.parameters(), lr=0.1), model.head.weight.detach().clone()
    for _ in range(4):
        optimiser.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = forward()[0]
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()
    assert scaler.get_scale() < 2.0**28 and all(each.isfinite().all() for each in grads(model))
    assert 0 < (model.head.weight - before).abs().max() < 1
