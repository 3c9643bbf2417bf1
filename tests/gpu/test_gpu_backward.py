"""Variants, plans and replay on a CUDA device, where the backward runs on the autograd engine's own thread."""

import functools
from unittest import mock

import pytest
import torch
from gpu_support import (
    COLUMNS,
    DEVICE,
    MARKS,
    ON_CUDA,
    ROWS,
    TANGENTS,
    assert_dropout_is_replayed,
    cuda_only,
    gated,
    head_steps,
    leaf,
    randn,
    take_gradients,
)
from support import SETTLING_STEPS, Heads, assert_same, backwards_served, check, eager
from torch import nn

import lazybwd
from lazybwd.compiler import input_layouts

pytestmark = MARKS


def backward_under(*layouts, region=gated, second=(ROWS, COLUMNS)):
    def program(compile):
        forward, inputs, gradients = compile(region), [leaf(ROWS, COLUMNS), leaf(*second)], []
        for layout in layouts:
            forward(*inputs).backward(TANGENTS[layout]())
            gradients.append(take_gradients(inputs))
        return gradients

    return program


def product(x, weight):
    return x @ (weight / COLUMNS)


@pytest.mark.parametrize("layout", TANGENTS)
def test_a_norm_reads_the_tangent_in_place_unless_a_gpu_would_walk_it_across(inductor, layout):
    check(backward_under(layout), inductor)
    assert lazybwd.stats()["copies"] == (ON_CUDA and layout == "transposed")


def test_a_pointwise_kernel_reads_a_transposed_tangent_in_place(inductor):
    check(backward_under("transposed", region=lambda x, gate: x * gate.sigmoid()), inductor)
    assert lazybwd.stats()["copies"] == 0


def test_a_misaligned_tangent_does_not_reach_the_kernel_of_an_aligned_one(inductor):
    check(backward_under("dense", "misaligned", "dense", "misaligned"), inductor)
    assert lazybwd.stats()["variants"] == (1 if DEVICE.type == "cpu" else 2)


def test_a_matrix_product_takes_every_layout(inductor):
    check(backward_under(*TANGENTS, region=product, second=(COLUMNS, COLUMNS)), inductor)


def test_a_convolution_takes_channels_last_and_misaligned_tangents(inductor):
    def program(compile):
        model = nn.Conv2d(8, 8, 3, padding=1).to(DEVICE, memory_format=torch.channels_last)
        forward, gradients = compile(model), []
        x = randn(2, 8, 4, 4).contiguous(memory_format=torch.channels_last).requires_grad_()
        for tangent in (randn(2, 8, 4, 4), randn(2, 4, 4, 11).permute(0, 3, 1, 2)[:, 1:9], randn(257)[1:].view_as(x)):
            forward(x).backward(tangent)
            gradients.append(take_gradients([x, *model.parameters()]))
        return gradients

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        check(program, inductor)


def test_attention_takes_transposed_and_misaligned_tangents(inductor):
    def program(compile):
        forward, gradients = compile(nn.functional.scaled_dot_product_attention), []
        inputs = [leaf(1, 2, 16, 16) for _ in range(3)]
        for tangent in (randn(1, 2, 16, 16).mT, randn(513)[1:].view(1, 2, 16, 16), randn(1, 2, 16, 17)[..., 1:]):
            forward(*inputs).backward(tangent)
            gradients.append(take_gradients(inputs))
        return gradients

    check(program, inductor)


@pytest.mark.parametrize("layout", ["transposed", "sliced and misaligned"])
def test_one_variant_serves_a_layout_at_every_dynamic_size(inductor, layout):
    def program(compile):
        forward, gradients = compile(lambda x: x.sin() * x, dynamic=True), []
        for rows in (48, 50, 61):
            x = leaf(rows, COLUMNS)
            forward(x).backward(TANGENTS[layout](rows))
            gradients.append(x.grad)
        return gradients

    check(program, inductor)
    assert (lazybwd.stats()["variants"], lazybwd.stats()["copies"]) == (1, 0)


@pytest.mark.parametrize("head", [0, 1])
def test_bf16_autocast_is_as_accurate_as_eager(inductor, head):
    def gradients(compile, autocast):
        torch.manual_seed(0)
        model = Heads().to(DEVICE)
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=autocast):
            output = compile(model)(randn(256, 32))[head]
        assert output.dtype == (torch.bfloat16 if autocast else torch.float32)
        output.backward(randn(*reversed(output.shape)).bfloat16().to(output.dtype).t())
        return take_gradients(model.parameters())

    exact, expected, actual = gradients(eager, False), gradients(eager, True), gradients(inductor, True)
    assert [each is None for each in actual] == [each is None for each in expected]
    for got, want, truth in zip(actual, expected, exact):
        if want is not None:
            assert got.dtype == want.dtype
            rounding = torch.finfo(torch.bfloat16).eps * truth.norm()
            assert (got - truth).norm() <= max(2 * (want - truth).norm(), rounding)
    assert backwards_served() == 1


def test_an_fp32_island_keeps_its_precision_in_the_backward(inductor):
    def island(x, weight):
        with torch.autocast(DEVICE.type, enabled=False):
            return product(x, weight)

    def program(compile):
        inputs = [leaf(ROWS, COLUMNS), leaf(COLUMNS, COLUMNS)]
        with torch.autocast(DEVICE.type, torch.bfloat16):
            output = compile(island)(*inputs)
        output.backward(TANGENTS["transposed"]())
        return take_gradients(inputs)

    check(program, inductor)


