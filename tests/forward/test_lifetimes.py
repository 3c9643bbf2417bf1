"""How long a forward holds its inputs and its saved tensors."""

import contextlib
import weakref

import pytest
import torch
from support import SETTLING_STEPS, Heads, PassesNone, assert_same, check, counts, leaf, memory, settle
from torch import nn
from torch.utils.checkpoint import checkpoint

import lazybwd

SIZE = (64, 64)
NBYTES = 64 * 64 * 4


def one_tower(x, a):
    """Like those below, it saves nothing that shares memory with `x`."""
    return (x + a).exp()


def two_towers(x, a, b):
    return (x + a).cumsum(0).tanh(), (x + b).cumsum(0).tanh()


def shared_trunk(x, a, b):
    hidden = (x + a).cumsum(0).tanh()
    return hidden.cumsum(0).tanh(), (hidden + b).cumsum(0).tanh()


def on_a_temporary(fn, *weights):
    """The result, and a weak reference to an input that the caller no longer holds."""
    x = torch.randn(SIZE)
    return fn(x, *weights), weakref.ref(x)


def ordinary_step(fn, *weights):
    sum(fn(torch.randn(SIZE), *weights)).sum().backward()


def second_derivative(y, weight):
    (first,) = torch.autograd.grad(y.mean(), weight, create_graph=True)
    return torch.autograd.grad(first.sum(), weight)


def test_after_one_replay_every_forward_holds_its_inputs_until_its_backward(debug):
    fn, a, x = debug(one_tower), leaf(*SIZE), torch.randn(SIZE)
    ordinary_step(fn, a)
    second_derivative(fn(x, a), a)
    for _ in range(2):
        y, reference = on_a_temporary(fn, a)
        assert reference() is not None
        y.sum().backward()
        assert reference() is None


@pytest.mark.parametrize(("rows", "is_held"), [(64, True), (2048, False)], ids=["cheap", "large"])
def test_a_later_plan_holds_only_a_cheap_input_and_only_until_its_backward(debug, rows, is_held):
    model = Heads(width=64)
    fn, x = debug(lambda x: model((x + 1).cumsum(0))), torch.randn(rows, 64)
    settle(lambda: fn(x))
    outputs, storage = fn(x), weakref.ref(x.untyped_storage())
    x = None
    assert (storage() is not None) == is_held
    outputs[0].square().mean().backward()
    assert storage() is None
    assert counts("plans") == [2]


def test_a_running_total_of_losses_holds_no_activations_and_no_generator_states(debug):
    """Each block but the first gets an activation where it was traced with a leaf."""
    blocks = [debug(nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Dropout())) for _ in range(3)]
    x, losses = leaf(*SIZE), []

    def train():
        for _ in range(SETTLING_STEPS):
            hidden = x
            for block in blocks:
                hidden = block(hidden)
            losses.append(hidden.sum())
            losses[-1].backward()

    train()
    assert memory(train).held == SETTLING_STEPS * losses[0].nbytes
    assert counts("regions") == [1]


def test_a_checkpoint_can_recompute_a_forward_from_before_the_first_backward(debug):
    def program(compile):
        fn, a = compile(one_tower), leaf(*SIZE)
        early = checkpoint(lambda x: fn(x * 2, a), torch.rand(SIZE), use_reentrant=False)
        ordinary_step(fn, a)
        return torch.autograd.grad(early.sum(), a)

    check(program, debug)


def test_a_late_create_graph_gets_its_temporary_input_from_the_checkpoint(debug):
    def program(compile):
        fn, a = compile(one_tower), leaf(*SIZE)
        ordinary_step(fn, a)
        return second_derivative(checkpoint(lambda x: fn(x * 2, a), torch.rand(SIZE), use_reentrant=False), a)

    check(program, debug)


@pytest.mark.parametrize("retain", [False, True])
def test_a_backward_without_tangents_compiles_nothing_and_frees_what_any_backward_would(debug, retain):
    fn, a = debug(lambda x, a: (x + a).cumsum(0).sin(), options={"keep_inputs": False}), leaf(*SIZE)

    def step():
        y = fn(torch.randn(SIZE), a)
        PassesNone.apply(y).sum().backward(retain_graph=retain)
        return y

    step()
    assert memory(step).held == (2 if retain else 1) * NBYTES
    assert a.grad is None
    assert counts("plans", "variants") == [1, 0]


