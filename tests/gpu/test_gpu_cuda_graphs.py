"""`mode="reduce-overhead"`, and capture by hand. A graph is warmed up, recorded, and only then replayed."""

import contextlib
import functools

import pytest
import torch
import torch.utils.checkpoint
from gpu_support import (
    BACKEND,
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
from support.stand_ins.graph_trees import graph_trees
from torch._inductor import cudagraph_trees

import lazybwd

pytestmark = MARKS

ROUNDS = 4
STANDS_IN = BACKEND == "lazybwd_eager"


@pytest.fixture
def graphed(inductor):
    """The debug backend knows nothing of CUDA graphs, so `make test` has the stand-in for them instead."""
    with graph_trees() if STANDS_IN else contextlib.nullcontext():
        yield functools.partial(inductor, backend="lazybwd", mode="reduce-overhead")


def recordings():
    """The depth of each recorded graph: 0 for a step's first forward."""
    manager = cudagraph_trees.get_manager(DEVICE.index or 0, create_if_none_exists=False)
    depths, stack = [], [(root, 0) for root in manager.get_roots()]
    while stack:
        node, depth = stack.pop()
        depths.append(depth)
        stack += [(child, depth + 1) for children in node.children.values() for child in children]
    return depths


def assert_backwards_were_recorded(at_least):
    assert not ON_CUDA or recordings().count(1) >= at_least


def test_variants_for_layouts_take_turns(graphed):
    layouts = ["dense", "transposed", "sliced", "misaligned", "expanded inner"]

    def program(compile):
        forward, gate, gradients = (
            compile(lambda x, gate: x * gate.sigmoid()),
            torch.nn.Parameter(randn(ROWS, COLUMNS)),
            [],
        )
        for layout in layouts * ROUNDS:
            x = leaf(ROWS, COLUMNS)
            forward(x, gate).backward(TANGENTS[layout]())
            gradients.append(take_gradients([x, gate]))
        return gradients

    check(program, graphed)
    assert lazybwd.stats()["copies"] == 0
    assert_backwards_were_recorded(len(layouts))


def test_variants_for_unused_outputs_take_turns(graphed):
    def program(compile):
        model = Heads().to(DEVICE)
        return head_steps(model, compile(model), [0, 1] * ROUNDS)

    check(program, graphed)
    assert lazybwd.stats()["variants"] == 2
    assert_backwards_were_recorded(2)


def test_the_first_plan_stays_and_serves_a_revived_head(graphed):
    def program(compile):
        model = Heads().to(DEVICE)
        return head_steps(model, compile(model), [0] * (SETTLING_STEPS + ROUNDS) + [1] * ROUNDS + [0])

    check(program, graphed)
    assert (lazybwd.stats()["plans"], lazybwd.stats()["replays"]) == (1, 0)
    assert_backwards_were_recorded(2)


def saves_an_intermediate(x):
    return (x @ x.t() / COLUMNS).sin()


def saves_only_its_output(x):
    """Nothing is donated, so only the lifetime of what it saved tells a retained backward from another."""
    return x.tanh()


@pytest.mark.parametrize("region", [saves_an_intermediate, saves_only_its_output])
def test_retain_graph_after_steps_without_it(graphed, region):
    def program(compile):
        forward, gradients = compile(region), []
        for retains in [False] * ROUNDS + [True] * ROUNDS + [False, True]:
            x = leaf(ROWS, COLUMNS)
            loss = forward(x).mean()
            if retains:
                loss.backward(retain_graph=True)
                gradients.append(take_gradients([x]))
            loss.backward()
            gradients.append(take_gradients([x]))
        return gradients

    check(program, graphed)
    assert_backwards_were_recorded(1)


def test_create_graph_between_ordinary_steps(graphed):
    def program(compile):
        model, gradients = Heads().to(DEVICE), []
        forward = compile(model)
        for penalised in [True] + [False] * ROUNDS + [True, False] * ROUNDS:
            x = leaf(ROWS, 32)
            loss = forward(x)[0].square().mean()
            if penalised:
                loss = loss + torch.autograd.grad(loss * ROWS, x, create_graph=True)[0].square().sum()
            loss.backward()
            gradients.append(take_gradients([x, *model.parameters()]))
        return gradients

    check(program, graphed)
    assert_backwards_were_recorded(1)


def test_a_replay_never_reads_an_input_whose_memory_a_later_graph_has_reused(graphed):
    """A CUDA graph's output stays alive as a Python object after its memory is given away.

    So the first such backward has only the saved tensors, and refuses a second derivative. Later forwards keep their
    inputs.
    """
    weight = leaf(COLUMNS, COLUMNS)

    def regions(compile):
        first, second, third = compile(lambda x: x * 3), compile(lambda x: (x + 1) @ weight), compile(lambda x: x * x)
        return lambda: third(second(first(leaf(ROWS, COLUMNS)))).mean()

    def slope(loss):
        torch.compiler.cudagraph_mark_step_begin()
        torch.manual_seed(1)
        return torch.autograd.grad(loss(), weight, create_graph=True)[0]

    def curvature(slope):
        return torch.autograd.grad(slope.mean(), weight)

    loss, expected = regions(graphed), slope(regions(eager))
    for _ in range(ROUNDS):
        loss().backward()
        weight.grad = None
    with pytest.warns(lazybwd.FallbackWarning, match="has been freed"):
        actual = slope(loss)
    assert_same(actual, expected)
    with pytest.raises(RuntimeError, match="keep_inputs"):
        curvature(actual)
    assert_same(curvature(slope(loss)), curvature(expected))
    assert backwards_served() >= 3 * ROUNDS


def test_dropout_draws_a_recorded_forwards_mask_again(graphed):
    assert_dropout_is_replayed(graphed, steps=ROUNDS + 1)
    assert lazybwd.stats()["replays"] > ROUNDS


@cuda_only
def test_a_backward_without_kernels_still_ends_the_step(graphed):
    """If it did not, each forward would be recorded below the last, whose output is still alive."""
    forward, counts = graphed(lambda x, y: x + y.sin()), []
    for _ in range(2 * ROUNDS):
        x, tangent = leaf(ROWS, COLUMNS), TANGENTS["dense"]()
        output = forward(x, randn(ROWS, COLUMNS))
        output.backward(tangent)
        assert_same(x.grad, tangent)
        counts.append(len(recordings()))
    assert counts[ROUNDS] == counts[-1] >= 1


@cuda_only
def test_a_step_with_dropout_can_be_captured_by_hand(inductor):
    forward, x = inductor(lambda x: torch.nn.functional.dropout(x.exp(), 0.5)), leaf(ROWS, COLUMNS)
    side, graph = torch.cuda.Stream(DEVICE), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream(DEVICE))
    with torch.cuda.stream(side):
        for _ in range(ROUNDS):
            torch.autograd.grad(forward(x).sum(), x)
    with torch.cuda.graph(graph, stream=side):
        output = forward(x)
        (gradient,) = torch.autograd.grad(output.sum(), x)
    for _ in range(2):
        x.detach().copy_(randn(ROWS, COLUMNS))
        graph.replay()
        assert 0 < output.count_nonzero() < output.numel()
        assert_same(gradient, x.detach().exp() * (output != 0) * 2)