@cuda_only
@pytest.mark.parametrize("layout", ["transposed", "expanded inner"])
@pytest.mark.parametrize("create_graph", [False, True])
def test_the_backward_runs_on_the_forwards_side_stream(inductor, layout, create_graph):
    """That stream is kept busy, so a kernel on any other would read its inputs before they are written."""

    def program(compile):
        forward, side, gradients = compile(lambda x, weight: product(x.tanh(), weight)), torch.cuda.Stream(DEVICE), []
        for _ in range(3):
            inputs, tangent = [leaf(ROWS, COLUMNS), leaf(COLUMNS, COLUMNS)], TANGENTS[layout]()
            side.wait_stream(torch.cuda.current_stream(DEVICE))
            with torch.cuda.stream(side):
                torch.cuda._sleep(50_000_000)
                output = forward(inputs[0] * 2, inputs[1])
            found = torch.autograd.grad(output, inputs, tangent, create_graph=create_graph)
            gradients.append([each.detach().clone() for each in found])
            torch.cuda.synchronize(DEVICE)
        return gradients

    check(program, inductor)


def test_a_head_is_revived_after_the_plan_has_dropped_it(inductor):
    def program(compile):
        model = Heads().to(DEVICE)
        return head_steps(model, compile(model), [0] * SETTLING_STEPS + [1, 0, 1])

    check(program, inductor)
    assert lazybwd.stats()["plans"] > 1
    assert lazybwd.stats()["replays"] == 0


def test_dropout_draws_the_forwards_mask_again(inductor):
    assert_dropout_is_replayed(inductor, steps=3)
    assert lazybwd.stats()["replays"] >= 3


def test_a_revived_head_gets_the_forwards_dropout_mask(inductor):
    model = Heads(nn.Dropout(0.5)).to(DEVICE)
    forward, x = inductor(model), randn(256, 32)
    head_steps(model, forward, [0] * SETTLING_STEPS)
    side = forward(x)[1]
    randn(5)  # The generator moves on before the backward.
    side.square().mean().backward()
    actual = take_gradients(model.parameters())
    (model.eval()(x)[1] * (side != 0) * 2).square().mean().backward()
    assert_same(actual, take_gradients(model.parameters()))
    assert (lazybwd.stats()["plans"], lazybwd.stats()["replays"]) == (2, 0)


def test_a_gradient_penalty_matches_eager(inductor):
    def program(compile):
        model, gradients = Heads().to(DEVICE), []
        forward = compile(model)
        for _ in range(2):
            x = leaf(ROWS, 32)
            (slope,) = torch.autograd.grad(forward(x)[0].sum(), x, create_graph=True)
            slope.square().mean().backward()
            gradients.append(take_gradients([x, *model.parameters()]))
        return gradients

    check(program, inductor)


@pytest.mark.parametrize("mode", ["max-autotune-no-cudagraphs", "max-autotune"])
def test_max_autotune_is_right_whichever_of_copying_and_reading_wins(inductor, mode):
    check(backward_under(*["transposed", "sliced and misaligned"] * 3), functools.partial(inductor, mode=mode))


@pytest.mark.keeps_inductor
def test_a_variant_is_compiled_under_the_configuration_of_the_thread_that_called_backward(inductor):
    tags = []
    options = {"post_grad_custom_post_pass": lambda _: tags.append(torch.compiler.config.cache_key_tag)}
    with torch.compiler.config.patch(cache_key_tag="the caller's"):
        output = inductor(lambda x: x.sin(), options=options)(leaf(ROWS, COLUMNS))
        tags.clear()
        output.backward(TANGENTS["transposed"]())
    assert ["the caller's" in tag for tag in tags] == [True]


def test_a_vectorised_jacobian_with_dropout_is_compiled(inductor):
    forward, outputs = inductor(lambda x: nn.functional.dropout(x * 1, 0.5)), []
    jacobian = torch.autograd.functional.jacobian(
        lambda x: outputs.append(forward(x)) or outputs[-1], torch.ones(64, device=DEVICE), vectorize=True
    )
    assert_same(jacobian, outputs[-1].detach().diag())
    assert lazybwd.stats()["replays"] == 1


@cuda_only
def test_timing_a_tangent_does_not_hold_the_activations_twice(inductor):
    def deep(x, *scales):
        for scale in scales:
            x = (x * scale).cumsum(0).sin()
        return x

    x, scales = leaf(1024, 1024), [leaf(1024) for _ in range(16)]
    tangent = randn(1024, 1024).t()
    before = torch.cuda.memory_allocated(DEVICE)
    output = inductor(deep, options={"max_autotune": True})(x, *scales)
    saved = torch.cuda.memory_allocated(DEVICE) - before
    peaks = []

    def peak_in_place_of_a_time(run, device):
        """Inductor's timer allocates a buffer to flush the cache with, and so does its first run of a kernel."""
        run()
        torch.cuda.reset_peak_memory_stats(device)
        run()
        peaks.append(torch.cuda.max_memory_allocated(device) - before)
        return 1.0

    with mock.patch.object(input_layouts.inductor, "milliseconds", peak_in_place_of_a_time):
        output.backward(tangent)
    assert saved >= 15 * x.nbytes
    assert len(peaks) == 2
    assert max(peaks) < 1.75 * saved