def test_a_backward_without_tangents_does_not_count_as_the_first(debug):
    fn, a = debug(one_tower), leaf(*SIZE)
    PassesNone.apply(fn(torch.randn(SIZE), a)).sum().backward()
    y, reference = on_a_temporary(fn, a)
    assert y.requires_grad
    assert reference() is not None


def test_a_backward_through_every_output_for_some_gradients_frees_the_inputs(debug):
    fn, weights, x = debug(two_towers), (leaf(*SIZE), leaf(*SIZE)), torch.randn(SIZE)
    ordinary_step(fn, *weights)
    loss, reference = sum(fn(x, *weights)).sum(), weakref.ref(x)
    loss.backward(inputs=[weights[0]])
    del x
    assert reference() is None
    assert counts("plans") == [1]


@pytest.mark.parametrize("hooks", [False, True], ids=["plain", "saved through hooks"])
@pytest.mark.parametrize(("keep", "ordinary_steps"), [("auto", 0), (True, 1)], ids=["first forward", "keep_inputs"])
def test_a_separate_backward_finds_a_temporary_input(debug, keep, ordinary_steps, hooks):
    def program(compile):
        fn, a, b = compile(shared_trunk, options={"keep_inputs": keep}), leaf(*SIZE), leaf(*SIZE)
        for _ in range(ordinary_steps):
            ordinary_step(fn, a, b)
        copying = torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t)
        with copying if hooks else contextlib.nullcontext():
            first, second = fn(torch.randn(SIZE), a, b)
        first.mean().backward(retain_graph=compile is not debug)
        second.mean().backward()
        return a.grad, b.grad

    check(program, debug)
    assert counts("replays") == [1]


def test_once_backwards_come_separately_a_later_part_may_have_create_graph(debug):
    def program(compile):
        fn, a, b = compile(shared_trunk), leaf(*SIZE), leaf(*SIZE)
        for later_part in (torch.autograd.grad, second_derivative):
            first, second = fn(torch.randn(SIZE), a, b)
            first.mean().backward(retain_graph=compile is not debug)
            result = later_part(second.mean(), b)
        return result

    check(program, debug)


class Doubles(nn.Module):
    """Its gradient depends on the old value of `scale`, and not on `calls`."""

    def __init__(self, scale_length=4, calls_length=1):
        super().__init__()
        self.scale, self.calls = nn.Buffer(torch.rand(scale_length)), nn.Buffer(torch.zeros(calls_length))

    def forward(self, a):
        y = (a + self.scale[:4]).exp()
        self.scale.mul_(2)
        self.calls.add_(1)
        return y


LARGE = 32 * 1024


@pytest.mark.parametrize(("length", "keep"), [(4, False), (LARGE, True)], ids=["small", "large with keep_inputs"])
def test_an_overwritten_buffer_is_replayed_from_its_old_value(debug, length, keep):
    def program(compile):
        model, a = Doubles(length), leaf(4)
        return second_derivative(compile(model, options={"keep_inputs": keep})(a), a), list(model.buffers())

    check(program, debug)


def test_without_keep_inputs_a_large_overwritten_buffer_is_not_copied_and_a_replay_names_it(debug):
    fn, a = debug(Doubles(LARGE), options={"keep_inputs": False}), leaf(4)
    fn(a)
    assert memory(lambda: fn(a)).held < LARGE
    with pytest.warns(lazybwd.FallbackWarning), pytest.raises(RuntimeError, match=r"scale has been freed.*keep_inputs"):
        second_derivative(fn(a), a)


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("kind", ["buffer", "argument"])
def test_an_overwritten_input_that_no_gradient_depends_on_is_not_copied_and_is_no_obstacle(debug, kind, keep):
    model, calls, a = Doubles(calls_length=1024 if kind == "buffer" else 1), torch.zeros(1024), leaf(4)
    fn = debug(lambda a, calls: (calls.add_(1), model(a))[1], options={"keep_inputs": keep})
    y = fn(a, calls)
    assert_same(second_derivative(y, a)[0], y / 4)
    assert (calls[0], model.calls[0]) == (1, 1)
    assert memory(lambda: fn(a, calls)).held < calls.nbytes
    assert counts("replays") == [1]


