"""Where the steps of `mode="reduce-overhead"` begin and end, as PyTorch's real manager of CUDA graphs sees them."""

import functools
import weakref

import pytest
import torch
import torch.utils.checkpoint
from support import (
    SETTLING_STEPS,
    Heads,
    assert_same,
    backwards_served,
    check,
    counts,
    eager,
    forwards_by_plan,
    grads,
    leaf,
    reasons,
)
from support.stand_ins.graph_trees import graph_trees
from torch.multiprocessing.reductions import StorageWeakRef

import lazybwd

STEPS = 5
REPLAYED = ["replay forward at 0", "replay backward at 1"]


@pytest.fixture
def trees():
    with graph_trees() as trees:
        yield trees


@pytest.fixture
def graphed(trees):
    return functools.partial(torch.compile, backend="lazybwd", mode="reduce-overhead", fullgraph=True)


def region(x):
    return (x @ x.t()).sin() @ x


def mean_square(y):
    return y.square().mean()


def loop(backend, retain, compiled_loss):
    def program(compile):
        model, gradients = Heads(), []
        forward = compile(lambda x: model(x)[1], backend=backend)
        loss_of = torch.compile(mean_square, backend=backend) if compiled_loss and compile is not eager else mean_square
        for _ in range(STEPS):
            loss = loss_of(forward(torch.randn(4, 32)))
            loss.backward(retain_graph=retain)
            gradients.append(model.trunk[0].weight.grad.clone())
            model.zero_grad()
        return gradients

    return program


@pytest.mark.parametrize("retain", [False, True], ids=["freed", "retained"])
@pytest.mark.parametrize("compiled_loss", [False, True], ids=["eager loss", "compiled loss"])
def test_a_loop_warms_up_records_and_replays_as_in_stock(retain, compiled_loss):
    calls = {}
    for backend in ("inductor", "lazybwd"):
        with graph_trees() as trees:
            compile = functools.partial(torch.compile, mode="reduce-overhead")
            check(loop(backend, retain, compiled_loss), compile, reaches_backward=backend == "lazybwd")
        calls[backend] = trees.calls
    assert calls["lazybwd"] == calls["inductor"]
    assert calls["lazybwd"][4:] == REPLAYED * (STEPS - 2)
    assert lazybwd.stats()["hits"] >= STEPS - 1


def test_a_backward_without_kernels_neither_frees_the_earlier_regions_activations_nor_holds_up_the_step(trees, graphed):
    def program(compile):
        first, second, gradients = compile(region), compile(lambda x, y: x + y.sin()), []
        loss_of = mean_square if compile is eager else torch.compile(mean_square, backend="lazybwd")
        for _ in range(STEPS):
            x = leaf(4, 4)
            loss = loss_of(second(first(x), torch.randn(4, 4)))
            gradients.append(torch.autograd.grad(loss, x)[0].clone())
        return gradients

    check(program, graphed)
    assert trees.calls[-3:] == ["replay forward at 0", "replay forward at 1", "replay backward at 2"]


def test_a_step_whose_only_backward_has_no_kernels_ends(trees, graphed):
    forward = graphed(lambda x, y: x + y.sin())
    for _ in range(STEPS):
        output = forward(leaf(4, 4), torch.randn(4, 4))
        output.backward(torch.randn(4, 4))
    assert trees.calls[-2:] == ["replay forward at 0"] * 2
    assert forwards_by_plan() == [STEPS]


@pytest.mark.parametrize(
    ("region", "max_variants"),
    [(region, 1), (region, 8), (lambda x: x.tanh(), 8)],
    ids=["one variant", "room for more", "nothing to donate"],
)
def test_retain_graph_comes_and_goes(trees, graphed, region, max_variants):
    """With room for one variant, the graph that was recorded without `retain_graph` must serve it too."""
    options = {"triton.cudagraphs": True, "max_variants": max_variants}

    def program(compile):
        forward, gradients = compile(region, mode=None, options=options), []
        for retain in [False] * STEPS + [True] * STEPS + [False]:
            x = leaf(4, 4)
            loss = mean_square(forward(x))
            gradients.append(torch.autograd.grad(loss, x, retain_graph=retain)[0].clone())
        return gradients

    check(program, graphed)
    assert trees.calls[-4:] == REPLAYED * 2
    assert counts("variants") == [min(max_variants, 2)]


