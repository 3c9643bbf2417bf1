"""Adding into `.grad`, and backwards in stages, with a device's kernels, streams and graphs."""

import functools

import pytest
import torch
from gpu_support import DEVICE, MARKS, cuda_only, randn
from support import assert_same, check, counts, eager, grads, mlp, step_in_hooks
from torch import nn

pytestmark = MARKS

WIDTH = 256


def accumulate(model, forward, batch, steps=3, micro_batches=3):
    found = []
    for _ in range(steps):
        model.zero_grad()
        for _ in range(micro_batches):
            forward(batch()).float().square().mean().backward()
        found.append(grads(model))
    return found


@pytest.mark.parametrize("autocast", [False, True])
def test_a_matmul_a_scatter_and_a_cast_add_in_place(inductor, autocast):
    def program(compile):
        model = nn.Sequential(nn.Embedding(1024, WIDTH), *mlp(WIDTH, 2)).to(DEVICE)
        forward = torch.autocast(DEVICE.type, torch.bfloat16, autocast)(compile(model))
        return accumulate(model, forward, lambda: torch.randint(16, (64,), device=DEVICE))

    check(program, inductor, 1e-3 if autocast else 1e-5)
    assert counts("bytes_added_in_place") == [3 * 2 * 4 * (1024 + 2 * WIDTH) * WIDTH]


def test_a_misaligned_grad_is_right(inductor):
    def program(compile):
        model = mlp(WIDTH, 2).to(DEVICE)
        model[0].weight.grad = randn(WIDTH * WIDTH + 1)[1:].view(WIDTH, WIDTH)
        forward = compile(model)
        for _ in range(3):
            forward(randn(8, WIDTH)).mean().backward()
        return grads(model)

    check(program, inductor)


def test_an_optimiser_in_hooks_with_offloaded_activations(inductor):
    def program(compile):
        model = step_in_hooks(mlp(WIDTH, 4).to(DEVICE), lr=0.1)
        forward = compile(model)
        for _ in range(3):
            with torch.autograd.graph.saved_tensors_hooks(lambda t: t.to("cpu", copy=True), lambda t: t.to(DEVICE)):
                loss = forward(randn(64, WIDTH)).square().mean()
            loss.backward()
        return list(model.parameters())

    check(program, inductor)
    assert counts("staged_backwards") == [3]


def test_micro_batches_accumulate_under_cuda_graphs(inductor):
    def program(compile):
        model = mlp(WIDTH, 2).to(DEVICE)
        return accumulate(model, compile(model), lambda: randn(8, WIDTH), steps=4)

    check(program, functools.partial(inductor, mode="reduce-overhead"))


@cuda_only
def test_a_hook_on_another_stream_sees_the_finished_sum(inductor):
    """As under DDP, the leaves' nodes were made on a side stream. The backward's own stream is kept busy."""

    def program(compile):
        model, seen = mlp(WIDTH, 1).to(DEVICE), []
        with torch.cuda.stream(torch.cuda.Stream(DEVICE)):
            _nodes = [torch.autograd.graph.get_gradient_edge(each) for each in model.parameters()]
        model[0].weight.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad.clone()))
        forward = compile(model)
        for _ in range(4):
            loss = forward(randn(8, WIDTH)).mean()
            torch.cuda._sleep(50_000_000)
            loss.backward()
        torch.cuda.synchronize(DEVICE)
        return seen

    check(program, inductor)
    assert counts("bytes_added_in_place")[0] > 0


@cuda_only
def test_an_accumulating_step_can_be_captured_by_hand(inductor):
    model, x = mlp(WIDTH, 2).to(DEVICE), randn(8, WIDTH)
    forward, side, graph = inductor(model), torch.cuda.Stream(DEVICE), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream(DEVICE))
    with torch.cuda.stream(side):
        accumulate(model, forward, lambda: x, steps=1)
    before = counts("bytes_added_in_place")
    with torch.cuda.graph(graph, stream=side):
        forward(x).square().mean().backward()
    assert counts("bytes_added_in_place") > before
    model.zero_grad(set_to_none=False)
    for _ in range(3):
        graph.replay()
    assert_same([grads(model)], accumulate(model, eager(model), lambda: x, steps=1))