def test_without_keep_inputs_an_overwritten_argument_is_never_replayed_from_its_new_value(debug):
    fn, a, x = debug(lambda x, a: (x.mul_(2) + a).exp(), options={"keep_inputs": False}), leaf(4), torch.rand(4)
    with pytest.warns(lazybwd.FallbackWarning), pytest.raises(RuntimeError, match=r"x has been freed.*keep_inputs"):
        second_derivative(fn(x, a), a)


def test_a_region_with_an_output_that_has_no_derivative_holds_its_inputs_whatever_the_option(debug):
    def program(compile):
        fn, x = compile(lambda x: (x.log(), torch.special.zeta(x, 2.0)), options={"keep_inputs": False}), leaf(5)
        return torch.autograd.grad(fn(x.exp() + 2)[0].sum(), x)

    check(program, debug)


def test_each_saved_tensor_is_freed_after_its_last_use_in_the_backward(debug):
    fn = debug(lambda *xs: sum(x.cumsum(0).sin().sum() for x in xs))
    inputs = [leaf(*SIZE) for _ in range(8)]
    torch.autograd.grad(fn(*inputs), inputs)
    # Eight activations give way to eight gradients.
    assert memory(lambda: torch.autograd.grad(fn(*inputs), inputs)).peak < 13 * NBYTES
    assert counts("saved_bytes") == [[8 * NBYTES]]


def test_a_tangent_is_freed_as_early_in_the_backward_as_in_stock(debug):
    def peak(backend):
        fn, x = debug(lambda x: x.cumsum(0).cumsum(0), backend=backend), leaf(*SIZE)
        warm_up, loss = ((fn(x) * 2).sum() for _ in range(2))
        torch.autograd.grad(warm_up, x)
        return memory(lambda: torch.autograd.grad(loss, x)).peak

    assert peak("lazybwd_eager") <= peak("aot_eager")
    assert counts("variants") == [1]


def test_an_overwritten_argument_that_no_gradient_depends_on_is_not_held(debug):
    fn = debug(lambda x, a: (x.add_(1), a.exp())[1], options={"keep_inputs": False})
    y, reference = on_a_temporary(fn, leaf(3))
    assert reference() is None
    y.sum().backward()
    assert counts("variants") == [1]


def test_an_input_that_is_changed_and_dropped_between_separate_backwards_is_an_error(debug):
    x = torch.randn(SIZE)
    first, second = debug(shared_trunk)(x, leaf(*SIZE), leaf(*SIZE))
    first.sum().backward()
    x.add_(1)
    del x
    with pytest.raises(RuntimeError, match="modified by an inplace operation: x"):
        second.sum().backward()


def test_a_replay_for_every_output_and_gradient_frees_the_inputs(debug):
    a = leaf(*SIZE)
    y, reference = on_a_temporary(debug(one_tower), a)
    torch.autograd.grad(y, a, torch.randn(2, *SIZE), is_grads_batched=True)
    assert reference() is None
    assert counts("replays") == [1]


@pytest.mark.parametrize("backward", ["has create_graph", "has no tangent"])
def test_forwards_save_only_the_frontier_of_activations_that_no_backward_reads(debug, backward):
    calls, a = torch.zeros(1), leaf(256, 64)
    # The mutation rules out the residual form.
    fn = debug(lambda a: (calls.add_(1), a.cumsum(0).sin().cumsum(0).sin().cumsum(0).sin())[1])
    for _ in range(SETTLING_STEPS):
        if backward == "has create_graph":
            torch.autograd.grad(fn(a).sum(), a, create_graph=True)
        else:
            PassesNone.apply(fn(a)).sum().backward()
    assert [plan["saved_bytes"] // a.nbytes for plan in lazybwd.explain().regions[0]["plans"]] == [3, 1]