def test_a_compiled_function_may_come_between_two_backwards(trees, graphed):
    def program(compile):
        forward, gradients = compile(region), []
        loss_of = mean_square if compile is eager else torch.compile(mean_square, backend="lazybwd")
        for _ in range(STEPS):
            x = leaf(4, 4)
            output = forward(x)
            gradients.append(torch.autograd.grad(output.sum(), x, retain_graph=True)[0].clone())
            gradients.append(torch.autograd.grad(loss_of(output), x)[0].clone())
        return gradients

    check(program, graphed, 1e-4)
    assert trees.calls[-3:] == [*REPLAYED, "replay backward at 2"]


def interrupted_step(forward, interrupt):
    torch.manual_seed(1)
    x = leaf(4, 4)
    loss = mean_square(forward(x))
    torch.autograd.grad(loss, x, retain_graph=True)
    interrupt(leaf(4, 4))
    return torch.autograd.grad(loss, x)[0].clone()


@pytest.mark.parametrize("by_the_same_region", [False, True])
@pytest.mark.parametrize("steady_steps", [0, STEPS])
@pytest.mark.limit("A forward between two backwards")
def test_a_backward_whose_activations_a_later_step_overwrote_is_an_error(graphed, by_the_same_region, steady_steps):
    forward, other = graphed(region), graphed(mean_square)
    for _ in range(steady_steps):
        other(leaf(4, 4)).backward()
        interrupted_step(forward, lambda _: None)
    with pytest.raises(RuntimeError, match="cudagraph_mark_step_begin"):
        interrupted_step(forward, forward if by_the_same_region else other)


def test_marking_each_step_lets_a_forward_come_between_two_backwards(graphed):
    forward = graphed(region)
    for _ in range(STEPS):
        torch.compiler.cudagraph_mark_step_begin()
        assert_same(interrupted_step(forward, forward), interrupted_step(region, region))
    assert backwards_served() == 2 * STEPS


def test_a_backward_that_reads_only_its_inputs_outlives_its_step(graphed):
    def program(compile):
        forward, inputs = compile(lambda x: x.sin()), [leaf(4, 4) for _ in range(STEPS)]
        losses = [forward(x).sum() for x in inputs]
        return [torch.autograd.grad(loss, x)[0].clone() for loss, x in zip(losses, inputs)]

    check(program, graphed)


def test_a_step_goes_on_after_create_graph(graphed):
    """As in a GAN: the penalty on real data, then a forward on fakes, and one backward for both."""

    def program(compile):
        forward, gradients = compile(region), []
        for _ in range(STEPS):
            real, fake = leaf(4, 4), leaf(4, 4)
            score = forward(real).mean()
            (slope,) = torch.autograd.grad(score, real, create_graph=True)
            loss = score + mean_square(slope) - forward(fake).mean()
            gradients.append([each.clone() for each in torch.autograd.grad(loss, (real, fake))])
        return gradients

    check(program, graphed, 1e-4)


def test_checkpointed_attention_without_dropout_saves_no_generator(graphed):
    """A CUDA graph could only take one through stock's backward."""

    def attend(x):
        return torch.nn.functional.scaled_dot_product_attention(x.sin(), x, x)

    def program(compile):
        x = leaf(1, 2, 8, 8)
        forward = compile(lambda x: torch.utils.checkpoint.checkpoint(attend, x, use_reentrant=False).tanh())
        return torch.autograd.grad(forward(x).sum(), x)

    check(program, graphed)
    assert 0 < lazybwd.stats()["saved_bytes"][0] < torch.get_rng_state().nbytes