def test_a_loss_compiled_without_cuda_graphs_comes_between_forward_and_backward(graphed, inductor):
    def program(compile):
        model, gradients = Heads().to(DEVICE), []
        forward = compile(model)
        loss = (eager if compile is eager else inductor)(lambda y: y.square().mean())
        for _ in range(ROUNDS):
            loss(forward(randn(256, 32))[1]).backward()
            gradients.append(take_gradients(model.parameters()))
        return gradients

    check(program, graphed)
    assert_backwards_were_recorded(1)


def test_retain_graph_at_every_step_replays_both_graphs(graphed):
    def program(compile):
        model, gradients = Heads().to(DEVICE), []
        forward = compile(model)
        for _ in range(2 * ROUNDS):
            loss = forward(randn(256, 32))[1].square().mean()
            loss.backward(retain_graph=True)
            gradients.append(take_gradients(model.parameters()))
        return gradients

    check(program, graphed)
    assert not ON_CUDA or sorted(recordings()) == [0, 1]


@pytest.mark.parametrize("marked", [False, True])
def test_a_backward_never_reads_what_a_later_step_has_overwritten(graphed, marked):
    forward = graphed(saves_an_intermediate)

    def step(forward, interrupted):
        if marked:
            torch.compiler.cudagraph_mark_step_begin()
        torch.manual_seed(1)
        x = leaf(ROWS, COLUMNS)
        loss = forward(x).mean()
        torch.autograd.grad(loss, x, retain_graph=True)
        if interrupted:
            forward(leaf(ROWS, COLUMNS))
        return torch.autograd.grad(loss, x)[0].clone()

    for _ in range(ROUNDS):
        step(forward, interrupted=False)
    if (ON_CUDA or STANDS_IN) and not marked:
        with pytest.raises(RuntimeError, match="cudagraph_mark_step_begin"):
            step(forward, interrupted=True)
    else:
        assert_same(step(forward, interrupted=True), step(saves_an_intermediate, interrupted=True))
    assert backwards_served() > 2 * ROUNDS