def test_a_graphed_region_stays_with_its_first_plan(graphed):
    forward, x = graphed(Heads()), torch.randn(256, 32)
    for _ in range(SETTLING_STEPS):
        torch.autograd.grad(forward(x)[0].square().mean(), forward.main.weight)
    assert forwards_by_plan() == [SETTLING_STEPS]


def test_separate_backwards_replay_once_and_are_then_graphed(trees, graphed):
    def program(compile):
        forward, gradients = compile(lambda x, y: (region(x), region(y))), []
        for order in [(0, 1), (1, 0)] * STEPS:
            torch.compiler.cudagraph_mark_step_begin()
            inputs = leaf(4, 4), leaf(4, 4)
            losses = [mean_square(output) for output in forward(*inputs)]
            gradients += [torch.autograd.grad(losses[part], inputs[part])[0].clone() for part in order]
        return gradients

    check(program, graphed, 1e-4)
    # The first step's two variants, and one for each part, whether it comes first or last.
    assert counts("replays", "variants") == [1, 4]
    assert trees.calls[-3:] == [*REPLAYED, "replay backward at 2"]


def test_an_independent_output_does_not_hold_the_inputs_of_a_graphed_forward(graphed):
    forward, weights = graphed(lambda x, a, b: (region(x + a), region(x + b))), (leaf(4, 4), leaf(4, 4))
    for _ in range(2):
        x = torch.randn(4, 4)
        outputs, reference = forward(x, *weights), weakref.ref(x)
        torch.autograd.grad(outputs[0].sum(), weights[0])
        del x
    assert reference() is None
    assert backwards_served() == 2


@pytest.mark.parametrize("set_to_none", [True, False])
def test_micro_batches_accumulate_though_each_starts_a_step(graphed, at_any_size, set_to_none):
    def program(compile):
        first, second, gradients = Heads(), Heads(), []
        forwards = compile(lambda x: first(x)[1]), compile(lambda x: second(x)[0])
        for _ in range(3):
            for _ in range(2):
                forwards[1](forwards[0](torch.randn(4, 32))).sum().backward()
            gradients.append([grads(first), grads(second)])
            for model in (first, second):
                model.zero_grad(set_to_none)
        return gradients

    check(program, graphed)
    assert "CUDA graph" in reasons("not_added")


def test_a_loop_that_clears_grad_after_its_forward_pays_for_one_copy_only(graphed):
    x, forward, moved = leaf(4, 4), graphed(region), []
    forward(x).sum().backward()
    for _ in range(STEPS):
        storage = StorageWeakRef(x.grad.untyped_storage())
        loss = forward(x).sum()
        moved.append(storage != StorageWeakRef(x.grad.untyped_storage()))
        x.grad = None
        loss.backward()
    assert moved == [True] + [False] * (STEPS - 1)


WEIGHTS = 24


def test_moving_gradients_out_of_the_pool_looks_at_each_address_once(trees, graphed):
    """The graphs that leave them there are warmed up, then recorded, and then replayed."""
    weights = [leaf(4) for _ in range(WEIGHTS)]
    forward = graphed(lambda x: torch.cat([x * weight for weight in weights]))
    for _ in range(3):
        first, second = torch.randn(2, 4)
        forward(first).sum().backward()
        trees.addresses_read = 0
        forward(second).sum().backward()
        assert 0 < trees.addresses_read <= 2 * WEIGHTS
        for weight in weights:
            assert_same(weight.grad, first + second)
            weight.grad = None


def test_a_backward_after_a_later_step_looks_at_each_address_once(trees, graphed):
    """It saves only inputs, which lie outside the pool, so it must check them all and may then run."""
    weights = [leaf(4) for _ in range(WEIGHTS)]
    forward = graphed(lambda: [weight.sin() for weight in weights])
    outputs = forward()
    torch.compiler.cudagraph_mark_step_begin()
    graphed(lambda x: x.cos())(leaf(4))
    trees.addresses_read = 0
    gradients = torch.autograd.grad(outputs, weights, [torch.ones(4)] * WEIGHTS)
    assert 0 < trees.addresses_read <= 2 * WEIGHTS
    assert_same(gradients, [weight.cos() for weight in weights])