def checkpointed_attention(dropout):
    def attend(x):
        return torch.nn.functional.scaled_dot_product_attention(x.sin(), x, x, dropout_p=dropout)

    return lambda x: torch.utils.checkpoint.checkpoint(attend, x, use_reentrant=False).tanh()


def test_checkpointed_attention_is_graphed(graphed):
    def program(compile):
        forward, gradients = compile(checkpointed_attention(0.0)), []
        for _ in range(ROUNDS):
            x = leaf(1, 2, 16, 16)
            forward(x).sum().backward()
            gradients.append(take_gradients([x]))
        return gradients

    check(program, graphed, 1e-4)
    assert lazybwd.stats()["variants"] == 1
    assert_backwards_were_recorded(1)


@cuda_only
def test_checkpointed_attention_with_dropout_is_left_to_stock(graphed):
    def gradient(backend):
        torch.manual_seed(0)
        x = leaf(1, 2, 16, 16)
        graphed(checkpointed_attention(0.5), backend=backend)(x).sum().backward()
        return take_gradients([x])

    with pytest.warns(lazybwd.FallbackWarning, match="recomputes random numbers"):
        actual = gradient("lazybwd")
    assert_same(actual, gradient("inductor"))


def captured(step, warm_up):
    """Runs `warm_up` as PyTorch's recipe does, and then captures `step`. Returns its results after one replay."""
    side, graph = torch.cuda.Stream(DEVICE), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream(DEVICE))
    with torch.cuda.stream(side):
        warm_up()
    with torch.cuda.graph(graph, stream=side):
        results = step()
    graph.replay()
    return results


@cuda_only
def test_no_plan_is_compiled_inside_a_capture(inductor):
    model, x = Heads().to(DEVICE), randn(256, 32)
    forward = inductor(model)

    def step(forward=forward):
        return torch.autograd.grad(forward(x)[0].square().mean(), list(model.parameters()), allow_unused=True)

    actual = captured(lambda: [step() for _ in range(SETTLING_STEPS)][-1], lambda: [step() for _ in range(3)])
    assert lazybwd.stats()["plans"] == 1
    assert_same(actual, step(model))


@cuda_only
def test_a_layout_that_first_comes_inside_a_capture_is_copied(inductor):
    forward, inputs = inductor(gated), [leaf(ROWS, COLUMNS), leaf(ROWS, COLUMNS)]
    dense, sliced = TANGENTS["dense"](), TANGENTS["sliced"]()
    actual = captured(
        lambda: torch.autograd.grad(forward(*inputs), inputs, sliced),
        lambda: torch.autograd.grad(forward(*inputs), inputs, dense),
    )
    assert (lazybwd.stats()["variants"], lazybwd.stats()["copies"]) == (1, 1)
    assert_same(actual, torch.autograd.grad(gated(*inputs), inputs, sliced))
